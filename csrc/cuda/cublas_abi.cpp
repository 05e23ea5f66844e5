// Calls the cuBLAS that torch links to. The handle is torch's, and a symbol that the loader bound
// by name alone could come from another major version, which ONNX Runtime may have loaded globally.
#include "cuda/cublas_abi.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace seqext::cuda::cublas {
namespace {

// dlsym searches a library's own dependencies, and not the global scope.
void* find_symbol(const char* name) {
  static void* const torch_cuda = dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD);
  if (void* symbol = torch_cuda ? dlsym(torch_cuda, name) : nullptr) return symbol;
  throw std::runtime_error(std::string("seqext: libtorch_cuda.so links to no ") + name);
}

// Calls the cuBLAS function `name`, which has the type of kWrapper.
template <auto kWrapper, class... Argument>
int call(const char* name, Argument... arguments) {
  static const auto function = reinterpret_cast<decltype(kWrapper)>(find_symbol(name));
  return function(arguments...);
}

}  // namespace

int get_math_mode(void* handle, int* mode) {
  return call<get_math_mode>("cublasGetMathMode", handle, mode);
}

int set_math_mode(void* handle, int mode) {
  return call<set_math_mode>("cublasSetMathMode", handle, mode);
}

int set_stream(void* handle, void* stream) {
  return call<set_stream>("cublasSetStream_v2", handle, stream);
}

int set_workspace(void* handle, void* data, size_t bytes) {
  return call<set_workspace>("cublasSetWorkspace_v2", handle, data, bytes);
}

int gemm(void* handle, int a_operation, int b_operation, int m, int n, int k, const void* alpha,
         const void* a, int a_type, int lda, const void* b, int b_type, int ldb, const void* beta,
         void* c, int c_type, int ldc, int compute_type, int algorithm) {
  return call<gemm>("cublasGemmEx", handle, a_operation, b_operation, m, n, k, alpha, a, a_type,
                    lda, b, b_type, ldb, beta, c, c_type, ldc, compute_type, algorithm);
}

}  // namespace seqext::cuda::cublas
