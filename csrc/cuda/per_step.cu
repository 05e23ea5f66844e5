// The general path's time loops. Its kernels are in per_step.h.
#include <algorithm>

#include "cuda/per_step.h"

namespace seqext::cuda {
namespace {

constexpr int kMaxSlices = 1024;

// The host's side of a time loop.
template <class PassProblem>
class Stepper {
 public:
  static constexpr bool kForward = std::is_same_v<PassProblem, ForwardProblem>;

  Stepper(const Context& context, const Blas& blas, const Batch& batch, const PassProblem& problem)
      : context_(context), blas_(blas), batch_(batch), shape_(problem.shape), s_{problem} {
    const auto buffer = [&](int64_t columns, Dtype dtype) {
      return allocate_buffer(context, shape_.directions, batch.size, columns, dtype);
    };
    const Dtype real = acc_dtype_of(shape_.dtype);
    for (int s = 0; s < shape_.states; ++s) s_.states[s] = buffer(shape_.state_size(s), real);
    s_.operand = buffer(kForward ? shape_.output : shape_.width(), shape_.dtype);
    s_.product = buffer(kForward ? shape_.width() : shape_.output, real);
    s_.next_state = buffer(shape_.hidden, real);
    if (shape_.projected)
      s_.to_project = buffer(kForward ? shape_.hidden : shape_.output, shape_.dtype);
    if (shape_.loaded) launch_ = kForward ? shape_.loaded->forward : shape_.loaded->backward;
    BuiltinCells::visit(shape_.cell, [&](auto cell) {
      using Cell = decltype(cell);
      launch_ = shape_.dtype == Dtype::kFloat64 ? launch_any_type<Cell, double, PassProblem>
                                                : launch_any_type<Cell, float, PassProblem>;
    });
  }

  void initial_state() { run(-1, kBothPhases); }

  void recurrent_product(int64_t step) {
    if (shape_.recurrent)
      multiply(step, &Parameters::weight_hh, shape_.width(), shape_.output, s_.operand, s_.product);
  }

  void rest_of_step(int64_t step) {
    if (!shape_.projected) return run(step, kBothPhases);
    run(step, kForward ? kGatePhase : kOutputPhase);
    multiply(step, &Parameters::weight_hr, shape_.output, shape_.hidden, s_.to_project,
             s_.next_state);
    run(step, kForward ? kOutputPhase : kGatePhase);
  }

 private:
  void run(int64_t step, int phases) {
    const int64_t rows = step < 0 ? batch_.size : batch_.active_size(step);
    const int64_t slices =
        shape_.layer_norm ? 1 : std::min<int64_t>(divide_up(shape_.hidden, kThreads), kMaxSlices);
    s_.step = int(step), s_.phases = phases;
    if (!rows) return;
    const dim3 grid(rows, slices, shape_.directions);
    cudaError_t error = cudaSuccess;
    const Launch<PassProblem> launch{configure(context_, grid, kThreads, kWarps * sizeof(double)),
                                     s_, error};
    launch_(&launch);
    check(error);
  }

  // Applies a weight of (outputs, inputs) to the active rows, or in backward its transpose.
  void multiply(int64_t step, void* Parameters::* which, int64_t outputs, int64_t inputs,
                const View& from, const View& to) const {
    for (int d = 0; d < shape_.directions; ++d) {
      const Matrix weight{s_.problem.parameters[d].*which, inputs, kForward};
      blas_.multiply(batch_.active_size(step), kForward ? outputs : inputs,
                     kForward ? inputs : outputs, matrix(from, d, shape_.dtype), weight,
                     matrix(to, d, acc_dtype_of(shape_.dtype)), Blas::kSetAcc);
    }
  }

  const Context& context_;
  const Blas& blas_;
  const Batch& batch_;
  const LayerConfig& shape_;
  Step<PassProblem> s_;
  void (*launch_)(const void*) = nullptr;
};

}  // namespace

void run_per_step(const Context& context, const Blas& blas, const Batch& batch,
                  const ForwardProblem& problem) {
  Stepper stepper(context, blas, batch, problem);
  stepper.initial_state();
  for (int64_t step = 0; step < batch.seq_len; ++step) {
    stepper.recurrent_product(step);
    stepper.rest_of_step(step);
  }
}

void run_per_step(const Context& context, const Blas& blas, const Batch& batch,
                  const BackwardProblem& problem) {
  Stepper stepper(context, blas, batch, problem);
  for (int64_t step = batch.seq_len; step--;) {
    stepper.rest_of_step(step);
    if (step || problem.d_initial[0].data) stepper.recurrent_product(step);
  }
  if (problem.d_initial[0].data) stepper.initial_state();
}

}  // namespace seqext::cuda
