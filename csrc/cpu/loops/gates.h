// Applies a cell's math to a block of rows. These are the only loops that are built once per cell.
#pragma once

#include "cpu/simd/activations.h"
#include "cpu/simd/vector_loop.h"

namespace seqext::cpu {
namespace {

// One value per gate and unit, the gates lying `hidden` apart with no padding between them.
template <class T>
struct GateRows {
  Matrix<T> rows;
  int64_t hidden;

  template <int kCount, class VectorIndex>
  SEQEXT_INLINE void get(typename VectorIndex::Value* values, VectorIndex at) const {
    SEQEXT_UNROLL
    for (int i = 0; i < kCount; ++i) values[i] = at.get(rows, i * hidden, at.lanes);
  }

  template <int kCount, class VectorIndex>
  SEQEXT_INLINE void put(const typename VectorIndex::Value* values, VectorIndex at) const {
    if (!rows) return;
    SEQEXT_UNROLL
    for (int i = 0; i < kCount; ++i) at.put(values[i], rows, i * hidden, at.lanes);
  }
};

// A matrix for each state.
template <class T>
struct States {
  Matrix<T> of[kMaxStates];
  Matrix<T> operator[](int state) const { return of[state]; }

  // A cell that doesn't read h may have projected it, to another width.
  template <class Cell, class VectorIndex, class... Lanes>
  SEQEXT_INLINE void get(Cell, typename VectorIndex::Value* values, VectorIndex at,
                         Lanes... lanes) const {
    SEQEXT_UNROLL
    for (int s = 0; s < Cell::kStates; ++s)
      values[s] = s || Cell::kReadsH ? at.get(of[s], 0, lanes...) : typename VectorIndex::Value{};
  }
};

// A cell sets kTakesBundles if its steps use only arithmetic, sigmoid and tanh.
template <class Cell, class T>
constexpr int kBundleSize = sizeof(T) == 4 && requires { requires Cell::kTakesBundles; } ? 4 : 1;

template <class T>
struct GateForward {
  int64_t rows, units;
  Matrix<T> x, r;       // the two products
  const int64_t* gate;  // where each gate starts in them
  States<T> prev_state,
      next_state;       // they may be the same. The fresh h is absent if layer norm comes first
  GateRows<T> saved;    // absent in inference
  GateRows<T> vectors;  // the same in every row

  static constexpr auto kLoaded = &CustomCellEntry::forward;

  template <class Cell>
  __attribute__((noinline)) void run(Cell cell) const {
    each_vector_index<T, kBundleSize<Cell, T>>(rows, units, [&](auto at) SEQEXT_LAMBDA {
      using V = typename decltype(at)::Value;
      V xs[Cell::kGates], rs[Cell::kGates], values[Cell::kSaved];
      V before[Cell::kStates + Cell::kVectors], after[Cell::kStates];
      SEQEXT_UNROLL
      for (int g = 0; g < Cell::kGates; ++g)
        xs[g] = at.get(x, gate[g]), rs[g] = Cell::kRecurrent ? at.get(r, gate[g]) : V{};
      prev_state.get(cell, before, at);
      vectors.template get<Cell::kVectors>(before + Cell::kStates, at);
      Cell::template step<Activations>(xs, rs, before, after, values);
      SEQEXT_UNROLL
      for (int i = 1; i < Cell::kStates; ++i) at.put(after[i], next_state[i]);
      saved.template put<Cell::kSaved>(values, at);
      if (!Cell::kHasOutputGate || next_state[0]) at.put(after[0], next_state[0]);
    });
  }
};

// The parts of a cell that shows its memory, which layer norm and projection need apart.
template <class T>
struct CellStateGates {
  int64_t rows, units;
  GateRows<T> saved;

  template <class Cell>
  void cell_state(Cell, Matrix<T> next, const States<T>& prev_state) const {
    each(Cell{}, [=](auto cell, const auto* values, auto at) SEQEXT_LAMBDA {
      Vec<T> before[Cell::kStates];
      prev_state.get(cell, before, at, at.lanes);
      at.put(cell.cell_state(values, before), next);
    });
  }

  template <class Cell>
  void output(Cell, Matrix<T> output, Matrix<T> normalized_c) const {
    each(Cell{}, [=](auto cell, const auto* values, auto at) SEQEXT_LAMBDA {
      at.put(cell.template output<Activations>(values, at.get(normalized_c)), output);
    });
  }

  template <class Cell>
  void output_grad(Cell, Matrix<T> d_normalized_c, Matrix<T> normalized_c,
                   Matrix<T> d_output) const {
    each(Cell{}, [=](auto cell, const auto* values, auto at) SEQEXT_LAMBDA {
      Vec<T> unused[Cell::kGates];
      at.put(cell.template output_grad<Activations>(values, at.get(normalized_c), at.get(d_output),
                                                    unused, unused),
             d_normalized_c);
    });
  }

 private:
  template <class Cell, class Body>
  __attribute__((noinline)) void each(Cell cell, Body body) const {
    if constexpr (Cell::kHasOutputGate)
      each_vector_index<T>(rows, units, [&, s = saved](auto at) SEQEXT_LAMBDA {
        Vec<T> values[Cell::kSaved];
        s.template get<Cell::kSaved>(values, at);
        body(cell, values, at);
      });
  }
};

template <class T>
struct GateBackward {
  int64_t rows, units;
  GateRows<T> saved;
  States<T> prev_state;
  States<T> d;             // in: of the new states; out: of the previous ones that the cell reads
  Matrix<T> normalized_c;  // the normalized memory, if any; its gradient is then in d already
  GateRows<T> dx, dr;      // of the products; dr is absent if it equals dx
  GateRows<T> vectors, d_vectors;  // the second has each row's own part

  static constexpr auto kLoaded = &CustomCellEntry::backward;

  template <class Cell>
  __attribute__((noinline)) void run(Cell cell) const {
    each_vector_index<T, kBundleSize<Cell, T>>(rows, units, [&](auto at) SEQEXT_LAMBDA {
      using V = typename decltype(at)::Value;
      constexpr int kHeld = Cell::kStates + Cell::kVectors;
      V values[Cell::kSaved], before[kHeld], grads[kHeld];
      V d_xs[Cell::kGates], d_rs[Cell::kGates];
      saved.template get<Cell::kSaved>(values, at);
      vectors.template get<Cell::kVectors>(before + Cell::kStates, at);
      prev_state.get(cell, before, at, at.lanes);
      SEQEXT_UNROLL
      for (int i = 0; i < Cell::kStates; ++i) grads[i] = at.get(d[i]);
      const V d_h = grads[0];
      if (Cell::kHasOutputGate && normalized_c) grads[0] = V{};
      Cell::template step_grad<Activations>(values, before, grads, d_xs, d_rs);
      if constexpr (Cell::kHasOutputGate)
        if (normalized_c)
          Cell::template output_grad<Activations>(values, at.get(normalized_c), d_h, d_xs, d_rs);
      SEQEXT_UNROLL
      for (int i = !Cell::kReadsH; i < Cell::kStates; ++i) at.put(grads[i], d[i]);
      dx.template put<Cell::kGates>(d_xs, at);
      dr.template put<Cell::kGates>(d_rs, at);
      d_vectors.template put<Cell::kVectors>(grads + Cell::kStates, at);
    });
  }
};

// Runs a GateForward or a GateBackward with the layer's cell.
template <class Gates>
SEQEXT_INLINE void run_gates(const LayerConfig& shape, const Gates& gates) {
  if (shape.loaded) return (shape.loaded->*Gates::kLoaded)(&gates);
  BuiltinCells::visit(shape.cell, [&](auto cell) { gates.run(cell); });
}

// What the library of a custom cell exports. Scratch is padded for the widest vectors, so these
// loops may be built for another instruction set than the time loops that call them.
template <class Cell, class T>
constexpr CustomCellEntry kCustomCell = {
    CellTraits::of(Cell{}), sizeof(T),
    [](const void* gates) { static_cast<const GateForward<T>*>(gates)->run(Cell{}); },
    [](const void* gates) { static_cast<const GateBackward<T>*>(gates)->run(Cell{}); }};

}  // namespace
}  // namespace seqext::cpu
