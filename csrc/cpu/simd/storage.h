// Reads and writes vectors of the arithmetic type T from memory of a storage type.
#pragma once

#include "cpu/simd/vector.h"
#include "layer.h"

namespace seqext::cpu {
namespace {

struct BFloat16 {
  uint16_t bits;
};
struct Float16 {
  uint16_t bits;
};

using Halves = Vec<uint16_t, kLanes<float>>;
using Words = Vec<uint32_t>;

SEQEXT_INLINE Words widen(Halves halves) {
#if defined(SEQEXT_AVX512)
  return (Words)_mm512_maskz_cvtepu16_epi32(-1, (__m256i)halves);
#elif defined(SEQEXT_AVX2)
  return (Words)_mm256_cvtepu16_epi32((__m128i)halves);
#else
  return __builtin_convertvector(halves, Words);
#endif
}

SEQEXT_INLINE Vec<float> from_float16(Halves halves) {
#if defined(SEQEXT_AVX512)
  return _mm512_maskz_cvtph_ps(-1, (__m256i)halves);
#elif defined(SEQEXT_AVX2)
  return _mm256_cvtph_ps((__m128i)halves);
#elif defined(SEQEXT_NEON)
  return (Vec<float>)vcvt_f32_f16((float16x4_t)halves);
#else
  constexpr uint32_t kRebias = (127 - 15) << 23;
  const Words bits = widen(halves), size = bits & 0x7fff, normal = (size << 13) + kRebias;
  const Words tiny = (Words)(__builtin_convertvector((Vec<int32_t>)size, Vec<float>) * 0x1p-24f);
  const Words result = size < 0x400 ? tiny : size < 0x7c00 ? normal : normal + kRebias;
  return (Vec<float>)(result | (bits ^ size) << 16);
#endif
}

SEQEXT_INLINE Halves to_float16(Vec<float> value) {
#if defined(SEQEXT_AVX512)
  return (Halves)_mm512_maskz_cvtps_ph(-1, value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(SEQEXT_AVX2)
  return (Halves)_mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT);
#elif defined(SEQEXT_NEON)
  return (Halves)vcvt_f16_f32((float32x4_t)value);
#else
  const Words size = (Words)magnitude(value), sign = ((Words)value ^ size) >> 16;
  const Words tiny = (Words)((Vec<float>)size + 0.5f) - (126u << 23);  // the addition rounds
  const Words normal = (size - ((127u - 15) << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  const Words huge = value != value ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words result = size < (113u << 23) ? tiny : size < (143u << 23) ? normal : huge;
  return __builtin_convertvector(result | sign, Halves);
#endif
}

SEQEXT_INLINE Halves to_bfloat16(Vec<float> value) {
  const Words bits = (Words)value, rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(value != value ? Words{} + 0x7fc0 : rounded, Halves);
}

template <class T, class Stored, class Lanes = FullMask>
SEQEXT_INLINE Vec<T> read(const Stored* from, Lanes lanes = {}) {
  if constexpr (std::is_same_v<Stored, T>) {
    return load(from, lanes);
  } else if constexpr (std::is_same_v<Stored, BFloat16>) {
    return (Vec<T>)(widen(load_as<Halves>(from, lanes)) << 16);
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    return from_float16(load_as<Halves>(from, lanes));
  } else {
    static_assert(std::is_same_v<Stored, uint8_t>, "a bool mask");
    const auto bytes = load_as<Vec<uint8_t, kLanes<T>>>(from, lanes);
#if defined(SEQEXT_AVX512)  // GCC widens bytes one at a time
    if constexpr (sizeof(T) == 4)
      return __builtin_convertvector((Vec<int32_t>)_mm512_maskz_cvtepu8_epi32(-1, (__m128i)bytes),
                                     Vec<T>);
#elif defined(SEQEXT_AVX2)
    if constexpr (sizeof(T) == 4)
      return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<int64_t>(bytes))));
#endif
    return __builtin_convertvector(bytes, Vec<T>);
  }
}

template <class Stored, class V, class Lanes = FullMask>
SEQEXT_INLINE void write(Stored* to, V value, Lanes lanes = {}) {
  if constexpr (std::is_same_v<Stored, BFloat16>) {
    store(to, to_bfloat16(value), lanes);
  } else if constexpr (std::is_same_v<Stored, Float16>) {
    store(to, to_float16(value), lanes);
  } else {
    store(to, value, lanes);
  }
}

// The one switch from a dtype to its storage type: calls body(Stored{}).
template <class T, class Body>
SEQEXT_INLINE void with_storage(Dtype dtype, Body&& body) {
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::kBFloat16) return body(BFloat16{});
    if (dtype == Dtype::kFloat16) return body(Float16{});
  }
  body(T{});
}

template <class T>
constexpr Dtype kDtypeOf = sizeof(T) == 4 ? Dtype::kFloat32 : Dtype::kFloat64;

}  // namespace
}  // namespace seqext::cpu
