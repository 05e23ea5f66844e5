// The ops' schemas, and their CPU implementations. One op runs a whole stack, time-major.
//
// Each argument of an op costs time on every call, so the tensors come in one list, and `mode`,
// the flags of flags.h, says which are there. In order:
//   input, the initial states, the weights as a module's parameters() has them,
//   batch_sizes, lengths, reset, then each layer's masks: all of dropout, of recurrent dropout,
//   and of zoneout, which has one for each state.
// `forward` returns those that its mode asks for of:
//   output, the final states, the outputs of the layers below the top, each later state's history
//   in each layer, and each layer's saved values.
// `frozen.stack` is the same with packed weights. `backward` takes forward's tensors, the lower
// layers' outputs, the saved values, then the results' gradients. It returns those requested of:
//   the gradients of the input, the initial states and the weights.
#include "binding/ops.h"

#include <atomic>

#include "binding/block_pool.h"
#include "binding/error_code.h"
#include "binding/passes.h"
#include "binding/precision.h"
#include "cpu/run.h"

namespace seqext::binding {
namespace {

class Cpu final : public Backend {
 public:
  Cpu() { torch_get_num_threads(&threads_); }
  void run(const Layer& layer, const ForwardParams& io) override {
    cpu::forward(layer, io, threads_);
  }
  void run(const Layer& layer, const BackwardParams& io) override {
    cpu::backward(layer, io, threads_);
  }
  void run_chunked(const std::vector<Stage<ForwardParams>>& stages) override {
    cpu::run_chunked(stages, threads_);
  }
  Tensor saved_tensor(const Sizes& sizes, int32_t dtype, int element_bytes) override {
    return allocate_pooled_tensor(sizes, dtype, element_bytes);
  }

 private:
  uint32_t threads_ = 1;
};

std::atomic<bool> has_precision_getters;

template <class PassCall>
std::vector<Tensor> run_pass(PassCall&& call) {
  if (cpu::could_use_int16(call.first_layer()) && has_precision_getters && is_int16_requested())
    call.allow_tf32();
  Cpu cpu;
  return call.run(cpu);
}

template <Op kOp>
void run_boxed(StableIValue* stack) {
  stack[0] = box_results(run_on_cpu(kOp, unbox_arguments(kOp, stack), false));
}

std::atomic<int64_t> call_counts[kOpCount][2];

}  // namespace

std::vector<Tensor> run_on_cpu(Op op, OpArguments arguments, bool is_direct) {
  std::vector<Tensor> results =
      op == Op::kBackward ? run_pass(BackwardCall(std::move(arguments)))
                          : run_pass(ForwardCall(std::move(arguments), op == Op::kFrozen));
  call_counts[int(op)][is_direct].fetch_add(1, std::memory_order_relaxed);
  return results;
}

void enable_precision_getters() { has_precision_getters = true; }

int64_t get_call_count(Op op, bool is_direct) {
  return call_counts[int(op)][true] + (is_direct ? 0 : call_counts[int(op)][false].load());
}

STABLE_TORCH_LIBRARY(seqext, m) {
  m.def("forward(Tensor[] tensors, int mode, float zoneout) -> Tensor[]");
  m.def(
      "frozen.stack(Tensor[] tensors, int mode, float zoneout, int hidden, int output) -> "
      "Tensor[]");
  m.def("backward(Tensor[] tensors, int mode, float zoneout, float clip) -> Tensor[]");
}

STABLE_TORCH_LIBRARY_IMPL(seqext, CPU, m) {
  m.impl("forward", &run_guarded<run_boxed<Op::kForward>>);
  m.impl("frozen.stack", &run_guarded<run_boxed<Op::kFrozen>>);
  m.impl("backward", &run_guarded<run_boxed<Op::kBackward>>);
}

}  // namespace seqext::binding
