// What generated programs are made of. A pass takes the steps in chunks: first the stages that
// don't depend on the state, for a whole chunk; then the cycle, step by step; then the stages that
// the next state doesn't depend on, for the whole chunk.
#pragma once

// GCC 12 can give a strided store a null base address. These two passes then take its function to
// have no effect, and remove the call.
#if defined(__GNUC__) && !defined(__clang__)
#pragma GCC optimize("no-ipa-modref", "no-ipa-pure-const")
#endif

#include "cpu/simd/activations.h"
#include "cpu/simd/rows.h"
#include "program/abi.h"

namespace seqext::program {
namespace {

using namespace cpu;

// A row of values for each step of the chunk and each row of the block.
template <class T>
struct Sequence {
  T* data;
  int64_t step_stride, row_stride;

  SEQEXT_INLINE T* at(int64_t step, int64_t row) const {
    return data + step * step_stride + row * row_stride;
  }
  SEQEXT_INLINE Sequence from(int64_t step, int64_t column) const {
    return {at(step, 0) + column, step_stride, row_stride};
  }
};

// kRows is the number of rows if every block has that many, and otherwise 0.
template <class T, int kRows>
struct Chunk {
  Block& block;
  int64_t step_width, first_step, step_count;
  bool is_first;  // in the order of the pass

  SEQEXT_INLINE int64_t get_row_count() const { return kRows ? kRows : block.row_count; }

  template <class Element = T>
  SEQEXT_INLINE Sequence<Element> get_operand(int index) const {
    const Operand& x = block.operands[index];
    const Sequence<Element> all{static_cast<Element*>(x.data), x.step_stride, x.row_stride};
    return {all.at(first_step, block.first_row), x.step_stride, x.row_stride};
  }
  SEQEXT_INLINE Sequence<T> get_vector(int index) const {
    return {static_cast<T*>(block.operands[index].data), 0, 0};
  }
  SEQEXT_INLINE T* get_accumulator(int index) const {
    return get_vector(index).data + block.worker * block.operands[index].step_stride;
  }

  // `offset` is the sum of the strides of the earlier buffers of the same lifetime.
  SEQEXT_INLINE Sequence<T> get_step_buffer(int64_t offset, int64_t stride) const {
    return {static_cast<T*>(block.scratch) + offset * get_row_count(), 0, stride};
  }
  SEQEXT_INLINE Sequence<T> get_chunk_buffer(int64_t offset, int64_t stride) const {
    T* data = get_step_buffer(step_width + offset * (block.chunk_steps + 1), stride).data;
    return {data, stride * get_row_count(), stride};
  }
  SEQEXT_INLINE Sequence<T> get_saved_buffer(int64_t offset, int64_t stride) const {
    const int64_t start = offset * (block.step_count + 1) + first_step * stride;
    return {static_cast<T*>(block.saved) + start * get_row_count(), stride * get_row_count(),
            stride};
  }

  SEQEXT_INLINE void multiply(const Product<T>& product) const {
    if constexpr (std::is_same_v<T, float>) {
      block.products->float32.multiply(product);
    } else {
      block.products->float64.multiply(product);
    }
  }
};

template <class C, bool kIsBackward, int64_t kStepWidth, void (*kRunChunk)(const C&)>
void run_block(Block& block) {
  const int64_t count = divide_up(block.step_count, block.chunk_steps);
  for (int64_t i = 0; i < count; ++i) {
    const int64_t first = (kIsBackward ? count - 1 - i : i) * block.chunk_steps;
    kRunChunk({block, kStepWidth, first, min_of(block.chunk_steps, block.step_count - first), !i});
  }
}

template <class T>
SEQEXT_INLINE Vec<T> get_column_indices(int64_t first) {
  Vec<T> lanes;
  SEQEXT_UNROLL
  for (int i = 0; i < kLanes<T>; ++i) lanes[i] = i;
  return lanes + T(first);
}

// For a reduction: the lanes past the end of a row get `filling`.
template <class V>
SEQEXT_INLINE V fill_unused_lanes(V value, V, FullMask) {
  return value;
}
template <class V>
SEQEXT_INLINE V fill_unused_lanes(V value, V filling, TailMask lanes) {
  return get_column_indices<Element<V>>(0) < Element<V>(lanes.count) ? value : filling;
}

// In place of a mask: kCount whole vectors, whose activations overlap as a bundle.
template <int kCount>
struct BundleMask {};

template <int kCount>
SEQEXT_INLINE Bundle<Vec<float>, kCount> load_row(const float* from, BundleMask<kCount>) {
  Bundle<Vec<float>, kCount> bundle;
  SEQEXT_UNROLL
  for (int i = 0; i < kCount; ++i) bundle.parts[i] = load(from + i * kLanes<float>);
  return bundle;
}
template <class T, class Lanes>
SEQEXT_INLINE Vec<T> load_row(const T* from, Lanes lanes) {
  return load(from, lanes);
}

template <class V, int kCount>
SEQEXT_INLINE void store_row(float* to, const Bundle<V, kCount>& bundle, BundleMask<kCount>) {
  SEQEXT_UNROLL
  for (int i = 0; i < kCount; ++i) store(to + i * kLanes<float>, bundle.parts[i]);
}
template <class T, class Lanes>
SEQEXT_INLINE void store_row(T* to, Vec<T> value, Lanes lanes) {
  store(to, value, lanes);
}

// A term of a row's sum.
template <class V, int kCount>
SEQEXT_INLINE V get_sum_term(const Bundle<V, kCount>& bundle, BundleMask<kCount>) {
  V sum = bundle.parts[0];
  SEQEXT_UNROLL
  for (int i = 1; i < kCount; ++i) sum += bundle.parts[i];
  return sum;
}
template <class V, class Lanes>
SEQEXT_INLINE V get_sum_term(V value, Lanes lanes) {
  return fill_unused_lanes(value, V{}, lanes);
}

// As `each_vector`, in bundles of up to four vectors.
template <int64_t kWidth, class Body>
SEQEXT_INLINE void each_bundle(Body&& body) {
  constexpr int kVectors = kWidth / kLanes<float>, kTail = kWidth % kLanes<float>;
  constexpr int kBundled = kVectors / 4 * 4 * kLanes<float>;
  if constexpr (kBundled > 0)
    for (int64_t j = 0; j < kBundled; j += 4 * kLanes<float>) body(j, BundleMask<4>{});
  if constexpr (kVectors % 4 > 0) body(kBundled, BundleMask<kVectors % 4>{});
  if constexpr (kTail > 0) body(kWidth - kTail, TailMask{kTail});
}

// The columns of one panel of packed weights.
constexpr int kPanelVectors = kLine<float> / kLanes<float>;
using PanelRow = Bundle<Vec<float>, kPanelVectors>;

template <int64_t kWidth, class Body>
SEQEXT_INLINE void each_panel(Body&& body) {
  _Pragma("GCC unroll 2") for (int64_t j = 0; j < kWidth; j += kLine<float>)
      body(j, BundleMask<kPanelVectors>{});
}

// Adds to each sum the product of one row with the panel at `column` + its kGateColumns.
template <int64_t kDepth, int64_t... kGateColumns>
SEQEXT_INLINE void add_panel_products(PanelRow* sums, const float* row, const float* panels,
                                      int64_t column) {
  constexpr int64_t kOffsets[] = {kGateColumns * kDepth...};
  constexpr int kRun = kDepth % 4 ? 1 : 4;
  for (int64_t k = 0; k < kDepth; k += kRun) {
    const float* weights = opaque(panels + column * kDepth + k * kLine<float>);
    SEQEXT_UNROLL
    for (int i = 0; i < kRun; ++i) {
      SEQEXT_UNROLL
      for (size_t g = 0; g < sizeof...(kGateColumns); ++g)
        sums[g] = sums[g] + row[k + i] * load_row(weights + i * kLine<float> + kOffsets[g],
                                                  BundleMask<kPanelVectors>{});
    }
  }
}

// NaN if either is.
template <class V>
SEQEXT_INLINE V get_maximum(V a, V b) {
  return ((a > b) | (a != a)) ? a : b;
}

template <int kBlock = 1, class V>
SEQEXT_INLINE Element<V> get_lane_maximum(V v) {
  if constexpr (kBlock == kCountOf<V>) {
    return v[0];
  } else {
    return get_lane_maximum<2 * kBlock>(get_maximum(v, interleave<kBlock, true>(v, v)));
  }
}

// The stages below take steps [first, end) of the chunk.

// Integers are held as floats, which are exact up to 2^24 at least.
template <int64_t kWidth, class C, class From, class To>
void copy_steps(const C& c, int64_t first, int64_t end, Sequence<From> from, Sequence<To> to) {
  for (int64_t t = first; t < end; ++t)
    for (int64_t r = 0; r < c.get_row_count(); ++r) {
      const From* source = from.at(t, r);
      To* target = to.at(t, r);
      if constexpr (std::is_same_v<From, To>) {
        std::memcpy(target, source, kWidth * sizeof(To));
      } else {
        for (int64_t j = 0; j < kWidth; ++j) {
          if constexpr (std::is_integral_v<From> && sizeof(From) > 1)
            if (source[j] > 1 << 24 || source[j] < -(1 << 24)) c.block.status = kIntegerTooLarge;
          target[j] = To(source[j]);
        }
      }
    }
}

// `from` and `to` are scratch or saved, so that their rows are evenly spaced across the steps. A
// matrix that exceeds the cache is read in alternate directions, which reuses its end.
template <int64_t kDepth, int64_t kColumns, class C, class T>
SEQEXT_INLINE Product<T> describe_product(const C& c, int64_t first, int64_t end, Sequence<T> from,
                                          int matrix, Sequence<T> to) {
  return {.rows = (end - first) * c.get_row_count(),
          .columns = kColumns,
          .depth = kDepth,
          .a = from.at(first, 0),
          .a_row = from.row_stride,
          .a_depth = 1,
          .b = c.get_vector(matrix).data,
          .b_depth = kLine<T>,
          .b_panel = kDepth * kLine<T>,
          .c = to.at(first, 0),
          .c_row = to.row_stride,
          .accumulates = false,
          .backwards = bool(first & 1)};
}

// The residuals are the operand after the scales. The workspace follows `chunk_width`.
template <class C>
void multiply_by_integers(const C& c, const Product<float>& product, int bits, int scales,
                          int64_t chunk_width) {
  c.block.products->multiply_integers({product, c.get_vector(scales).data,
                                       c.get_vector(scales + 1).data, bits == 8, c.block.has_vnni,
                                       c.get_chunk_buffer(chunk_width, 0).data + kLine<float>});
}

// One row times a small matrix, where the general product's planning would take as long as its
// arithmetic. It writes whole vectors.
template <int64_t kDepth, int64_t kColumns, int kFirst = 0, class T>
SEQEXT_INLINE void multiply_row(const T* from, const T* panels, T* to) {
  constexpr int kLeft = divide_up(kColumns, kLanes<T>) - kFirst;
  if constexpr (kLeft > 0) {
    constexpr int kCount = divide_up(kLeft, divide_up(kLeft, kRegisters * 3 / 4));
    // Few vectors leave too few sums to hide the latency of a multiply-add.
    constexpr int kSplit = kCount <= 4 && kDepth % 2 == 0 ? 2 : 1;
    Vec<T> sums[kSplit][kCount] = {};
    _Pragma("GCC unroll 4") for (int64_t k = 0; k < kDepth; k += kSplit) {
      SEQEXT_UNROLL
      for (int s = 0; s < kSplit; ++s) {
        const Vec<T> value = splat(from[k + s]);
        SEQEXT_UNROLL
        for (int v = 0; v < kCount; ++v) {
          const int column = (kFirst + v) * kLanes<T>;
          const T* panel = panels + column / kLine<T> * kDepth * kLine<T>;
          sums[s][v] += value * load(panel + (k + s) * kLine<T> + column % kLine<T>);
        }
      }
    }
    SEQEXT_UNROLL
    for (int v = 0; v < kCount; ++v)
      store(to + (kFirst + v) * kLanes<T>,
            kSplit > 1 ? sums[0][v] + sums[kSplit - 1][v] : sums[0][v]);
    multiply_row<kDepth, kColumns, kFirst + kCount>(from, panels, to);
  }
}

// The first largest value, or the first NaN, as in torch.
template <int64_t kWidth, class C, class T>
void find_argmax(const C& c, int64_t first, int64_t end, Sequence<T> from, Sequence<T> to) {
  const Vec<T> lowest = splat(T(-__builtin_inf()));
  for (int64_t t = first; t < end; ++t)
    for (int64_t r = 0; r < c.get_row_count(); ++r) {
      const T* row = from.at(t, r);
      Vec<T> largest = lowest, negated_index = lowest;
      each_vector<T>(kWidth, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
        largest = get_maximum(largest, fill_unused_lanes(load(row + j, lanes), lowest, lanes));
      });
      largest = splat(get_lane_maximum(largest));
      each_vector<T>(kWidth, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
        const Vec<T> x = load(row + j, lanes);
        const Vec<T> candidate = ((x == largest) | (x != x)) ? -get_column_indices<T>(j) : lowest;
        negated_index = at_least(negated_index, fill_unused_lanes(candidate, lowest, lanes));
      });
      *to.at(t, r) = 0 - lane_max(negated_index);
    }
}

// An index out of range gives NaN, and a status.
template <int64_t kTableRows, int64_t kWidth, class C, class T>
void look_up_rows(const C& c, int64_t first, int64_t end, Sequence<T> indices, int table,
                  Sequence<T> to) {
  const T* rows = c.get_vector(table).data;
  for (int64_t t = first; t < end; ++t)
    for (int64_t r = 0; r < c.get_row_count(); ++r) {
      if (const T index = *indices.at(t, r); index >= 0 && index < kTableRows) {
        std::memcpy(to.at(t, r), rows + int64_t(index) * kWidth, kWidth * sizeof(T));
      } else {
        for (int64_t j = 0; j < kWidth; ++j) to.at(t, r)[j] = T(__builtin_nan(""));
        c.block.status = kIndexOutOfRange;
      }
    }
}

// The stages below add a whole chunk's part to a gradient.

template <int64_t kOutputs, int64_t kInputs, class C, class T>
void add_matrix_grad(const C& c, int total, Sequence<T> grad, Sequence<T> input) {
  c.multiply({kOutputs, kInputs, c.step_count * c.get_row_count(), grad.data, 1, grad.row_stride,
              input.data, input.row_stride, kLine<T>, c.get_accumulator(total), kInputs, true,
              false});
}

template <int64_t kWidth, class C, class T>
void add_vector_grad(const C& c, int total, Sequence<T> grad) {
  add_column_sums(c.get_accumulator(total), Matrix<T>{grad.data, grad.row_stride},
                  c.step_count * c.get_row_count(), kWidth);
}

template <int64_t kWidth, class C, class T>
void add_row_grad(const C& c, int total, Sequence<T> grad) {
  const Sequence<T> rows = c.get_operand(total);
  for (int64_t t = 0; t < c.step_count; ++t)
    add_rows(Matrix<T>{rows.data, rows.row_stride}, Matrix<T>{grad.at(t, 0), grad.row_stride},
             c.get_row_count(), kWidth);
}

// Forward has checked the indices.
template <int64_t kWidth, int64_t, class C, class T>
void add_table_grad(const C& c, int total, Sequence<T> grad, Sequence<T> indices) {
  for (int64_t t = 0; t < c.step_count; ++t)
    for (int64_t r = 0; r < c.get_row_count(); ++r) {
      T* row = c.get_accumulator(total) + int64_t(*indices.at(t, r)) * kWidth;
      add_rows(Matrix<T>{row}, Matrix<T>{grad.at(t, r)}, 1, kWidth);
    }
}

}  // namespace
}  // namespace seqext::program
