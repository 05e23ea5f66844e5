// Which kernel runs a layer and how it is laid out: a pure function of shape and hardware.
#pragma once

#include "layer.h"

namespace seqext::cuda {

// In the order of KERNEL_VARIANTS in seqext/_ops/encoding.py.
enum class KernelVariant {
  kAny,
  kSingleStep,  // one step in one launch
  kPerStep,     // cuBLAS and a gate kernel at every step; takes everything
  kBlock,       // all steps in one launch, a group being one block,
  kCluster,     // a cluster that talks through shared memory,
  kGrid,        // or blocks of a cooperative launch that talk through global memory
  kCount
};

enum class Pass { kForward, kBackward };

struct PlanOptions {
  bool tf32 = false;  // float32 products may round their operands to 11 bits
  KernelVariant variant =
      KernelVariant::kAny;  // used if it can run the layer; otherwise kPerStep is
  int rank = 0;             // for timing the candidates: take the plan with this many cheaper ones
};

struct DeviceProperties {
  int architecture = 0;  // of the code, which may be older than the device: 90 for sm_90
  int sm_count = 0;
  int shared_bytes = 0;  // the most that a block can have
  bool clusters = false, cooperative = false;
};

constexpr int kWarp = 32;
constexpr int kMaxGroupThreads = 512;  // per block; leaves each thread 128 registers
constexpr int kTileRows = 16;          // of the weights in one mma
constexpr int kChunkBytes = 64;        // of a row of staged weights
constexpr int kSingleStepRows = 4;     // batch rows that share each load of a weight

// In the persistent variants a group of blocks runs `rows` batch rows of one direction through all
// their steps. Each block keeps the recurrent weights of `units` hidden units in shared memory,
// and has a thread for each pair of row and unit. At every step it multiplies
//   forward   (gates * units) x hidden weights by the whole group's h;
//   backward  their transpose by its own gate gradients, giving its share of the whole group's d_h.
struct Plan {
  KernelVariant variant = KernelVariant::kPerStep;
  bool tensor_cores = false;
  bool scaled = false;  // float32 weights become float16, times powers of two: see product.h
  int rows = 0, units = 0, blocks = 0, threads = 0;
  int unit_shift = 0;  // unit >> unit_shift is the block that owns it
  int64_t group_count = 0, groups_per_launch = 0;

  // The product: its size, and how many warps (a power of two) share one tile, in what parts.
  int tiles = 0, chunks = 0, split_shift = 0, part_chunks = 0;

  // Shared memory: weights, and if scaled their exponents; the operand, (rows, operand_pitch
  // bytes); then partial sums of the product, (parts, rows, sum_pitch floats). A
  // cluster has two of what its blocks exchange.
  int weight_bytes = 0, operand_offset = 0, operand_pitch = 0, operand_bytes = 0;
  int sums_offset = 0, sum_pitch = 0, parts = 0, sums_bytes = 0;
  int shared_bytes = 0;

  int64_t exchange_buffer_bytes = 0;  // kGrid: one of a group's two buffers in global memory
};

// Asked first, since it needs no description of the hardware, which takes time to get.
bool takes_single_step(const LayerConfig& shape, const Batch& batch, Pass pass,
                       PlanOptions request);

// Of inference through a one-way stack: see pipeline.h.
int64_t chunk_steps(const Layer& layer, PlanOptions request);

Plan make_plan(const LayerConfig& shape, const Batch& batch, Pass pass, PlanOptions request,
               DeviceProperties hardware);

}  // namespace seqext::cuda
