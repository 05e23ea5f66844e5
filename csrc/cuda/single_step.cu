// One step of one direction in one launch, straight from torch's weight layout. A step this small
// costs what its launches cost, so backward recomputes gate gradients rather than launch twice.
#include "cuda/unit.h"

namespace seqext::cuda {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;
constexpr int kRows = kSingleStepRows;
constexpr int kLaneColumns = 4;  // of a weight gradient

SEQEXT_DEVICE int64_t side_size(const LayerConfig& shape, int side) {
  return side == kInput ? shape.input : shape.hidden;
}

template <class T>
SEQEXT_DEVICE T* side_weights(const Parameters& parameters, int side) {
  return static_cast<T*>(side == kInput ? parameters.weight_ih : parameters.weight_hh);
}

// What a row gives one side's weights to multiply.
template <class T>
SEQEXT_DEVICE Real<T> operand(const ForwardProblem& problem, int side, const Row<T>& row,
                              bool is_reset, int64_t k) {
  if (side == kInput) return Real<T>(row.in_sequence(problem.input, Token{}, k));
  const Real<T> value = row.initial(problem, 0, k) * row.mask(k);
  return is_reset ? 0 : value;
}

// A warp takes one unit of kRows rows. Its lanes share each dot product, then take a row each.
template <class Cell, class T>
__global__ void __launch_bounds__(kThreads, 1)
    single_step_forward(const __grid_constant__ ForwardProblem problem) {
  using V = Real<T>;
  constexpr int kGates = Cell::kGates;
  const int lane = threadIdx.x % kWarp;
  const int64_t hidden = problem.shape.hidden, rows = problem.batch.size;
  const int64_t task = int64_t{blockIdx.x} * kWarps + threadIdx.x / kWarp;
  const int64_t first = task / hidden * kRows, u = task % hidden;
  if (first >= rows) return;

  V x[kGates] = {}, h[kGates] = {};
#pragma unroll
  for (int side = kInput; side <= kRecurrent; ++side) {
    const int64_t size = side_size(problem.shape, side);
    const T* weights = side_weights<T>(problem.parameters[0], side) + u * size;
    // Rows past the end repeat the last, which keeps branches out of the loop.
    const auto row = [&](int r) {
      return Row<T>(problem, first + r < rows ? first + r : rows - 1);
    };
    bool reset_mask[kRows];
#pragma unroll
    for (int r = 0; r < kRows; ++r) reset_mask[r] = side == kRecurrent && row(r).is_reset(0);
    V sums[kRows][kGates] = {};
#pragma unroll 4
    for (int k = lane; k < int(size); k += kWarp) {
      V weight[kGates];
#pragma unroll
      for (int g = 0; g < kGates; ++g) weight[g] = V(weights[g * hidden * size + k]);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const V value = operand(problem, side, row(r), reset_mask[r], k);
#pragma unroll
        for (int g = 0; g < kGates; ++g) sums[r][g] += weight[g] * value;
      }
    }
#pragma unroll
    for (int i = 0; i < kRows * kGates; ++i) {
      const V sum = warp_sum(sums[i / kGates][i % kGates]);
      if (lane == i / kGates) (side == kInput ? x : h)[i % kGates] = sum;
    }
  }
  if (lane >= kRows || first + lane >= rows) return;

  const HiddenUnit<Cell, T> unit(problem, Row<T>(problem, first + lane), int(u));
  V biases[2][kGates], saved[Cell::kSaved];
  unit.read_biases(biases);
#pragma unroll
  for (int g = 0; g < kGates; ++g) x[g] += biases[kInput][g], h[g] += biases[kRecurrent][g];
  const auto masks = unit.masks(Token{});
  auto prev_state = unit.read_initial(problem);
  if (masks.reset) prev_state = {};
  const auto next_state = unit.advance(prev_state, x, h, masks, saved);
  unit.record(Token{}, prev_state, next_state, saved);
  unit.write_final(problem, next_state);
}

// One side's gate gradients for a row and unit.
template <class Cell, class T>
struct GateGradients {
  using V = Real<T>;
  const HiddenUnit<Cell, T> unit;
  const typename HiddenUnit<Cell, T>::SavedStep saved_step;
  typename HiddenUnit<Cell, T>::State direct;
  V value[Cell::kGates];

  SEQEXT_DEVICE GateGradients(const BackwardProblem& problem, int side, int64_t rank, int64_t u)
      : unit(problem, Row<T>(problem, rank), int(u)), saved_step(unit.recall(Token{})) {
    V dx[Cell::kGates], dh[Cell::kGates];
    const auto d = unit.read_final_gradient(problem);
    direct = unit.retreat(saved_step, d, problem.bound.as<V>(), dx, dh);
#pragma unroll
    for (int g = 0; g < Cell::kGates; ++g) value[g] = side == kInput ? dx[g] : dh[g];
  }
};

// A block's task: kWarp columns of one row of d_input, or of the initial states' gradients.
template <class Cell, class T>
SEQEXT_DEVICE void operand_gradient(const BackwardProblem& problem, int side, int64_t task) {
  using V = Real<T>;
  const int lane = threadIdx.x % kWarp, warp = threadIdx.x / kWarp;
  const int64_t hidden = problem.shape.hidden, size = side_size(problem.shape, side);
  const int64_t rank = task % problem.batch.size, k = task / problem.batch.size * kWarp + lane;
  const T* weights = side_weights<T>(problem.parameters[0], side);
  V* gates = reinterpret_cast<V*>(shared_memory());  // (kGates, kThreads)
  V sum = 0;
  for (int64_t first = 0; first < hidden; first += kThreads) {
    const int count = int(hidden - first < kThreads ? hidden - first : kThreads);
    if (int(threadIdx.x) < count) {
      const GateGradients<Cell, T> d(problem, side, rank, first + threadIdx.x);
#pragma unroll
      for (int g = 0; g < Cell::kGates; ++g) gates[g * kThreads + threadIdx.x] = d.value[g];
    }
    __syncthreads();
#pragma unroll 4
    for (int i = warp; i < (k < size ? count : 0); i += kWarps)
#pragma unroll
      for (int g = 0; g < Cell::kGates; ++g)
        sum += gates[g * kThreads + i] * V(weights[(g * hidden + first + i) * size + k]);
    __syncthreads();
  }
  gates[threadIdx.x] = sum;
  __syncthreads();
  if (warp || k >= size) return;
  for (int other = 1; other < kWarps; ++other) sum += gates[other * kWarp + lane];
  if (side == kInput) {
    Row<T>(problem, rank).in_sequence(problem.d_input, Token{}, k) = T(sum);
  } else {
    const GateGradients<Cell, T> d(problem, side, rank, k);
    d.unit.write_initial_gradient(
        problem,
        d.unit.pass_to_previous_step(d.saved_step.masks.reset, d.direct, sum * d.unit.mask(k)));
  }
}

// A warp's task: kWarp * kLaneColumns columns of one unit's weight gradients, and with the first
// of them its bias gradients. Lanes take a row each for the gates, and pass them round.
template <class Cell, class T, int kSide>
SEQEXT_DEVICE void weight_gradient(const BackwardProblem& problem, int64_t task) {
  using V = Real<T>;
  constexpr int kGates = Cell::kGates;
  const int lane = threadIdx.x % kWarp;
  const int64_t hidden = problem.shape.hidden, size = side_size(problem.shape, kSide);
  const int64_t rows = problem.batch.size, u = task % hidden;
  const int64_t start = task / hidden * kWarp * kLaneColumns;
  if (start >= size) return;
  V sums[kGates][kLaneColumns] = {}, bias[kGates] = {};
  for (int64_t first = 0; first < rows; first += kWarp) {
    V local_index[kGates] = {};
    if (first + lane < rows) {
      const GateGradients<Cell, T> d(problem, kSide, first + lane, u);
#pragma unroll
      for (int g = 0; g < kGates; ++g) bias[g] += local_index[g] = d.value[g];
    }
    const int count = int(rows - first < kWarp ? rows - first : kWarp);
#pragma unroll 4
    for (int r = 0; r < count; ++r) {
      const Row<T> row(problem, first + r);
      V d[kGates];
#pragma unroll
      for (int g = 0; g < kGates; ++g) d[g] = __shfl_sync(kAllLanes, local_index[g], r);
#pragma unroll
      for (int c = 0; c < kLaneColumns; ++c) {
        const int64_t index = start + c * kWarp + lane, k = index < size ? index : size - 1;
        const V value = kSide == kInput
                            ? V(row.in_sequence(problem.input, Token{}, k))
                            : V(row.template line<T>(problem.prev_state[0])[k]) * row.mask(k);
#pragma unroll
        for (int g = 0; g < kGates; ++g) sums[g][c] += d[g] * value;
      }
    }
  }
  const Parameters& results = problem.d_parameters[0];
  T* d_bias = static_cast<T*>(kSide == kInput ? results.bias_ih : results.bias_hh);
#pragma unroll
  for (int g = 0; g < kGates; ++g) {
    const V total = warp_sum(bias[g]);
    if (d_bias && start == 0 && lane == 0) d_bias[g * hidden + u] = T(total);
#pragma unroll
    for (int c = 0; c < kLaneColumns; ++c)
      if (const int64_t k = start + c * kWarp + lane; k < size)
        side_weights<T>(results, kSide)[(g * hidden + u) * size + k] = T(sums[g][c]);
  }
}

struct BackwardArguments {
  BackwardProblem problem;
  // Blocks for each side's operand gradient, then for each side's weight gradient.
  int64_t blocks[4];
};

template <class Cell, class T>
__global__ void __launch_bounds__(kThreads, 1)
    single_step_backward(const __grid_constant__ BackwardArguments arguments) {
  int64_t block = blockIdx.x;
  int role = 0;
  while (block >= arguments.blocks[role]) block -= arguments.blocks[role++];
  const int64_t warp = block * kWarps + threadIdx.x / kWarp;
  if (role < 2) operand_gradient<Cell, T>(arguments.problem, role, block);
  if (role == 2) weight_gradient<Cell, T, kInput>(arguments.problem, warp);
  if (role == 3) weight_gradient<Cell, T, kRecurrent>(arguments.problem, warp);
}

}  // namespace

void run_single_step(const Context& context, const ForwardProblem& problem) {
  const int64_t warps = problem.shape.hidden * divide_up(problem.batch.size, kRows);
  visit_cell_and_type(problem.shape, [&](auto cell, auto type) {
    launch(context, single_step_forward<decltype(cell), decltype(type)>,
           dim3(divide_up(warps, kWarps)), kThreads, 0, problem);
  });
}

void run_single_step(const Context& context, const BackwardProblem& problem) {
  const LayerConfig& shape = problem.shape;
  BackwardArguments arguments{problem, {}};
  int64_t blocks = 0;
  for (int side : {kInput, kRecurrent}) {
    const int64_t size = side == kInput ? shape.input : shape.hidden;
    if ((side == kInput ? problem.d_input : problem.d_initial[0]).data)
      blocks += arguments.blocks[side] = problem.batch.size * divide_up(size, kWarp);
    if (problem.d_parameters[0].weight_ih)
      blocks += arguments.blocks[2 + side] =
          divide_up(shape.hidden * divide_up(size, kWarp * kLaneColumns), kWarps);
  }
  if (blocks == 0) return;
  visit_cell_and_type(shape, [&](auto cell, auto type) {
    launch(context, single_step_backward<decltype(cell), decltype(type)>, dim3(blocks), kThreads,
           shape.gates * kThreads * size_of(acc_dtype_of(shape.dtype)), arguments);
  });
}

}  // namespace seqext::cuda
