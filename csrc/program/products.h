// The matrix products of programs, for the instruction set of the file that includes this.
#pragma once

#include "cpu/matmul/quantized.h"
#include "program/abi.h"

namespace seqext::program {
namespace {

template <class T>
void multiply(const Product<T>& p) {
  const cpu::Matrix<T> c{p.c, p.c_row};
  cpu::Gemm<T> gemm{p.rows,    p.columns, p.depth,   p.a,       p.a_row,
                    p.a_depth, p.b,       p.b_depth, p.b_panel, c};
  if (p.accumulates) gemm.start = c;
  gemm.backwards = p.backwards;
  cpu::multiply(gemm);
}

// One of the matrix's strides is 1.
template <class T>
void pack(T* panels, const Operand& matrix, const MatrixUse& use) {
  const T* weights = static_cast<const T*>(matrix.data);
  const int64_t column_stride = use.is_transposed ? matrix.row_stride : matrix.step_stride;
  const int64_t depth_stride = use.is_transposed ? matrix.step_stride : matrix.row_stride;
  const int64_t panel_stride = use.depth * cpu::kLine<T>;
  if (depth_stride == 1)
    return cpu::pack_transposed(panels, panel_stride, weights, column_stride, use.columns,
                                use.depth);
  cpu::pack_columns(panels, panel_stride, weights, depth_stride, use.columns, use.depth);
}

// The rows that integers can't serve are multiplied in float32, a panel at a time.
inline void multiply_outliers(const cpu::QuantizedProduct& product, const Product<float>& p,
                              const void* residuals, float* panel) {
  using namespace cpu;
  const QuantizedMatrix& weights = product.get_weights();
  for (int64_t column = 0; column < p.columns; column += kLine<float>)
    weights.for_each_band([&](Span band, const float*) {
      weights.dequantize_panel(panel, column, band, static_cast<const Float16*>(residuals));
      product.for_each_outlier_range(p.rows, [&](Span rows) {
        multiply<float>({rows.count, min_of(kLine<float>, p.columns - column), band.count,
                         p.a + rows.first * p.a_row + band.first, p.a_row, 1, panel, kLine<float>,
                         0, p.c + rows.first * p.c_row + column, p.c_row, band.first > 0, false});
      });
    });
}

// Its workspace holds kMaxRows quantized rows of a band, and one dequantized panel.
inline void multiply_integers(const IntegerProduct& call) {
  using namespace cpu;
  constexpr int64_t kMaxRows = 24;
  static_assert(((kMaxRows + 17) * (kMaxBand / 2 + 16) + 16 * kMaxBand + 128) * 4 <=
                kWorkspaceBytes);
  Job job{};
  job.layer.shape.frozen = job.layer.shape.has_column_scales = true;
  job.hardware.vnni = call.has_vnni;
  Product<float> p = call.sizes;
  Arena arena(call.workspace);
  QuantizedProduct product(job, arena, p.depth, round_up(p.columns, kLine<float>), kMaxRows);
  product.use_frozen(const_cast<float*>(p.b), {call.scales, call.residuals, true, call.is_int8},
                     p.columns, true);
  float* const panel = arena.take<float>(kLine<float> * kMaxBand);
  for (int64_t first = 0; first < call.sizes.rows; first += kMaxRows) {
    p.rows = min_of(kMaxRows, call.sizes.rows - first);
    p.a = call.sizes.a + first * p.a_row, p.c = call.sizes.c + first * p.c_row;
    const bool has_outliers =
        product.apply({const_cast<float*>(p.a), p.a_row}, p.rows, [&](auto multiply_band) {
          Gemm<float> gemm{p.rows, p.columns};
          gemm.c = {p.c, p.c_row}, gemm.backwards = p.backwards;
          multiply_band(gemm, 0);
        });
    if (has_outliers) multiply_outliers(product, p, call.residuals, panel);
  }
}

}  // namespace
}  // namespace seqext::program
