// The product with weights in torch's own layout, for a few rows or more. A vector holds a piece of
// each of kPieces rows, and a piece of W is repeated across it. Only the lanes of a piece are then
// left to sum, where dot.h sums a whole vector for each result.
#pragma once

#include "cpu/simd/rows.h"

namespace seqext::cpu {
namespace {

// out = bias + in Wᵀ, for at least kPieces rows. `out` and `bias` are padded scratch.
template <class T>
class MultiRowDots {
  static constexpr int kColumns = kRegisters / 4, kMaxStacks = 3;

 public:
  Matrix<T> out;
  Matrix<T> stacks;  // `in`, as `stack` leaves it
  const T *weights, *bias;
  int64_t rows, columns, depth;
  bool backwards;

  // Makes a row of `stacks` from each kPieces rows of `in`.
  static void stack(Matrix<T> stacks, Matrix<T> in, int64_t rows, int64_t depth) {
    for (int64_t s = 0; s * kPieces < rows; ++s)
      each_piece(depth, [&](int64_t k, auto lanes) SEQEXT_LAMBDA {
        store(stacks[s] + k * kPieces, load_pieces(in[first_row(s, rows)] + k, in.stride, lanes));
      });
  }

  void multiply() const {
    const int64_t count = divide_up(rows, kPieces), tiles = divide_up(count, kMaxStacks);
    const int64_t groups = divide_up(columns, kColumns);
    for (int64_t i = 0; i < groups; ++i) {
      const int64_t column = (backwards ? groups - 1 - i : i) * kColumns;
      // Cuts 4 stacks as 2 + 2, since a tile of one has too few sums.
      for (int64_t s = 0, left = tiles; left; --left) {
        const int64_t rest = count - s;
        const int height = rest > 2 * left ? 3 : rest > left ? 2 : 1;
        height == 3 ? tile<3>(s, column) : height == 2 ? tile<2>(s, column) : tile<1>(s, column);
        s += height;
      }
    }
  }

 private:
  // The last stack overlaps the one before it, rather than pass the end.
  static int64_t first_row(int64_t stack, int64_t rows) {
    return min_of(stack * kPieces, rows - kPieces);
  }

  template <class Body>
  static SEQEXT_INLINE void each_piece(int64_t count, Body body) {
    int64_t k = 0;
    for (; k + kPiece<T> <= count; k += kPiece<T>) body(k, FullMask{});
    if (k < count) body(k, TailMask{int(count - k)});
  }

  template <int kStacks>
  __attribute__((noinline)) void tile(int64_t first, int64_t column) const {
    const T* w[kColumns];
    SEQEXT_UNROLL
    for (int c = 0; c < kColumns; ++c) w[c] = weights + min_of(column + c, columns - 1) * depth;
    // The rows of W are too short for the hardware's prefetcher, so each tile loads the next one's.
    const uintptr_t next =
        reinterpret_cast<uintptr_t>(w[0]) + (backwards ? -1 : 1) * kColumns * depth * sizeof(T);
    const Matrix<T> in = stacks.from(first);
    Vec<T> sums[kStacks][kColumns] = {};
    each_piece(depth, [&](int64_t k, auto lanes) SEQEXT_LAMBDA {
      SEQEXT_UNROLL
      for (int line = 0; line < kColumns * 16; line += 64)
        __builtin_prefetch(reinterpret_cast<void*>(next + k * kColumns * sizeof(T) + line));
      Vec<T> held[kStacks];
      SEQEXT_UNROLL
      for (int s = 0; s < kStacks; ++s) held[s] = load(in[s] + k * kPieces);
      SEQEXT_UNROLL
      for (int c = 0; c < kColumns; ++c) {
        const Vec<T> passing = repeat_piece(w[c] + k, lanes);
        SEQEXT_UNROLL
        for (int s = 0; s < kStacks; ++s) sums[s][c] += held[s] * passing;
      }
    });
    const Matrix<T> to = out.from(0, column);
    const T* const start = bias + column;
    SEQEXT_UNROLL
    for (int s = 0; s < kStacks; ++s) {
      T* const row = to[first_row(first + s, rows)];
      SEQEXT_UNROLL
      for (int c = 0; c < kColumns; c += kPiece<T>) {
        const Vec<T> totals = lane_sums<kPiece<T>, kPiece<T>>(sums[s] + c);
        store_pieces(row + c, to.stride, totals + repeat_piece(start + c, FullMask{}), FullMask{});
      }
    }
  }
};

}  // namespace
}  // namespace seqext::cpu
