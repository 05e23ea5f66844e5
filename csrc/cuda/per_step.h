// The general path's kernels: at every step a cuBLAS product for each direction, then one kernel
// for the rest of the step. A projection cuts that kernel in two, with its own product between the
// halves.
//
// A block takes one row of one direction, or without layer norm a slice of its units. Step -1
// stands for the initial state, and has every row.
#pragma once

#include "cuda/row.h"

namespace seqext::cuda {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / kWarp;

enum Phase { kGatePhase = 1, kOutputPhase = 2, kBothPhases = 3 };

template <class PassProblem>
struct Step {
  PassProblem problem;
  int step, phases;
  // Planes with a line for each rank. Backward keeps gradients in them.
  View states[kMaxStates];  // Real: each, or the part of its gradient that is already known
  View operand, product;    // the recurrent product's input, and its Real result
  View to_project;          // the projection's input
  View next_state;          // Real: what the first phase or the projection hands the second
};

// The units that this thread takes, which are the same in every loop.
#define SEQEXT_EACH_UNIT(u, count) \
  for (int64_t u = blockIdx.y * kThreads + threadIdx.x; u < (count); u += gridDim.y * kThreads)

template <class V>
SEQEXT_DEVICE V block_mean(V sum, int64_t count) {
  V* sums = reinterpret_cast<V*>(shared_memory());
  sum = warp_sum(sum);
  if (threadIdx.x % kWarp == 0) sums[threadIdx.x / kWarp] = sum;
  __syncthreads();
  sum = 0;
  for (int warp = 0; warp < kWarps; ++warp) sum += sums[warp];
  __syncthreads();
  return sum / V(count);
}

// Layer norm of one line. The default changes nothing.
template <class V>
struct Norm {
  V mean = 0, scale = 1;

  // Two passes, since the mean of squares cancels badly when the mean is large.
  template <class Value>
  SEQEXT_DEVICE void measure(int64_t count, Value value) {
    V sum = 0, squares = 0;
    SEQEXT_EACH_UNIT(i, count) sum += value(i);
    mean = block_mean(sum, count);
    SEQEXT_EACH_UNIT(i, count) {
      const V centered = value(i) - mean;
      squares += centered * centered;
    }
    scale = 1 / sqrt(block_mean(squares, count) + V(kLayerNormEpsilon));
  }
  SEQEXT_DEVICE V operator()(V value) const { return (value - mean) * scale; }
};

// Its gradient: add every normalized value with its gradient, finish, then apply.
template <class V>
struct NormGradient {
  V plain = 0, weighted = 0;

  SEQEXT_DEVICE void add(V normalized, V d) { plain += d, weighted += d * normalized; }
  SEQEXT_DEVICE void finish(int64_t count) {
    plain = block_mean(plain, count);
    weighted = block_mean(weighted, count);
  }
  SEQEXT_DEVICE V operator()(V normalized, V d, V scale) const {
    return scale * (d - plain - normalized * weighted);
  }
};

template <class T>
SEQEXT_DEVICE Real<T> gain(const Parameters& parameters, int side, int64_t column) {
  return parameter<T>(side == kInput ? parameters.gain_ih : parameters.gain_hh, column);
}

template <class T>
SEQEXT_DEVICE Real<T> scale_normalized_c(const Parameters& parameters, Real<T> normalized,
                                         int64_t u) {
  return normalized * parameter<T>(parameters.gain_c, u) + parameter<T>(parameters.bias_c, u);
}

template <class Cell, class T>
SEQEXT_DEVICE void read_vectors(const Row<T>& row, int64_t u, Real<T>* prev_state) {
  SEQEXT_EACH(v, Cell::kVectors)
  prev_state[Cell::kStates + v] =
      parameter<T>(row.parameters().vectors, v * row.problem.shape.hidden + u);
}

// Hands a unit of a new state to the next step, and returns what that step sees. After the row's
// last step it goes to the final state.
template <class T>
SEQEXT_DEVICE Real<T> carry(const Step<ForwardProblem>& s, const Row<T>& row, int state, int64_t u,
                            Real<T> value) {
  const int next = s.step + 1;
  if (!row.is_active(next)) {
    row.write_final(s.problem, state, u, value);
    return 0;
  }
  if (row.is_reset(next)) value = 0;
  if (s.problem.saved) row.save(s.problem.prev_state[state], row.token(next), u, value);
  return row.line(s.states[state])[u] = value;
}

// Applies zoneout to a unit of a new state, and records it.
template <class T>
SEQEXT_DEVICE Real<T> settle(const Step<ForwardProblem>& s, const Row<T>& row, int state, int64_t u,
                             Real<T> next_state) {
  const Token token = row.token(s.step);
  const int64_t size = s.problem.shape.state_size(state);
  const bool keep = row.template read<uint8_t>(s.problem.zoneout_masks[state], token, size, u);
  next_state = zone(keep, s.problem.rate.as<Real<T>>(), row.line(s.states[state])[u], next_state);
  row.write(s.problem.history[state], token, size, u, next_state);
  return next_state;
}

template <class Cell, class T>
SEQEXT_DEVICE void forward_gates(const Step<ForwardProblem>& s, const Row<T>& row) {
  using V = Real<T>;
  const ForwardProblem& problem = s.problem;
  const Parameters& parameters = row.parameters();
  const int64_t hidden = problem.shape.hidden;
  const bool layer_norm = problem.shape.layer_norm;
  const Token token = row.token(s.step);
  constexpr int kSides = 1 + Cell::kRecurrent;
  const auto product = [&](int side, int64_t column) {
    if (side == kRecurrent) return row.line(s.product)[column];
    if (problem.shape.has_precomputed_input)
      return V(row.read(problem.input, token, problem.shape.width(), column));
    return row.recall(problem.input_product, token, column);
  };
  V* next_state = row.line(s.next_state);
  Norm<V> norms[2], c_norm;
  if (layer_norm) {
#pragma unroll
    for (int side = kInput; side < kSides; ++side) {
      norms[side].measure(problem.shape.width(), [&](int64_t i) { return product(side, i); });
      if (problem.saved && threadIdx.x == 0)
        row.line(problem.inverse_deviations, token)[side] = norms[side].scale;
    }
  }
  // A rehearsal finds the moments of the new memory.
  for (bool rehearsal = Cell::kHasOutputGate && layer_norm;; rehearsal = false) {
    SEQEXT_EACH_UNIT(u, hidden) {
      V inputs[2][Cell::kGates] = {}, saved[Cell::kSaved];
#pragma unroll
      for (int i = 0; i < 2 * Cell::kGates; ++i) {
        const int side = i % 2;
        const int64_t column = i / 2 * hidden + u;
        if (side >= kSides) continue;
        V value = product(side, column);
        if (layer_norm) {
          value = norms[side](value);
          if (problem.saved && !rehearsal)
            row.line(problem.normalized[side], token)[column] = value;
          value *= gain<T>(parameters, side, column);
        }
        const void* bias = side == kInput ? parameters.bias_ih : parameters.bias_hh;
        inputs[side][i / 2] = value + parameter<T>(bias, column);
      }
      V prev_state[Cell::kStates + Cell::kVectors] = {}, next[Cell::kStates];
      SEQEXT_EACH(i, Cell::kStates)
      if (i || Cell::kReadsH) prev_state[i] = row.line(s.states[i])[u];
      read_vectors<Cell>(row, u, prev_state);
      Cell::template step<Math>(inputs[kInput], inputs[kRecurrent], prev_state, next, saved);
      if constexpr (Cell::kHasOutputGate) {
        next_state[u] = next[1];
        if (rehearsal) continue;
        if (layer_norm)
          next[0] = Cell::template output<Math>(
              saved, scale_normalized_c<T>(parameters, c_norm(next[1]), u));
        if (problem.shape.projected) row.template line<T>(s.to_project)[u] = T(next[0]);
      }
      next_state[u] = next[0];
      if (problem.saved)
        SEQEXT_EACH(i, Cell::kSaved) row.save(problem.gates, token, i * hidden + u, saved[i]);
      SEQEXT_EACH(i, Cell::kStates) if (i) carry(s, row, i, u, settle(s, row, i, u, next[i]));
    }
    if (!rehearsal) return;
    c_norm.measure(hidden, [&](int64_t u) { return next_state[u]; });
  }
}

template <class Cell, class T>
__global__ void __launch_bounds__(kThreads, 1)
    per_step_forward(const __grid_constant__ Step<ForwardProblem> s) {
  using V = Real<T>;
  const ForwardProblem& problem = s.problem;
  const Row<T> row(problem, blockIdx.z, blockIdx.x);
  const int64_t size = problem.shape.output;
  if (s.step >= 0 && s.phases & kGatePhase) forward_gates<Cell>(s, row);
  for (int i = 1; s.step < 0 && i < Cell::kStates; ++i) {
    SEQEXT_EACH_UNIT(u, problem.shape.hidden) carry(s, row, i, u, row.initial(problem, i, u));
  }
  if (!(s.phases & kOutputPhase)) return;
  SEQEXT_EACH_UNIT(u, size) {
    const V h =
        s.step < 0 ? row.initial(problem, 0, u) : settle(s, row, 0, u, row.line(s.next_state)[u]);
    row.template line<T>(s.operand)[u] = T(carry(s, row, 0, u, h) * row.mask(u));
  }
}

// The gradient that a unit of this step's new state gets from the next step, or as a final state.
template <class T>
SEQEXT_DEVICE Real<T> arriving(const Step<BackwardProblem>& s, const Row<T>& row, int state,
                               int64_t u) {
  if (!row.is_active(s.step + 1)) return row.read(s.problem.d_final[state], u);
  if (row.is_reset(s.step + 1)) return 0;
  const bool multiplied = !state && s.problem.shape.recurrent;
  return row.line(s.states[state])[u] + (multiplied ? row.line(s.product)[u] * row.mask(u) : 0);
}

// Its whole gradient, as zoneout divides it between the previous state and the cell's result.
template <class T>
SEQEXT_DEVICE ZoneGradient<Real<T>> divided(const Step<BackwardProblem>& s, const Row<T>& row,
                                            int state, int64_t u) {
  using V = Real<T>;
  const BackwardProblem& problem = s.problem;
  const Token token = row.token(s.step);
  const int64_t size = problem.shape.state_size(state);
  const V d = arriving(s, row, state, u) + V(row.read(problem.d_history[state], token, size, u));
  return {bool(row.template read<uint8_t>(problem.zoneout_masks[state], token, size, u)),
          problem.rate.as<V>(), clamp(d, problem.bound.as<V>())};
}

template <class T>
SEQEXT_DEVICE void write_d_product(const Step<BackwardProblem>& s, const Row<T>& row, Token token,
                                   int side, int64_t column, Real<T> value) {
  row.template line<T>(s.problem.d_products[side], token)[column] = T(value);
  if (side == kRecurrent) row.template line<T>(s.operand)[column] = T(value);
  const View* planes = s.problem.d_products;
  if (s.problem.shape.has_precomputed_input && planes[side].data == planes[kInput].data)
    row.write(s.problem.d_input, token, s.problem.shape.width(), column, value);
}

// Takes the gates' gradients back through the layer norm of each product.
template <class T>
SEQEXT_DEVICE void backward_norms(const Step<BackwardProblem>& s, const Row<T>& row, Token token) {
  using V = Real<T>;
  const BackwardProblem& problem = s.problem;
  const int64_t width = problem.shape.width();
  __syncthreads();  // columns now go to other threads than those that wrote them
  for (int side = kInput; side <= problem.shape.recurrent; ++side) {
    const V* normalized = row.line(problem.normalized[side], token);
    const auto d = [&](int64_t i) {
      return row.line(problem.d_gates[side], token)[i] * gain<T>(row.parameters(), side, i);
    };
    NormGradient<V> gradient;
    SEQEXT_EACH_UNIT(i, width) gradient.add(normalized[i], d(i));
    gradient.finish(width);
    const V scale = row.line(problem.inverse_deviations, token)[side];
    SEQEXT_EACH_UNIT(i, width)
    write_d_product(s, row, token, side, i, gradient(normalized[i], d(i), scale));
  }
}

template <class Cell, class T>
SEQEXT_DEVICE void backward_gates(const Step<BackwardProblem>& s, const Row<T>& row) {
  using V = Real<T>;
  const BackwardProblem& problem = s.problem;
  const int64_t hidden = problem.shape.hidden;
  const bool layer_norm = problem.shape.layer_norm;
  const Token token = row.token(s.step);
  constexpr int kHeld = Cell::kStates + Cell::kVectors;
  V saved[Cell::kSaved], prev_state[kHeld] = {};
  const auto recall = [&](int64_t u) {
    SEQEXT_EACH(i, Cell::kSaved) saved[i] = row.recall(problem.gates, token, i * hidden + u);
    SEQEXT_EACH(i, Cell::kStates)
    if (i || Cell::kReadsH) prev_state[i] = row.recall(problem.prev_state[i], token, u);
    read_vectors<Cell>(row, u, prev_state);
  };
  [[maybe_unused]] Norm<V> c_norm;
  NormGradient<V> c_gradient;
  if constexpr (Cell::kHasOutputGate)
    if (layer_norm)
      c_norm.measure(hidden,
                     [&](int64_t u) { return recall(u), Cell::cell_state(saved, prev_state); });
  // A rehearsal finds the sums that the gradient of the memory's layer norm needs.
  for (bool rehearsal = Cell::kHasOutputGate && layer_norm;; rehearsal = false) {
    SEQEXT_EACH_UNIT(u, hidden) {
      recall(u);
      const V d_h = row.line(s.next_state)[u];
      [[maybe_unused]] V normalized_c = 0;
      V d[2][Cell::kGates], grads[kHeld] = {d_h}, zoneout_grad[Cell::kStates] = {};
      if constexpr (Cell::kHasOutputGate) {
        const V normalized = c_norm(normalized_c = Cell::cell_state(saved, prev_state));
        if (layer_norm) {
          normalized_c = scale_normalized_c<T>(row.parameters(), normalized, u);
          const V d_normalized_c =
              Cell::template output_grad<Math>(saved, normalized_c, d_h, d[0], d[1]);
          const V d_normalized = d_normalized_c * parameter<T>(row.parameters().gain_c, u);
          if (rehearsal) {
            row.line(problem.d_normalized_c, token)[u] = d_normalized_c;
            row.line(problem.d_gain_c, token)[u] = d_normalized_c * normalized;
            c_gradient.add(normalized, d_normalized);
            continue;
          }
          grads[0] = 0, grads[1] = c_gradient(normalized, d_normalized, c_norm.scale);
        }
        if (problem.shape.projected)
          row.template line<T>(problem.unprojected, token)[u] =
              T(Cell::template output<Math>(saved, normalized_c));
      }
      SEQEXT_EACH(i, Cell::kStates) if (i) {
        const ZoneGradient<V> parts = divided(s, row, i, u);
        zoneout_grad[i] = parts.prev_state, grads[i] += parts.next_state;
      }
      Cell::template step_grad<Math>(saved, prev_state, grads, d[kInput], d[kRecurrent]);
      if constexpr (Cell::kHasOutputGate)
        if (layer_norm)
          Cell::template output_grad<Math>(saved, normalized_c, d_h, d[kInput], d[kRecurrent]);
      if (Cell::kReadsH) row.line(s.states[0])[u] += grads[0];
      SEQEXT_EACH(v, Cell::kVectors)
      row.line(problem.d_vectors, token)[v * hidden + u] = grads[Cell::kStates + v];
      SEQEXT_EACH(i, Cell::kStates) if (i) row.line(s.states[i])[u] = zoneout_grad[i] + grads[i];
#pragma unroll
      for (int i = 0; i < 2 * Cell::kGates; ++i) {
        const int side = i % 2;
        const int64_t column = i / 2 * hidden + u;
        if (side == kInput && Cell::kSumsProducts) continue;
        if (layer_norm) {
          row.line(problem.d_gates[side], token)[column] = d[side][i / 2];
        } else {
          write_d_product(s, row, token, side, column, d[side][i / 2]);
        }
      }
    }
    if (!rehearsal) break;
    c_gradient.finish(hidden);
  }
  if (layer_norm) backward_norms(s, row, token);
}

template <class Cell, class T>
__global__ void __launch_bounds__(kThreads, 1)
    per_step_backward(const __grid_constant__ Step<BackwardProblem> s) {
  using V = Real<T>;
  const BackwardProblem& problem = s.problem;
  const Row<T> row(problem, blockIdx.z, blockIdx.x);
  const int64_t size = problem.shape.output;
  const V clip = problem.initial_bound.as<V>();
  SEQEXT_EACH_UNIT(u, s.phases & kOutputPhase ? size : 0) {
    if (s.step < 0) {
      row.write(problem.d_initial[0], u, clamp(arriving(s, row, 0, u), clip));
      continue;
    }
    const Token token = row.token(s.step);
    const ZoneGradient<V> h = divided(s, row, 0, u);
    row.line(s.states[0])[u] = h.prev_state;
    row.line(s.next_state)[u] = h.next_state;
    if (problem.shape.projected)
      row.template line<T>(s.to_project)[u] = row.template line<T>(problem.d_projected, token)[u] =
          T(h.next_state);
  }
  if (s.step >= 0 && s.phases & kGatePhase) backward_gates<Cell>(s, row);
  for (int i = 1; s.step < 0 && i < Cell::kStates; ++i) {
    SEQEXT_EACH_UNIT(u, problem.shape.hidden)
    row.write(problem.d_initial[i], u, clamp(arriving(s, row, i, u), clip));
  }
}

// What a CustomCellEntry's functions take. Its library has a runtime of its own, and throws
// nothing.
template <class PassProblem>
struct Launch {
  cudaLaunchConfig_t config;
  const Step<PassProblem>& step;
  cudaError_t& error;
};

template <class Cell, class T, class PassProblem>
void launch_step(const Launch<PassProblem>& launch) {
  void (*kernel)(Step<PassProblem>);
  if constexpr (std::is_same_v<PassProblem, ForwardProblem>) {
    kernel = per_step_forward<Cell, T>;
  } else {
    kernel = per_step_backward<Cell, T>;
  }
  launch.error = cudaLaunchKernelEx(&launch.config, kernel, launch.step);
  if (launch.error != cudaSuccess) cudaGetLastError();
}

// For each storage type whose arithmetic is V.
template <class Cell, class V, class PassProblem>
void launch_any_type(const void* arguments) {
  const auto& launch = *static_cast<const Launch<PassProblem>*>(arguments);
  visit_type(launch.step.problem.shape.dtype, [&](auto type) {
    using T = decltype(type);
    if constexpr (std::is_same_v<Real<T>, V>) launch_step<Cell, T>(launch);
  });
}

// What the library of a custom cell exports.
template <class Cell, class V>
constexpr CustomCellEntry kCustomCell = {CellTraits::of(Cell{}), sizeof(V),
                                         launch_any_type<Cell, V, ForwardProblem>,
                                         launch_any_type<Cell, V, BackwardProblem>};

}  // namespace
}  // namespace seqext::cuda
