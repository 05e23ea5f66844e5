#include "cuda/plan.h"

#include <algorithm>
#include <limits>
#include <optional>
#include <vector>

namespace seqext::cuda {
namespace {

// Costs in clock cycles. They are estimates from published latencies and bandwidths, not timings.
constexpr double kStepLatency = 1000;    // two block barriers, one product, the gates
constexpr double kClusterLatency = 800;  // a fence and a cluster barrier
constexpr double kGridLatency = 2500;    // a fence, an atomic, a poll and a load, all through L2
constexpr double kLaunchLatency = 7000;  // of a kernel or a cuBLAS call
constexpr double kExchangeBytes = 24;    // that a processor moves to or from others in a cycle
constexpr double kCyclesPerUnit = 2;     // the gates of one row and unit
constexpr double kBlasTensorRate = 384;  // multiply-adds per processor and cycle
constexpr double kBlasScalarRate = 80;

// Multiply-adds past which cuBLAS wins back its extra launches. Backward reads the weights once
// per row, where forward reads them once per kSingleStepRows.
constexpr double kSingleStepForwardWork = 1 << 26, kSingleStepBackwardWork = 1 << 24;
constexpr int kWarpSumWork = 256;  // the shuffles that end a dot product

// A variant is asked for only to test it. Spread over a whole chip, a small case would get one row
// to a group, and leave most of each mma unchecked.
constexpr int kTestSmCount = 8;

constexpr int kMaxClusterSize = 8;  // that every device with clusters can run
constexpr int kMinUnits = 8;        // fills a 32-byte sector with sums
constexpr int kMaxRows = 64, kMaxParts = 16;
constexpr int kMaxHiddenSize = 4096;  // fits no chip, and keeps the sizes below inside an int

int round_up(int value, int multiple) { return int(divide_up(value, multiple)) * multiple; }

int ceil_log2(int value) {
  int shift = 0;
  while (1 << shift < value) ++shift;
  return shift;
}

// Layer norm and projections need all of a row's units in one place in the middle of a step.
// Generated cells are built only into the general kernel.
bool needs_general_kernel(const LayerConfig& shape) {
  return shape.layer_norm || shape.projected || shape.generated();
}

struct Planner {
  const LayerConfig& shape;
  const Batch& batch;
  const DeviceProperties& hardware;
  bool forward, tensor_cores;
  bool scaled = tensor_cores && shape.dtype == Dtype::kFloat32;
  int operand_size = size_of(shape.dtype), weight_size = scaled ? 2 : operand_size;

  std::optional<Plan> lay_out(KernelVariant variant, int units, int rows) const {
    Plan plan{variant, tensor_cores, scaled, rows, units};
    const int hidden = int(shape.hidden);
    plan.unit_shift =
        ceil_log2(variant == KernelVariant::kBlock ? round_up(units, kTileRows) : units);
    plan.blocks = int(divide_up(hidden, units));
    if (variant == KernelVariant::kCluster) plan.blocks = 1 << ceil_log2(plan.blocks);
    plan.group_count = shape.directions * divide_up(batch.size, rows);
    plan.groups_per_launch =
        (variant == KernelVariant::kGrid ? hardware.sm_count : std::numeric_limits<int>::max()) /
        plan.blocks;
    plan.groups_per_launch = std::min(plan.groups_per_launch, plan.group_count);

    const int local_index = shape.gates * units, max_warps = kMaxGroupThreads / kWarp;
    plan.tiles = int(divide_up(forward ? local_index : plan.blocks * units, kTileRows));
    plan.chunks = int(divide_up((forward ? hidden : local_index) * weight_size, kChunkBytes));
    if (forward || variant == KernelVariant::kBlock)
      while (plan.tiles << (plan.split_shift + 1) <= max_warps &&
             plan.chunks >> (plan.split_shift + 1) >= 2)
        ++plan.split_shift;
    plan.part_chunks = int(divide_up(plan.chunks, 1 << plan.split_shift));
    const int warps = std::min(plan.tiles << plan.split_shift, max_warps);
    plan.threads = std::max(warps * kWarp, round_up(units * rows, kWarp));

    // Both pitches spread a warp's accesses over all the banks.
    plan.operand_pitch =
        scaled ? plan.chunks * 2 * kChunkBytes + 16 : (plan.chunks | 1) * kChunkBytes;
    plan.sum_pitch = round_up(forward ? local_index : units, kTileRows) + 4;
    plan.parts = forward || variant == KernelVariant::kBlock ? 1 << plan.split_shift : plan.blocks;
    plan.operand_bytes = rows * plan.operand_pitch;
    if (variant == KernelVariant::kGrid && forward) plan.exchange_buffer_bytes = plan.operand_bytes;
    if (variant == KernelVariant::kGrid && !forward) {
      plan.exchange_buffer_bytes = int64_t{4} * plan.tiles * kTileRows * plan.blocks * rows;
      plan.sum_pitch = units;
      plan.parts = std::min({plan.blocks, kMaxParts, plan.threads / (rows * units / 4)});
    }
    plan.sums_bytes = 4 * plan.parts * rows * plan.sum_pitch;
    const int copies = variant == KernelVariant::kCluster ? 2 : 1;
    plan.weight_bytes = plan.tiles * plan.chunks * kTileRows * kChunkBytes;
    plan.operand_offset = plan.weight_bytes + (scaled ? 2 * plan.tiles * kTileRows : 0);
    plan.sums_offset = plan.operand_offset + plan.operand_bytes * (forward ? copies : 1);
    plan.shared_bytes = plan.sums_offset + plan.sums_bytes * (forward ? 1 : copies);

    const bool fits = plan.threads <= kMaxGroupThreads && plan.groups_per_launch > 0 &&
                      plan.shared_bytes <= hardware.shared_bytes &&
                      (variant != KernelVariant::kCluster || plan.blocks <= kMaxClusterSize);
    return fits ? std::optional(plan) : std::nullopt;
  }

  double cycles(const Plan& plan) const {
    // The product is bound by shared memory: 8 cycles for a chunk of weights, 4 for each vector of
    // an operand's.
    const int rows = plan.rows;
    const int operand_cost = scaled ? 8 : 4;
    const int64_t per_chunk = !tensor_cores ? (rows == 1 ? 12 : 24 * divide_up(rows, 4))
                              : rows <= 8   ? 8 + operand_cost
                                            : (8 + 2 * operand_cost) * divide_up(rows, 16);
    double work = plan.tiles * plan.chunks * per_chunk + kCyclesPerUnit * plan.rows * plan.units;
    double latency = kStepLatency;
    if (plan.variant != KernelVariant::kBlock) {
      // A grid's shares of a gradient are written and then read; a cluster's land where they
      // belong.
      const int bytes = forward ? operand_size : plan.variant == KernelVariant::kGrid ? 8 : 4;
      work += plan.rows * shape.hidden * bytes / kExchangeBytes;
      latency += plan.variant == KernelVariant::kCluster ? kClusterLatency : kGridLatency;
    }
    // Clusters can't use the processors that are left over in each of the chip's partitions.
    const int usable = plan.variant == KernelVariant::kCluster
                           ? hardware.sm_count - hardware.sm_count / kMaxClusterSize
                           : hardware.sm_count;
    const int64_t turns = divide_up(plan.group_count, std::max(usable / plan.blocks, 1));
    const int resident =
        plan.variant == KernelVariant::kGrid
            ? 1
            : std::min(hardware.shared_bytes / plan.shared_bytes, kMaxGroupThreads / plan.threads);
    const double staging = plan.operand_offset / kExchangeBytes;
    return turns * staging + batch.seq_len * (turns * work + divide_up(turns, resident) * latency);
  }

  double per_step_cycles() const {
    const double products = double(shape.directions) * batch.size * shape.width() * shape.hidden;
    const double gates = kCyclesPerUnit * shape.directions * batch.size * shape.hidden;
    const double work = products / (tensor_cores ? kBlasTensorRate : kBlasScalarRate) + gates;
    return batch.seq_len * ((shape.directions + 1) * kLaunchLatency + work / hardware.sm_count);
  }
};

}  // namespace

bool takes_single_step(const LayerConfig& shape, const Batch& batch, Pass pass,
                       PlanOptions request) {
  if (batch.seq_len != 1 || batch.size == 0 || batch.offsets || shape.directions != 1 ||
      needs_general_kernel(shape))
    return false;
  if (request.variant != KernelVariant::kAny) return request.variant == KernelVariant::kSingleStep;
  const double work =
      double(batch.size) * shape.width() * (shape.input + shape.hidden + kWarpSumWork);
  return work <= (pass == Pass::kForward ? kSingleStepForwardWork : kSingleStepBackwardWork);
}

int64_t chunk_steps(const Layer& layer, PlanOptions request) {
  if (request.variant != KernelVariant::kAny)
    return 3;  // so that tests' small cases have several chunks
  // Long enough to hide each chunk's launches, and its loading of the weights.
  const int64_t step_values = std::max<int64_t>(layer.batch.size, 1) * layer.shape.width();
  return std::max<int64_t>((int64_t{1} << 26) / step_values, 128);
}

Plan make_plan(const LayerConfig& shape, const Batch& batch, Pass pass, PlanOptions request,
               DeviceProperties hardware) {
  if (request.variant != KernelVariant::kAny)
    hardware.sm_count = std::min(hardware.sm_count, kTestSmCount);
  if (needs_general_kernel(shape) || shape.dtype == Dtype::kFloat64 || batch.size == 0 ||
      shape.hidden > kMaxHiddenSize)
    return {};
  const bool tensor_cores =
      hardware.architecture >= 80 && (shape.dtype != Dtype::kFloat32 || request.tf32);
  const Planner planner{shape, batch, hardware, pass == Pass::kForward, tensor_cores};
  // For each variant and number of units, its best number of rows.
  std::vector<std::pair<double, Plan>> candidates;
  constexpr double kNever = std::numeric_limits<double>::infinity();
  candidates.emplace_back(
      request.variant == KernelVariant::kAny ? planner.per_step_cycles() : kNever, Plan{});
  const auto consider = [&](KernelVariant variant, int units) {
    if (request.variant != KernelVariant::kAny && request.variant != variant) return;
    std::pair<double, Plan> best{kNever, {}};
    for (int rows = 1; rows <= kMaxRows && rows / 2 < batch.size; rows *= 2) {
      const auto plan = planner.lay_out(variant, units, int(std::min<int64_t>(rows, batch.size)));
      if (!plan) break;
      if (const double cycles = planner.cycles(*plan); cycles < best.first) best = {cycles, *plan};
    }
    if (best.first < kNever) candidates.push_back(best);
  };
  consider(KernelVariant::kBlock, int(shape.hidden));
  for (int units = kMinUnits; units < shape.hidden; units *= 2) {
    if (hardware.clusters && hardware.architecture >= 90) consider(KernelVariant::kCluster, units);
    if (hardware.cooperative) consider(KernelVariant::kGrid, units);
  }
  std::stable_sort(candidates.begin(), candidates.end(),
                   [](const auto& a, const auto& b) { return a.first < b.first; });
  return size_t(request.rank) < candidates.size() ? candidates[request.rank].second : Plan{};
}

}  // namespace seqext::cuda
