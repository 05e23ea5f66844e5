#include "cuda/blas.h"

#include <stdexcept>
#include <string>

#include "cuda/cublas_abi.h"
#include "cuda/kernels.h"
#include "cuda/launch.h"

namespace seqext::cuda {
namespace {

void check_blas(int status) {
  if (status == cublas::kAllocationFailed)
    throw OutOfMemory("seqext: CUDA out of memory. In cuBLAS");
  if (status)
    throw std::runtime_error("seqext: cuBLAS failed with status " + std::to_string(status));
}

int blas_type(Dtype dtype) {
  if (dtype == Dtype::kFloat32) return cublas::kFloat32;
  if (dtype == Dtype::kFloat64) return cublas::kFloat64;
  return dtype == Dtype::kFloat16 ? cublas::kFloat16 : cublas::kBFloat16;
}

int operation(Matrix matrix) { return matrix.transposed ? cublas::kTransposed : cublas::kPlain; }

}  // namespace

Blas::Blas(const Context& context, Dtype dtype, int architecture, int64_t values)
    : context_(context),
      dtype_(dtype),
      ampere_(architecture >= 80),
      handle_(context.blas_handle()) {
  // NVIDIA's recommended sizes, with Hopper's only where it is small beside the call's own memory.
  const int64_t bytes = architecture >= 90 && values >= 1 << 25 ? 32 << 20
                        : values >= 1 << 18                     ? 4 << 20
                                                                : 128 << 10;
  check_blas(cublas::set_workspace(handle_, context.allocate(bytes), bytes));
  check_blas(cublas::get_math_mode(handle_, &torch_math_mode_));
  check_blas(cublas::set_math_mode(handle_, cublas::kFullPrecisionReductions));
}

Blas::~Blas() {
  cublas::set_math_mode(handle_, torch_math_mode_);
  cublas::set_stream(handle_, context_.stream);  // which also makes it forget the workspace
}

void Blas::multiply(int64_t m, int64_t n, int64_t k, Matrix a, Matrix b, Matrix c,
                    Result result) const {
  const Dtype c_type = result == kSetAcc ? acc_dtype_of(dtype_) : dtype_;
  if (m == 0) return;
  // A weight gradient over no tokens; those are contiguous.
  if (k == 0) return clear(context_, c.data, m * n * size_of(c_type));
  if (dtype_ == Dtype::kBFloat16 && result == kSetAcc && !ampere_) {
    if (m * n > narrow_values_) narrow_ = context_.allocate(2 * (narrow_values_ = m * n));
    multiply(m, n, k, a, b, {narrow_, n}, kSetStorage);
    return widen(context_, narrow_, c, m, n);
  }

  const bool wide = dtype_ == Dtype::kFloat64;
  const float floats[] = {0, 1};
  const double doubles[] = {0, 1};
  const auto scalar = [&](int i) {
    return wide ? static_cast<const void*>(doubles + i) : floats + i;
  };
  const bool tf32 = context_.request.tf32 && ampere_ && dtype_ == Dtype::kFloat32;
  const int compute = wide ? cublas::kCompute64 : tf32 ? cublas::kComputeTf32 : cublas::kCompute32;
  // cuBLAS is column-major, so it sees every matrix transposed: c' = b' a'.
  check_blas(cublas::gemm(handle_, operation(b), operation(a), int(n), int(m), int(k), scalar(1),
                          b.data, blas_type(dtype_), int(b.pitch), a.data, blas_type(dtype_),
                          int(a.pitch), scalar(result == kAddStorage), c.data, blas_type(c_type),
                          int(c.pitch), compute, cublas::kDefaultAlgorithm));
}

}  // namespace seqext::cuda
