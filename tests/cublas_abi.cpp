// Compiles only if csrc/cuda/cublas_abi.h agrees with NVIDIA's header. `.ci/cuda all` runs it.
#include "cuda/cublas_abi.h"

#include <cublas_v2.h>

#include <type_traits>

using namespace seqext::cuda::cublas;

static_assert(kAllocationFailed == CUBLAS_STATUS_ALLOC_FAILED);
static_assert(kPlain == CUBLAS_OP_N && kTransposed == CUBLAS_OP_T);
static_assert(kFloat32 == CUDA_R_32F && kFloat64 == CUDA_R_64F);
static_assert(kFloat16 == CUDA_R_16F && kBFloat16 == CUDA_R_16BF);
static_assert(kCompute32 == CUBLAS_COMPUTE_32F && kCompute64 == CUBLAS_COMPUTE_64F);
static_assert(kComputeTf32 == CUBLAS_COMPUTE_32F_FAST_TF32);
static_assert(kDefaultAlgorithm == CUBLAS_GEMM_DEFAULT);
static_assert(kFullPrecisionReductions ==
              (CUBLAS_DEFAULT_MATH | CUBLAS_MATH_DISALLOW_REDUCED_PRECISION_REDUCTION));

// A type as we declare it.
template <class T>
using Ours = std::conditional_t<
    std::is_same_v<T, cublasHandle_t> || std::is_same_v<T, cudaStream_t>, void*,
    std::conditional_t<std::is_same_v<T, cublasMath_t*>, int*,
                       std::conditional_t<std::is_enum_v<T> && sizeof(T) == sizeof(int), int, T>>>;

template <class... Argument>
constexpr bool agree(cublasStatus_t (*)(Argument...), int (*)(Ours<Argument>...)) {
  return true;
}

static_assert(agree(cublasGetMathMode, get_math_mode));
static_assert(agree(cublasSetMathMode, set_math_mode));
static_assert(agree(cublasSetStream_v2, set_stream));
static_assert(agree(cublasSetWorkspace_v2, set_workspace));
// The header overloads this name; the C function is the one that takes a cublasComputeType_t.
using Gemm = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t, int, int, int,
                            const void*, const void*, cudaDataType, int, const void*, cudaDataType,
                            int, const void*, void*, cudaDataType, int, cublasComputeType_t,
                            cublasGemmAlgo_t);
static_assert(agree(static_cast<Gemm*>(cublasGemmEx), gemm));
