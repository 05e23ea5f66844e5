// The backward products: gradients through a weight matrix, and of one.
#pragma once

#include "cpu/loops/parallel_launch.h"
#include "cpu/matmul/bfloat.h"
#include "cpu/matmul/quantized.h"

namespace seqext::cpu {
namespace {

// `in W`, for one worker's slice of the columns of W, which is (depth, width).
template <class T>
class BackProduct {
 public:
  BackProduct(const Job& job, Arena& arena, int64_t depth, int64_t width, Span columns,
              Strategy strategy, int64_t max_rows)
      : dtype_(job.layer.shape.dtype),
        depth_(depth),
        width_(width),
        columns_(columns),
        paired_(strategy == Strategy::kBf16Packed),
        band_(strategy >= Strategy::kPacked ? depth : min_of(depth, kBand)) {
    if (strategy == Strategy::kInt16 && columns.count)
      int16_ = {job, arena, depth, round_up(columns.count, kLine<T>), max_rows};
    if (strategy == Strategy::kUnpacked || strategy == Strategy::kInt16) return;
    panels_ = arena.take<T>(round_up(columns.count, kLine<T>) * panel_depth());
    words_ = arena.matrix_if<T>(paired_ && columns.count, max_rows, divide_up(band_, 2));
  }

  void prepare(const void* weights, bool transposed = false) {
    weights_ = weights, transposed_ = transposed;
    if (int16_) int16_.round(weights, width_, columns_);
    if (panels_ && columns_.count && band_ == depth_) pack(0, depth_);
  }

  // For a packed W that holds only the blocks of a block-diagonal matrix for each gate. `out` gets
  // the columns `units`.
  void apply_heads(Matrix<T> out, Matrix<T> in, int64_t rows, bool add, Span units,
                   int64_t hidden) const {
    const int64_t panel = panel_depth() * kLine<T>;
    split_span(units, width_, [&](Span head) {
      const Matrix<T> to = out.from(0, head.first - units.first);
      const int64_t column = head.first % width_;
      for (int64_t k = head.first - column; k < depth_; k += hidden)
        multiply(Gemm<T>{rows, head.count, width_, in.data + k, in.stride, 1,
                         panels_ + column / kLine<T> * panel + k * kLine<T>, kLine<T>, panel, to,
                         add || k >= hidden ? to : Matrix<T>{}});
    });
  }

  // `out` is scratch.
  void apply(Matrix<T> out, Matrix<T> in, int64_t rows, bool add, Prefetcher ahead = {}) {
    if (!columns_.count) return;
    backwards_ = !backwards_;
    Gemm<T> g{rows,
              round_up(columns_.count, kLanes<T>),
              depth_,
              in.data,
              in.stride,
              1,
              static_cast<const T*>(weights_),
              width_,
              kLine<T>,
              out,
              add ? out : Matrix<T>{},
              backwards_};
    g.ahead = ahead.next ? &ahead : nullptr;
    if constexpr (std::is_same_v<T, float>)
      if (int16_) return void(int16_.apply(in, rows, [&](auto multiply) { multiply(g, 0); }));
    if (!panels_) return g.b += columns_.first, multiply(g);
    g.b = panels_, g.b_depth = kLine<T>, g.b_panel = panel_depth() * kLine<T>;
    for (int64_t k = 0; k < depth_; k += band_, g.start = out) {
      g.a = in.data + k, g.depth = min_of(band_, depth_ - k);
      if (band_ < depth_) pack(k, g.depth);
      if (paired_) {
        Pairs<T>::along_rows(words_, in.from(0, k), rows, g.depth);
        g.a = words_.data, g.a_row = words_.stride, g.depth = divide_up(g.depth, 2);
      }
      paired_ ? Pairs<T>::multiply(g) : multiply(g);
    }
  }

 private:
  // Weights that aren't worth packing whole, but can't be read in place, are packed at each use, a
  // band of rows at a time that stays in cache.
  static constexpr int64_t kBand = 96;

  // Odd, so that the panels start in different cache sets.
  int64_t panel_depth() const { return (paired_ ? divide_up(band_, 2) : band_) | 1; }

  void pack(int64_t first_row, int64_t rows) {
    with_storage<T>(dtype_, [&](auto stored) {
      const auto* weights = static_cast<const decltype(stored)*>(weights_);
      const int64_t panel = panel_depth() * kLine<T>;
      if (transposed_)
        return pack_transposed(panels_, panel, weights + columns_.first * depth_ + first_row,
                               depth_, columns_.count, rows);
      const auto* first = weights + first_row * width_ + columns_.first;
      if (!paired_) return pack_columns(panels_, panel, first, width_, columns_.count, rows);
      Pairs<T>::across_rows(panels_, kLine<T>, panel, first, width_, columns_.count, rows);
    });
  }

  const Dtype dtype_;
  const int64_t depth_, width_;
  const Span columns_;
  const bool paired_;
  const int64_t band_;  // rows of W that are packed at once
  const void* weights_ = nullptr;
  T* panels_ = nullptr;
  Matrix<T> words_;
  QuantizedProduct int16_;
  bool backwards_ = false, transposed_ = false;
};

// The gradient of one (rows, columns) parameter. Each group sums its own tokens, its threads
// writing disjoint parts; `finish` then adds the row groups' sums in a fixed order.
template <class T>
class Gradient {
 public:
  // With no rows it is absent. The lanes run along the rows instead of the columns (`transposed`)
  // when that wastes fewer of them, and there are enough tokens to pay for transposing back.
  Gradient(const Job& job, WorkerContext& context, int64_t rows, int64_t columns)
      : job_(job), context_(context), rows_(rows), columns_(columns) {
    if (!rows) return;
    const Plan& plan = job.plan;
    const Batch& batch = job.layer.batch;
    const int64_t along_columns = round_up(columns, kLine<T>) * rows;
    const int64_t along_rows = round_up(rows, kLine<T>) * columns;
    // Rows of one or two panels also make poor tiles.
    transposed_ = rows > 1 && batch.tokens() >= 16 &&
                  (columns <= 2 * kLine<T> ? along_columns >= along_rows && rows > columns
                                           : along_columns * 7 > along_rows * 8);
    const bool alone = !transposed_ && plan.row_groups == 1;
    in_place_ = alone && job.layer.shape.dtype == kDtypeOf<T>;
    in_bands_ = alone && !in_place_ && rows > 1 && plan.chunk_steps >= batch.seq_len &&
                plan.block_rows >= batch.size;
    if (in_bands_) {
      sums_ = context.thread_arena.matrix<T>(kBand, columns);
    } else if (!in_place_) {
      sums_ =
          context.group_arena.matrix<T>(transposed_ ? columns : rows, transposed_ ? rows : columns);
    }
    if (quantizes_gradient(plan, rows, columns))
      int16_ = {context.thread_arena, plan.block_rows * plan.chunk_steps, rows, columns};
    if (rows == 1 || int16_ || !can_pack_bf16(job.layer, job.hardware, rows * columns)) return;
    const int64_t depth = divide_up(plan.block_rows * plan.chunk_steps, 2);
    d_pairs_ = context.thread_arena.matrix<T>(depth, rows),
    in_pairs_ = context.thread_arena.matrix<T>(depth, columns);
  }

  void start(void* result) {
    result_ = result;
    if (in_place_) sums_ = {static_cast<T*>(result), columns_};
  }

  // A parameter of one row is summed in place: this gives it, or null if it is absent.
  T* vector() const { return result_ ? sums_.data : nullptr; }

  // Rows `part` become, or grow by, dᵀ in. Both operands are scratch with a row per token.
  void add_products(Span part, Matrix<T> d, Matrix<T> in, int64_t tokens, bool first) const {
    d = d.from(0, part.first);
    if (d_pairs_) {
      Pairs<T>::across_rows(d_pairs_.data, d_pairs_.stride, kLine<T>, d.data, d.stride, part.count,
                            tokens);
      Pairs<T>::across_rows(in_pairs_.data, in_pairs_.stride, kLine<T>, in.data, in.stride,
                            columns_, tokens);
      d = d_pairs_, in = in_pairs_, tokens = divide_up(tokens, 2);
    }
    const T *d_scales = nullptr, *in_scales = nullptr;
    if constexpr (std::is_same_v<T, float>)
      if (int16_ && part.count) {
        int16_.round(block_of(d, tokens, part.count), block_of(in, tokens, columns_));
        d = int16_.d, in = int16_.in, tokens = divide_up(tokens, 2);
        d_scales = int16_.d_scales, in_scales = int16_.in_scales;
      }
    // The rows from `i` on, or their transpose.
    const auto outer = [&](Matrix<T> to, int64_t i, int64_t count) {
      const Matrix<T> a = transposed_ ? in : d.from(0, i), b = transposed_ ? d : in;
      Gemm<T> g{count,
                columns_,
                tokens,
                a.data,
                1,
                a.stride,
                b.data,
                b.stride,
                kLine<T>,
                to,
                first ? Matrix<T>{} : to};
      if (d_scales) g.row_scale = d_scales + i, g.column_scale = in_scales;
      if (transposed_) std::swap(g.rows, g.columns), std::swap(g.row_scale, g.column_scale);
      if constexpr (std::is_same_v<T, float>)
        if (int16_) return multiply_int16(g, job_.hardware.vnni);
      d_pairs_ ? Pairs<T>::multiply(g) : multiply(g);
    };
    if (transposed_) return outer(sums_.from(0, part.first), 0, part.count);
    if (!in_bands_) return outer(sums_.from(part.first), 0, part.count);
    for (int64_t i = 0; i < part.count; i += kBand) {
      const int64_t count = min_of(kBand, part.count - i);
      outer(sums_, i, count);
      write_rows(result_rows(part.first + i), sums_, count, columns_);
    }
  }

  bool needs_finish() const { return result_ && !in_place_ && !in_bands_; }

  // Every thread of the direction calls this between two barriers, and does its own share.
  void finish() const {
    if (!needs_finish()) return;
    const Plan& plan = job_.plan;
    const int threads = plan.row_groups * plan.threads_per_group, index = context_.thread % threads;
    const Span part = partition_range(rows_, threads, index, transposed_ ? kLine<T> : 1);
    if (!part.count) return;
    const auto of_group = [&](int group) {
      const int64_t distance =
          (group - context_.row_group) * context_.shared_bytes / int64_t(sizeof(T));
      return transposed_ ? sums_.from(0, distance + part.first) : sums_.from(part.first, distance);
    };
    const Matrix<T> total = of_group(0);
    for (int group = 1; group < plan.row_groups; ++group)
      add_rows(total, of_group(group), transposed_ ? columns_ : part.count,
               transposed_ ? part.count : columns_);

    if (!transposed_) return write_rows(result_rows(part.first), total, part.count, columns_);
    with_storage<T>(job_.layer.shape.dtype, [&](auto stored) {
      auto* to = static_cast<decltype(stored)*>(result_) + part.first * columns_;
      each_vector<T>(columns_, [&](int64_t j, auto lanes) {
        transpose_strip<T>(to + j, columns_, total[j], total.stride, columns_ - j, part.count,
                           lanes);
      });
    });
  }

 private:
  static constexpr int64_t kBand = 48;

  Rows result_rows(int64_t first) const {
    return {result_, job_.layer.shape.dtype, first * columns_, columns_};
  }

  const Job& job_;
  const WorkerContext& context_;
  const int64_t rows_, columns_;
  bool transposed_ = false;
  bool in_place_ = false;  // the sums are the result itself
  bool in_bands_ = false;  // there is one chunk, so sums are converted as soon as they are made
  Matrix<T> sums_, d_pairs_, in_pairs_;
  Int16Operands int16_;
  void* result_ = nullptr;
};

}  // namespace
}  // namespace seqext::cpu
