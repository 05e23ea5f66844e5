// How the blocks of a group (see plan.h) exchange values once a step.
//
// A phase is: write to the others, arrive, wait, read. Clusters and grids alternate between two
// buffers, so a block that runs ahead writes where nobody still reads; it can't be two phases
// ahead.
#pragma once

#include "cuda/row.h"

namespace seqext::cuda {

constexpr int kCounterPitch = 32;  // words: a cache line for each group

struct BlockGroupLaunch {
  Plan plan;
  int64_t first_group;
  // kGrid only. Counters are per group and start at zero. Exchange buffers are per group of one
  // launch.
  uint32_t* counters;
  char* exchange_buffers;
};

class BlockGroup {
 public:
  const Plan& plan;
  const int block;      // this one's index in the group
  const int64_t index;  // among all the groups of the call

  SEQEXT_DEVICE explicit BlockGroup(const BlockGroupLaunch& launch)
      : plan(launch.plan),
        block(blockIdx.x % plan.blocks),
        index(launch.first_group + blockIdx.x / plan.blocks),
        launch_(launch) {}

  // Zeros stand in for the padding of both operands.
  SEQEXT_DEVICE void clear_shared_memory() const {
    uint4* vectors = reinterpret_cast<uint4*>(shared_memory());
    for (int i = threadIdx.x; i < plan.sums_offset / 16; i += blockDim.x) vectors[i] = {};
    if (plan.variant != KernelVariant::kCluster) return __syncthreads();
    // Also, no block may be written to before it has started.
    cluster_arrive();
    cluster_wait();
  }

  // Forward: gives every block one element of its operand.
  template <class T>
  SEQEXT_DEVICE void broadcast(int offset, T value) const {
    if (plan.variant == KernelVariant::kGrid) {
      *reinterpret_cast<T*>(exchange_buffer() + offset) = value;
    } else if (plan.variant == KernelVariant::kCluster) {
#pragma unroll 1
      for (int other = 0; other < plan.blocks; ++other)
        *static_cast<T*>(in_block(operand() + offset, other)) = value;
    } else {
      *reinterpret_cast<T*>(operand() + offset) = value;
    }
  }

  // Ends a forward phase, and returns the whole operand.
  SEQEXT_DEVICE const char* receive_operand() {
    wait();
    char* local = operand();
    if (plan.variant == KernelVariant::kGrid) {
      each_vector(reinterpret_cast<const uint4*>(exchange_buffer()), plan.operand_bytes / 16,
                  blockDim.x,
                  [&](int i, uint4 vector) { reinterpret_cast<uint4*>(local)[i] = vector; });
      __syncthreads();
    }
    ++phase_;
    return local;
  }

  // Backward: where this block's share of a unit's sum goes, for row 0. Sending shares to their
  // owners moves one float per row and unit, where sending gate gradients would move one per gate.
  SEQEXT_DEVICE float* partial_sum_target(int part, int unit) const {
    const int owner = unit >> plan.unit_shift, partial_sum = plan.rows * plan.sum_pitch;
    const int offset = (block + part) * partial_sum + unit - (owner << plan.unit_shift);
    if (plan.variant == KernelVariant::kGrid)
      return reinterpret_cast<float*>(exchange_buffer()) + owner * plan.blocks * partial_sum +
             offset;
    if (plan.variant == KernelVariant::kCluster)
      return static_cast<float*>(in_block(sums() + offset, owner));
    return sums() + offset;
  }

  // Ends a backward phase, and returns the plan.parts partial sums of this block's units.
  SEQEXT_DEVICE const float* receive_sums() {
    wait();
    float* local = sums();
    if (plan.variant == KernelVariant::kGrid) {
      const int vectors = plan.rows * plan.units / 4, part = threadIdx.x / vectors;
      const float4* from =
          reinterpret_cast<const float4*>(exchange_buffer()) + block * plan.blocks * vectors;
      if (part < plan.parts) {
        float4 sum = {};
        each_vector(from, plan.blocks * vectors, plan.parts * vectors,
                    [&](int, float4 partial_sum) {
                      sum.x += partial_sum.x, sum.y += partial_sum.y, sum.z += partial_sum.z,
                          sum.w += partial_sum.w;
                    });
        reinterpret_cast<float4*>(local)[threadIdx.x] = sum;
      }
      __syncthreads();
    }
    ++phase_;
    return local;
  }

  // Stores that the others don't need belong after this, or its fence waits for them too.
  SEQEXT_DEVICE void arrive() const {
    if (plan.variant == KernelVariant::kCluster) cluster_arrive();
    if (plan.variant != KernelVariant::kGrid) return;
    __syncthreads();  // release is cumulative: it covers what the barrier ordered before it
    if (threadIdx.x == 0) increment_release(counter());
  }

 private:
  // Visits this thread's vectors of a exchange buffer. An unrolled loop would wait for each load in
  // turn.
  template <class Vector, class Visit>
  static SEQEXT_DEVICE void each_vector(const Vector* from, int count, int stride, Visit visit) {
    constexpr int kInFlight = 4;
#pragma unroll 1
    for (int first = threadIdx.x; first < count; first += kInFlight * stride) {
      Vector vectors[kInFlight];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        vectors[i] = from[first + i * stride < count ? first + i * stride : first];
#pragma unroll
      for (int i = 0; i < kInFlight; ++i)
        if (first + i * stride < count) visit(first + i * stride, vectors[i]);
    }
  }

  SEQEXT_DEVICE void wait() const {
    if (plan.variant == KernelVariant::kCluster) return cluster_wait();
    if (plan.variant == KernelVariant::kGrid && threadIdx.x == 0) {
      const uint32_t arrival_count = (phase_ + 1) * plan.blocks;
      while (int32_t(load_acquire(counter()) - arrival_count) < 0) continue;  // may wrap round
    }
    __syncthreads();
  }

  SEQEXT_DEVICE uint32_t* counter() const { return launch_.counters + index * kCounterPitch; }
  SEQEXT_DEVICE char* exchange_buffer() const {
    return launch_.exchange_buffers +
           ((index - launch_.first_group) * 2 + phase_ % 2) * plan.exchange_buffer_bytes;
  }
  SEQEXT_DEVICE int buffer_index() const {
    return plan.variant == KernelVariant::kCluster ? phase_ % 2 : 0;
  }
  SEQEXT_DEVICE char* operand() const {
    return shared_memory() + plan.operand_offset + buffer_index() * plan.operand_bytes;
  }
  SEQEXT_DEVICE float* sums() const {
    return reinterpret_cast<float*>(shared_memory() + plan.sums_offset +
                                    buffer_index() * plan.sums_bytes);
  }

  const BlockGroupLaunch& launch_;
  uint32_t phase_ = 0;
};

}  // namespace seqext::cuda
