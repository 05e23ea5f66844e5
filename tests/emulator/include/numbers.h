// CUDA's 16-bit types and TF32, rounding as the hardware does.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>

inline float __uint_as_float(uint32_t bits) {
  float value;
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

inline uint32_t __float_as_uint(float value) {
  uint32_t bits;
  std::memcpy(&bits, &value, sizeof bits);
  return bits;
}

namespace emulator {

// Keeps the top `kept` bits of a float32: to nearest, and on a tie to even or away from zero.
inline uint32_t round_bits(float value, int kept, bool to_even) {
  uint32_t bits, unit = 1u << (32 - kept);
  std::memcpy(&bits, &value, sizeof bits);
  if (value != value) return 0x7fffffff & -unit;
  return (bits + unit / 2 - (to_even && !(bits & unit))) & -unit;
}

inline float to_tf32(float value) { return __uint_as_float(round_bits(value, 19, false)); }

}  // namespace emulator

struct __half {
  uint16_t bits;
  __half() = default;
  explicit __half(float value) {
    const float size = std::min(std::fabs(value), 65536.f);  // which becomes infinity
    const int exponent = std::ilogb(std::fmax(size, 0x1p-14f));
    bits = value != value
               ? 0x7fff
               : std::signbit(value) << 15 |
                     (((exponent + 14) << 10) + std::lrint(std::ldexp(size, 10 - exponent)));
  }
  explicit operator float() const {
    const uint32_t sign = uint32_t(bits >> 15) << 31, rest = (bits & 0x7fff) << 13;
    if ((bits & 0x7c00) == 0x7c00) return __uint_as_float(sign | 0x7f800000 | rest);
    return __uint_as_float(sign | rest) * 0x1p112f;
  }
};

struct __nv_bfloat16 {
  uint16_t bits;
  __nv_bfloat16() = default;
  explicit __nv_bfloat16(float value) : bits(emulator::round_bits(value, 16, true) >> 16) {}
  explicit operator float() const { return __uint_as_float(uint32_t{bits} << 16); }
};

inline __half __ushort_as_half(uint16_t bits) {
  __half value;
  value.bits = bits;
  return value;
}
