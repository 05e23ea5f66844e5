// The forward products, `in Wᵀ + bias`, for one worker's slice of the units, by the
// strategy that the plan has chosen.
#pragma once

#include "cpu/matmul/batch_vectorized.h"
#include "cpu/matmul/bfloat.h"
#include "cpu/matmul/dot.h"
#include "cpu/matmul/multi_row_dot.h"
#include "cpu/matmul/quantized.h"

namespace seqext::cpu {
namespace {

// The rows of W that a slice of units needs: one run per gate, or one in all if the slice is whole.
// Runs start on panel boundaries, and their results lie side by side.
template <class T>
struct Columns {
  int runs = 0;
  Span run[kMaxGates];
  int64_t gate[kMaxGates];  // where each gate's first unit lies among the results
  int64_t width = 0;
  int64_t all;  // rows of W

  Columns(int gates, int64_t hidden, Span units) : all(gates * hidden) {
    const bool whole = units.count == hidden;
    for (int g = 0; g < gates; ++g) {
      const int64_t first = g * hidden + units.first, lead = first % kLine<T>;
      gate[g] = whole ? first : width + lead;
      if ((whole && g) || !units.count) continue;
      run[runs] = {first - lead, lead + (whole ? gates * hidden : units.count)};
      width += round_up(run[runs++].count, kLine<T>);
    }
  }
};

template <class T>
class Product {
 public:
  // One call of `apply` takes up to `max_rows` rows. With `has_heads`, `depth` is a head's size.
  Product(const Job& job, Arena& arena, const Columns<T>& columns, int64_t depth, Strategy strategy,
          int64_t max_rows, bool has_heads = false)
      : job_(job),
        columns_(columns),
        depth_(depth),
        strategy_(strategy),
        has_heads_(has_heads),
        lanes_(job, arena, columns.width / kLine<T>, depth) {
    if (!columns.width || strategy == Strategy::kBatchVectorized) return;
    bias_ = arena.take<T>(columns.width);
    const int64_t words = divide_up(depth, 2);
    if (strategy == Strategy::kMultiRowDot)
      stacks_ = arena.matrix<T>(divide_up(max_rows, kPieces), round_up(depth, kPiece<T>) * kPieces);
    if (strategy == Strategy::kPacked) panels_ = arena.take<T>(columns.width * depth);
    if (strategy == Strategy::kUnpacked && has_transposed(job.layer))
      panels_ = arena.take<T>(columns.width * kBand);
    // Panels that one step would use once are packed as they are needed, and so stay in cache.
    const Batch& batch = job.layer.batch;
    in_bands_ = strategy == Strategy::kBf16Packed && batch.seq_len == 1 &&
                job.plan.block_rows * job.plan.row_groups >= batch.size;
    if (strategy == Strategy::kBf16Packed)
      panels_ = arena.take<T>((in_bands_ ? kBand : columns.width) * words);
    if (strategy == Strategy::kBf16Packed) words_ = arena.matrix<T>(max_rows + kLine<T>, words);
    if (strategy != Strategy::kInt16 && strategy != Strategy::kInt8) return;
    quantized_ = {job, arena, depth, columns.width, max_rows};
    panels_ = arena.take<T>(kBand * get_band_size(depth));  // for outliers
  }

  void prepare(void* weights, void* bias, const Quantization& quantization,
               bool transposed = false) {
    if (lanes_) return lanes_.prepare(weights, bias, transposed);
    const Dtype dtype = job_.layer.shape.dtype;
    weights_ = weights, transposed_ = transposed;
    residuals_ = static_cast<const Float16*>(quantization.residuals);
    const LayerConfig& shape = job_.layer.shape;
    if (quantized_ && shape.frozen)
      quantized_.use_frozen(weights, quantization, columns_.all, shape.has_column_scales);
    if (quantized_ && !shape.frozen)
      quantized_.quantize_transposed(weights, columns_.all,
                                     [&](auto body) { each_run(false, body); });
    is_packing_deferred_ = strategy_ == Strategy::kPacked && !has_heads_ && !transposed &&
                           dtype == kDtypeOf<T> &&
                           columns_.width * depth_ * int64_t(sizeof(T)) > job_.hardware.cache_bytes;
    each_run(false, [&](Span run, int64_t column) {
      read_rows(Matrix<T>{bias_ + column}, Rows(bias, dtype, run.first, 0), 1, run.count);
      if (strategy_ == Strategy::kPacked && !is_packing_deferred_)
        pack(panels_ + column * depth_, run, {0, depth_});
      if (strategy_ == Strategy::kBf16Packed && !in_bands_)
        pack_pairs(panels_ + column * divide_up(depth_, 2), run);
    });
  }

  // Where a product on pairs keeps its operand; otherwise absent. A caller that has put bfloat16
  // rows there passes `apply` no `in`. The rows before these are for packing.
  Matrix<T> pairs() const { return words_ ? words_.from(kLine<T>) : words_; }

  // Whether `apply` only multiplies what `get_gemm` returns.
  bool is_one_gemm() const {
    return !has_heads_ && !is_packing_deferred_ &&
           (strategy_ == Strategy::kPacked ||
            (strategy_ == Strategy::kFrozen && job_.plan.threads_per_group == 1));
  }
  Gemm<T> get_gemm(Matrix<T> out, Matrix<T> in, int64_t rows) const {
    return gemm(out, in, rows, 0, columns_.width,
                panels_ ? panels_ : static_cast<const T*>(weights_), depth_);
  }

  // Each call reads the weights in the opposite order to the last, so that when they outgrow a
  // cache, it starts with those that are still there.
  void apply(Matrix<T> out, Matrix<T> in, int64_t rows, Prefetcher ahead = {}) {
    if (!columns_.width) return;
    backwards_ = !backwards_;
    if (has_heads_) return apply_heads(out, in, rows);
    switch (strategy_) {
      case Strategy::kMultiRowDot:  // the last rows of a ragged batch may be too few
        if (rows >= kMinMultiRowDotRows) return apply_multi_row_dot(out, in, rows);
        [[fallthrough]];
      case Strategy::kUnpacked:
        return transposed_ ? apply_transposed(out, in, rows)
                           : each_run(backwards_, [&](Span run, int64_t column) {
                               apply_dots(out, in, rows, run, column);
                             });
      case Strategy::kPackOnTheFly:  // backward's
      case Strategy::kPacked: {
        if (is_packing_deferred_) return pack_and_apply(out, in, rows);
        Gemm<T> g = get_gemm(out, in, rows);
        g.ahead = ahead.next ? &ahead : nullptr;
        return multiply(g);
      }
      case Strategy::kBf16Packed:
        return apply_pairs(out, in, rows);
      case Strategy::kBatchVectorized:
        return lanes_.apply(out, in, rows);
      case Strategy::kFrozen:
        return apply_frozen(out, in, rows);
      case Strategy::kInt16:
      case Strategy::kInt8:
        if constexpr (std::is_same_v<T, float>) apply_quantized(out, in, rows, ahead);
    }
  }

 private:
  static constexpr int64_t kBand = 64;  // rows of W, or of Wᵀ
  static constexpr int kMinMultiRowDotRows = min_multi_row_dot_rows(kVectorBytes);
  static_assert(kMinMultiRowDotRows >= kPieces, "MultiRowDots reads a whole stack of rows");

  void apply_dots(Matrix<T> out, Matrix<T> in, int64_t rows, Span run, int64_t column) const {
    with_storage<T>(job_.layer.shape.dtype, [&](auto stored) {
      using Stored = decltype(stored);
      const auto* weights = static_cast<const Stored*>(weights_) + run.first * depth_;
      Dots<T, Stored>{out.from(0, column), in,     weights,   bias_ + column, rows,
                      run.count,           depth_, backwards_}
          .multiply();
    });
  }

  // The first product with weights that exceed the cache. It multiplies each panel while that is
  // still in cache, and meanwhile prefetches the rows of W for the next.
  void pack_and_apply(Matrix<T> out, Matrix<T> in, int64_t rows) {
    is_packing_deferred_ = false;
    const int64_t first_rows = min_of(rows, 48);
    each_run(false, [&](Span run, int64_t first_column) {
      for (int64_t i = 0; i < run.count; i += kLine<T>) {
        T* const panel = panels_ + (first_column + i) * depth_;
        const Span part{run.first + i, min_of(kLine<T>, run.count - i)};
        pack(panel, part, {0, depth_});
        Gemm<T> g = gemm(out, in, first_rows, first_column + i, kLine<T>, panel, depth_);
        g.next_b = static_cast<const T*>(weights_) + part.end() * depth_;
        multiply(g);
      }
    });
    multiply(get_gemm(out.from(first_rows), in.from(first_rows), rows - first_rows));
  }

  // Each head's rows of W multiply that head's features.
  void apply_heads(Matrix<T> out, Matrix<T> in, int64_t rows) const {
    each_run(backwards_, [&](Span run, int64_t first_column) {
      split_span(run, depth_, [&](Span head) {
        const int64_t column = first_column + head.first - run.first;
        const Matrix<T> features =
            in.from(0, head.first % job_.layer.shape.hidden / depth_ * depth_);
        if (strategy_ == Strategy::kUnpacked) return apply_dots(out, features, rows, head, column);
        multiply(gemm(out, features, rows, column, head.count, panels_ + column * depth_, depth_));
      });
    });
  }

  // Wᵀ is row-major, and so is panels already, unless it needs converting or the last would be
  // read past its end. Its rows pass a few at a time, so that each is read in order. They may
  // share a cache set, so they are packed if more than two tiles would read them.
  void apply_transposed(Matrix<T> out, Matrix<T> in, int64_t rows) const {
    const int64_t all = columns_.all, most = rows < 8 ? kBand / 4 : kBand;
    each_run(false, [&](Span run, int64_t column) {
      const int64_t count = round_up(run.count, kLine<T>);
      for (int64_t k = 0; k < depth_; k += most) {
        const Span band{k, min_of(most, depth_ - k)};
        Gemm<T> g = gemm(out, in.from(0, k), rows, column, count, panels_, band.count);
        if (k) g.start = g.c;
        if (job_.layer.shape.dtype == kDtypeOf<T> && rows <= 12 &&
            (band.end() - 1) * all + run.first + count <= depth_ * all) {
          g.b = static_cast<const T*>(weights_) + k * all + run.first;
          g.b_depth = all, g.b_panel = kLine<T>;
        } else {
          pack(panels_, run, band);
        }
        multiply(g);
      }
    });
  }

  void pack(T* panels, Span rows, Span depth) const {
    with_storage<T>(job_.layer.shape.dtype, [&](auto stored) {
      const auto* weights = static_cast<const decltype(stored)*>(weights_);
      const int64_t panel = depth.count * kLine<T>, all = columns_.all;
      if (transposed_)
        return pack_columns(panels, panel, weights + depth.first * all + rows.first, all,
                            rows.count, depth.count);
      pack_transposed(panels, panel, weights + rows.first * depth_ + depth.first, depth_,
                      rows.count, depth.count);
    });
  }

  void pack_pairs(T* panels, Span rows) const {
    if (transposed_)
      return Pairs<T>::across_rows(panels, kLine<T>, divide_up(depth_, 2) * kLine<T>,
                                   static_cast<const BFloat16*>(weights_) + rows.first,
                                   columns_.all, rows.count, depth_);
    const auto* first = static_cast<const BFloat16*>(weights_) + rows.first * depth_;
    Pairs<T>::pack_transposed(panels, first, rows.count, depth_, words_);
  }

  void apply_pairs(Matrix<T> out, Matrix<T> in, int64_t rows) const {
    const int64_t words = divide_up(depth_, 2);
    if (in) Pairs<T>::along_rows(pairs(), in, rows, depth_);
    if (!in_bands_)
      return Pairs<T>::multiply(gemm(out, pairs(), rows, 0, columns_.width, panels_, words));
    each_run(false, [&](Span run, int64_t column) {
      for (int64_t i = 0; i < run.count; i += kBand) {
        const int64_t count = min_of(kBand, run.count - i);
        pack_pairs(panels_, {run.first + i, count});
        Pairs<T>::multiply(
            gemm(out, pairs(), rows, column + i, round_up(count, kLine<T>), panels_, words));
      }
    });
  }

  void apply_multi_row_dot(Matrix<T> out, Matrix<T> in, int64_t rows) const {
    MultiRowDots<T>::stack(stacks_, in, rows, depth_);
    each_run(backwards_, [&](Span run, int64_t column) {
      const T* weights = static_cast<const T*>(weights_) + run.first * depth_;
      MultiRowDots<T>{out.from(0, column), stacks_, weights,   bias_ + column, rows,
                      run.count,           depth_,  backwards_}
          .multiply();
    });
  }

  void apply_frozen(Matrix<T> out, Matrix<T> in, int64_t rows) const {
    each_run(backwards_, [&](Span run, int64_t column) {
      const T* panels = static_cast<const T*>(weights_) + run.first * depth_;
      multiply(gemm(out, in, rows, column, round_up(run.count, kLine<T>), panels, depth_));
    });
  }

  void apply_quantized(Matrix<T> out, Matrix<T> in, int64_t rows, Prefetcher& ahead) const {
    const bool has_outliers = quantized_.apply(in, rows, [&](auto multiply) {
      if (job_.layer.shape.frozen)
        return each_run(backwards_, [&](Span run, int64_t column) {
          multiply(gemm(out, in, rows, column, round_up(run.count, kLine<T>), {}, 0), run.first);
        });
      Gemm<T> g = gemm(out, in, rows, 0, columns_.width, {}, 0);
      g.ahead = ahead.next ? &ahead : nullptr;
      multiply(g, 0);
    });
    if (has_outliers) apply_to_outliers(out, in, rows);
  }

  // Multiplies the rows that integers can't serve in float32, packing a block of weights at a time.
  __attribute__((noinline)) void apply_to_outliers(Matrix<T> out, Matrix<T> in,
                                                   int64_t rows) const {
    const QuantizedMatrix& quantized = quantized_.get_weights();
    const auto apply_block = [&](Span weight_rows, int64_t column, Span band) {
      const int64_t count = round_up(weight_rows.count, kLine<T>);
      if (job_.layer.shape.frozen) {
        for (int64_t i = 0; i < count; i += kLine<T>)
          quantized.dequantize_panel(panels_ + i * band.count, weight_rows.first + i, band,
                                     residuals_);
      } else {
        pack(panels_, weight_rows, band);
      }
      quantized_.for_each_outlier_range(rows, [&](Span range) {
        Gemm<T> g = gemm(out.from(range.first), in.from(range.first, band.first), range.count,
                         column, count, panels_, band.count);
        if (band.first) g.start = g.c;
        multiply(g);
      });
    };
    each_run(false, [&](Span run, int64_t column) {
      for (int64_t i = 0; i < run.count; i += kBand)
        quantized.for_each_band([&](Span band, const float*) {
          apply_block({run.first + i, min_of(kBand, run.count - i)}, column + i, band);
        });
    });
  }

  Gemm<T> gemm(Matrix<T> out, Matrix<T> in, int64_t rows, int64_t column, int64_t count,
               const T* panels, int64_t depth) const {
    return {rows,
            count,
            depth,
            in.data,
            in.stride,
            1,
            panels,
            kLine<T>,
            depth * kLine<T>,
            out.from(0, column),
            {bias_ + column, 0},
            backwards_};
  }

  // Calls body(run, its first column among the results).
  template <class Body>
  void each_run(bool backwards, Body body) const {
    for (int i = 0; i < columns_.runs; ++i) {
      const int r = backwards ? columns_.runs - 1 - i : i;
      body(columns_.run[r], columns_.gate[r] / kLine<T> * kLine<T>);
    }
  }

  const Job& job_;
  const Columns<T>& columns_;
  const int64_t depth_;
  const Strategy strategy_;
  const bool has_heads_;
  LaneProduct<T> lanes_;
  bool backwards_ = job_.reverse_read_order, in_bands_ = false, transposed_ = false;
  bool is_packing_deferred_ = false;
  const void* weights_ = nullptr;
  const Float16* residuals_ = nullptr;
  QuantizedProduct quantized_;
  T *bias_ = nullptr, *panels_ = nullptr;
  Matrix<T> words_, stacks_;
};

}  // namespace
}  // namespace seqext::cpu
