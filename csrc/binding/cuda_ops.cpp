// The ops' CUDA implementations, and the few plain C functions that seqext/_runtime/cuda_library.py
// declares.
#include "binding/cells.h"
#include "binding/error_code.h"
#include "binding/passes.h"
#include "cuda/run.h"

// The emulator builds this file for CPU tensors, under another name.
#ifndef SEQEXT_OPS
#define SEQEXT_OPS seqext
#define SEQEXT_DISPATCH_KEY CUDA
#endif

namespace seqext::binding {
namespace {

void check(AOTITorchError error, const char* what) {
  if (error) fail<std::runtime_error>("torch can't provide ", what);
}

class DeviceGuard {
 public:
  explicit DeviceGuard(int32_t index) {
    check(aoti_torch_create_cuda_guard(index, &guard_), "the tensors' CUDA device");
  }
  ~DeviceGuard() { aoti_torch_delete_cuda_guard(guard_); }
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  CUDAGuardHandle guard_ = nullptr;
};

void* blas_handle() {
  void* handle = nullptr;
  if (torch_get_current_cuda_blas_handle(&handle))
    fail<OutOfMemory>("CUDA out of memory. torch can't provide a cuBLAS handle");
  return handle;
}

cuda::PlanOptions request(int64_t op_flags) {
  const bool tf32 = op_flags & flags::kTf32;
  const int choice = (op_flags & flags::kVariant) >> flags::kVariantShift;
  if (op_flags & flags::kRanked) return {tf32, cuda::KernelVariant::kAny, choice};
  return {tf32, cuda::KernelVariant(choice)};
}

// Workspaces are freed when a layer's work is queued, while its kernels may still run. That is
// safe, since torch's allocator hands their memory only to later work on the same stream.
class Gpu final : public Backend {
 public:
  Gpu(Device device, int64_t flags) : device_(device), guard_(device.index) {
    check(aoti_torch_get_current_cuda_stream(device.index, &context_.stream), "the current stream");
    context_.allocate = [this](int64_t bytes) {
      return workspaces_.emplace_back(take(bytes)).data();
    };
    context_.blas_handle = blas_handle;
    context_.request = request(flags);
    if (flags & (flags::kLengths | flags::kBatchSizes) && cuda::capturing(context_))
      fail<std::runtime_error>(
          "a CUDA graph can't hold a call with lengths or packed input, since it would keep these "
          "lengths for every replay. Leave this call out of the graph, or mark the ends of "
          "sequences with reset");
  }

  void run(const Layer& layer, const ForwardParams& io) override {
    cuda::forward(context_, layer, io);
    workspaces_.clear();
  }

  void run(const Layer& layer, const BackwardParams& io) override {
    cuda::backward(context_, layer, io);
    workspaces_.clear();
  }

  void run_chunked(const std::vector<Stage<ForwardParams>>& stages) override {
    const ChunkedStack chunked_stack(stages, cuda::chunk_steps(stages[0].layer, context_.request));
    const Tensor memory = take(chunked_stack.bytes());
    chunked_stack.run_in_order(memory.data(), [this](auto& layer, auto& io) { run(layer, io); });
  }

 private:
  Tensor take(int64_t bytes) const {
    return Tensor::empty({bytes}, aoti_torch_dtype_uint8(), device_);
  }

  const Device device_;
  const DeviceGuard guard_;
  cuda::Context context_;
  std::vector<Tensor> workspaces_;
};

template <class PassCall, Op kOp>
void run_boxed(StableIValue* stack) {
  PassCall call(unbox_arguments(kOp, stack));
  Gpu gpu(call.device, call.flags());
  stack[0] = box_results(call.run(gpu));
}

}  // namespace

STABLE_TORCH_LIBRARY_IMPL(SEQEXT_OPS, SEQEXT_DISPATCH_KEY, m) {
  m.impl("forward", &run_guarded<run_boxed<ForwardCall, Op::kForward>>);
  m.impl("backward", &run_guarded<run_boxed<BackwardCall, Op::kBackward>>);
}

SEQEXT_EXPORT int seqext_take_error_code() { return int(take_error_code()); }

SEQEXT_EXPORT void seqext_register_cell(int64_t op_flags, const CustomCellEntry* cell) {
  get_custom_cell_slot(op_flags) = cell;
}

SEQEXT_EXPORT int64_t seqext_get_call_count(int variant, int backward) {
  return cuda::get_call_count(cuda::KernelVariant(variant), cuda::Pass(backward));
}

// The variant that would run one pass over dense input on the current device, or -1 on a CUDA
// error.
SEQEXT_EXPORT int seqext_get_kernel_variant(int64_t op_flags, int element_bytes, int64_t input,
                                            int64_t hidden, int64_t rows, int64_t steps) try {
  LayerConfig shape;
  shape.set_cell(int(op_flags & flags::kCell));
  shape.dtype = element_bytes == 8   ? Dtype::kFloat64
                : element_bytes == 4 ? Dtype::kFloat32
                                     : Dtype::kFloat16;
  shape.directions = op_flags & flags::kBidirectional ? 2 : 1;
  shape.input = input, shape.hidden = shape.output = hidden;
  shape.projected = op_flags & flags::kProjection, shape.layer_norm = op_flags & flags::kLayerNorm;
  const auto pass = op_flags & flags::kWeightGrad ? cuda::Pass::kBackward : cuda::Pass::kForward;
  const Batch batch{steps, rows};
  if (cuda::takes_single_step(shape, batch, pass, request(op_flags)))
    return int(cuda::KernelVariant::kSingleStep);
  const cuda::DeviceProperties hardware = cuda::get_device_properties();
  return int(cuda::make_plan(shape, batch, pass, request(op_flags), hardware).variant);
} catch (const std::exception&) {
  return -1;
}

}  // namespace seqext::binding
