#include "cpu/plan.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <tuple>

namespace seqext::cpu {
namespace {

// The depths of the two products, or 0 for one that the layer lacks.
int64_t input_depth(const LayerConfig& shape) {
  return shape.has_precomputed_input ? 0 : shape.input;
}
int64_t recurrent_depth(const LayerConfig& shape) {
  return shape.recurrent ? shape.weight_hh_columns() : 0;
}

int64_t line_of(const LayerConfig& shape) { return 64 / shape.acc_size(); }

bool lanes_can_hold_rows(const Layer& layer) {
  for (const Parameters& p : layer.parameters)
    if (p.quantized_ih.scales || p.quantized_hh.scales) return false;
  return !(layer.shape.layer_norm || layer.shape.projected || layer.shape.head_size ||
           layer.recurrent_mask.data || layer.zoneout_masks[0].data || layer.zoneout > 0);
}

bool can_use_multi_row_dot(const LayerConfig& shape, const Hardware& hardware) {
  return hardware.vector_bytes > 16 && size_of(shape.dtype) > 2;
}

// Rounding an operand costs a few passes over it, which the other's size and uses must repay.
bool gains_from_int16(int64_t uses, int64_t results, int64_t depth) {
  return uses >= 48 && results >= 48 && depth >= 24 && results * depth >= 8192;
}

bool may_use_int16(const LayerConfig& shape, [[maybe_unused]] const Hardware& hardware) {
#if defined(__x86_64__)
  // AVX-512 without VNNI takes two instructions on the ports that would do two multiply-adds.
  if (hardware.vector_bytes == 64 && !hardware.vnni) return false;
  return shape.tf32 && !(shape.dtype == Dtype::kBFloat16 && hardware.bfloat16);
#else
  return false;  // NEON multiplies as many floats as integers
#endif
}

// Rows go in the lanes when there are enough to fill them, and the units would fill them badly.
// Forward and backward must agree, so in training this looks at neither the pass nor the hardware.
bool prefers_rows_in_lanes(const Layer& layer, const Hardware& hardware) {
  const LayerConfig& shape = layer.shape;
  const int64_t line = line_of(shape), rows = layer.batch.tokens() / layer.batch.seq_len;
  const auto filled = [&](int64_t n) { return double(n) / (divide_up(n, line) * line); };
  if (!lanes_can_hold_rows(layer) || !rows || shape.hidden > 3 * line) return false;
  // The activations of single steps are concatenated by seqext/_autograd/deferred.py, so they stay
  // row by row.
  if (layer.saved && layer.batch.seq_len == 1) return false;
  // A deep input's product dominates. If the gates together fill the lanes, it needs no
  // transposing.
  if (input_depth(shape) >= 256 && filled(shape.width()) > 0.9) return false;
  if (2 * shape.hidden <= line) return rows >= line * 3 / 4;
  // One line makes full tiles if it is several vectors, but can't be split between threads.
  const bool takes_one_line = !layer.saved && hardware.threads == 1 && hardware.vector_bytes < 64;
  return rows >= (takes_one_line ? line : 2 * line) && filled(rows) > 1.1 * filled(shape.hidden);
}

// In a single step, rows in the lanes also spare packing the weights, unless they need converting.
// Only inference has this choice, which depends on the hardware.
bool lanes_spare_packing(const Layer& layer) {
  const LayerConfig& shape = layer.shape;
  return layer.batch.seq_len == 1 && layer.batch.size > line_of(shape) && !layer.saved &&
         !shape.frozen && !shape.tf32 && size_of(shape.dtype) > 2 && !has_transposed(layer) &&
         lanes_can_hold_rows(layer);
}

// Estimates, in cycles, for choosing how many threads to use and how to split the work. They are
// rough figures for current x86 cores; only their ratios matter.
class Costs {
 public:
  Costs(const Layer& layer, Pass pass, const Hardware& hardware)
      : shape_(layer.shape),
        backward_(pass == Pass::kBackward),
        steps_(layer.batch.seq_len),
        rows_(std::max(1.0, double(layer.batch.tokens()) / steps_)),
        word_(shape_.acc_size()),
        int16_(layer.parameters[0].quantized_hh.scales ||
               (may_use_int16(shape_, hardware) &&
                gains_from_int16(layer.batch.tokens(), shape_.width(), shape_.output))),
        lanes_(hardware.vector_bytes / word_ * (int16_ ? 2 : 1)),
        weight_bytes_(int16_ ? 2 : word_),
        cache_(hardware.cache_bytes),
        pool_(hardware.threads) {}

  double of(const Plan& plan) const {
    const double alignment = plan.rows_in_lanes() ? line_of(shape_) : 1;
    // A tile on one line has too few sums to hide their latency, and takes as long as one on two.
    const double rows =
        std::max(std::ceil(rows_ / plan.row_groups / alignment), 1.0 + plan.rows_in_lanes()) *
        alignment;
    const double slice =
        line_of(shape_) * divide_up(shape_.hidden, line_of(shape_) * plan.threads_per_group);
    const double units = std::min<double>(slice, shape_.hidden), width = shape_.gates * units;
    const double input = width * input_depth(shape_);
    const double recurrent = (width + shape_.projected * units) * recurrent_depth(shape_);

    double step = product(rows, recurrent) + rows * width / lanes_ * kPerGateVector + kPerStep;
    if (plan.threads_per_group > 1 && (shape_.recurrent || backward_)) {
      // Backward's threads exchange all the gates' gradients, and forward's only h. A single step
      // forward needs no barrier, since it has h from the last call.
      if (shape_.recurrent && (backward_ || steps_ > 1)) step += step * kSkew + kBarrier;
      step += rows * (backward_ ? shape_.width() : shape_.output) * word_ / kCoreToCore;
    }
    double total = steps_ * step + product(steps_ * rows, input);
    if (backward_) total += product(steps_ * rows, input + recurrent);
    if (!shape_.frozen && !plan.rows_in_lanes())  // packing, or what going without it costs
      for (const double weights : {input, recurrent})
        total += std::min(weights * kPerPackedWeight, steps_ * rows * width * kPerLaneSum);
    if (backward_ && plan.row_groups > 1) total += (input + recurrent) * word_ / kCoreToCore;
    total *= shape_.directions / plan.direction_groups;
    return plan.threads() == 1 ? total : total + (backward_ ? 3 : 1) * kFork + kPerThread * pool_;
  }

  // All that `of` depends on.
  using Key = std::array<double, 12>;
  Key key() const {
    const int switches = shape_.gates << 8 | shape_.recurrent << 6 | shape_.directions << 4 |
                         shape_.projected << 3 | shape_.frozen << 2 | shape_.layer_norm << 1 |
                         backward_;
    return {rows_,
            steps_,
            double(input_depth(shape_)),
            double(recurrent_depth(shape_)),
            double(shape_.hidden),
            double(shape_.output),
            double(switches),
            word_,
            lanes_,
            weight_bytes_,
            cache_,
            pool_};
  }

 private:
  static constexpr double kFork = 9000, kPerThread = 300, kBarrier = 1200, kPerStep = 150;
  static constexpr double kSkew = 0.04;  // what waiting for the slowest thread adds to a step
  static constexpr double kPerGateVector = 12, kPerPackedWeight = 0.2, kPerLaneSum = 1.2;
  static constexpr double kCoreToCore = 3, kPrivateCache = 52, kSharedCache = 22,
                          kMemory = 8;                  // bytes a cycle
  static constexpr double kSharedCacheBytes = 6 << 20;  // that one core can count on

  // Bound by the multiply-adds or by reading the weights, which overlap for the most part.
  double product(double rows, double weights) const {
    const double bytes = weights * weight_bytes_;
    const double multiplying = rows * weights / (2 * lanes_);
    const double reading = bytes / (bytes < cache_ * 0.85       ? kPrivateCache
                                    : bytes < kSharedCacheBytes ? kSharedCache
                                                                : kMemory);
    return std::max(multiplying, reading) + 0.2 * std::min(multiplying, reading);
  }

  const LayerConfig& shape_;
  const bool backward_;
  const double steps_, rows_, word_;
  const bool int16_;
  const double lanes_, weight_bytes_, cache_;
  const double pool_;  // all of it wakes, however few threads a plan uses
};

// Directions and rows split with no barrier; units split so that each core keeps less of the
// weights.
Plan cheapest_split(const Layer& layer, const Hardware& hardware, const Costs& costs,
                    bool rows_in_lanes) {
  const int threads = std::min(hardware.threads, hardware.cores);
  Plan best;
  if (rows_in_lanes) best.input = best.recurrent = Strategy::kBatchVectorized;
  if (threads == 1) return best;
  const int64_t max_group_threads = layer.shape.layer_norm || rows_in_lanes
                                        ? 1
                                        : divide_up(layer.shape.hidden, line_of(layer.shape));
  double least = costs.of(best);
  Plan plan = best;
  // All the threads, half of them, and so on, in each arrangement.
  for (int used = threads; used > 1; used /= 2)
    for (plan.direction_groups = layer.shape.directions; plan.direction_groups;
         --plan.direction_groups)
      for (plan.threads_per_group = 1;
           plan.threads_per_group <=
           std::min<int64_t>(max_group_threads, used / plan.direction_groups);
           ++plan.threads_per_group) {
        plan.row_groups = used / plan.direction_groups / plan.threads_per_group;
        // Skips those with more groups than rows, or with room for a larger group.
        if (plan.row_groups > layer.batch.size ||
            used - plan.threads() >= plan.row_groups * plan.direction_groups)
          continue;
        if (const double cost = costs.of(plan); cost < least) least = cost, best = plan;
      }
  return best;
}

// The search takes microseconds on a large pool, and a loop of steps asks the same again and again.
Plan remembered_split(const Layer& layer, const Hardware& hardware, const Costs& costs,
                      bool rows_in_lanes) {
  if (hardware.threads <= 2) return cheapest_split(layer, hardware, costs, rows_in_lanes);
  using Key = std::tuple<Costs::Key, int64_t, int, bool>;
  constexpr int kCached = 16;
  thread_local std::pair<Key, Plan> kept[kCached];
  thread_local int oldest = 0;
  const Key key{costs.key(), layer.batch.size, hardware.cores, rows_in_lanes};
  for (const auto& [known, plan] : kept)
    if (known == key) return plan;
  auto& entry = kept[oldest = (oldest + 1) % kCached];
  entry = {key, cheapest_split(layer, hardware, costs, rows_in_lanes)};
  return entry.second;
}

}  // namespace

int64_t first_rank(const Plan& plan, const Layer& layer, int row_group) {
  const Batch& batch = layer.batch;
  if (row_group == plan.row_groups) return batch.size;
  int64_t rank = 0;
  if (batch.offsets) {
    const int64_t goal = batch.tokens() * row_group / plan.row_groups;
    for (int64_t length = batch.seq_len, tokens = 0; tokens < goal; ++rank, tokens += length)
      while (batch.active_size(length - 1) <= rank) --length;
  } else {
    rank = batch.size * row_group / plan.row_groups;
  }
  if (!plan.rows_in_lanes()) return rank;
  const int64_t line = line_of(layer.shape);
  return std::min((rank + line / 2) / line * line, batch.size);
}

bool can_pack_bf16(const Layer& layer, const Hardware& hardware, int64_t weights) {
  return hardware.bfloat16 && layer.shape.dtype == Dtype::kBFloat16 && !layer.shape.layer_norm &&
         weights >= 8192 && layer.batch.tokens() >= 4;
}

bool could_use_int16(const Layer& layer) {
  const LayerConfig& shape = layer.shape;
  const double work =
      double(layer.batch.tokens()) * shape.width() * (input_depth(shape) + recurrent_depth(shape));
  const bool has_int16_kernel = shape.dtype == Dtype::kFloat32 || shape.dtype == Dtype::kBFloat16;
  return work >= 1 << 24 && has_int16_kernel && !shape.frozen &&
         gains_from_int16(layer.batch.tokens(), shape.width(), std::max(shape.input, shape.output));
}

bool quantizes_gradient(const Plan& plan, int64_t rows, int64_t columns) {
  return (plan.input == Strategy::kInt16 || plan.recurrent == Strategy::kInt16) &&
         std::min(rows, columns) >= 48;
}

Plan make_feasible(Plan plan, const Layer& layer, Pass pass, const Hardware& hardware) {
  const LayerConfig& shape = layer.shape;
  const bool lanes = plan.rows_in_lanes() && lanes_can_hold_rows(layer);
  const bool converted = size_of(shape.dtype) == 2;
  const auto nearest = [&](Strategy enabled, int64_t rows, int64_t depth,
                           const Quantization& stored) {
    if (lanes) return Strategy::kBatchVectorized;
    if (shape.frozen)
      return stored.is_int8  ? Strategy::kInt8
             : stored.scales ? Strategy::kInt16
                             : Strategy::kFrozen;
    const bool pairs =
        enabled == Strategy::kBf16Packed && can_pack_bf16(layer, hardware, rows * depth);
    if (has_transposed(layer) && !(pairs && pass == Pass::kForward)) {
      if (enabled >= Strategy::kPacked && layer.batch.seq_len > 1) return Strategy::kPacked;
      return pass == Pass::kBackward ? Strategy::kPackOnTheFly : Strategy::kUnpacked;
    }
    if (pairs) return enabled;
    if (enabled == Strategy::kInt16 &&
        (shape.dtype == Dtype::kFloat32 || shape.dtype == Dtype::kBFloat16))
      return enabled;
    if (enabled >= Strategy::kPacked) return Strategy::kPacked;
    // In place, a partial panel would be read past the end of W.
    if (pass == Pass::kBackward)
      return enabled == Strategy::kPackOnTheFly || converted || depth % line_of(shape)
                 ? Strategy::kPackOnTheFly
                 : Strategy::kUnpacked;
    return enabled == Strategy::kMultiRowDot && can_use_multi_row_dot(shape, hardware)
               ? enabled
               : Strategy::kUnpacked;
  };
  const Parameters& p = layer.parameters[0];
  plan.projection = nearest(plan.recurrent, shape.output, shape.hidden, p.quantized_hr);
  plan.input = nearest(plan.input, shape.width(), shape.input, p.quantized_ih);
  plan.recurrent = nearest(plan.recurrent, shape.width(), shape.output, p.quantized_hh);
  // The other strategies convert their operand, and would have to for each head.
  if (shape.head_size && (plan.recurrent != Strategy::kUnpacked || pass == Pass::kBackward))
    plan.recurrent = Strategy::kPacked;
  plan.direction_groups = std::min(plan.direction_groups, shape.directions);
  if (shape.layer_norm || lanes) plan.threads_per_group = 1;
  if (lanes) plan.block_rows = divide_up(plan.block_rows, line_of(shape)) * line_of(shape);
  return plan;
}

Plan make_plan(const Layer& layer, Pass pass, const Hardware& hardware) {
  const LayerConfig& shape = layer.shape;
  constexpr int64_t kChunkTokens = 384;
  const bool backward = pass == Pass::kBackward;
  const Costs costs(layer, pass, hardware);
  Plan plan = remembered_split(layer, hardware, costs, prefers_rows_in_lanes(layer, hardware));
  if (lanes_spare_packing(layer))
    if (const Plan other = remembered_split(layer, hardware, costs, true);
        costs.of(other) < costs.of(plan))
      plan = other;
  const int64_t row_bytes = shape.width() / plan.threads_per_group * shape.acc_size();
  const int64_t weight_bytes = row_bytes * (input_depth(shape) + recurrent_depth(shape));
  const bool weights_stay = weight_bytes * (1 + backward) < hardware.cache_bytes * 3 / 4;

  // A narrow layer's block should keep its two products in the first-level cache. A wide one's
  // needs enough rows to hide the time that the weights take to arrive. Short rows that are out of
  // order share their cache lines with other blocks', so there should be few blocks.
  int64_t rows = 1;
  for (int group = 0; group < plan.row_groups; ++group)
    rows = std::max(rows, first_rank(plan, layer, group + 1) - first_rank(plan, layer, group));
  const bool narrow = row_bytes <= 1024 && layer.batch.seq_len > 1;
  int64_t max_rows = narrow ? std::clamp<int64_t>((12 << 10) / row_bytes, 32, 128) : 64;
  if (narrow && layer.batch.order) max_rows = 256;
  if (!weights_stay) max_rows = std::max<int64_t>(128, kChunkTokens / layer.batch.seq_len);
  // Each thread copies a chunk's input, which shouldn't take much memory however wide it is.
  const int64_t max_tokens =
      std::max<int64_t>((4 << 20) / shape.acc_size() / (input_depth(shape) + 1), 64);
  max_rows = std::min(max_rows, max_tokens);
  plan.block_rows = divide_up(rows, divide_up(rows, max_rows));
  if (plan.rows_in_lanes()) plan = make_feasible(plan, layer, pass, hardware);

  // A chunk spreads over its tokens the cost of bringing weight_ih back, and of loading and storing
  // the weights' gradients. Longer, its own values would leave the cache.
  int64_t tokens = backward ? 128 : 24;
  if (!weights_stay)
    tokens = std::min(backward && weight_bytes <= 4 * hardware.cache_bytes ? 128 : kChunkTokens,
                      max_tokens);
  const int64_t max_steps = std::max<int64_t>(tokens / plan.block_rows, 1);
  plan.chunk_steps = divide_up(layer.batch.seq_len, divide_up(layer.batch.seq_len, max_steps));

  if (plan.rows_in_lanes()) return plan;

  // Packing costs once per weight. Not packing costs forward a sum across lanes for every result,
  // and backward, which reads rows of W a stride apart, the use of most cache sets.
  const int64_t uses = layer.batch.tokens() / plan.row_groups;
  const auto choose = [&](int64_t depth, int64_t steps_at_once, bool recurrent) {
    const bool once = rows <= plan.block_rows && steps_at_once >= layer.batch.seq_len;
    const bool pairs = can_pack_bf16(layer, hardware, shape.width() * depth);
    if (may_use_int16(shape, hardware) &&
        (backward ? gains_from_int16(uses, depth / plan.threads_per_group, shape.width())
                  : gains_from_int16(uses, shape.width() / plan.threads_per_group, depth)))
      return Strategy::kInt16;
    if (backward)
      return pairs                                ? Strategy::kBf16Packed
             : !once || (uses > 96 && !recurrent) ? Strategy::kPacked
                                                  : Strategy::kUnpacked;
    const bool stacks =
        can_use_multi_row_dot(shape, hardware) &&
        plan.block_rows * steps_at_once >= min_multi_row_dot_rows(hardware.vector_bytes);
    // Unpacked products read all their rows for every few columns, so those must stay in cache.
    const int64_t bytes = plan.block_rows * steps_at_once * depth * shape.acc_size();
    if (uses >= 64 && bytes > hardware.cache_bytes)
      return pairs ? Strategy::kBf16Packed : Strategy::kPacked;
    // For a single step, weights are only worth packing if their rows are short or the batch large.
    if (stacks && layer.batch.seq_len == 1 && depth > 48 && uses < 4 * hardware.vector_bytes)
      return Strategy::kMultiRowDot;
    if (uses * (stacks && rows >= 8 ? 4 : 8) > depth || (pairs && uses > 16))
      return pairs ? Strategy::kBf16Packed : Strategy::kPacked;
    return stacks ? Strategy::kMultiRowDot : Strategy::kUnpacked;
  };
  plan.input = choose(shape.input, plan.chunk_steps, false);
  plan.recurrent = choose(shape.weight_hh_columns(), 1, true);
  return make_feasible(plan, layer, pass, hardware);
}

StackPlan make_stack_plan(const Layer& top, int layers, const Hardware& hardware) {
  const int64_t rows = std::max<int64_t>(top.batch.size, 1);
  const int lanes = std::min({hardware.threads, hardware.cores, layers});
  // Each chunk packs the weights again and takes a call's fixed time, so it needs enough tokens.
  const int64_t weights = top.shape.width() * (top.shape.input + top.shape.output);
  const int64_t short_chunk = divide_up(std::max<int64_t>(128, (1 << 20) / weights), rows);
  // A wavefront has every core read all the weights. It wins where splitting one layer gains
  // little.
  if (lanes > 1 && top.batch.seq_len >= 2 * lanes * short_chunk &&
      weights * top.shape.acc_size() < hardware.cache_bytes / 2) {
    const Costs costs(top, Pass::kForward, hardware);
    const Plan split = make_plan(top, Pass::kForward, hardware);
    Plan alone = split;
    alone.row_groups = alone.threads_per_group = 1;
    // Few rows of a narrow layer leave each thread little more than a step's fixed time.
    const bool thin = rows <= 8 * lanes && weights < 8192;
    if (thin || costs.of(alone) < 0.6 * lanes * costs.of(split)) return {short_chunk, lanes};
  }
  const int64_t tokens = std::max<int64_t>(2048 * hardware.threads, (1 << 18) / top.shape.output);
  return {std::max<int64_t>(tokens / rows, 16), 1};
}

}  // namespace seqext::cpu
