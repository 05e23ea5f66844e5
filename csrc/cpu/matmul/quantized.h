// Rows of activations or gradients times a matrix in int16 or int8.
#pragma once

#include "cpu/matmul/int8.h"
#include "cpu/matmul/pack.h"

namespace seqext::cpu {
namespace {

// Calls body(block) with the weights' storage type.
template <class Body>
void with_block(const void* weights, Dtype dtype, int64_t rows, int64_t columns, Body body) {
  if (dtype == Dtype::kBFloat16)
    return body(Block<BFloat16>{static_cast<const BFloat16*>(weights), columns, rows, columns});
  body(Block<float>{static_cast<const float*>(weights), columns, rows, columns});
}

// Weights in integer panels. Each result has a scale for each band of the depth.
// seqext/_freeze/panels.py gives the layout.
struct QuantizedMatrix {
  int64_t depth = 0;
  float *panels = nullptr, *scales = nullptr, *factors = nullptr;
  int64_t band_stride = 0;  // of the scales; 0 if all bands share them
  bool is_int8 = false;

  // The words of a panel that the first `count` columns take.
  int64_t count_words(int64_t count) const {
    return is_int8 ? divide_up(count, kInt8Group) * (kInt8Group / 4 + 1) : divide_up(count, 2);
  }
  int64_t get_word_count() const { return count_words(depth); }
  // `column` is the first result of a panel.
  float* get_panel(int64_t column, Span band) const {
    return panels + column * get_word_count() + count_words(band.first) * kLine<float>;
  }

  // Calls body(band of the depth, its scales).
  template <class Body>
  void for_each_band(Body body) const {
    const int64_t size = get_band_size(depth);
    for (int64_t k = 0, i = 0; k < depth; k += size, ++i)
      body(Span{k, min_of(size, depth - k)}, scales + i * band_stride);
  }

  // Quantizes `weights` (results, depth), times `inverse_factors`, into the panels from `column`
  // on. `words` has room for one band of one panel's rows.
  template <class Stored>
  void quantize_rows(int64_t column, const Block<Stored> weights, const float* inverse_factors,
                     Matrix<float> words) const {
    for (int64_t i = 0; i < weights.rows; i += kLine<float>)
      for_each_band([&](Span band, float* band_scales) {
        Block<Stored> rows = weights.part(i, kLine<float>);
        rows.data += band.first, rows.columns = band.count;
        std::fill_n(band_scales + column + i, kLine<float>, 0.f);
        quantize_operand_rows(words, band_scales + column + i, rows, inverse_factors + band.first);
        for (int r = 0; r < kLine<float>; r += kLanes<float>)
          transpose_strip<float>(get_panel(column + i, band) + r, kLine<float>, words[r],
                                 words.stride, rows.rows - r, divide_up(band.count, 2), FullMask{});
      });
  }

  // Writes one band of one panel in float32, as (band.count, kLine). `residuals` may be null.
  void dequantize_panel(float* to, int64_t column, Span band, const Float16* residuals) const {
    const float* words = get_panel(column, band);
    const float* row_scales = scales + band.first / get_band_size(depth) * band_stride + column;
    for (int64_t k = 0; k < band.count; ++k)
      for (int i = 0; i < kLine<float>; i += kLanes<float>) {
        const int64_t index = is_int8 ? k / 4 + k / kInt8Group + 1 : k / 2;
        const int bits = is_int8 ? 8 : 16, low_bit = k * bits % 32;
        const Words word = (Words)load(words + index * kLine<float> + i) << (32 - bits - low_bit);
        Floats value = __builtin_convertvector((Vec<int32_t>)word >> (32 - bits), Floats);
        if (residuals)
          value += read<float>(residuals + column * depth + (band.first + k) * kLine<float> + i);
        store(to + k * kLine<float> + i, value * load(row_scales + i) * factors[band.first + k]);
      }
  }
};

// Rows of activations or gradients times a matrix of weights, frozen or rounded for this call.
class QuantizedProduct {
 public:
  QuantizedProduct() = default;
  // One call of `apply` takes up to `max_rows` rows, and gives `width` results, in whole panels.
  QuantizedProduct(const Job& job, Arena& arena, int64_t depth, int64_t width, int64_t max_rows)
      : dtype_(job.layer.shape.dtype), vnni_(job.hardware.vnni), width_(width), weights_{depth} {
    const LayerConfig& shape = job.layer.shape;
    const int64_t band_size = get_band_size(depth);
    words_ = arena.matrix<float>(max_rows + kLine<float>, band_size / 2);
    row_scales_ = arena.take<float>(max_rows), row_peaks_ = arena.take<float>(max_rows);
    row_norms_ = arena.take<float>(max_rows);
    is_outlier_ = arena.take<bool>(max_rows);
    if (!shape.has_column_scales) weights_.factors = arena.take<float>(depth);
    if (shape.frozen) return;
    weights_.panels = arena.take<float>(width * weights_.get_word_count());
    weights_.scales = arena.take<float>(width * divide_up(depth, band_size));
    weights_.band_stride = width;
    inverses_ = arena.take<float>(depth), spare_ = arena.take<float>(width);
  }

  explicit operator bool() const { return width_; }
  const QuantizedMatrix& get_weights() const { return weights_; }

  void use_frozen(void* panels, const Quantization& stored, int64_t rows, bool has_column_scales) {
    const int64_t depth = weights_.depth, padded_rows = round_up(rows, kLine<float>);
    const int64_t scale_count =
        padded_rows * (stored.has_band_scales ? divide_up(depth, kMaxBand) : 1);
    weights_.panels = static_cast<float*>(panels);
    weights_.scales = static_cast<float*>(stored.scales);
    weights_.band_stride = stored.has_band_scales ? padded_rows : 0;
    if (has_column_scales) weights_.factors = weights_.scales + scale_count;
    if (!has_column_scales) std::fill_n(weights_.factors, depth, 1.f);
    weights_.is_int8 = stored.is_int8;
    set_outlier_limits(stored.is_int8 ? 2 * weights_.factors[depth] : find_max_norm(scale_count));
    // Without residuals, float32 removes only the rows' part of the error. That isn't worth its
    // time for values in the range of a state, which can't hide a sentinel.
    if (stored.residuals) return;
    max_peak_ = std::max(max_peak_, 1.f);
    max_norm_ = std::max(max_norm_, 2 * __builtin_sqrtf(float(depth)));
  }

  // For `in Wᵀ`. each_run(body) calls body(rows of W, their first column among the results).
  template <class EachRun>
  void quantize_transposed(const void* weights, int64_t rows, EachRun each_run) {
    const int64_t depth = weights_.depth;
    with_block(weights, dtype_, rows, depth, [&](const auto all) {
      column_factors(weights_.factors, all, [&](auto add) {
        each_run([&](Span run, int64_t) { add(all.part(run.first, run.count)); });
      });
      invert(inverses_, weights_.factors, depth);
      each_run([&](Span run, int64_t column) {
        weights_.quantize_rows(column, all.part(run.first, run.count), inverses_, words_);
      });
    });
    set_outlier_limits(find_max_norm(width_ * divide_up(depth, kMaxBand)));
  }

  // For `in W`, where W has `stride` columns. No row is an outlier: backward is linear.
  void round(const void* weights, int64_t stride, Span columns) {
    with_block(weights, dtype_, weights_.depth, stride, [&](auto all) {
      all.data += columns.first, all.columns = columns.count;
      weights_.for_each_band([&](Span band, float* scales) {
        const auto part = all.part(band.first, band.count);
        row_factors(weights_.factors + band.first, part, spare_);
        invert(inverses_, weights_.factors + band.first, band.count);
        quantize_columns(weights_.get_panel(0, band), kLine<float>,
                         weights_.get_word_count() * kLine<float>, scales, part, inverses_, spare_);
      });
    });
  }

  // each_gemm(body) calls body(gemm, column) for each run of results, with all but the operands
  // filled in, and the panels' first column. Returns whether any row is an outlier, whose results
  // the caller must replace.
  template <class EachGemm>
  bool apply(Matrix<float> in, int64_t rows, EachGemm each_gemm) const {
    int64_t outlier_count = 0;
    weights_.for_each_band([&](Span band, const float* scales) {
      if (outlier_count == rows) return;
      quantize_rows(block_of(in.from(0, band.first), rows, band.count),
                    weights_.factors + band.first);
      outlier_count = 0;
      for (int64_t r = 0; r < rows; ++r)
        outlier_count += is_outlier_[r] = (band.first && is_outlier_[r]) ||
                                          row_peaks_[r] > max_peak_ || row_norms_[r] > max_norm_;
      if (outlier_count == rows) return;
      each_gemm([&](Gemm<float> g, int64_t column) {
        g.depth =
            weights_.is_int8 ? round_up(band.count, kInt8Group) / 4 : divide_up(band.count, 2);
        g.a = words_.data, g.a_row = words_.stride, g.a_depth = 1;
        g.b = weights_.get_panel(column, band), g.b_depth = kLine<float>;
        g.b_panel = weights_.get_word_count() * kLine<float>;
        g.row_scale = row_scales_, g.column_scale = scales + column;
        if (band.first) g.start = g.c;
        weights_.is_int8 ? multiply_int8(g, vnni_) : multiply_int16(g, vnni_);
      });
    });
    return outlier_count;
  }

  // Calls body(rows) for each range of outliers among the `rows` of the last `apply`.
  template <class Body>
  void for_each_outlier_range(int64_t rows, Body body) const {
    for (int64_t first = 0, end; first < rows; first = end + 1) {
      end = std::find(is_outlier_ + first, is_outlier_ + rows, false) - is_outlier_;
      if (end > first) body(Span{first, end - first});
    }
  }

 private:
  // Over all its results, a row has no more error than in TF32, but the error is spread evenly.
  // Where large features saturate the gates that read them, the results that still count are the
  // small ones, which TF32 keeps and int16 loses. A row is therefore an outlier if one feature
  // times the largest norm of a row of weights passes the first limit, or if a result's typical
  // size passes the second. int8 takes twice a typical row's norm for the largest, so that one
  // large row doesn't send every input to float32.
  static constexpr float kMaxTerm = 12, kMaxTypicalResult = 3;

  // An upper bound on the norm of a band of a row of int16 weights.
  float find_max_norm(int64_t scale_count) const {
    Floats largest = splat(0x1p-126f);
    for (int64_t i = 0; i < scale_count; i += kLanes<float>)
      largest = at_least(largest, load(weights_.scales + i));
    return lane_max(largest) * kMaxNorm;
  }

  void set_outlier_limits(float weight_norm) {
    const float band_size = min_of(weights_.depth, get_band_size(weights_.depth));
    max_peak_ = std::min(kMaxTerm / weight_norm, 0x1p127f);
    max_norm_ = std::min(kMaxTypicalResult * __builtin_sqrtf(band_size) / weight_norm, 0x1p127f);
  }

  void quantize_rows(const Block<float> rows, const float* factors) const {
    if (weights_.is_int8)
      return quantize_int8_rows(words_, row_scales_, rows, factors, row_peaks_, row_norms_);
    quantize_operand_rows(words_, row_scales_, rows, factors, row_peaks_);
    for (int64_t r = 0; r < rows.rows; ++r) row_norms_[r] = row_scales_[r] * kMaxNorm;
  }

  Dtype dtype_ = Dtype::kFloat32;
  bool vnni_ = false;
  int64_t width_ = 0;
  QuantizedMatrix weights_;
  float max_peak_ = __builtin_inff(), max_norm_ = __builtin_inff();  // of a row that is no outlier
  Matrix<float> words_;
  float *row_scales_ = nullptr, *row_peaks_ = nullptr, *row_norms_ = nullptr;
  float *inverses_ = nullptr, *spare_ = nullptr;
  bool* is_outlier_ = nullptr;
};

}  // namespace
}  // namespace seqext::cpu
