// Products on pairs of bfloat16, which CPUs with AVX512-BF16 multiply at up to twice the float32
// rate. A word is two values that are neighbours in depth, and sums are float32.
#pragma once

#include "cpu/job.h"
#include "cpu/matmul/gemm.h"
#include "cpu/matmul/pack.h"

namespace seqext::cpu {
namespace {

#if defined(SEQEXT_AVX512)
// Assembly, so that one AVX-512 build serves CPUs with and without these instructions.
struct BFloatPairs : Floating<float> {
  static SEQEXT_INLINE void add_product(Sum& sum, Vec<float> a, Vec<float> b) {
    Sum result = sum;
    asm("vdpbf16ps %2, %1, %0" : "+v"(result) : "v"(a), "v"(b));
    sum = result;
  }
  static SEQEXT_INLINE Halves rounded(Vec<float> value) {
    Halves result;
    asm("vcvtneps2bf16 %1, %0" : "=v"(result) : "v"(value));
    return result;
  }
};
#endif

// Adjacent bfloat16 values are words already, but for the half that ends an odd row.
template <class T>
void copy_pairs(Matrix<T> words, const Rows& from, int64_t rows, int64_t depth) {
  for (int64_t r = 0; r < rows; ++r) {
    words[r][(depth - 1) / 2] = 0;
    std::memcpy(words[r], from.row<BFloat16>(r), depth * sizeof(BFloat16));
  }
}

// The rest is reached only where `can_pack_bf16`, and is empty in the other builds.
template <class T>
struct Pairs {
  static void multiply(const Gemm<T>&) {}
  static void along_rows(Matrix<T>, Matrix<T>, int64_t, int64_t) {}
  template <class Stored>
  static void across_rows(T*, int64_t, int64_t, const Stored*, int64_t, int64_t, int64_t) {}
  static void pack_transposed(T*, const void*, int64_t, int64_t, Matrix<T>) {}
};

#if defined(SEQEXT_AVX512)
template <>
struct Pairs<float> {
  static void multiply(const Gemm<float>& gemm) { Tiles<BFloatPairs>::multiply(gemm); }

  // Pairs neighbours within each row of scratch.
  static void along_rows(Matrix<float> words, Matrix<float> from, int64_t rows, int64_t depth) {
    each_in_block<float>(rows, depth, [=](int64_t r, int64_t k, auto lanes) SEQEXT_LAMBDA {
      store(words[r] + k / 2, BFloatPairs::rounded(load(from[r] + k, lanes)));
    });
  }

  // Pairs each even row with the next, into panels with the strides of a Gemm's B.
  template <class Stored>
  static void across_rows(float* to, int64_t to_depth, int64_t to_panel, const Stored* from,
                          int64_t stride, int64_t count, int64_t depth) {
    const auto bits = [=](int64_t k, int64_t j, auto lanes) SEQEXT_LAMBDA {
      if (k == depth) return Words{};
      if constexpr (std::is_same_v<Stored, BFloat16>)
        return widen(load_as<Halves>(from + k * stride + j, lanes));
      return widen(BFloatPairs::rounded(read<float>(from + k * stride + j, lanes)));
    };
    for (int64_t k = 0; k < depth; k += 2)
      each_vector<float>(count, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
        store(to + k / 2 * to_depth + j / kLine<float> * to_panel,
              bits(k, j, lanes) | bits(k + 1, j, lanes) << 16);
      });
  }

  // Rows of bfloat16 are rows of words already, unless `spare` must pad or align them.
  static void pack_transposed(float* panels, const void* weights, int64_t count, int64_t depth,
                              Matrix<float> spare) {
    const int64_t words = divide_up(depth, 2);
    for (int64_t i = 0; i < count; i += kLine<float>) {
      const int64_t rows = min_of(count - i, kLine<float>);
      const Rows stored(const_cast<void*>(weights), Dtype::kBFloat16, i * depth, depth);
      BFloat16* const first = stored.row<BFloat16>(0);
      Matrix<float> from = spare;
      if (depth % 2 == 0 && reinterpret_cast<uintptr_t>(first) % sizeof(float) == 0) {
        from = {reinterpret_cast<float*>(first), words};
      } else {
        copy_pairs(spare, stored, rows, depth);
      }
      transpose_strip<float>(panels + i * words, kLine<float>, from.data, from.stride, rows, words,
                             FullMask{});
    }
  }
};
#endif

}  // namespace
}  // namespace seqext::cpu
