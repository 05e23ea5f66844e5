#pragma once

#include "inline.h"

namespace seqext {

// Gates in torch's order: reset, update, candidate. See cells.h.
struct Gru {
  static constexpr const char* kName = "GRU";
  static constexpr int kGates = 3, kStates = 1, kVectors = 0, kSaved = 4;
  static constexpr bool kRecurrent = true, kReadsH = true, kSumsProducts = false,
                        kHasOutputGate = false;
  static constexpr bool kTakesBundles = true;
  enum { kR, kZ, kN, kRecurrentN };

  template <class M, class V>
  static SEQEXT_INLINE void step(const V* x, const V* r, const V* prev_state, V* next_state,
                                 V* saved) {
    saved[kR] = M::sigmoid(x[kR] + r[kR]);
    saved[kZ] = M::sigmoid(x[kZ] + r[kZ]);
    saved[kN] = M::tanh(x[kN] + saved[kR] * r[kN]);
    saved[kRecurrentN] = r[kN];
    // Not n + z (h - n), which rounds h on every step even when z is exactly 1.
    const V retained = saved[kZ] * prev_state[0];  // see kTakesBundles
    next_state[0] = retained + (1 - saved[kZ]) * saved[kN];
  }

  template <class M, class V>
  static SEQEXT_INLINE void step_grad(const V* saved, const V* prev_state, V* d, V* dx, V* dr) {
    const V r = saved[kR], z = saved[kZ], n = saved[kN];
    const V d_n = d[0] * (1 - z);
    dx[kN] = d_n * (1 - n * n);
    dr[kN] = dx[kN] * r;
    dr[kR] = dx[kR] = dr[kN] * (1 - r) * saved[kRecurrentN];
    dr[kZ] = dx[kZ] = d_n * z * (prev_state[0] - n);
    d[0] = d[0] * z;
  }
};

}  // namespace seqext
