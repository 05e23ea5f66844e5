// Matrix products through the cuBLAS that torch has loaded.
#pragma once

#include "cuda/run.h"

namespace seqext::cuda {

// Row-major, with `pitch` elements from one stored row to the next.
struct Matrix {
  void* data;
  int64_t pitch;
  bool transposed = false;

  Matrix t() const { return {data, pitch, !transposed}; }
};

// While it lives, the handle has our precision, whatever torch's matmul flags say, and a
// workspace from torch's allocator. cuBLAS's own would be shared by streams, and unknown to graphs.
class Blas {
 public:
  // `values` is the size of the largest result.
  Blas(const Context& context, Dtype dtype, int architecture, int64_t values);
  ~Blas();
  Blas(const Blas&) = delete;
  Blas& operator=(const Blas&) = delete;

  // What a product does with c. Both operands have the storage type.
  enum Result { kSetAcc, kSetStorage, kAddStorage };

  // c (m x n) from a (m x k) times b (k x n). Sizes and pitches must fit an int.
  void multiply(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix c, Result result) const;

 private:
  const Context& context_;
  Dtype dtype_;
  bool ampere_;  // or later: it has TF32, and float32 results of bfloat16 operands
  void* handle_;
  int torch_math_mode_ = 0;
  mutable void* narrow_ = nullptr;  // a result that is yet to be widened
  mutable int64_t narrow_values_ = 0;
};

}  // namespace seqext::cuda
