// The CUDA backend's entry points. They queue work on a stream and never wait for the device.
#pragma once

#include <functional>

#include "cuda/plan.h"
#include "layer.h"

namespace seqext::cuda {

// What a call borrows from its caller. The tensors' device must be the current one.
struct Context {
  void* stream = nullptr;
  // Memory that stays valid for all the work that the call queues on the stream.
  std::function<void*(int64_t bytes)> allocate;
  // A cuBLAS handle that is bound to the stream.
  void* (*blas_handle)() = nullptr;
  PlanOptions request;
};

void forward(const Context& context, const Layer& layer, const ForwardParams& results);
void backward(const Context& context, const Layer& layer, const BackwardParams& gradients);

// Whether the stream's work is being recorded in a graph.
bool capturing(const Context& context);

// The current device, and what the code that was built for it can use.
DeviceProperties get_device_properties();

// How many calls a variant has served, so that tests can tell a kernel from its fallback.
int64_t get_call_count(KernelVariant variant, Pass pass);

}  // namespace seqext::cuda
