// A block's matrix product in the persistent kernels, with both operands in shared memory.
//
// The weights are on the M side of mma, so the batch pads only to 8. A dot product may take its
// terms in any order, so a lane takes 16 adjacent bytes of each chunk, in one load, and the weights
// are stored to match. Without tensor cores the same layout feeds plain multiply-adds.
//
// Where TF32 is allowed, float32 weights are staged as float16, which keeps the same 11 bits in
// half the space, after a scale by a power of two for each row. They are widened as they are
// loaded, so the other operand is TF32 and may have any range. A result that the weights' range
// could have changed is computed again from global memory.
#pragma once

#include "cuda/row.h"

namespace seqext::cuda {

constexpr int kChunkVectors = kTileRows * kChunkBytes / sizeof(uint4);  // of a tile's weights

// The exponent that scales a value, as float32 stores it: normal, finite, and no less than this.
constexpr int kMinExponent = 15, kHalfTop = 14;
// Set beside a row's exponent if any of its nonzero weights is subnormal in float16.
constexpr int kUnderflowFlag = 1 << 8, kHalfExponentRange = 28;
SEQEXT_DEVICE int max_of(int a, int b) { return a > b ? a : b; }
SEQEXT_DEVICE int exponent_of(float value) {
  const int exponent = __float_as_uint(value) >> 23 & 0xff;
  return exponent == 0xff ? 0xfe : max_of(exponent, kMinExponent);
}
SEQEXT_DEVICE float power_of_two(int exponent) { return __uint_as_float((127 + exponent) << 23); }

// The largest over each aligned group of kLanes lanes.
template <int kLanes>
SEQEXT_DEVICE int warp_max(int value) {
#pragma unroll
  for (int distance = kLanes / 2; distance; distance /= 2)
    value = max_of(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

// The largest and smallest exponents among a row's nonzero weights.
struct ExponentRange {
  int max = kMinExponent, negated_min = -0xff;

  SEQEXT_DEVICE void add(float weight) {
    max = max_of(max, exponent_of(weight));
    if (weight != 0) negated_min = max_of(negated_min, -int(__float_as_uint(weight) >> 23 & 0xff));
  }
  SEQEXT_DEVICE int encode() const {
    return max | (max + negated_min > kHalfExponentRange ? kUnderflowFlag : 0);
  }
};

// Of the block's rows of weight_hh, or their transpose, which are stored as S and staged as T. The
// other operand has type S.
template <class S, class T, bool kTransposed>
class Product {
 public:
  static constexpr bool kScaled = !std::is_same_v<S, T>;

  // The block has plan.units rows of each gate, from `first_unit` on.
  SEQEXT_DEVICE Product(const Plan& plan, void* const& weights, const LayerConfig& shape,
                        int first_unit)
      : plan_(plan), weights_(weights), shape_(shape), first_unit_(first_unit) {}

  // Calls put(offset, value) to write a thread's values into one row of the operand, `gap` apart
  // from column k on.
  template <int kCount, class Put>
  SEQEXT_DEVICE void write_operand(int row, int k, int gap, const float* values, Put put) const {
    SEQEXT_EACH(i, kCount) {
      const float value = kScaled ? round_to_tf32(values[i]) : values[i];
      put(row * plan_.operand_pitch + (k + i * gap) * int(sizeof(S)), S(value));
    }
  }

  // Copies the block's weights over zeros.
  SEQEXT_DEVICE void stage_weights() const {
    const int lane = threadIdx.x % kWarp, count = shape_.gates * plan_.units;
    const int hidden = int(shape_.hidden);
    if constexpr (kScaled && kTransposed) {
      for (int k = threadIdx.x; k < hidden; k += blockDim.x) {
        ExponentRange range;
#pragma unroll 8
        for (int local_index = 0; local_index < count; ++local_index)
          if (const S* row = get_weight_row(local_index)) range.add(row[k]);
        weight_exponents()[k] = range.encode();
      }
      __syncthreads();
    }
    T* staged = reinterpret_cast<T*>(shared_memory());
    for (int local_index = threadIdx.x / kWarp; local_index < count;
         local_index += blockDim.x / kWarp) {
      const S* row = get_weight_row(local_index);
      if (!row) continue;
      int exponent = 0;
      if constexpr (kScaled && !kTransposed) {
        ExponentRange range;
#pragma unroll 8
        for (int k = lane; k < hidden; k += kWarp) range.add(row[k]);
        range = {warp_max<kWarp>(range.max), warp_max<kWarp>(range.negated_min)};
        exponent = range.max;
        if (lane == 0) weight_exponents()[local_index] = range.encode();
      }
#pragma unroll 8
      for (int k = lane; k < hidden; k += kWarp) {
        if constexpr (kScaled && kTransposed) exponent = weight_exponents()[k] % kUnderflowFlag;
        staged[kTransposed ? offset_of(k, local_index) : offset_of(local_index, k)] =
            narrow(float(row[k]), exponent);
      }
    }
  }

  // Multiplies the weights by each row of `operand`. target(part, m) is where that part of result
  // m goes for row 0; the other rows follow at plan.sum_pitch.
  template <class Target>
  SEQEXT_DEVICE void run(const char* operand, Target target) const {
    const int lane = threadIdx.x % kWarp, tasks = plan_.tiles << plan_.split_shift;
    for (int task = threadIdx.x / kWarp; task < tasks; task += blockDim.x / kWarp) {
      const int tile = task >> plan_.split_shift, part = task - (tile << plan_.split_shift);
      const int m = tile * kTileRows + lane / 4, first_chunk = part * plan_.part_chunks;
      const int left = plan_.chunks - first_chunk;
      const Task mine{
          reinterpret_cast<const uint4*>(shared_memory()) +
              (tile * plan_.chunks + first_chunk) * kChunkVectors + lane,
          operand + first_chunk * kOperandChunkBytes + lane % 4 * (kOperandChunkBytes / 4),
          left < plan_.part_chunks ? left : plan_.part_chunks,
          {target(part, m), target(part, m + 8)},
          first_chunk,
          m};
      if (!kScaled && !plan_.tensor_cores) {
        if (plan_.rows == 1)
          with_multiply_adds<1>(mine, 0);
        else
          for (int first = 0; first < plan_.rows; first += 4) with_multiply_adds<4>(mine, first);
      } else if constexpr (sizeof(T) == 2) {
        if (plan_.rows <= 8)
          with_tensor_cores<1>(mine, 0);
        else
          for (int first = 0; first < plan_.rows; first += 16) with_tensor_cores<2>(mine, first);
      }
    }
  }

 private:
  static constexpr int kPerWord = 4 / sizeof(T), kChunkColumns = kChunkBytes / sizeof(T);
  static constexpr int kOperandChunkBytes = kChunkColumns * sizeof(S);

  // A lane's view of a warp's task.
  struct Task {
    const uint4* weights;
    const char* operand;
    int chunks;
    float* targets[2];
    int first_chunk, m;
  };

  static SEQEXT_DEVICE T narrow(float value, int exponent) {
    return T(kScaled ? value * power_of_two(127 + kHalfTop - exponent) : value);
  }

  SEQEXT_DEVICE uint16_t* weight_exponents() const {
    return reinterpret_cast<uint16_t*>(shared_memory() + plan_.weight_bytes);
  }

  // Null for a row of padding.
  SEQEXT_DEVICE const S* get_weight_row(int local_index) const {
    const int gate = local_index / plan_.units, unit = first_unit_ + local_index % plan_.units;
    if (gate >= shape_.gates || unit >= shape_.hidden) return nullptr;
    return static_cast<const S*>(weights_) + (gate * shape_.hidden + unit) * shape_.hidden;
  }

  // Where weight (m, k) is staged: by tile, chunk, mma, lane, then the registers of mma's `a`.
  SEQEXT_DEVICE uint32_t offset_of(uint32_t m, uint32_t k) const {
    const uint32_t word = k / kPerWord, chunk = m / kTileRows * plan_.chunks + word / 16;
    const uint32_t lane = m % 8 * 4 + word % 16 / 4, a = word % 2 * 2 + m % kTileRows / 8;
    return (((chunk * 2 + word % 4 / 2) * kWarp + lane) * 4 + a) * kPerWord + k % kPerWord;
  }

  // Rows past the end repeat the last, which keeps branches out of the loops. A lane's part of a
  // chunk is one vector, or two if the weights are scaled.
  SEQEXT_DEVICE uint4 load_operand(const Task& task, int row, int chunk, int vector = 0) const {
    const int offset = (row < plan_.rows ? row : plan_.rows - 1) * plan_.operand_pitch;
    return reinterpret_cast<const uint4*>(task.operand + offset +
                                          chunk * kOperandChunkBytes)[vector];
  }

  SEQEXT_DEVICE void store(const Task& task, int half, int row, float sum) const {
    if (row < plan_.rows) (half ? task.targets[1] : task.targets[0])[row * plan_.sum_pitch] = sum;
  }

  // Takes kGroups * 8 rows.
  template <int kGroups>
  SEQEXT_DEVICE void with_tensor_cores(const Task& task, int first) const {
    const int lane = threadIdx.x % kWarp;
    float sums[2][4] = {};  // for each group, or with one group for each mma, so that they overlap
#pragma unroll(kScaled ? 1 : 2 / kGroups)
    for (int chunk = 0; chunk < task.chunks; ++chunk) {
      const uint4* a = task.weights + chunk * kChunkVectors;
      const auto get_sums = [&](int n, int i) -> float (&)[4] {
        return sums[kGroups == 1 ? i : n];
      };
      if constexpr (kScaled) {
        SEQEXT_EACH(vector, 2) {
          const uint4 halves = a[vector * kWarp];
          const uint4 a0 = widen_fragment(halves.x, halves.y),
                      a1 = widen_fragment(halves.z, halves.w);
          SEQEXT_EACH(n, kGroups) {
            const uint4 b = load_operand(task, first + 8 * n + lane / 4, chunk, vector);
            mma<S>(get_sums(n, 0), a0, b.x, b.y);
            mma<S>(get_sums(n, 1), a1, b.z, b.w);
          }
        }
      } else {
        const uint4 a0 = a[0], a1 = a[kWarp];
        SEQEXT_EACH(n, kGroups) {
          const uint4 b = load_operand(task, first + 8 * n + lane / 4, chunk);
          mma<S>(get_sums(n, 0), a0, b.x, b.y);
          mma<S>(get_sums(n, 1), a1, b.z, b.w);
        }
      }
    }
    uint32_t inexact = 0;  // a bit for each of this lane's results
    SEQEXT_EACH(n, kGroups) {
      const float norm = kScaled ? compute_operand_norm(task, first + 8 * n + lane / 4) : 0;
      SEQEXT_EACH(i, 4) {
        const int half = i / 2, row = lane % 4 * 2 + i % 2;
        float sum = kGroups == 1 ? sums[0][i] + sums[1][i] : sums[n][i];
        if constexpr (kScaled) {
          // A subnormal weight is off by up to 2^-25, which must stay below 2^-11 of the sum. The
          // scale may also have made the sum overflow.
          const int exponent = weight_exponents()[task.m + 8 * half];
          const float least = __shfl_sync(kAllLanes, norm, row * 4) * 0x1p-14f, size = fabsf(sum);
          inexact |= ((exponent & kUnderflowFlag && size < least) || !(size < 0x1p127f))
                     << (4 * n + i);
          sum *= power_of_two(max_of(exponent % kUnderflowFlag, kMinExponent) - 127 - kHalfTop);
        }
        store(task, half, first + 8 * n + row, sum);
      }
    }
#pragma unroll 1
    for (int i = 0; inexact; ++i, inexact >>= 1)
      if (inexact & 1) recompute_result(task, i % 4 / 2, first + i / 4 * 8 + lane % 4 * 2 + i % 2);
  }

  // The TF32 fragment of two columns, from one word of each half of the tile's rows.
  static SEQEXT_DEVICE uint4 widen_fragment(uint32_t upper, uint32_t lower) {
    const auto bits = [](uint32_t word, int i) { return __float_as_uint(widen(word, i)); };
    return {bits(upper, 0), bits(lower, 0), bits(upper, 1), bits(lower, 1)};
  }

  // The L1 norm of the task's part of a row, or 0 if none of the tile's weights has underflowed.
  SEQEXT_DEVICE float compute_operand_norm(const Task& task, int row) const {
    const int exponents = weight_exponents()[task.m] | weight_exponents()[task.m + 8];
    if (!__any_sync(kAllLanes, exponents & kUnderflowFlag)) return 0;
    float norm = 0;
#pragma unroll 1
    for (int i = 0; i < 2 * task.chunks; ++i) {
      const uint4 b = load_operand(task, row, i / 2, i % 2);
      const auto size = [](uint32_t bits) { return fabsf(__uint_as_float(bits)); };
      norm += size(b.x) + size(b.y) + size(b.z) + size(b.w);
    }
    return warp_sum<4>(norm);
  }

  // One lane replaces one of its results, from the float32 weights.
  SEQEXT_DEVICE void recompute_result(const Task& task, int half, int row) const {
    if (row >= plan_.rows) return;
    const S* operand = reinterpret_cast<const S*>(task.operand + row * plan_.operand_pitch) -
                       threadIdx.x % 4 * (kChunkColumns / 4);
    const int m = task.m + 8 * half, first = task.first_chunk * kChunkColumns;
    float sum = 0;
#pragma unroll 1
    for (int i = 0; i < task.chunks * kChunkColumns; ++i) {
      const S* weights = get_weight_row(kTransposed ? first + i : m);
      const int column = kTransposed ? m : first + i;
      if (weights && column < shape_.hidden) sum += float(weights[column]) * float(operand[i]);
    }
    store(task, half, row, sum);
  }

  static SEQEXT_DEVICE float widen(uint32_t word, int i) {
    if constexpr (std::is_same_v<T, __half>) return float(__ushort_as_half(word >> 16 * i));
    return __uint_as_float(kPerWord == 1 ? word : word >> 16 * i << 16);
  }

  static SEQEXT_DEVICE void multiply_add(float (&sums)[2], uint4 a, uint32_t b0, uint32_t b1) {
#pragma unroll
    for (int i = 0; i < kPerWord; ++i) {
      sums[0] = sums[0] + widen(a.x, i) * widen(b0, i) + widen(a.z, i) * widen(b1, i);
      sums[1] = sums[1] + widen(a.y, i) * widen(b0, i) + widen(a.w, i) * widen(b1, i);
    }
  }

  template <int kRows>
  SEQEXT_DEVICE void with_multiply_adds(const Task& task, int first) const {
    float sums[kRows][2] = {};
#pragma unroll 1
    for (int chunk = 0; chunk < task.chunks; ++chunk) {
      const uint4* a = task.weights + chunk * kChunkVectors;
      const uint4 a0 = a[0], a1 = a[kWarp];
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const uint4 b = load_operand(task, first + r, chunk);
        multiply_add(sums[r], a0, b.x, b.y);
        multiply_add(sums[r], a1, b.z, b.w);
      }
    }
#pragma unroll
    for (int i = 0; i < 2 * kRows; ++i) {
      const float sum = warp_sum<4>(sums[i / 2][i % 2]);
      if (threadIdx.x % 4 == 0) store(task, i % 2, first + i / 2, sum);
    }
  }

  const Plan& plan_;
  void* const& weights_;  // in the kernel's arguments, so that it takes no register
  const LayerConfig& shape_;
  const int first_unit_;
};

}  // namespace seqext::cuda
