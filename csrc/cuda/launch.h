// The host's side of the CUDA runtime: errors, memory and launches, all on the call's stream.
#pragma once

#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/run.h"
#include "errors.h"

namespace seqext::cuda {

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  if (error == cudaErrorMemoryAllocation) throw OutOfMemory("seqext: CUDA out of memory.");
  throw std::runtime_error(std::string("seqext: CUDA error: ") + cudaGetErrorString(error));
}

// The type of arithmetic and carried state.
inline Dtype acc_dtype_of(Dtype storage) {
  return storage == Dtype::kFloat64 ? storage : Dtype::kFloat32;
}

// The type of saved values and of the input product.
inline Dtype saved_type(const LayerConfig& shape) {
  return shape.saves_acc_dtype() ? acc_dtype_of(shape.dtype) : shape.dtype;
}

inline void clear(const Context& context, void* data, int64_t bytes) {
  if (data && bytes) check(cudaMemsetAsync(data, 0, bytes, cudaStream_t(context.stream)));
}

// Uninitialized (directions, lines, columns), where a line belongs to a token or to a rank.
inline View allocate_buffer(const Context& context, int directions, int64_t lines, int64_t columns,
                            Dtype dtype) {
  return {context.allocate(directions * lines * columns * size_of(dtype)), lines * columns, columns,
          1};
}

inline cudaLaunchConfig_t configure(const Context& context, dim3 grid, int threads,
                                    int shared_bytes) {
  cudaLaunchConfig_t config = {};
  config.gridDim = grid;
  config.blockDim = dim3(threads);
  config.dynamicSmemBytes = shared_bytes;
  config.stream = cudaStream_t(context.stream);
  return config;
}

template <class Arguments>
void launch(const Context& context, void (*kernel)(Arguments), dim3 grid, int threads,
            int shared_bytes, const Arguments& arguments) {
  const cudaLaunchConfig_t config = configure(context, grid, threads, shared_bytes);
  check(cudaLaunchKernelEx(&config, kernel, arguments));
}

}  // namespace seqext::cuda
