// One hidden unit of one batch row, for kernels in which a thread sees a step from the products to
// the new state: everything but layer norm and projections. Loads, arithmetic and stores are apart,
// so that a time loop can load a step early and store late.
#pragma once

#include "cuda/row.h"

namespace seqext::cuda {

// One row's and unit's values through time, in a sequence or a buffer. Working out the start once
// leaves a multiply-add for each step, where whole addresses were half of a step's instructions.
template <class E>
struct StridedPtr {
  E* start;  // null if the view is absent
  const int64_t* stride;

  SEQEXT_DEVICE E* operator[](int position) const { return start + position * *stride; }
  SEQEXT_DEVICE E read(int position) const { return start ? *(*this)[position] : E{}; }
  SEQEXT_DEVICE void write(int position, E value) const {
    if (start) *(*this)[position] = value;
  }
};

template <class Cell, class T>
struct HiddenUnit : Row<T> {
  using V = Real<T>;
  using Row<T>::problem;
  static constexpr int kGates = Cell::kGates, kStates = Cell::kStates, kSaved = Cell::kSaved;

  // The states, or their gradients.
  struct State {
    V of[kStates];
  };
  // Each is 0 or 1. Packing them in bytes would wait for the loads.
  struct StepMasks {
    uint32_t reset, zoneout_masks[kStates];
  };
  struct SavedStep {
    T saved[kSaved], prev_state[kStates], d_history[kStates];  // not converted, for the same reason
    StepMasks masks;
  };

  const int unit, hidden;
  const V rate;
  StridedPtr<uint8_t> reset, zoneout_masks[kStates];
  StridedPtr<T> gates, prev_state[kStates];
  StridedPtr<T> history[kStates];  // forward's results, or their gradients

  SEQEXT_DEVICE HiddenUnit(const ForwardProblem& whole, const Row<T>& row, int unit)
      : HiddenUnit(row, unit, whole.history) {}
  SEQEXT_DEVICE HiddenUnit(const BackwardProblem& whole, const Row<T>& row, int unit)
      : HiddenUnit(row, unit, whole.d_history) {}

  template <class E = T>
  SEQEXT_DEVICE StridedPtr<E> in_buffer(const View& buffer) const {
    return {buffer.data ? this->template line<E>(buffer) + unit : nullptr, &buffer.row};
  }

  SEQEXT_DEVICE State read_initial(const ForwardParams& io) const {
    State state;
    SEQEXT_EACH(s, kStates) state.of[s] = this->initial(io, s, unit);
    return state;
  }
  SEQEXT_DEVICE void write_final(const ForwardParams& io, State state) const {
    SEQEXT_EACH(s, kStates) Row<T>::write_final(io, s, unit, state.of[s]);
  }
  SEQEXT_DEVICE State read_final_gradient(const BackwardParams& io) const {
    State d;
    SEQEXT_EACH(s, kStates) d.of[s] = this->read(io.d_final[s], unit);
    return d;
  }

  // If the products are only ever added, one bias stands for both.
  SEQEXT_DEVICE void read_biases(V (&biases)[2][kGates]) const {
#pragma unroll
    for (int g = 0; g < kGates; ++g) {
      const V recurrent = parameter<T>(this->parameters().bias_hh, g * hidden + unit);
      biases[kInput][g] = parameter<T>(this->parameters().bias_ih, g * hidden + unit) +
                          (Cell::kSumsProducts ? recurrent : 0);
      biases[kRecurrent][g] = Cell::kSumsProducts ? 0 : recurrent;
    }
  }

  SEQEXT_DEVICE StepMasks masks(Token token) const {
    const auto flag = [&](const StridedPtr<uint8_t>& track) {
      return track.start ? load_flag(track[token.position]) : 0;
    };
    StepMasks on{flag(reset)};
    SEQEXT_EACH(s, kStates) on.zoneout_masks[s] = flag(zoneout_masks[s]);
    return on;
  }

  // Row::is_reset, for two steps whose flags are at hand.
  SEQEXT_DEVICE bool resets_between(StepMasks earlier, StepMasks later) const {
    return this->direction ? earlier.reset : later.reset;
  }

  // x and r are the products with their biases.
  SEQEXT_DEVICE State advance(State before, const V* x, const V* r, StepMasks on, V* saved) const {
    State next_state;
    Cell::template step<Math>(x, r, before.of, next_state.of, saved);
    SEQEXT_EACH(s, kStates)
    next_state.of[s] = zone(on.zoneout_masks[s], rate, before.of[s], next_state.of[s]);
    return next_state;
  }

  SEQEXT_DEVICE void record(Token token, State before, State next_state, const V* saved) const {
    SEQEXT_EACH(s, kStates) history[s].write(token.position, T(next_state.of[s]));
    if (!problem.saved) return;
    SEQEXT_EACH(i, kSaved) gates[token.before][i * hidden] = T(saved[i]);
    SEQEXT_EACH(s, kStates) * prev_state[s][token.before] = T(before.of[s]);
  }

  SEQEXT_DEVICE SavedStep recall(Token token) const {
    SavedStep saved_step{};
    SEQEXT_EACH(i, kSaved) saved_step.saved[i] = gates[token.before][i * hidden];
    SEQEXT_EACH(s, kStates) {
      if (s || Cell::kReadsH) saved_step.prev_state[s] = *prev_state[s][token.before];
      saved_step.d_history[s] = history[s].read(token.position);
    }
    saved_step.masks = masks(token);
    return saved_step;
  }

  // From the gradient that later steps give the new state, fills the products' gradients and
  // returns the previous state's, less what flows through the recurrent product.
  SEQEXT_DEVICE State retreat(const SavedStep& saved_step, State d, V clip, V* dx, V* dr) const {
    State zoneout_grad;
    SEQEXT_EACH(s, kStates) {
      const V whole = clamp(d.of[s] + V(saved_step.d_history[s]), clip);
      const ZoneGradient<V> parts(saved_step.masks.zoneout_masks[s], rate, whole);
      zoneout_grad.of[s] = parts.prev_state, d.of[s] = parts.next_state;
    }
    V saved[kSaved], before[kStates];
    SEQEXT_EACH(i, kSaved) saved[i] = V(saved_step.saved[i]);
    SEQEXT_EACH(s, kStates) before[s] = V(saved_step.prev_state[s]);
    Cell::template step_grad<Math>(saved, before, d.of, dx, dr);
    SEQEXT_EACH(s, kStates) d.of[s] += zoneout_grad.of[s];
    return d;
  }

  // Completes what `retreat` returned.
  static SEQEXT_DEVICE State pass_to_previous_step(bool is_reset, State direct, V through_product) {
    direct.of[0] += through_product;
    return is_reset ? State{} : direct;
  }

  SEQEXT_DEVICE void write_initial_gradient(const BackwardProblem& io, State d) const {
    SEQEXT_EACH(s, kStates)
    this->write(io.d_initial[s], unit, clamp(d.of[s], io.initial_bound.as<V>()));
  }

 private:
  SEQEXT_DEVICE HiddenUnit(const Row<T>& row, int unit, const View (&sequences)[kMaxStates])
      : Row<T>(row),
        unit(unit),
        hidden(int(problem.shape.hidden)),
        rate(problem.rate.template as<V>()),
        reset(along<uint8_t>(problem.reset)),
        gates(in_buffer(problem.gates)) {
    SEQEXT_EACH(s, kStates) {
      zoneout_masks[s] = along<uint8_t>(problem.zoneout_masks[s]);
      prev_state[s] = in_buffer(problem.prev_state[s]);
      history[s] = along<T>(sequences[s]);
    }
  }

  template <class E>
  SEQEXT_DEVICE StridedPtr<E> along(const View& sequence) const {
    const int column = this->direction * hidden + unit;
    return {sequence.data ? &this->template in_sequence<E>(sequence, Token{}, column) : nullptr,
            &sequence.outer};
  }
};

}  // namespace seqext::cuda
