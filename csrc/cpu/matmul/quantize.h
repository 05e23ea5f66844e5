// Rounds the operands of integer products to int16. A word is two values that are neighbours in
// depth, and each run of values along the depth has a scale that restores it.
//
// No sum can overflow: each run is scaled to an L2 norm of at most 46,340 after rounding, so by
// Cauchy-Schwarz every partial sum is below 2^31.
//
// A run's small values lose bits beside its large ones, so the operands are equalised first: at
// each depth, one is divided by its own size there, and the other multiplied by it. What is then
// small in a run also counts for little in the result's L2 norm. quantized.h handles the rows for
// which that is not enough.
//
// Arrays of scales and factors have room for whole vectors.
#pragma once

#include <algorithm>

#include "cpu/simd/rows.h"

namespace seqext::cpu {
namespace {

using Floats = Vec<float>;
constexpr float kMinPeak = 0x1p-111f;  // its scale is the least normal number
constexpr float kMaxNorm = 46000;      // of a run after scaling
constexpr int kRun = 8;  // rows that share one load and store of their columns' totals

// Row-major values of any storage type.
template <class Stored>
struct Block {
  const Stored* data;
  int64_t stride, rows, columns;

  template <class Lanes>
  SEQEXT_INLINE Floats at(int64_t r, int64_t j, Lanes lanes) const {
    return read<float>(data + r * stride + j, lanes);
  }
  // For a later pass's first touch, which would otherwise wait for memory. It may lie past the end.
  SEQEXT_INLINE void prefetch(int64_t r, int64_t j) const {
    const uintptr_t place = reinterpret_cast<uintptr_t>(data) + (r * stride + j) * sizeof(Stored);
    __builtin_prefetch(reinterpret_cast<const void*>(place), 0, 2);
  }
  // Calls body(first row, rows, column, lanes), with a constant count wherever it can.
  template <class Body>
  SEQEXT_INLINE void each_run(Body body) const {
    int64_t r = 0;
    for (; r + kRun <= rows; r += kRun)
      each_vector<float>(columns,
                         [&](int64_t j, auto lanes) SEQEXT_LAMBDA { body(r, kRun, j, lanes); });
    if (const int left = int(rows - r))
      each_vector<float>(columns,
                         [&](int64_t j, auto lanes) SEQEXT_LAMBDA { body(r, left, j, lanes); });
  }
  Block part(int64_t first, int64_t max_rows) const {
    return {data + first * stride, stride, min_of(max_rows, rows - first), columns};
  }
};

inline Block<float> block_of(Matrix<float> matrix, int64_t rows, int64_t columns) {
  return {matrix.data, matrix.stride, rows, columns};
}

SEQEXT_INLINE Floats square_root(Floats v) {
#if defined(SEQEXT_AVX512)
  return _mm512_maskz_sqrt_ps(-1, v);
#elif defined(SEQEXT_AVX2)
  return _mm256_sqrt_ps(v);
#else
  for (int i = 0; i < kLanes<float>; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
#endif
}

// The sizes of several runs, one in each lane. A NaN in a run makes its `squares` NaN.
struct Extents {
  Floats peak, squares;  // the second is of the values over the peak

  // Beyond these, a plain sum of squares may overflow or vanish.
  static bool is_moderate(float peak) { return peak > 0x1p-40f && peak < 0x1p40f; }

  // What takes each run to the range of int16. Rounding adds at most half of sqrt(depth) to the
  // norm, and the rest of the way to 46,340 is room for float32's error.
  Floats multiplier(int64_t depth) const {
    const float longest = kMaxNorm - 0.5f * __builtin_sqrtf(float(depth));
    return at_most(longest / square_root(squares), splat(32766.f)) / peak;
  }
};

// Adding 1.5 * 2^23 rounds, and leaves the integer in the low half.
SEQEXT_INLINE Words rounded(Floats value, Floats multiplier, float offset = 0) {
  return (Words)(value * multiplier + (0x1.8p23f + offset));
}

// Of up to a vector's worth of rows, with each column times its factor.
template <class Stored>
SEQEXT_INLINE Extents row_extents(const Block<Stored> from, const float* factors) {
  float peaks[kLanes<float>], sums[kLanes<float>];
  store(peaks, splat(1.f)), store(sums, splat(1.f));
  for (int64_t r = 0; r < from.rows; ++r) {
    const auto value = [&](int64_t k, auto lanes) SEQEXT_LAMBDA {
      return from.at(r, k, lanes) * load(factors + k, lanes);
    };
    Floats largest = splat(kMinPeak), squares{};
    each_vector<float>(from.columns, [&](int64_t k, auto lanes) SEQEXT_LAMBDA {
      const Floats v = value(k, lanes);
      largest = at_least(largest, magnitude(v)), squares += v * v;
    });
    const float peak = peaks[r] = lane_max(largest);
    if (Extents::is_moderate(peak)) {
      sums[r] = lane_sum(squares) / (peak * peak);
      continue;
    }
    squares = Floats{};
    each_vector<float>(from.columns, [&](int64_t k, auto lanes) SEQEXT_LAMBDA {
      const Floats unit = value(k, lanes) / peak;
      squares += unit * unit;
    });
    sums[r] = lane_sum(squares);
  }
  return {load(peaks), load(sums)};
}

// Each row is a run, and its columns are first multiplied by `factors`. A row that is not finite
// gets a scale of NaN. `peaks`, unless it is null, gets each row's largest magnitude.
template <class Stored>
void quantize_operand_rows(Matrix<float> words, float* scales, const Block<Stored> all,
                           const float* factors, float* peaks = nullptr) {
  for (int64_t first = 0; first < all.rows; first += kLanes<float>) {
    const Block<Stored> from = all.part(first, kLanes<float>);
    const Extents extents = row_extents(from, factors);
    float multipliers[kLanes<float>];
    store(multipliers, extents.multiplier(from.columns));
    store(scales + first, 1 / load(multipliers));
    if (peaks) store(peaks + first, extents.peak);
    for (int64_t r = 0; r < from.rows; ++r) {
      auto* to = reinterpret_cast<int16_t*>(words[first + r]);
      const Floats multiplier = splat(multipliers[r]);
      each_vector<float>(from.columns, [&](int64_t k, auto lanes) SEQEXT_LAMBDA {
        from.prefetch(r + kLanes<float>, k);
        const Floats value = from.at(r, k, lanes) * load(factors + k, lanes);
        store(to + k, __builtin_convertvector(rounded(value, multiplier), Halves));
      });
    }
  }
}

// Each column is a run, and its rows are first multiplied by `factors`. The words get the strides
// of a Gemm's B. `spare` has room for a row.
template <class Stored>
void quantize_columns(float* words, int64_t word_depth, int64_t word_panel, float* scales,
                      const Block<Stored> from, const float* factors, float* spare) {
  const auto value = [&](int64_t k, int64_t j, auto lanes)
                         SEQEXT_LAMBDA { return from.at(k, j, lanes) * factors[k]; };
  float *const peaks = scales, *const sums = spare, *const multipliers = spare;
  for (int64_t j = 0; j < from.columns; j += kLanes<float>)
    store(peaks + j, splat(kMinPeak)), store(sums + j, Floats{});
  from.each_run([&](int64_t k, int count, int64_t j, auto lanes) SEQEXT_LAMBDA {
    Floats peak = load(peaks + j), squares = load(sums + j);
    for (int i = 0; i < count; ++i) {
      const Floats v = value(k + i, j, lanes);
      peak = at_least(peak, magnitude(v)), squares += v * v;
    }
    store(peaks + j, peak), store(sums + j, squares);
  });
  each_vector<float>(from.columns, [&](int64_t j, auto lanes) {
    Extents extents{load(peaks + j), load(sums + j)};
    extents.squares /= extents.peak * extents.peak;
    if (!std::all_of(peaks + j, peaks + min_of(j + kLanes<float>, from.columns),
                     Extents::is_moderate)) {
      extents.squares = Floats{};
      for (int64_t k = 0; k < from.rows; ++k) {
        const Floats unit = value(k, j, lanes) / extents.peak;
        extents.squares += unit * unit;
      }
    }
    store(multipliers + j, extents.multiplier(from.rows));
    store(scales + j, 1 / load(multipliers + j));
  });
  from.each_run([&](int64_t k, int count, int64_t j, auto lanes) SEQEXT_LAMBDA {
    float* to = words + k / 2 * word_depth + j / kLine<float> * word_panel + j % kLine<float>;
    const Floats multiplier = load(multipliers + j);
    for (int i = 0; i < count; i += 2, to += word_depth) {
      const Words high = i + 1 < count ? rounded(value(k + i + 1, j, lanes), multiplier) : Words{};
      store(to, (rounded(value(k + i, j, lanes), multiplier) & 0xffff) | high << 16);
    }
  });
}

// The median of a few of `count` sizes, evenly spaced.
template <class Size>
float typical(int64_t count, Size size) {
  constexpr int kSample = 9;
  float sample[kSample];
  for (int i = 0; i < kSample; ++i) sample[i] = size((2 * i + 1) * count / (2 * kSample));
  std::nth_element(sample, sample + kSample / 2, sample + kSample);
  return sample[kSample / 2];
}

// The equalising factors are norms across the depth. So that one large value or run doesn't decide
// them, runs with more than the typical peak count as if they had that one.

// For runs that are rows: each column's norm, over the largest. each_part(body) calls body(block)
// for the rows of `all` that matter.
template <class Stored, class EachPart>
void column_factors(float* factors, const Block<Stored> all, EachPart each_part) {
  const auto peak_of = [](const Block<Stored>& from, int64_t r) SEQEXT_LAMBDA {
    Floats peaks = splat(0x1p-70f);
    each_vector<float>(from.columns, [&](int64_t k, auto lanes) SEQEXT_LAMBDA {
      peaks = at_least(peaks, magnitude(from.at(r, k, lanes)));
    });
    return lane_max(peaks);
  };
  const float usual = typical(all.rows, [&](int64_t r) { return peak_of(all, r); });
  zero_rows(Matrix<float>{factors}, 1, all.columns);
  each_part([&](const Block<Stored> part) {
    for (int64_t first = 0; first < part.rows; first += kRun) {
      const Block<Stored> from = part.part(first, kRun);
      float units[kRun];  // large, so that the squares of small columns don't vanish
      for (int r = 0; r < from.rows; ++r) units[r] = 0x1p48f / std::max(peak_of(from, r), usual);
      each_vector<float>(from.columns, [&](int64_t k, auto lanes) SEQEXT_LAMBDA {
        Floats squares{};
        for (int r = 0; r < from.rows; ++r) {
          from.prefetch(r + kRun, k);
          const Floats v = from.at(r, k, lanes) * units[r];
          squares += v * v;
        }
        store(factors + k, load(factors + k) + squares);
      });
    }
  });
  Floats largest = splat(1.f);
  for (int64_t k = 0; k < all.columns; k += kLanes<float>)
    largest = at_least(largest, load(factors + k));
  const float norm = __builtin_sqrtf(lane_max(largest));
  for (int64_t k = 0; k < all.columns; k += kLanes<float>)
    store(factors + k, at_least(square_root(load(factors + k)) / norm, splat(0x1p-100f)));
}

// For runs that are columns: each row's norm. `spare` has room for a row.
template <class Stored>
void row_factors(float* factors, const Block<Stored> from, float* spare) {
  zero_rows(Matrix<float>{spare}, 1, from.columns);
  from.each_run([&](int64_t r, int count, int64_t j, auto lanes) SEQEXT_LAMBDA {
    Floats peak = load(spare + j);
    for (int i = 0; i < count; ++i) peak = at_least(peak, magnitude(from.at(r + i, j, lanes)));
    store(spare + j, peak);
  });
  const Floats usual = splat(typical(from.columns, [=](int64_t j) { return spare[j]; }));
  for (int64_t j = 0; j < from.columns; j += kLanes<float>) {
    const Floats peak = load(spare + j);
    store(spare + j,
          usual[0] > 0 ? at_least(usual / at_least(peak, usual), splat(0x1p-40f)) : splat(1.f));
  }
  for (int64_t first = 0; first < from.rows; first += kLanes<float>) {
    const Block<Stored> part = from.part(first, kLanes<float>);
    const Extents extents = row_extents(part, spare);
    store(factors + first, extents.peak * square_root(at_least(extents.squares, splat(1.f))));
  }
}

inline void invert(float* to, const float* from, int64_t count) {
  each_vector<float>(count, [=](int64_t k, auto lanes)
                                SEQEXT_LAMBDA { store(to + k, 1 / load(from + k, lanes), lanes); });
}

}  // namespace
}  // namespace seqext::cpu
