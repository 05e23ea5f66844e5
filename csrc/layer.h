// What a kernel is told: one layer, both directions, as plain structs with no torch in them.
// docs/api.md has the equations of each option.
#pragma once

#include <cstdint>

#include "cells/cells.h"
#include "inline.h"

namespace seqext {

// Storage types. Arithmetic, carried state and saved values are float64 for kFloat64, else float32.
enum class Dtype { kFloat32, kFloat64, kBFloat16, kFloat16 };

SEQEXT_INLINE int size_of(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? 8 : dtype == Dtype::kFloat32 ? 4 : 2;
}

SEQEXT_INLINE constexpr int64_t divide_up(int64_t a, int64_t b) { return (a + b - 1) / b; }

constexpr double kLayerNormEpsilon = 1e-5;

// A tensor of (step or direction, batch row, feature), with strides in elements. Absent if `data`
// is null. Packed sequences have no step dimension: their rows are all the tokens.
struct View {
  void* data = nullptr;
  int64_t outer = 0, row = 0, column = 0;
};

// Which rows are active at each step, and where they lie. Rows are ranked by falling length, so
// those active at step t are the ranks below active_size(t). The arrays are in host memory.
struct Batch {
  int64_t seq_len = 0, size = 0;
  bool packed = false;  // sequence tensors hold the active tokens only
  const int64_t* offsets =
      nullptr;  // seq_len + 1 running totals of active rows; null if all are active
  const int64_t* order = nullptr;  // the row at each rank; null if they are already in order

  SEQEXT_INLINE int64_t tokens_before(int64_t t) const { return offsets ? offsets[t] : t * size; }
  SEQEXT_INLINE int64_t tokens() const { return tokens_before(seq_len); }
  SEQEXT_INLINE int64_t active_size(int64_t t) const {
    return offsets ? offsets[t + 1] - offsets[t] : size;
  }
  SEQEXT_INLINE int64_t row(int64_t rank) const { return order ? order[rank] : rank; }
  // Where row 0 of step t starts in a sequence tensor, in elements.
  SEQEXT_INLINE int64_t step_start(const View& view, int64_t t) const {
    return packed ? offsets[t] * view.row : t * view.outer;
  }
};

// Integer products scale each band of the depth by itself. A band's rounding error grows with the
// root of its size, and would pass TF32's at 1,100. Frozen weights are stored in these bands.
constexpr int64_t kMaxBand = 512;
constexpr int64_t get_band_size(int64_t depth) {
  return divide_up(divide_up(depth, divide_up(depth, kMaxBand)), 32) * 32;
}

// int8 products take the depth in groups of this many: see cpu/matmul/int8.h.
constexpr int kInt8Group = 32;

// What follows a frozen matrix that is int16 or int8. See seqext/_freeze/panels.py.
struct Quantization {
  void* scales = nullptr;  // null if the matrix is float32
  void* residuals = nullptr;
  bool has_band_scales = false;  // format version 3 on
  bool is_int8 = false;
};

// One direction's parameters, or their gradients: contiguous, in torch's layout, null if absent.
// N is gates * hidden.
struct Parameters {
  void* weight_ih = nullptr;                              // (N, input)
  void* weight_hh = nullptr;                              // (N, output)
  void* bias_ih = nullptr;                                // (N)
  void* bias_hh = nullptr;                                // (N)
  void* weight_hr = nullptr;                              // (output, hidden)
  void* vectors = nullptr;                                // (the cell's vectors * hidden)
  void* gain_ih = nullptr;                                // (N), layer norm
  void* gain_hh = nullptr;                                // (N)
  void* gain_c = nullptr;                                 // (hidden)
  void* bias_c = nullptr;                                 // (hidden)
  Quantization quantized_ih, quantized_hh, quantized_hr;  // frozen layers only
  bool transposed_ih = false,
       transposed_hh = false;  // CPU only: memory holds that matrix's transpose
};

// The sizes and flags that a plan depends on.
struct LayerConfig : CellTraits {
  int cell = 0;                             // index into BuiltinCells, or past them if `loaded`
  const CustomCellEntry* loaded = nullptr;  // in host memory

  Dtype dtype = Dtype::kFloat32;
  int directions = 1;
  int64_t input = 0, hidden = 0;
  int64_t output = 0;  // the size of h: hidden, unless projected
  // CPU only. Unless it is 0, each gate's part of weight_hh is block-diagonal, and memory holds
  // only the blocks, as (N, head_size). It is a multiple of kHeadAlignment.
  int64_t head_size = 0;
  static constexpr int64_t kHeadAlignment = 16;  // a panel of weights lies in one head
  bool projected = false, layer_norm = false;
  // There is no weight_ih: the input is its product already, with the directions side by side.
  bool has_precomputed_input = false;
  bool tf32 = false;    // float32 products may round their operands to 11 bits
  bool frozen = false;  // CPU inference only: the matrices are in the panels of cpu/matmul/gemm.h
  bool has_column_scales =
      false;  // frozen scales end with a factor for each column: format version 2 on

  void set_cell(int index) {
    cell = index;
    BuiltinCells::visit(index, [this](auto c) { CellTraits::operator=(of(c)); });
  }
  void set_cell(const CustomCellEntry& entry) {
    cell = BuiltinCells::kCount, loaded = &entry;
    CellTraits::operator=(entry.traits);
  }

  SEQEXT_INLINE int64_t width() const { return gates * hidden; }
  SEQEXT_INLINE int64_t state_size(int state) const { return state ? hidden : output; }
  SEQEXT_INLINE int64_t weight_hh_columns() const { return head_size ? head_size : output; }
  SEQEXT_INLINE bool generated() const { return cell >= Cells::kCount; }
  // Whether backward would magnify the rounding of saved values, if a backend kept them in 16
  // bits.
  SEQEXT_INLINE bool saves_acc_dtype() const { return layer_norm || generated(); }
  SEQEXT_INLINE int acc_size() const { return dtype == Dtype::kFloat64 ? 8 : 4; }

  // What forward leaves for backward, per direction and token, as offsets into one record: the
  // cell's saved values; the states as they entered the step (after any reset), h last; and with
  // layer norm the two normalized products, then their two reciprocal standard deviations, each
  // repeated so that records stay aligned to cache lines.
  static constexpr int kScalePadding = 8;
  SEQEXT_INLINE int64_t saved_state(int state) const {
    return (saved_gates + (state ? state : states) - 1) * hidden;
  }
  SEQEXT_INLINE int64_t saved_norms() const { return saved_state(0) + output; }
  SEQEXT_INLINE int64_t saved_size() const {
    return saved_norms() + (layer_norm ? 2 * (width() + kScalePadding) : 0);
  }
};

// What forward and backward both read. Sequence tensors with a feature per unit hold the
// directions side by side. Masks that are bool take one byte an element.
struct Layer {
  LayerConfig shape;
  Batch batch;
  Parameters parameters[2];
  View input;
  View reset;           // bool sequence with no feature dimension
  View recurrent_mask;  // (directions, rows, output) factors on the h that enters the product
  View zoneout_masks[kMaxStates];  // bool sequences: zoneout in training, true where the previous
                                   // value stays
  double zoneout = 0;              // zoneout's expectation, for when there are no masks
  // (directions, saved_tokens, saved_size), in an order that is the backend's own. Forward
  // writes it unless it is null. With lengths it has room for the padding too.
  void* saved = nullptr;
  int64_t saved_tokens = 0;
};

// Results are contiguous and alias nothing; kernels write all of them, zeros in the padding.
struct ForwardParams {
  View initial[kMaxStates];  // absent means zero
  View history[kMaxStates];  // each state at every step, if requested. The first is the output
  View final[kMaxStates];
  bool initial_has_acc_dtype = false,
       final_has_acc_dtype = false;  // they have the arithmetic type: see pipeline.h
};

struct BackwardParams {
  View d_history[kMaxStates], d_final[kMaxStates];  // absent means zero
  // Positive, or infinity: the bound on the whole gradient of every state.
  double clip = 0;
  bool clips_initial = true;            // whether that bound applies to d_initial too
  View d_input, d_initial[kMaxStates];  // results, absent if not requested
  Parameters d_parameters[2];           // results, all or none
};

}  // namespace seqext
