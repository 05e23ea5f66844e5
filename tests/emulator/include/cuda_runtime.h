// The part of CUDA C++ and its runtime that csrc/cuda uses, for a host compiler.
#pragma once

#include <math.h>

#include <cstddef>
#include <cstdint>

#define __global__
#define __device__
#define __forceinline__ inline
#define __grid_constant__
#define __launch_bounds__(...)

struct dim3 {
  unsigned x, y, z;
  dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
};
struct alignas(16) uint4 {
  uint32_t x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};

extern dim3 threadIdx, blockIdx, blockDim, gridDim;

enum cudaError_t {
  cudaSuccess,
  cudaErrorLaunchFailure,
  cudaErrorMemoryAllocation,
  cudaErrorCooperativeLaunchTooLarge,
  cudaErrorInvalidClusterSize,
  cudaErrorLaunchOutOfResources,
  cudaErrorNotSupported
};
enum cudaDeviceAttr {
  cudaDevAttrMultiProcessorCount,
  cudaDevAttrMaxSharedMemoryPerBlockOptin,
  cudaDevAttrClusterLaunch,
  cudaDevAttrCooperativeLaunch
};
enum cudaFuncAttribute { cudaFuncAttributeMaxDynamicSharedMemorySize };
enum cudaLaunchAttributeID {
  cudaLaunchAttributeClusterDimension = 1,
  cudaLaunchAttributeCooperative
};
enum cudaStreamCaptureStatus { cudaStreamCaptureStatusNone, cudaStreamCaptureStatusActive };
using cudaStream_t = struct CUstream_st*;

struct cudaFuncAttributes {
  int ptxVersion;
};
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  union {
    struct {
      unsigned x, y, z;
    } clusterDim;
    int cooperative;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 gridDim, blockDim;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};

namespace emulator {
struct Kernel {
  const void* function;
  void (*call)(const void* function, const void* arguments);
};
cudaError_t launch(const cudaLaunchConfig_t& config, Kernel kernel, const void* arguments,
                   size_t bytes);
cudaError_t allow_shared_memory(const void* kernel, int bytes);
int resident_blocks(int threads, size_t shared_bytes);
int architecture();
}  // namespace emulator

cudaError_t cudaGetLastError();
const char* cudaGetErrorString(cudaError_t error);
cudaError_t cudaGetDevice(int* device);
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device);
cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status);
cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream);

template <class Kernel>
cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* attributes, Kernel*) {
  attributes->ptxVersion = emulator::architecture();
  return cudaSuccess;
}

template <class Kernel>
cudaError_t cudaFuncSetAttribute(Kernel* kernel, cudaFuncAttribute, int bytes) {
  return emulator::allow_shared_memory(reinterpret_cast<const void*>(kernel), bytes);
}

template <class Kernel>
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, Kernel*, int threads,
                                                          size_t shared_bytes) {
  *blocks = emulator::resident_blocks(threads, shared_bytes);
  return cudaSuccess;
}

template <class Arguments>
cudaError_t cudaLaunchKernelEx(const cudaLaunchConfig_t* config, void (*kernel)(Arguments),
                               const Arguments& arguments) {
  static_assert(sizeof(Arguments) <= 4096, "more than a kernel's arguments may hold");
  const auto call = [](const void* kernel, const void* copy) {
    reinterpret_cast<void (*)(Arguments)>(kernel)(*static_cast<const Arguments*>(copy));
  };
  return emulator::launch(*config, {reinterpret_cast<const void*>(kernel), call}, &arguments,
                          sizeof arguments);
}
