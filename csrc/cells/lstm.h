#pragma once

#include "inline.h"

namespace seqext {

// Gates in torch's order: input, forget, candidate, output. The states are h and c. See cells.h.
struct Lstm {
  static constexpr const char* kName = "LSTM";
  static constexpr int kGates = 4, kStates = 2, kVectors = 0, kSaved = 4;
  static constexpr bool kRecurrent = true, kReadsH = false, kSumsProducts = true,
                        kHasOutputGate = true;
  static constexpr bool kTakesBundles = true;
  enum { kI, kF, kG, kO };

  template <class M, class V>
  static SEQEXT_INLINE void step(const V* x, const V* r, const V* prev_state, V* next_state,
                                 V* saved) {
    saved[kI] = M::sigmoid(x[kI] + r[kI]);
    saved[kF] = M::sigmoid(x[kF] + r[kF]);
    saved[kG] = M::tanh(x[kG] + r[kG]);
    saved[kO] = M::sigmoid(x[kO] + r[kO]);
    next_state[1] = cell_state(saved, prev_state);
    next_state[0] = output<M>(saved, next_state[1]);
  }

  template <class M, class V>
  static SEQEXT_INLINE void step_grad(const V* saved, const V* prev_state, V* d, V* dx, V* dr) {
    const V i = saved[kI], f = saved[kF], g = saved[kG];
    const V d_c = d[1] + output_grad<M>(saved, cell_state(saved, prev_state), d[0], dx, dr);
    dr[kI] = dx[kI] = d_c * g * i * (1 - i);
    dr[kF] = dx[kF] = d_c * prev_state[1] * f * (1 - f);
    dr[kG] = dx[kG] = d_c * i * (1 - g * g);
    d[0] = V{}, d[1] = d_c * f;
  }

  template <class V>
  static SEQEXT_INLINE V cell_state(const V* saved, const V* prev_state) {
    const V retained = saved[kF] * prev_state[1];  // see kTakesBundles
    return retained + saved[kI] * saved[kG];
  }

  template <class M, class V>
  static SEQEXT_INLINE V output(const V* saved, V normalized_c) {
    return saved[kO] * M::tanh(normalized_c);
  }

  template <class M, class V>
  static SEQEXT_INLINE V output_grad(const V* saved, V normalized_c, V d_h, V* dx, V* dr) {
    const V o = saved[kO], tanh_c = M::tanh(normalized_c);
    dr[kO] = dx[kO] = d_h * tanh_c * o * (1 - o);
    return d_h * o * (1 - tanh_c * tanh_c);
  }
};

}  // namespace seqext
