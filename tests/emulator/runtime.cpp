#include <torch/csrc/stable/c/shim.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "emulator.h"

namespace emulator {

Settings settings;

namespace {

constexpr size_t kDefaultSharedBytes = 48 << 10;
char the_stream;
alignas(16) char constant_memory[4096];
std::map<const void*, size_t> allowed_shared_bytes;
std::vector<std::function<bool()>> captured;
std::vector<AtenTensorHandle> held;  // a call's new tensors, as a graph's pool would keep them

cudaError_t reject(const char* message) {
  last_fault = message;
  return cudaErrorLaunchFailure;
}

size_t extent(AtenTensorHandle tensor) {
  int64_t count, *sizes, *strides, last = 0;
  int32_t dtype;
  aoti_torch_get_dim(tensor, &count), aoti_torch_get_dtype(tensor, &dtype);
  aoti_torch_get_sizes(tensor, &sizes), aoti_torch_get_strides(tensor, &strides);
  if (std::count(sizes, sizes + count, 0)) return 0;
  for (int64_t i = 0; i < count; ++i) last += (sizes[i] - 1) * strides[i];
  return (last + 1) * aoti_torch_dtype_element_size(dtype);
}

}  // namespace

bool submit(std::function<bool()> work) { return captured.emplace_back(std::move(work))(); }

int architecture() { return settings.architecture; }

int resident_blocks(int threads, size_t shared_bytes) {
  return std::min<int>(512 / threads, settings.shared_bytes / std::max<size_t>(shared_bytes, 1));
}

cudaError_t allow_shared_memory(const void* kernel, int bytes) {
  if (bytes > settings.shared_bytes) return reject("more shared memory than the device has");
  allowed_shared_bytes[kernel] = bytes;
  return cudaSuccess;
}

cudaError_t launch(const cudaLaunchConfig_t& config, Kernel kernel, const void* arguments,
                   size_t bytes) {
  const dim3 grid = config.gridDim, block = config.blockDim;
  if (config.stream != cudaStream_t(&the_stream)) return reject("a launch on the wrong stream");
  if (!grid.x || !grid.y || !grid.z || grid.x >> 31 || grid.y >> 16 || grid.z >> 16 || !block.x ||
      block.x > 1024 || block.x % 32 || block.y * block.z != 1)
    return reject("invalid launch configuration");
  if (config.dynamicSmemBytes >
      std::max(kDefaultSharedBytes, allowed_shared_bytes[kernel.function]))
    return reject("more shared memory than the kernel was allowed");
  unsigned together = 1;
  const bool is_cluster =
      config.numAttrs && config.attrs->id == cudaLaunchAttributeClusterDimension;
  if (is_cluster) {
    together = config.attrs->val.clusterDim.x;
    if (settings.architecture < 90 || grid.x % together) return reject("invalid cluster launch");
    if (settings.refuse || together > 8) return cudaErrorInvalidClusterSize;
  } else if (config.numAttrs && config.attrs->val.cooperative) {
    together = grid.x;
    const unsigned room = settings.processors * resident_blocks(block.x, config.dynamicSmemBytes);
    if (settings.refuse || together > room) return cudaErrorCooperativeLaunchTooLarge;
  }
  const bool ran = submit([=, copy = std::string(static_cast<const char*>(arguments), bytes)] {
    copy.copy(constant_memory, bytes);
    return run_grid(config, together, is_cluster,
                    [&] { kernel.call(kernel.function, constant_memory); });
  });
  return ran ? cudaSuccess : cudaErrorLaunchFailure;
}

}  // namespace emulator

using namespace emulator;

cudaError_t cudaGetLastError() { return cudaSuccess; }
const char* cudaGetErrorString(cudaError_t) { return last_fault.c_str(); }

cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int) {
  const int values[] = {settings.processors, settings.shared_bytes, settings.architecture >= 90, 1};
  *value = values[attribute];
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  *status = settings.replay ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* data, int value, size_t bytes, cudaStream_t stream) {
  if (stream != cudaStream_t(&the_stream)) return reject("a memset on the wrong stream");
  if (!in_region(data, bytes, true)) return reject("out of bounds: a memset");
  submit([=] { return std::memset(data, value, bytes) != nullptr; });
  return cudaSuccess;
}

extern "C" {

__attribute__((visibility("default"))) Settings* emulator_settings() { return &settings; }
__attribute__((visibility("default"))) const char* emulator_fault() { return last_fault.c_str(); }

AOTITorchError aoti_torch_get_current_cuda_stream(int32_t, void** stream) {
  *stream = &the_stream;
  return 0;
}

// The guard spans a call's work.
AOTITorchError aoti_torch_create_cuda_guard(int32_t, CUDAGuardHandle*) {
  last_fault.clear();
  return 0;
}

AOTITorchError aoti_torch_delete_cuda_guard(CUDAGuardHandle) {
  for (size_t i = 0; settings.replay && last_fault.empty() && i < captured.size(); ++i)
    captured[i]();
  captured.clear();
  for (AtenTensorHandle tensor : std::exchange(held, {})) aoti_torch_delete_tensor_object(tensor);
  forget_regions();
  return 0;
}

// The linker's --wrap sends the binding's calls here. Device memory is the tensors that it has
// asked about. Only new ones can be written, and they start as NaN.
decltype(torch_get_const_data_ptr) __real_torch_get_const_data_ptr;
decltype(aoti_torch_empty_strided) __real_aoti_torch_empty_strided;

AOTITorchError __wrap_torch_get_const_data_ptr(AtenTensorHandle tensor, const void** data) {
  const AOTITorchError error = __real_torch_get_const_data_ptr(tensor, data);
  if (!error) add_region(*data, extent(tensor), false);
  return error;
}

AOTITorchError __wrap_aoti_torch_empty_strided(int64_t count, const int64_t* sizes,
                                               const int64_t* strides, int32_t dtype, int32_t type,
                                               int32_t index, AtenTensorHandle* tensor) {
  const AOTITorchError error =
      __real_aoti_torch_empty_strided(count, sizes, strides, dtype, type, index, tensor);
  if (error || !extent(*tensor)) return error;
  aoti_torch_new_tensor_handle(*tensor, &held.emplace_back());
  void* data;
  aoti_torch_get_data_ptr(*tensor, &data);
  std::memset(data, 0xff, extent(*tensor));
  add_region(data, extent(*tensor) - settings.short_global, true);
  return 0;
}
}
