// The int8 product of frozen weights: the tile's arithmetic, and the quantization of its rows.
// seqext/_freeze/panels.py quantizes the weights, and gives their layout.
//
// AVX2 multiplies bytes into pairs of 16-bit sums, and widening each of those would take as long as
// an int16 product. So a group of kInt8Group values is summed in 16 bits, and widened once. Each of
// a word's two halves then sums 16 products. Both operands are scaled so that those 16 values have
// an L2 norm of at most 181, and by Cauchy-Schwarz the sum is below 2^15.
//
// The instruction takes the rows as unsigned, so they have 128 added. A word before each group of
// weights takes that away again; until then a sum may wrap around. Every instruction set gives the
// same integers.
#pragma once

#include "cpu/matmul/int16.h"

namespace seqext::cpu {
namespace {

template <bool kVnni>
struct Int8 : Int16<kVnni> {
  using Wide = Int16<kVnni>;
  using typename Wide::Integers, typename Wide::Sum, typename Wide::V;
  using Shorts = Vec<int16_t>;
  using UnsignedShorts = Vec<uint16_t>;
  static constexpr int kGroupWords = kInt8Group / 4;
#if defined(SEQEXT_AVX512) || defined(SEQEXT_AVX2)
  static constexpr bool kSumsIn16Bits = !kVnni;
#else
  static constexpr bool kSumsIn16Bits = false;
#endif

  // `word` has minus the sum of the weights that each half multiplies.
  static SEQEXT_INLINE Sum start_group(V word) {
    if constexpr (kSumsIn16Bits)
      return bit_cast<Sum>((UnsignedShorts)word << 7);
    else
      return multiply_pairs(word, 128);
  }

  static SEQEXT_INLINE void add_product(Sum& sum, V a, V b) {
#if defined(SEQEXT_AVX512) || defined(SEQEXT_AVX2)
    Sum result = sum, product;
    if constexpr (kVnni) {
      asm("vpdpbusd %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
    } else {
      asm("vpmaddubsw %3, %2, %1; vpaddw %1, %0, %0"
          : "+v"(result), "=&v"(product)
          : "v"(a), "v"(b));
    }
    sum = result;
#else
    Wide::add_product(sum, (V)((UnsignedShorts)a & 0xff),
                      (V)((Shorts)((UnsignedShorts)b << 8) >> 8));
    Wide::add_product(sum, (V)((UnsignedShorts)a >> 8), (V)((Shorts)b >> 8));
#endif
  }

  static SEQEXT_INLINE Integers finish_group(Sum sum) {
    if constexpr (kSumsIn16Bits) sum = multiply_pairs(bit_cast<V>(sum), 1);
    return Wide::get_total(sum);
  }

 private:
  static SEQEXT_INLINE Sum multiply_pairs(V pairs, int16_t factor) {
    Sum sum{};
    Wide::add_product(sum, pairs, (V)(Shorts{} + factor));
    return sum;
  }
};

inline void multiply_int8(const Gemm<float>& gemm, [[maybe_unused]] bool vnni) {
#if defined(SEQEXT_AVX512)
  if (vnni) return Tiles<Int8<true>>::multiply(gemm);
#endif
  Tiles<Int8<false>>::multiply(gemm);
}

// Stores the low byte of each word of a group.
SEQEXT_INLINE void store_low_bytes(uint8_t* to, const Words* words) {
#if defined(SEQEXT_AVX2)
  const auto pack = [&](int i) SEQEXT_LAMBDA {
    return _mm256_packus_epi32((__m256i)(words[i] & 0xff), (__m256i)(words[i + 1] & 0xff));
  };
  const __m256i order = _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
  store(to, _mm256_permutevar8x32_epi32(_mm256_packus_epi16(pack(0), pack(2)), order));
#else
  for (int i = 0; i < kInt8Group / kLanes<float>; ++i)
    store(to + i * kLanes<float>, __builtin_convertvector(words[i], Vec<uint8_t, kLanes<float>>));
#endif
}

// As quantize_operand_rows, in whole groups. `norms` gets each row's L2 norm, or infinity if its
// squares leave float32's range.
inline void quantize_int8_rows(Matrix<float> words, float* scales, const Block<float> all,
                               const float* factors, float* peaks, float* norms) {
  constexpr int kVectors = kInt8Group / kLanes<float>;
  constexpr float kMaxGroupNorm = 178.9f;  // rounding 16 values adds up to 2
  // Calls body(first column, its group's vectors) along a row.
  const auto each_group = [&](int64_t r, auto body) SEQEXT_LAMBDA {
    const auto get = [&](int64_t k, auto lanes)
                         SEQEXT_LAMBDA { return all.at(r, k, lanes) * load(factors + k, lanes); };
    int64_t k = 0;
    for (; k + kInt8Group <= all.columns; k += kInt8Group) {
      Floats values[kVectors];
      SEQEXT_UNROLL
      for (int i = 0; i < kVectors; ++i) values[i] = get(k + i * kLanes<float>, FullMask{});
      body(k, values);
    }
    if (k == all.columns) return;
    Floats values[kVectors] = {};
    each_vector<float>(all.columns - k, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
      values[j / kLanes<float>] = get(k + j, lanes);
    });
    body(k, values);
  };
  for (int64_t first = 0; first < all.rows; first += kLanes<float>) {
    const int64_t count = min_of(kLanes<float>, all.rows - first);
    float multipliers[kLanes<float>];
    for (int64_t r = 0; r < count; ++r) {
      Floats peak = splat(kMinPeak), squares{}, group_squares{};
      each_group(first + r, [&](int64_t, const Floats* values) SEQEXT_LAMBDA {
        Floats sum{};
        SEQEXT_UNROLL
        for (int i = 0; i < kVectors; ++i)
          peak = at_least(peak, magnitude(values[i])), sum += values[i] * values[i];
        squares += sum, sum += swap_blocks<1>(sum);
        if constexpr (kLanes<float> > 4) sum += swap_blocks<4>(sum);
        if constexpr (kLanes<float> > 8) sum += swap_blocks<8>(sum);
        group_squares = at_least(group_squares, sum);
      });
      const float largest = peaks[first + r] = lane_max(peak), total = lane_sum(squares);
      const bool is_in_range = Extents::is_moderate(largest) || largest == kMinPeak;
      norms[first + r] = is_in_range && total == total ? __builtin_sqrtf(total) : __builtin_inff();
      scales[first + r] = std::max(largest * (1 / 127.f),
                                   __builtin_sqrtf(lane_max(group_squares)) * (1 / kMaxGroupNorm));
      multipliers[r] = 1 / scales[first + r];
    }
    for (int64_t r = 0; r < count; ++r)
      each_group(first + r, [&](int64_t k, const Floats* values) SEQEXT_LAMBDA {
        Words integers[kVectors];
        SEQEXT_UNROLL
        for (int i = 0; i < kVectors; ++i)
          integers[i] = rounded(values[i], splat(multipliers[r]), 128);
        store_low_bytes(reinterpret_cast<uint8_t*>(words[first + r]) + k, integers);
      });
  }
}

}  // namespace
}  // namespace seqext::cpu
