// Inference steps of one row of a tiny layer, which are one chain of dependent instructions. With
// the size a constant, both projections go from registers into the gates, a panel of units at a
// time.
#pragma once

#include "cpu/loops/gates.h"
#include "cpu/matmul/gemm.h"

namespace seqext::cpu {
namespace {

template <class T>
struct SingleRowSteps {
  // Each has packed weights. `input` has a row for each step, and may have a depth of 0.
  const Gemm<T>&input, &recurrent;
  Matrix<T> output;  // a row for each step
  States<T> states;  // in and out

  // Calls body(cell, its size as a constant) if there is a loop for this layer.
  template <class Body>
  static SEQEXT_INLINE void visit(const LayerConfig& shape, Body body) {
    Cells::visit(shape.cell, [&]<class Cell>(Cell cell) {
      if constexpr (kBundleSize<Cell, T> > 1 && Cell::kGates * kPerPanel < kRegisters) {
        if (shape.hidden == 16) body(cell, std::integral_constant<int, 16>{});
        if (shape.hidden == 32) body(cell, std::integral_constant<int, 32>{});
      }
    });
  }

  template <class Cell, int kUnits>
  __attribute__((noinline)) void run(Cell, std::integral_constant<int, kUnits>) const {
    States<T> previous = states;
    for (int64_t i = 0; i < input.rows; previous.of[0].data = output[i++]) {
      SEQEXT_UNROLL
      for (int unit = 0; unit < kUnits; unit += kLine<T>)
        run_panel<Cell, kUnits>(opaque(i), unit, previous);
    }
    copy_rows(states[0], previous[0], 1, kUnits);
  }

 private:
  static constexpr int kPerPanel = kLine<T> / kLanes<T>;
  using Index = BundleIndex<T, kPerPanel, 0, kLanes<T>>;
  using V = typename Index::Value;

  static SEQEXT_INLINE V load_line(const T* line) { return Index{}.get({const_cast<T*>(line)}); }

  template <int kGates>
  static SEQEXT_INLINE void add_lines(V* sums, T factor, const T* first, int64_t gate_stride) {
    SEQEXT_UNROLL
    for (int g = 0; g < kGates; ++g)
      sums[g] = sums[g] + factor * load_line(first + g * gate_stride);
  }

  template <class Cell, int kUnits>
  SEQEXT_INLINE void run_panel(int64_t step, int unit, const States<T>& previous) const {
    constexpr int kGates = Cell::kGates;
    // It takes 8 independent sums to hide the latency of a multiply-add.
    constexpr int kSets = kGates * kPerPanel > 4 ? 1 : kGates * kPerPanel > 2 ? 2 : 4;
    V xs[kGates], rs[kSets][kGates] = {};
    const T *const start = input.start[step] + unit, *const bias =
                                                         opaque(recurrent.start.data + unit);
    SEQEXT_UNROLL
    for (int g = 0; g < kGates; ++g) xs[g] = load_line(start + g * kUnits);
    const T *x = input.a + step * input.a_row, *weights = input.b + unit * input.depth;
    for (int64_t k = 0; k < input.depth; ++k)
      add_lines<kGates>(xs, x[k], opaque(weights + k * kLine<T>), kUnits * input.depth);
    SEQEXT_UNROLL
    for (int g = 0; g < kGates; ++g) {
      rs[0][g] = load_line(bias + g * kUnits);
      // The compiler removes an addition of -0.
      if (Cell::kSumsProducts) rs[0][g] = rs[0][g] + xs[g], xs[g] = -V{};
    }
    const T* const h = previous[0].data;
    for (int64_t k = 0; k < kUnits; k += 4) {
      weights = opaque(recurrent.b + unit * kUnits + k * kLine<T>);
      SEQEXT_UNROLL
      for (int j = 0; j < 4; ++j)
        add_lines<kGates>(rs[j % kSets], h[k + j], weights + j * kLine<T>, kUnits * kUnits);
    }
    SEQEXT_UNROLL
    for (int i = kGates; i < kSets * kGates; ++i)
      rs[0][i % kGates] = rs[0][i % kGates] + rs[i / kGates][i % kGates];

    const Index at{{0, unit, {}}};
    V before[Cell::kStates], after[Cell::kStates], saved[Cell::kSaved];
    previous.get(Cell{}, before, at);
    Cell::template step<Activations>(xs, rs[0], before, after, saved);
    at.put(after[0], output.from(step));
    SEQEXT_UNROLL
    for (int s = 1; s < Cell::kStates; ++s) at.put(after[s], previous[s]);
  }
};

}  // namespace
}  // namespace seqext::cpu
