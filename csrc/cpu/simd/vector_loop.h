// Covers a block of rows with vectors, for the elementwise loops.
#pragma once

#include "cpu/simd/bundle.h"
#include "cpu/simd/rows.h"

namespace seqext::cpu {
namespace {

// An index is where a vector lies in each matrix of a block. `get` and `put` may touch the padding
// of scratch; with `lanes` as a last argument they touch only the block's own columns.

// A vector of one row.
template <class T, class Lanes>
struct VectorIndex {
  using Value = Vec<T>;
  int64_t row, column;
  Lanes lanes;

  template <class L = FullMask>
  SEQEXT_INLINE Vec<T> get(Matrix<T> m, int64_t offset = 0, L only = {}) const {
    return load(m[row] + column + offset, only);
  }
  template <class L = FullMask>
  SEQEXT_INLINE void put(Vec<T> value, Matrix<T> m, int64_t offset = 0, L only = {}) const {
    store(m[row] + column + offset, value, only);
  }
};

// One piece from each of several rows, so that 20 hidden units cost 1.25 vectors a row and not 2.
template <class T>
struct MultiRowIndex {
  using Value = Vec<T>;
  int64_t row, column;
  TailMask lanes;

  template <class L = FullMask>
  SEQEXT_INLINE Vec<T> get(Matrix<T> m, int64_t offset = 0, L only = {}) const {
    return load_pieces(m[row] + column + offset, m.stride, only);
  }
  template <class L = FullMask>
  SEQEXT_INLINE void put(Vec<T> value, Matrix<T> m, int64_t offset = 0, L only = {}) const {
    store_pieces(m[row] + column + offset, m.stride, value, only);
  }
};

// kCount indices, each kRowStep rows and kColumnStep columns after the last.
template <class T, int kCount, int kRowStep, int kColumnStep>
struct BundleIndex : VectorIndex<T, FullMask> {
  using Index = VectorIndex<T, FullMask>;
  using Value = Bundle<Vec<T>, kCount>;

  template <class L = FullMask>
  SEQEXT_INLINE Value get(Matrix<T> m, int64_t offset = 0, L only = {}) const {
    Value value;
    SEQEXT_UNROLL
    for (int i = 0; i < kCount; ++i)
      value.parts[i] = Index::get(m, offset + i * (kRowStep * m.stride + kColumnStep), only);
    return value;
  }
  template <class L = FullMask>
  SEQEXT_INLINE void put(const Value& value, Matrix<T> m, int64_t offset = 0, L only = {}) const {
    SEQEXT_UNROLL
    for (int i = 0; i < kCount; ++i)
      Index::put(value.parts[i], m, offset + i * (kRowStep * m.stride + kColumnStep), only);
  }
};

// Calls body(index) so as to cover a block once, with bundles of kCount vectors where they fit.
template <class T, int kCount = 1, class Body>
SEQEXT_INLINE void each_vector_index(int64_t rows, int64_t columns, Body&& body) {
  constexpr int kWidth = kLanes<T>;
  using Full = VectorIndex<T, FullMask>;
  const int64_t tail = columns % kWidth, whole = columns - tail;
  int64_t first_row = 0, first_column = 0;
  if constexpr (kCount > 1) {
    first_column = whole - whole % (kCount * kWidth), first_row = rows - rows % kCount;
    for (int64_t r = 0; first_column && r < rows; ++r)
      for (int64_t j = 0; j < first_column; j += kCount * kWidth)
        body(BundleIndex<T, kCount, 0, kWidth>{{opaque(r), opaque(j), {}}});
    for (int64_t r = 0; first_column < whole && r < first_row; r += kCount)
      for (int64_t j = first_column; j < whole; j += kWidth)
        body(BundleIndex<T, kCount, 1, 0>{{opaque(r), opaque(j), {}}});
  }
  for (int64_t r = first_row; first_column < whole && r < rows; ++r)
    for (int64_t j = first_column; j < whole; j += kWidth) body(Full{opaque(r), opaque(j), {}});
  if (!tail) return;
  int64_t stacked = 0;
  if constexpr (kPieces > 1 && sizeof(T) == 4) {
    if (2 * tail <= kWidth) stacked = rows - rows % kPieces;
    for (int64_t j = whole; j < columns; j += kPiece<T>)
      for (int64_t r = 0; r < stacked; r += kPieces)
        body(MultiRowIndex<T>{opaque(r), opaque(j), {int(min_of(columns - j, kPiece<T>))}});
  }
  for (int64_t r = stacked; r < rows; ++r)
    body(VectorIndex<T, TailMask>{opaque(r), whole, {int(tail)}});
}

}  // namespace
}  // namespace seqext::cpu
