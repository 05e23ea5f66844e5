// cublasGemmEx by its documentation: column-major, with its rules for types and leading dimensions.
#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <stdexcept>

#include "cuda/cublas_abi.h"
#include "emulator.h"

namespace seqext::cuda::cublas {
namespace {

constexpr int kNotSupported = 15;
// As torch leaves its handle when its matmul switch allows TF32.
constexpr int kTf32Math = 3;
int math_mode = kTf32Math;
bool has_workspace = false;

struct Stored {
  const void* data;
  int type;
  int64_t rows, columns, pitch;

  bool valid(bool write) const {
    const int size = type == kFloat64 ? 8 : type == kFloat32 ? 4 : 2;
    return pitch >= std::max<int64_t>(rows, 1) &&
           emulator::in_region(data, ((columns - 1) * pitch + rows) * size, write);
  }

  template <class Visitor>
  auto visit(int64_t row, int64_t column, Visitor visitor) const {
    void* start = const_cast<void*>(data);
    const int64_t i = column * pitch + row;
    if (type == kFloat64) return visitor(static_cast<double*>(start)[i], double{});
    if (type == kFloat32) return visitor(static_cast<float*>(start)[i], float{});
    if (type == kFloat16) return visitor(static_cast<__half*>(start)[i], float{});
    return visitor(static_cast<__nv_bfloat16*>(start)[i], float{});
  }
  double get(int64_t row, int64_t column) const {
    return visit(row, column, [](auto& x, auto real) { return double(decltype(real)(x)); });
  }
  void set(int64_t row, int64_t column, double value) const {
    visit(row, column, [=](auto& x, auto) { x = std::remove_reference_t<decltype(x)>(value); });
  }

  // Lines of the dimension that the product sums over.
  std::vector<double> lines(bool along_columns, bool tf32) const {
    std::vector<double> values(rows * columns);
    for (int64_t j = 0; j < columns; ++j)
      for (int64_t i = 0; i < rows; ++i)
        values[along_columns ? i * columns + j : j * rows + i] =
            tf32 ? emulator::to_tf32(get(i, j)) : get(i, j);
    return values;
  }
};

}  // namespace

int get_math_mode(void*, int* mode) {
  *mode = math_mode;
  return 0;
}

int set_math_mode(void*, int mode) {
  math_mode = mode;
  return 0;
}

int set_stream(void*, void*) {
  has_workspace = false;
  return 0;
}

int set_workspace(void*, void* data, size_t bytes) {
  if (!emulator::in_region(data, bytes - emulator::settings.short_global, true))
    throw std::runtime_error("out of bounds: a workspace");
  has_workspace = true;
  return 0;
}

int gemm(void*, int a_operation, int b_operation, int m, int n, int k, const void* alpha,
         const void* a, int a_type, int lda, const void* b, int b_type, int ldb, const void* beta,
         void* c, int c_type, int ldc, int compute_type, int) {
  if (!has_workspace) throw std::runtime_error("cuBLAS would use its own workspace");
  if (emulator::settings.architecture < 80 && a_type == kBFloat16 && c_type == kFloat32)
    return kNotSupported;
  const bool wide = compute_type == kCompute64;
  if (a_type != b_type || (c_type != a_type && c_type != kFloat32) ||
      wide != (a_type == kFloat64) || wide != (c_type == kFloat64) ||
      (compute_type == kComputeTf32 && a_type != kFloat32))
    return kNotSupported;
  const Stored left{a, a_type, a_operation ? k : m, a_operation ? m : k, lda};
  const Stored right{b, b_type, b_operation ? n : k, b_operation ? k : n, ldb};
  const Stored result{c, c_type, m, n, ldc};
  if (!left.valid(false) || !right.valid(false) || !result.valid(true))
    throw std::runtime_error("out of bounds: a matrix of cublasGemmEx");
  const bool tf32 = a_type == kFloat32 && (compute_type == kComputeTf32 || math_mode & kTf32Math);
  const auto scalar = [=](const void* x) {
    return wide ? *static_cast<const double*>(x) : *static_cast<const float*>(x);
  };
  emulator::submit([=, alpha = scalar(alpha), beta = scalar(beta)] {
    const auto x = left.lines(!a_operation, tf32), y = right.lines(b_operation, tf32);
    for (int64_t j = 0; j < n; ++j)
      for (int64_t i = 0; i < m; ++i) {
        double sum = 0;
        for (int64_t l = 0; l < k; ++l) sum += x[i * k + l] * y[j * k + l];
        result.set(i, j, alpha * sum + (beta ? beta * result.get(i, j) : 0));
      }
    return true;
  });
  return 0;
}

}  // namespace seqext::cuda::cublas

// Fails if the last call didn't hand the handle back as it found it.
extern "C" AOTITorchError torch_get_current_cuda_blas_handle(void** handle) {
  using namespace seqext::cuda::cublas;
  *handle = &math_mode;
  return math_mode != kTf32Math || has_workspace;
}
