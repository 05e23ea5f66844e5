#pragma once

#include "inline.h"

namespace seqext {

// The Elman cell: one gate, which is the new h. See cells.h.
template <bool kRelu>
struct Rnn {
  static constexpr const char* kName = kRelu ? "RNN_RELU" : "RNN_TANH";
  static constexpr int kGates = 1, kStates = 1, kVectors = 0, kSaved = 1;
  static constexpr bool kRecurrent = true, kReadsH = false, kSumsProducts = true,
                        kHasOutputGate = false;
  static constexpr bool kTakesBundles = !kRelu;

  template <class M, class V>
  static SEQEXT_INLINE void step(const V* x, const V* r, const V*, V* next_state, V* saved) {
    const V sum = x[0] + r[0];
    if constexpr (kRelu) {
      saved[0] = M::zero_unless_positive(sum, sum);
    } else {
      saved[0] = M::tanh(sum);
    }
    next_state[0] = saved[0];
  }

  template <class M, class V>
  static SEQEXT_INLINE void step_grad(const V* saved, const V*, V* d, V* dx, V* dr) {
    const V y = saved[0];
    if constexpr (kRelu) {
      dx[0] = M::zero_unless_positive(y, d[0]);
    } else {
      dx[0] = d[0] * (1 - y * y);
    }
    dr[0] = dx[0], d[0] = V{};
  }
};

}  // namespace seqext
