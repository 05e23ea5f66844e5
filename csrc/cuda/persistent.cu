// All steps in one launch, with the recurrent weights on chip; plan.h describes the division of
// work. A thread keeps its unit's state in registers, and its loads and stores of global memory
// overlap the group's barrier, the loads being for the step after next.
#include <algorithm>

#include "cuda/block_group.h"
#include "cuda/product.h"
#include "cuda/unit.h"

namespace seqext::cuda {
namespace {

template <class PassProblem>
struct Arguments {
  PassProblem problem;
  BlockGroupLaunch launch;
};

// A thread's row and unit. Threads that have none get a row of length 0, and only multiply.
template <class Cell, class T>
struct ThreadCoord {
  int direction, row, local_index;  // the last two count within the group and within the block
  int64_t first_rank;
  int steps;
  bool taken;
  HiddenUnit<Cell, T> unit;

  // Teams with the longest rows come first, so that they start first.
  template <class PassProblem>
  SEQEXT_DEVICE ThreadCoord(const PassProblem& problem, const BlockGroup& group)
      : direction(int(group.index & (problem.shape.directions - 1))),
        row(threadIdx.x / group.plan.units),
        local_index(threadIdx.x % group.plan.units),
        first_rank((group.index >> (problem.shape.directions - 1)) * group.plan.rows),
        steps(Row<T>(problem, direction, first_rank).length),
        taken(row < group.plan.rows && first_rank + row < problem.batch.size &&
              group.block * group.plan.units + local_index < problem.shape.hidden),
        unit(problem, Row<T>(problem, direction, first_rank + (taken ? row : 0)),
             taken ? group.block * group.plan.units + local_index : 0) {
    if (!taken) unit.length = 0;
  }

  // Returns the block's product, with its weights in shared memory.
  template <class Staged, bool kTransposed>
  SEQEXT_DEVICE Product<T, Staged, kTransposed> stage_weights(const BlockGroup& group) const {
    const Product<T, Staged, kTransposed> product(group.plan, unit.parameters().weight_hh,
                                                  unit.problem.shape,
                                                  group.block * group.plan.units);
    group.clear_shared_memory();
    product.stage_weights();
    return product;
  }

  // Token::before. It is itself a load, so it runs a step before the loads that need it.
  SEQEXT_DEVICE int find(int step) const {
    return unit.is_active(step) ? unit.tokens_before(step) : 0;
  }

  // Adds the parts of this thread's first kCount results, which lie plan.units apart.
  template <int kCount>
  SEQEXT_DEVICE void add_parts(const Plan& plan, const float* sums, float* totals) const {
    sums += row * plan.sum_pitch + local_index;
#pragma unroll(kCount == 1 ? 4 : 1)
    for (int part = 0; part < plan.parts; ++part, sums += plan.rows * plan.sum_pitch)
#pragma unroll
      for (int i = 0; i < kCount; ++i) totals[i] += sums[i * plan.units];
  }
};

template <class Cell, class T, class Staged>
__global__ void __launch_bounds__(kMaxGroupThreads, 1)
    persistent_forward(const __grid_constant__ Arguments<ForwardProblem> arguments) {
  constexpr int kGates = Cell::kGates;
  using State = typename HiddenUnit<Cell, T>::State;
  struct Inputs {
    int before;
    T product[kGates];
    typename HiddenUnit<Cell, T>::StepMasks masks;
  };
  const ForwardProblem& problem = arguments.problem;
  const Plan& plan = arguments.launch.plan;
  BlockGroup group(arguments.launch);
  const ThreadCoord<Cell, T> coord(problem, group);
  const auto& unit = coord.unit;
  const auto product = coord.template stage_weights<Staged, false>(group);

  float* sums = reinterpret_cast<float*>(shared_memory() + plan.sums_offset);
  const StridedPtr<T> input_product = unit.in_buffer(problem.input_product);
  const float mask = unit.mask(unit.unit);
  float biases[2][kGates];
  unit.read_biases(biases);
  State state = unit.read_initial(problem);
  int ahead = coord.find(0);
  const auto load = [&](int step) {
    Inputs inputs{ahead};
    if (unit.is_active(step)) {
#pragma unroll
      for (int g = 0; g < kGates; ++g) inputs.product[g] = input_product[ahead][g * unit.hidden];
      inputs.masks = unit.masks(unit.token(step, ahead));
    }
    ahead = coord.find(step + 1);
    return inputs;
  };
  Inputs now{}, next = load(0);
  const char* operand = nullptr;

  // Step -1 only hands round the initial state.
  for (int step = -1; step < coord.steps; ++step) {
    if (step >= 0) {
      product.run(operand,
                  [&](int part, int m) { return sums + part * plan.rows * plan.sum_pitch + m; });
      __syncthreads();
    }
    const State prev_state = state;
    float saved[Cell::kSaved] = {};
    if (unit.is_active(step)) {
      float x[kGates], h[kGates];
#pragma unroll
      for (int g = 0; g < kGates; ++g)
        x[g] = float(now.product[g]) + biases[kInput][g], h[g] = biases[kRecurrent][g];
      coord.template add_parts<kGates>(plan, sums, h);
      state = unit.advance(prev_state, x, h, now.masks, saved);
    }
    const State next_state = state;
    // A row that has ended leaves a stale operand, whose results nobody reads.
    const bool goes_on = unit.is_active(step + 1);
    if (goes_on && unit.resets_between(now.masks, next.masks)) state = {};
    const float h = state.of[0] * mask;
    if (goes_on)
      product.template write_operand<1>(coord.row, unit.unit, 0, &h, [&](int offset, auto value) {
        group.broadcast(offset, value);
      });
    const bool more = step + 1 < coord.steps;
    if (more) group.arrive();
    if (unit.is_active(step))
      unit.record(unit.token(step, now.before), prev_state, next_state, saved);
    now = next, next = load(step + 2);
    if (more) operand = group.receive_operand();
  }
  if (coord.taken) unit.write_final(problem, state);
}

template <class Cell, class T, class Staged>
__global__ void __launch_bounds__(kMaxGroupThreads, 1)
    persistent_backward(const __grid_constant__ Arguments<BackwardProblem> arguments) {
  constexpr int kGates = Cell::kGates;
  using SavedStep = typename HiddenUnit<Cell, T>::SavedStep;
  struct Inputs {
    int before;
    SavedStep saved_step;
  };
  const BackwardProblem& problem = arguments.problem;
  const Plan& plan = arguments.launch.plan;
  BlockGroup group(arguments.launch);
  const ThreadCoord<Cell, T> coord(problem, group);
  const auto& unit = coord.unit;
  const auto product = coord.template stage_weights<Staged, true>(group);

  char* operand = shared_memory() + plan.operand_offset;
  const StridedPtr<T> d_x = unit.template in_buffer<T>(problem.d_products[kInput]);
  const StridedPtr<T> d_h = unit.template in_buffer<T>(problem.d_products[kRecurrent]);
  const float mask = unit.mask(unit.unit), clip = problem.bound.as<float>();
  auto d = unit.read_final_gradient(problem);
  int ahead = coord.find(coord.steps - 1);
  const auto load = [&](int step) {
    const Inputs inputs{ahead,
                        unit.is_active(step) ? unit.recall(unit.token(step, ahead)) : SavedStep{}};
    ahead = coord.find(step - 1);
    return inputs;
  };
  Inputs now = load(coord.steps - 1), next = load(coord.steps - 2);

  for (int step = coord.steps - 1; step >= 0; --step) {
    float dx[kGates] = {}, dh[kGates] = {};
    if (unit.is_active(step)) d = unit.retreat(now.saved_step, d, clip, dx, dh);
    if (unit.is_active(step))
      product.template write_operand<kGates>(
          coord.row, coord.local_index, plan.units, dh, [&](int offset, auto value) {
            *reinterpret_cast<decltype(value)*>(operand + offset) = value;
          });
    __syncthreads();
    product.run(operand, [&](int part, int m) { return group.partial_sum_target(part, m); });
    group.arrive();
    if (unit.is_active(step)) {
#pragma unroll
      for (int g = 0; g < kGates; ++g) {
        d_h[now.before][g * unit.hidden] = T(dh[g]);
        if (!Cell::kSumsProducts) d_x[now.before][g * unit.hidden] = T(dx[g]);
      }
    }
    const bool is_reset = unit.resets_between(next.saved_step.masks, now.saved_step.masks);
    now = next, next = load(step - 2);
    const float* sums = group.receive_sums();
    if (unit.is_active(step)) {
      float sum = 0;
      coord.template add_parts<1>(plan, sums, &sum);
      d = unit.pass_to_previous_step(is_reset, d, sum * mask);
    }
  }
  if (coord.taken) unit.write_initial_gradient(problem, d);
}

// Whether the error says that the blocks can't be placed as asked, which leaves the stream intact.
bool is_launch_rejected(cudaError_t error) {
  return error == cudaErrorCooperativeLaunchTooLarge || error == cudaErrorInvalidClusterSize ||
         error == cudaErrorLaunchOutOfResources || error == cudaErrorNotSupported;
}

template <class PassProblem>
bool launch_groups(const Context& context, void (*kernel)(Arguments<PassProblem>), const Plan& plan,
                   const PassProblem& problem) {
  // Always the device's limit, since another thread may be about to launch with another plan.
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                             get_device_properties().shared_bytes));
  Arguments<PassProblem> arguments{problem, {plan}};
  cudaLaunchConfig_t config = configure(context, dim3(), plan.threads, plan.shared_bytes);
  cudaLaunchAttribute attribute = {};
  config.attrs = &attribute;
  config.numAttrs = plan.variant == KernelVariant::kBlock ? 0 : 1;
  if (plan.variant == KernelVariant::kCluster) {
    attribute.id = cudaLaunchAttributeClusterDimension;
    attribute.val.clusterDim.x = plan.blocks;
    attribute.val.clusterDim.y = attribute.val.clusterDim.z = 1;
  }
  if (plan.variant == KernelVariant::kGrid) {
    // Blocks that wait for each other must all be resident. The plan has one to a processor.
    int resident = 0;
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&resident, kernel, plan.threads,
                                                        plan.shared_bytes));
    if (resident == 0) return false;
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
    const int64_t counters = plan.group_count * kCounterPitch * sizeof(uint32_t);
    const int64_t exchange_buffers = plan.groups_per_launch * 2 * plan.exchange_buffer_bytes;
    char* memory = static_cast<char*>(context.allocate(counters + exchange_buffers));
    // On the stream, so that a graph replays it. Forward's buffers carry the operand's padding.
    clear(context, memory,
          counters + (std::is_same_v<PassProblem, ForwardProblem> ? exchange_buffers : 0));
    arguments.launch.counters = reinterpret_cast<uint32_t*>(memory);
    arguments.launch.exchange_buffers = memory + counters;
  }
  for (int64_t first = 0; first < plan.group_count; first += plan.groups_per_launch) {
    arguments.launch.first_group = first;
    config.gridDim = dim3(std::min(plan.groups_per_launch, plan.group_count - first) * plan.blocks);
    const cudaError_t error = cudaLaunchKernelEx(&config, kernel, arguments);
    if (first == 0 && is_launch_rejected(error)) {
      cudaGetLastError();
      return false;
    }
    check(error);
  }
  return true;
}

template <class PassProblem>
bool run(const Context& context, const Plan& plan, const PassProblem& problem) {
  void (*kernel)(Arguments<PassProblem>) = nullptr;
  visit_cell_and_type(problem.shape, [&](auto cell, auto type) {
    using T = decltype(type);
    const auto choose = [&](auto staged) {
      if constexpr (std::is_same_v<PassProblem, ForwardProblem>) {
        kernel = persistent_forward<decltype(cell), T, decltype(staged)>;
      } else {
        kernel = persistent_backward<decltype(cell), T, decltype(staged)>;
      }
    };
    if constexpr (std::is_same_v<T, double>) {
      throw std::logic_error("seqext: float64 has no persistent kernel");
    } else if constexpr (std::is_same_v<T, float>) {
      plan.scaled ? choose(__half{}) : choose(T{});
    } else {
      choose(T{});
    }
  });
  return launch_groups(context, kernel, plan, problem);
}

}  // namespace

bool run_persistent(const Context& context, const Plan& plan, const ForwardProblem& problem) {
  return run(context, plan, problem);
}

bool run_persistent(const Context& context, const Plan& plan, const BackwardProblem& problem) {
  return run(context, plan, problem);
}

}  // namespace seqext::cuda
