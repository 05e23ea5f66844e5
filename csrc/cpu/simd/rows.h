// Moves blocks of rows between the caller's tensors and the kernels' scratch matrices.
#pragma once

#include "cpu/simd/storage.h"

namespace seqext::cpu {
namespace {

// Elements in a cache line, which is also the width of a panel of packed weights.
template <class T>
constexpr int kLine = 64 / sizeof(T);

constexpr int64_t round_up(int64_t a, int64_t b) { return divide_up(a, b) * b; }
constexpr int64_t min_of(int64_t a, int64_t b) { return a < b ? a : b; }

struct Span {
  int64_t first = 0, count = 0;
  int64_t end() const { return first + count; }
};

// Part `index` of `total` items cut in `parts`, at multiples of `alignment`.
inline Span partition_range(int64_t total, int parts, int index, int64_t alignment) {
  if (parts == 1) return {0, total};
  const int64_t grains = divide_up(total, alignment);
  const int64_t first = min_of(total, divide_up(grains * index, parts) * alignment);
  return {first, min_of(total, divide_up(grains * (index + 1), parts) * alignment) - first};
}

// Calls body(part) for the parts of `span` that lie between multiples of `period`, or for all of it
// if `period` is 0.
template <class Body>
SEQEXT_INLINE void split_span(Span span, int64_t period, Body body) {
  for (int64_t first = span.first, end; first < span.end(); first = end) {
    end = period ? min_of(span.end(), (first / period + 1) * period) : span.end();
    body(Span{first, end - first});
  }
}

// Row-major values of the arithmetic type. The rows of scratch matrices are padded to whole cache
// lines; what lies in the padding is arbitrary and never reaches a result.
template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t stride = 0;

  T* operator[](int64_t row) const { return data + row * stride; }
  Matrix from(int64_t row, int64_t column = 0) const { return {(*this)[row] + column, stride}; }
  explicit operator bool() const { return data; }
};

// Consecutive ranks of a tensor, from some feature on.
struct Rows {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int64_t start = 0, stride = 0, column = 1;  // in elements
  const int64_t* order = nullptr;

  Rows() = default;
  Rows(void* dense, Dtype type, int64_t first, int64_t row_stride)
      : data(dense), dtype(type), start(first), stride(row_stride) {}
  Rows(const View& view, Dtype type, const Batch& batch, int64_t first, int64_t rank,
       int64_t feature)
      : data(view.data),
        dtype(type),
        start(first + feature * view.column + (batch.order ? 0 : rank * view.row)),
        stride(view.row),
        column(view.column),
        order(batch.order ? batch.order + rank : nullptr) {}

  template <class Stored>
  Stored* row(int64_t index) const {
    return static_cast<Stored*>(data) + start + (order ? order[index] : index) * stride;
  }

  // The same memory as a matrix with no padding, or an absent one if it needs converting.
  template <class T>
  Matrix<T> in_place() const {
    return dtype == kDtypeOf<T> && column == 1 && !order ? Matrix<T>{row<T>(0), stride}
                                                         : Matrix<T>{};
  }
};

constexpr int64_t kMaxPrefetched = 20 << 10;

// Starts loading short runs of memory that the hardware would notice too late. Long runs need no
// help, and would only push other lines out of the cache. kToWrite also takes the lines from any
// other core that has them, which a store would otherwise wait for.
template <bool kToWrite = false>
void prefetch(const void* first, int64_t bytes, int64_t runs = 1, int64_t gap = 0) {
  if (bytes == gap) bytes *= runs, runs = 1;
  if (bytes * runs > kMaxPrefetched) return;
  for (int64_t run = 0; run < runs; ++run) {
    const uintptr_t start = reinterpret_cast<uintptr_t>(first) + run * gap;
    for (uintptr_t line = start & ~uintptr_t{63}; line < start + bytes; line += 64) {
      __builtin_prefetch(reinterpret_cast<const void*>(line), kToWrite);
      asm volatile("");  // GCC deletes a loop that only prefetches
    }
  }
}

template <bool kToWrite = false, class T>
void prefetch(Matrix<T> from, int64_t rows, int64_t columns) {
  if (from) prefetch<kToWrite>(from.data, columns * sizeof(T), rows, from.stride * sizeof(T));
}

template <bool kToWrite = false>
void prefetch(const Rows& from, int64_t rows, int64_t columns) {
  if (!from.data || from.column != 1) return;
  const int64_t size = size_of(from.dtype);
  const char* const first = static_cast<const char*>(from.data) + from.start * size;
  if (!from.order) return prefetch<kToWrite>(first, columns * size, rows, from.stride * size);
  if (columns * size <= 256)
    for (int64_t r = 0; r < rows; ++r)
      prefetch<kToWrite>(first + from.order[r] * from.stride * size, columns * size);
}

// Calls body(row, index, lanes) for each vector of a block.
template <class T, class Body>
SEQEXT_INLINE void each_in_block(int64_t rows, int64_t columns, Body&& body) {
  for (int64_t r = 0; r < rows; ++r)
    each_vector<T>(columns, [&](int64_t j, auto lanes) SEQEXT_LAMBDA { body(r, j, lanes); });
}

// Makes a block one long row if neither side has gaps, since a short row takes longer to start than
// to copy.
SEQEXT_INLINE void merge_rows(int64_t& rows, int64_t& columns, int64_t stride,
                              int64_t other_stride) {
  if (stride == columns && other_stride == columns) columns *= rows, rows = 1;
}

template <class Stored, bool kAdd, class T>
void read_stored(Matrix<T> to, const Rows from, int64_t rows, int64_t columns) {
  if (from.column == 1 && !from.order) merge_rows(rows, columns, to.stride, from.stride);
  const auto put = [](T* place, Vec<T> value)
                       SEQEXT_LAMBDA { store(place, kAdd ? load(place) + value : value); };
  for (int64_t r = 0; r < rows; ++r) {
    const Stored* row = from.row<Stored>(r);
    if (from.column == 1) {
      each_vector<T>(columns, [&](int64_t j, auto lanes)
                                  SEQEXT_LAMBDA { put(to[r] + j, read<T>(row + j, lanes)); });
    } else if (from.column == 0) {  // the gradient of a sum
      const Vec<T> value = splat(read<T>(row, TailMask{1})[0]);
      for (int64_t j = 0; j < columns; j += kLanes<T>) put(to[r] + j, value);
    } else {
      for (int64_t j = 0; j < columns; j += kLanes<T>) {
        Stored gathered[kLanes<T>] = {};
        for (int i = 0; i < kLanes<T> && j + i < columns; ++i)
          gathered[i] = row[(j + i) * from.column];
        put(to[r] + j, read<T>(gathered));
      }
    }
  }
}

template <class T>
void zero_rows(Matrix<T> to, int64_t rows, int64_t columns) {
  for (int64_t r = 0; r < rows; ++r)
    for (int64_t j = 0; j < columns; j += kLanes<T>) store(to[r] + j, Vec<T>{});
}

// Into scratch. An absent tensor reads as zeros.
template <bool kAdd = false, class T>
void read_rows(Matrix<T> to, const Rows& from, int64_t rows, int64_t columns) {
  if (!from.data) return kAdd ? void() : zero_rows(to, rows, columns);
  with_storage<T>(from.dtype, [&](auto stored) {
    read_stored<decltype(stored), kAdd>(to, from, rows, columns);
  });
}

// From scratch, into a result. An absent tensor is skipped, and an absent matrix writes zeros.
template <class T>
void write_rows(const Rows to, Matrix<T> from, int64_t rows, int64_t columns) {
  if (!to.data) return;
  if (!to.order) merge_rows(rows, columns, to.stride, from.stride);
  with_storage<T>(to.dtype, [&](auto stored) SEQEXT_LAMBDA {
    for (int64_t r = 0; r < rows; ++r) {
      auto* row = to.row<decltype(stored)>(r);
      each_vector<T>(columns, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
        write(row + j, from ? load(from[r] + j) : Vec<T>{}, lanes);
      });
    }
  });
}

// Touches no padding on either side. Multiplies by `factor` unless that is absent.
template <class T>
void copy_rows(Matrix<T> to, Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> factor = {}) {
  if (!factor) merge_rows(rows, columns, to.stride, from.stride);
  each_in_block<T>(rows, columns, [&](int64_t r, int64_t j, auto lanes) SEQEXT_LAMBDA {
    const Vec<T> value = load(from[r] + j, lanes);
    store(to[r] + j, factor ? value * load(factor[r] + j) : value, lanes);
  });
}

// to += from, times `factor` unless that is absent.
template <class T>
void add_rows(Matrix<T> to, Matrix<T> from, int64_t rows, int64_t columns, Matrix<T> factor = {}) {
  each_in_block<T>(rows, columns, [&](int64_t r, int64_t j, auto lanes) SEQEXT_LAMBDA {
    const Vec<T> value = load(from[r] + j, lanes);
    const Vec<T> term = factor ? value * load(factor[r] + j) : value;
    store(to[r] + j, load(to[r] + j, lanes) + term, lanes);
  });
}

// Adds the sum of the rows to `total`, each times its row of `factor` unless that is absent.
template <class T>
void add_column_sums(T* total, Matrix<T> from, int64_t rows, int64_t columns,
                     Matrix<T> factor = {}) {
  each_vector<T>(columns, [&](int64_t j, auto lanes) SEQEXT_LAMBDA {
    const auto term = [&](int64_t r) SEQEXT_LAMBDA {
      const Vec<T> value = load(from[r] + j, lanes);
      return factor ? value * load(factor[r] + j, lanes) : value;
    };
    Vec<T> sum{};
    int64_t r = 0;
    for (; r + 4 <= rows; r += 4) sum += (term(r) + term(r + 1)) + (term(r + 2) + term(r + 3));
    for (; r < rows; ++r) sum += term(r);
    store(total + j, load(total + j, lanes) + sum, lanes);
  });
}

}  // namespace
}  // namespace seqext::cpu
