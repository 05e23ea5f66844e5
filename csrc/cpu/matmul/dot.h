// The product with weights in torch's own layout, for when packing them would not pay: each result
// is a dot product along the lanes, summed across them at the end.
#pragma once

#include "cpu/simd/rows.h"

namespace seqext::cpu {
namespace {

// out = bias + in Wᵀ. `out` and `bias` are padded scratch, and the padding of `in` is not read.
template <class T, class Stored>
class Dots {
 public:
  static constexpr int kColumns = min_of(4, kLanes<T>), kMaxRows = kRegisters * 3 / 16;

  Matrix<T> out, in;
  const Stored* weights;
  const T* bias;
  int64_t rows, columns, depth;
  bool backwards;

  void multiply() const {
    // Rows go in blocks that stay in the second-level cache while the weights pass.
    const int64_t most = round_up(divide_up(kBlockBytes, depth * sizeof(T)), kMaxRows);
    for (int64_t row = 0; row < rows; row += most) block(row, min_of(most, rows - row));
  }

 private:
  static constexpr int64_t kBlockBytes = 192 << 10;

  template <int kRows = kMaxRows>
  void block(int64_t first, int64_t count) const {
    const int64_t tiles = divide_up(count, kMaxRows);
    if constexpr (kRows > 1)
      if (count <= tiles * (kRows - 1)) return block<kRows - 1>(first, count);
    const int64_t tall = count - tiles * (kRows - 1), groups = divide_up(columns, kColumns);
    const Dots self = *this;  // a copy, which stores through `out` can't alias
    const auto column_of_tiles = [&](auto apart, int64_t column, int64_t gap) SEQEXT_LAMBDA {
      int64_t row = first;
      for (int64_t i = 0; i < tall; ++i, row += kRows)
        self.tile<kRows, decltype(apart)::value>(row, column, gap);
      if constexpr (kRows > 1)
        for (int64_t i = tall; i < tiles; ++i, row += kRows - 1)
          self.tile<kRows - 1, decltype(apart)::value>(row, column, gap);
    };
    // A tile of far-apart columns makes each of its streams sequential, which the prefetcher serves
    // 1.6 times as fast as neighbouring rows of W. Its results take more stores, which matters once
    // there are many for each weight.
    if (count * 48 <= depth + 96) {
      for (int64_t i = 0; i < groups; ++i) column_of_tiles(std::true_type{}, i, groups);
    } else {
      for (int64_t i = 0; i < groups; ++i)
        column_of_tiles(std::false_type{}, (backwards ? groups - 1 - i : i) * kColumns, 1);
    }
  }

  template <int kRows, bool kApart>
  SEQEXT_INLINE void tile(int64_t row, int64_t column, int64_t gap) const {
    const Stored* w[kColumns];
    SEQEXT_UNROLL
    for (int c = 0; c < kColumns; ++c)
      w[c] = weights + min_of(column + c * gap, columns - 1) * depth;
    Vec<T> sums[kRows][kColumns] = {};
    each_vector<T>(depth, [&](int64_t k, auto lanes) SEQEXT_LAMBDA {
      Vec<T> held[kColumns];
      SEQEXT_UNROLL
      for (int c = 0; c < kColumns; ++c) held[c] = read<T>(w[c] + k, lanes);
      SEQEXT_UNROLL
      for (int r = 0; r < kRows; ++r) {
        const Vec<T> a = in_register(load(in[row + r] + k, lanes));
        SEQEXT_UNROLL
        for (int c = 0; c < kColumns; ++c) sums[r][c] += a * held[c];
      }
    });
    SEQEXT_UNROLL
    for (int r = 0; r < kRows; ++r) {
      const Vec<T> totals = lane_sums<kColumns>(sums[r]);
      T* const to = out[row + r] + column;
      if constexpr (kApart) {
        SEQEXT_UNROLL
        for (int c = 0; c < kColumns; ++c) to[c * gap] = totals[c] + bias[column + c * gap];
      } else {
        using Few = Vec<T, kColumns>;
        store(to, load_as<Few>(&totals) + load_as<Few>(bias + column));
      }
    }
  }
};

}  // namespace
}  // namespace seqext::cpu
