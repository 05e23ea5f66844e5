// How a call is cut up. A pure function of its shape and the hardware, so equal calls give equal
// bits.
#pragma once

#include "layer.h"

namespace seqext::cpu {

struct Hardware {
  int threads = 1;          // in torch's pool
  int cores = 1;            // of the machine
  int64_t cache_bytes = 0;  // one core's second-level cache
  int vector_bytes = 16;
  bool vnni = false, bfloat16 = false;  // AVX-512's dot products
};

// How a product reads its weights. Each has a file in matmul/.
enum class Strategy {
  kUnpacked,     // torch's layout: as dot products in forward, and as the tile's panels in backward
  kMultiRowDot,  // torch's layout, for forward with a few rows or more
  kPackOnTheFly,  // backward, where W can't be read in place: packed at each use, a band at a time
  kPacked,        // packed once for the call
  kBf16Packed,    // the same, in pairs of bfloat16
  kBatchVectorized,  // torch's layout, with batch rows in the lanes. All products take it or none
  kFrozen,           // the stored panels, in float32
  kInt16,  // the stored panels in int16, or unfrozen weights that are rounded once for the call
  kInt8,   // the stored panels in int8
};

// Fewer rows fit one tile of dot products.
constexpr int min_multi_row_dot_rows(int vector_bytes) { return vector_bytes == 64 ? 7 : 4; }

// Threads form direction_groups × row_groups groups, which never wait for each other. The threads
// of a group each own a slice of the hidden units, and meet at a barrier on every step.
struct Plan {
  int direction_groups = 1, row_groups = 1, threads_per_group = 1;
  int64_t block_rows = 1;   // rows that go through all the steps together
  int64_t chunk_steps = 1;  // steps whose products outside the recurrence are done at once
  Strategy input = Strategy::kPacked, recurrent = input, projection = input;

  bool operator==(const Plan&) const = default;
  // This changes how activations are saved, so forward and backward must agree on it.
  SEQEXT_INLINE bool rows_in_lanes() const { return recurrent == Strategy::kBatchVectorized; }
  SEQEXT_INLINE int group_count() const { return direction_groups * row_groups; }
  SEQEXT_INLINE int threads() const { return group_count() * threads_per_group; }
};

enum class Pass { kForward, kBackward };

Plan make_plan(const Layer& layer, Pass pass, const Hardware& hardware);

// Where a row group starts. Groups get equal numbers of tokens, not of rows.
int64_t first_rank(const Plan& plan, const Layer& layer, int row_group);

// The nearest plan that the kernels can run on this layer.
Plan make_feasible(Plan plan, const Layer& layer, Pass pass, const Hardware& hardware);

SEQEXT_INLINE bool has_transposed(const Layer& layer) {
  const Parameters* p = layer.parameters;
  return p[0].transposed_ih || p[0].transposed_hh || p[1].transposed_ih || p[1].transposed_hh;
}

// Whether a product can run on pairs. Its other operand, h or a gradient, is then rounded to
// bfloat16, as in torch.nn. Small products gain too little to be worth that.
bool can_pack_bf16(const Layer& layer, const Hardware& hardware, int64_t weights);

// Whether a layer is large enough to gain from LayerConfig::tf32, and so to be worth asking torch
// about.
bool could_use_int16(const Layer& layer);

// Whether a backward plan takes the gradient of a matrix of this size in int16.
bool quantizes_gradient(const Plan& plan, int64_t rows, int64_t columns);

// How inference goes through a one-way stack: see pipeline.h.
struct StackPlan {
  int64_t chunk_steps = 1;
  int pipeline_threads = 1;  // more make a wavefront, in which each thread has a chunk to itself

  bool operator==(const StackPlan&) const = default;
};

StackPlan make_stack_plan(const Layer& top, int layers, const Hardware& hardware);

}  // namespace seqext::cpu
