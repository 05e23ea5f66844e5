// Stands in for csrc/cuda/device.h and for CUDA's built-in device functions.
#pragma once

#include <cuda_runtime.h>

#include <type_traits>

#include "numbers.h"

void __syncthreads(const char* file = __builtin_FILE(), int line = __builtin_LINE());

namespace emulator {
enum class Operand { kHalf, kBFloat16, kTf32 };
double shuffle(double value, int source_lane);
bool any_lane(bool predicate);
void mma(Operand type, float* c, uint4 a, uint32_t b0, uint32_t b1);
}  // namespace emulator

template <class V>
V __shfl_sync(uint32_t, V value, int lane) {
  return V(emulator::shuffle(value, lane));
}

template <class V>
V __shfl_xor_sync(uint32_t, V value, int distance) {
  return V(emulator::shuffle(value, threadIdx.x % 32 ^ distance));
}

inline bool __any_sync(uint32_t, int predicate) { return emulator::any_lane(predicate); }

namespace seqext::cuda {

inline uint32_t load_flag(const uint8_t* flag) { return *flag; }
char* shared_memory();
void increment_release(uint32_t* counter);
uint32_t load_acquire(const uint32_t* counter);
void cluster_arrive();
void cluster_wait();
void* in_block(void* shared, int block);

inline float round_to_tf32(float value) { return emulator::to_tf32(value); }

template <class T>
void mma(float (&c)[4], uint4 a, uint32_t b0, uint32_t b1) {
  using emulator::Operand;
  const Operand type = std::is_same_v<T, float>    ? Operand::kTf32
                       : std::is_same_v<T, __half> ? Operand::kHalf
                                                   : Operand::kBFloat16;
  emulator::mma(type, c, a, b0, b1);
}

}  // namespace seqext::cuda
