// The products with batch rows in the lanes, as loops/layout.h lays them out.
#pragma once

#include "cpu/arena.h"
#include "cpu/matmul/gemm.h"

namespace seqext::cpu {
namespace {

// `W in + bias` or `Wᵀ in`, on lines of rows. W is the operand that is read a word at a time, so it
// needs no packing.
template <class T>
class LaneProduct {
 public:
  LaneProduct(const Job& job, Arena& arena, int64_t rows, int64_t depth)
      : shape_(job.layer.shape), rows_(job.plan.rows_in_lanes() ? rows : 0), depth_(depth) {
    bias_ = arena.matrix_if<T>(rows_, rows_, kLine<T>);
    copy_ = arena.matrix_if<T>(
        rows_ && (shape_.frozen || shape_.dtype != kDtypeOf<T> || has_transposed(job.layer)), rows_,
        depth);
  }

  explicit operator bool() const { return rows_; }

  void prepare(void* weights, void* bias, bool transposed = false) {
    weights_ = copy_ ? copy_ : Matrix<T>{static_cast<T*>(weights), depth_};
    Rows biases(bias, shape_.dtype, 0, 1);
    biases.column = 0;
    read_rows(bias_, biases, rows_, kLine<T>);
    if (shape_.frozen) {
      for (int64_t i = 0; i < rows_; ++i)
        for (int64_t k = 0; k < depth_; ++k)
          copy_[i][k] =
              static_cast<T*>(weights)[(i / kLine<T> * depth_ + k) * kLine<T> + i % kLine<T>];
    } else if (copy_) {
      Rows from(weights, shape_.dtype, 0, depth_);
      if (transposed) from.stride = 1, from.column = rows_;
      read_rows(copy_, from, rows_, depth_);
    }
  }

  void apply(Matrix<T> out, Matrix<T> in, int64_t lines) const {
    Gemm<T> g = gemm(out, in, lines, rows_, depth_, weights_.stride, 1);
    g.start = bias_, g.start_panel = 0;
    multiply(g);
  }

  void apply_transposed(Matrix<T> out, Matrix<T> in, int64_t lines, bool add) const {
    Gemm<T> g = gemm(out, in, lines, depth_, rows_, 1, weights_.stride);
    if (add) g.start = g.c, g.start_panel = g.c_panel;
    multiply(g);
  }

 private:
  Gemm<T> gemm(Matrix<T> out, Matrix<T> in, int64_t lines, int64_t rows, int64_t depth,
               int64_t a_row, int64_t a_depth) const {
    Gemm<T> g{rows,    lines * kLine<T>, depth,    weights_.data, a_row,
              a_depth, in.data,          kLine<T>, in.stride,     {out.data, kLine<T>}};
    g.c_panel = out.stride;
    return g;
  }

  const LayerConfig& shape_;
  const int64_t rows_, depth_;
  Matrix<T> weights_, bias_, copy_;
};

}  // namespace
}  // namespace seqext::cpu
