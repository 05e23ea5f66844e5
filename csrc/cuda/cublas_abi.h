// The little of cuBLAS that we call. Declaring it here lets the library build with a bare nvcc;
// .ci/cuda compares it with NVIDIA's header. Handles are pointers and enums are ints.
#pragma once

#include <cstddef>

namespace seqext::cuda::cublas {

constexpr int kAllocationFailed = 3;
constexpr int kPlain = 0, kTransposed = 1;
constexpr int kFloat32 = 0, kFloat64 = 1, kFloat16 = 2, kBFloat16 = 14;
constexpr int kCompute32 = 68, kCompute64 = 70, kComputeTf32 = 77;
constexpr int kDefaultAlgorithm = -1;
constexpr int kFullPrecisionReductions = 16;

int get_math_mode(void* handle, int* mode);
int set_math_mode(void* handle, int mode);
int set_stream(void* handle, void* stream);
int set_workspace(void* handle, void* data, size_t bytes);
int gemm(void* handle, int a_operation, int b_operation, int m, int n, int k, const void* alpha,
         const void* a, int a_type, int lda, const void* b, int b_type, int ldb, const void* beta,
         void* c, int c_type, int ldc, int compute_type, int algorithm);

}  // namespace seqext::cuda::cublas
