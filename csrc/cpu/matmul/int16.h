// The int16 product: the tile's arithmetic, and the operands of a weight's gradient. quantize.h
// says why no sum can overflow.
#pragma once

#include "cpu/arena.h"
#include "cpu/matmul/gemm.h"
#include "cpu/matmul/quantize.h"

namespace seqext::cpu {
namespace {

template <bool kVnni>
struct Int16 {
  using Value = float;
  using V = Vec<float>;
  using Integers = Vec<int32_t>;
  static constexpr bool kScaled = true;

  static SEQEXT_INLINE V broadcast(const float* word) { return (V)splat(load_as<int32_t>(word)); }

#if defined(SEQEXT_NEON)
  // NEON widens half a vector at a time; adding neighbours is left to the end.
  struct Sum {
    int32x4_t low, high;
  };
  static constexpr int kSums = 12;
  static SEQEXT_INLINE void add_product(Sum& sum, V a, V b) {
    sum.low = vmlal_s16(sum.low, vget_low_s16((int16x8_t)a), vget_low_s16((int16x8_t)b));
    sum.high = vmlal_high_s16(sum.high, (int16x8_t)a, (int16x8_t)b);
  }
  static SEQEXT_INLINE Integers get_total(Sum sum) {
    return (Integers)vpaddq_s32(sum.low, sum.high);
  }
#else
  using Sum = Integers;
  static constexpr int kSums = kRegisters * 3 / 4;
  static SEQEXT_INLINE void add_product(Sum& sum, V a, V b) {
#if defined(SEQEXT_AVX512) || defined(SEQEXT_AVX2)
    // Assembly, so that one AVX-512 build serves CPUs with and without VNNI, and so that each sum
    // keeps its register where none is spare.
    Sum result = sum, product;
    if constexpr (kVnni) {
      asm("vpdpwssd %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
    } else {
      asm("vpmaddwd %3, %2, %1; vpaddd %1, %0, %0" : "+v"(result), "=&v"(product) : "v"(a), "v"(b));
    }
    sum = result;
#elif defined(SEQEXT_SSE2)
    sum += (Sum)_mm_madd_epi16((__m128i)a, (__m128i)b);
#else
    const auto low = [](V v) { return (Integers)((Words)v << 16) >> 16; };
    sum += low(a) * low(b) + ((Integers)a >> 16) * ((Integers)b >> 16);
#endif
  }
  static SEQEXT_INLINE Integers get_total(Sum sum) { return sum; }
#endif
  static SEQEXT_INLINE V value(Sum sum) { return __builtin_convertvector(get_total(sum), V); }
};

inline void multiply_int16(const Gemm<float>& gemm, [[maybe_unused]] bool vnni) {
#if defined(SEQEXT_AVX512)
  if (vnni) return Tiles<Int16<true>>::multiply(gemm);
#endif
  Tiles<Int16<false>>::multiply(gemm);
}

// The operands of a weight's gradient, dᵀ in, whose depth is a chunk's tokens.
class Int16Operands {
 public:
  Int16Operands() = default;
  Int16Operands(Arena& arena, int64_t tokens, int64_t rows, int64_t columns)
      : d(arena.matrix<float>(divide_up(tokens, 2), rows)),
        in(arena.matrix<float>(divide_up(tokens, 2), columns)),
        d_scales(arena.take<float>(rows)),
        in_scales(arena.take<float>(columns)),
        factors_(arena.take<float>(tokens)),
        inverses_(arena.take<float>(tokens)),
        spare_(arena.take<float>(std::max(rows, columns))) {}

  explicit operator bool() const { return bool(d); }

  void round(const Block<float> d_values, const Block<float> in_values) const {
    row_factors(factors_, d_values, spare_);
    invert(inverses_, factors_, d_values.rows);
    quantize_columns(d.data, d.stride, kLine<float>, d_scales, d_values, inverses_, spare_);
    quantize_columns(in.data, in.stride, kLine<float>, in_scales, in_values, factors_, spare_);
  }

  Matrix<float> d, in;
  float *d_scales = nullptr, *in_scales = nullptr;

 private:
  float *factors_ = nullptr, *inverses_ = nullptr, *spare_ = nullptr;
};

}  // namespace
}  // namespace seqext::cpu
