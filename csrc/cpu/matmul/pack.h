// Copies weights into the panels that gemm.h reads.
#pragma once

#include "cpu/simd/rows.h"

namespace seqext::cpu {
namespace {

// to[j][i] = from[i][j], for at most one vector's worth of rows i. Lanes past `rows` are zero.
template <class T, class From, class To, class Lanes>
SEQEXT_INLINE void transpose_strip(To* to, int64_t to_stride, const From* from, int64_t from_stride,
                                   int64_t rows, int64_t columns, Lanes written) {
  each_vector<T>(columns, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
    Vec<T> square[kLanes<T>];
    SEQEXT_UNROLL
    for (int i = 0; i < kLanes<T>; ++i)
      square[i] = i < rows ? read<T>(from + i * from_stride + j, lanes) : Vec<T>{};
    transpose<kLanes<T>>(square);
    SEQEXT_UNROLL
    for (int i = 0; i < kLanes<T>; ++i)
      if (std::is_same_v<decltype(lanes), FullMask> || j + i < columns)
        write(to + (j + i) * to_stride, square[i], written);
  });
}

// For `in Wᵀ`: each panel holds kLine rows of W, transposed. W has `count` rows of `depth`.
template <class T, class Stored>
void pack_transposed(T* panels, int64_t panel_stride, const Stored* weights, int64_t stride,
                     int64_t count, int64_t depth) {
  for (int64_t i = 0; i < round_up(count, kLine<T>); i += kLanes<T>) {
    T* to = panels + i / kLine<T> * panel_stride + i % kLine<T>;
    transpose_strip<T>(to, kLine<T>, weights + min_of(i, count) * stride, stride, count - i, depth,
                       FullMask{});
  }
}

// For `in W`: each panel holds kLine of the `count` columns of W, which has `depth` rows.
template <class T, class Stored>
void pack_columns(T* panels, int64_t panel_stride, const Stored* weights, int64_t stride,
                  int64_t count, int64_t depth) {
  // A few rows at a time, so that each panel is written in runs of whole lines.
  constexpr int64_t kRun = 8;
  for (int64_t first = 0; first < depth; first += kRun)
    each_vector<T>(count, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
      T* panel = panels + j / kLine<T> * panel_stride + j % kLine<T>;
      for (int64_t k = first; k < min_of(first + kRun, depth); ++k)
        store(panel + k * kLine<T>, read<T>(weights + k * stride + j, lanes));
    });
}

}  // namespace
}  // namespace seqext::cpu
