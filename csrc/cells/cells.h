// The list of cells. A cell is the elementwise math of one step, for one hidden unit, over a value
// type V (a CPU vector or a CUDA thread's scalar) and a set of activations M.
//
//   kGates          rows of weight_ih per hidden unit
//   kStates         the first is h: the output, and what weight_hh multiplies
//   kVectors        learned values per hidden unit. They follow the states in `prev_state`, and
//                   their gradients follow those of the states in `d`
//   kRecurrent      there is a weight_hh. Otherwise r is never read, and kReadsH is true
//   kSaved          values that `step` leaves for the other functions; backward stores them
//   kReadsH         the step reads the previous h itself, and not only through r
//   kSumsProducts   the two projections are only ever added, so dx equals dr
//   kHasOutputGate  h is a gated view of state 1, so that layer norm or proj_size can follow it
//   kTakesBundles   optional: the steps use only arithmetic, sigmoid and tanh: V may be a Bundle.
//                   In a sum of two products the first needs its own statement, or GCC fuses a
//                   different one for bundles, and a row's last bit depends on its batch
//
//   step(x, r, prev_state, next_state, saved)
//       x and r are the input and recurrent projections, with biases
//   step_grad(saved, prev_state, d, dx, dr)
//       fills dx and dr, and turns d from the next states' gradients into the previous ones', less
//       what flows through r
// and, with kHasOutputGate,
//   cell_state(saved, prev_state)
//       recomputes the next state 1
//   output(saved, normalized_c)
//       h, from that state or its layer norm
//   output_grad(saved, normalized_c, d_h, dx, dr)
//       sets the gradients of the gates that only `output` reads, and returns normalized_c's
//
// M has sigmoid(v), tanh(v) and zero_unless_positive(test, v), which is `test <= 0 ? 0 : v`. The
// cells that seqext/_codegen writes also use constant<V>(double), pow, and the FUNCTIONS of its
// graph.py.
#pragma once

#include "cells/generated.h"
#include "cells/gru.h"
#include "cells/lstm.h"
#include "cells/rnn.h"

namespace seqext {

constexpr int kMaxGates = 8, kMaxStates = 4;

// A cell's constants, as values.
struct CellTraits {
  int gates = 0, states = 0, vectors = 0, saved_gates = 0;
  bool recurrent = true, reads_h = false, sums_products = false, has_output_gate = false;

  template <class C>
  static SEQEXT_INLINE constexpr CellTraits of(C) {
    return {C::kGates,     C::kStates, C::kVectors,      C::kSaved,
            C::kRecurrent, C::kReadsH, C::kSumsProducts, C::kHasOutputGate};
  }
};

// A custom cell, compiled for one backend and one arithmetic type into a library of its own. The
// backend says what the two functions take.
struct CustomCellEntry {
  CellTraits traits;
  int acc_size;
  void (*forward)(const void*);
  void (*backward)(const void*);
};

template <class... Cell>
struct CellList {
  static constexpr int kCount = sizeof...(Cell);
  static_assert(((Cell::kGates <= kMaxGates && Cell::kStates <= kMaxStates) && ...));

  // The one switch from a cell's index to its type: calls visitor(Cell{}).
  template <class Visitor>
  static void visit(int index, Visitor&& visitor) {
    int i = 0;
    ((i++ == index ? visitor(Cell{}) : void()), ...);
  }
};

// torch's cells, which every kernel is built for.
using Cells = CellList<Lstm, Gru, Rnn<false>, Rnn<true>>;
// Stored programs and frozen pickles hold a cell's index, so new cells go at the end.
using BuiltinCells = CellList<Lstm, Gru, Rnn<false>, Rnn<true>, SLSTM, LiGRU, IndRNN, MinGRU>;

}  // namespace seqext
