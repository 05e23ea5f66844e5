// Everything that the kernels ask of the hardware beyond plain CUDA C++. The emulator in
// tests/emulator replaces this file and the CUDA runtime, and nothing else.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_runtime.h>

#include <cstdint>
#include <type_traits>

namespace seqext::cuda {

__device__ __forceinline__ char* shared_memory() {
  extern __shared__ uint4 dynamic_shared_memory[];
  return reinterpret_cast<char*>(dynamic_shared_memory);
}

// A byte that no thread writes. C++ would widen it just after the load, and so wait for it.
__device__ __forceinline__ uint32_t load_flag(const uint8_t* flag) {
  uint32_t value;
  asm volatile("ld.u8 %0, [%1];" : "=r"(value) : "l"(flag));
  return value;
}

// A counter in global memory that orders the accesses around it for the whole device.
__device__ __forceinline__ void increment_release(uint32_t* counter) {
  asm volatile("red.release.gpu.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

__device__ __forceinline__ uint32_t load_acquire(const uint32_t* counter) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.u32 %0, [%1];" : "=r"(value) : "l"(counter) : "memory");
  return value;
}

// The plan asks for what follows only of code built for an architecture that has it.
#if __CUDA_ARCH__ >= 900
#define SEQEXT_ON_SM90(...) __VA_ARGS__
#else
#define SEQEXT_ON_SM90(...) __trap()
#endif
#if __CUDA_ARCH__ >= 800
#define SEQEXT_ON_SM80(...) __VA_ARGS__
#else
#define SEQEXT_ON_SM80(...) __trap()
#endif

// The two halves of a barrier for every thread of the cluster; they release and acquire.
__device__ __forceinline__ void cluster_arrive() {
  SEQEXT_ON_SM90(asm volatile("barrier.cluster.arrive;" :: : "memory"));
}

__device__ __forceinline__ void cluster_wait() {
  SEQEXT_ON_SM90(asm volatile("barrier.cluster.wait;" :: : "memory"));
}

// The same place in the shared memory of another block of the cluster.
__device__ __forceinline__ void* in_block(void* shared, int block) {
  SEQEXT_ON_SM90(shared = __cluster_map_shared_rank(shared, block));
  return shared;
}

// The nearest TF32 value. mma would truncate.
__device__ __forceinline__ float round_to_tf32(float value) {
  uint32_t bits = 0;
  SEQEXT_ON_SM80(asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(value)));
  return __uint_as_float(bits);
}

#define SEQEXT_MMA(shape, type)                                                                 \
  SEQEXT_ON_SM80(                                                                               \
      asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                      \
                   ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};" : "+f"(c[0]),   \
                   "+f"(c[1]), "+f"(c[2]), "+f"(c[3]) : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), \
                   "r"(b0), "r"(b1)))

// A warp's C (16 x 8) += A (16 x 8 words) B (8 words x 8), where a word holds two 16-bit
// values or one TF32 value. With g = lane / 4 and t = lane % 4, a lane holds
//   a: A[g][t], A[g + 8][t], A[g][t + 4], A[g + 8][t + 4]      b0, b1: B[t][g], B[t + 4][g]
//   c: C[g][2t], C[g][2t + 1], C[g + 8][2t], C[g + 8][2t + 1]
template <class T>
__device__ __forceinline__ void mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  if constexpr (std::is_same_v<T, float>) {
    SEQEXT_MMA("m16n8k8", "tf32");
  } else if constexpr (std::is_same_v<T, __half>) {
    SEQEXT_MMA("m16n8k16", "f16");
  } else {
    SEQEXT_MMA("m16n8k16", "bf16");
  }
}

}  // namespace seqext::cuda
