// Multiply-adds and nothing else, in the kernels' own vectors. peak.py compiles and times it.
#include "cpu/platform.h"
#include "cpu/simd/vector.h"

using namespace seqext::cpu;

// Returns how many floating-point operations it did.
SEQEXT_EXPORT double multiply_add(int64_t rounds, const float* values, float* total) {
  constexpr int kSums = kRegisters * 3 / 4;
  const Vec<float> factor = splat(values[0]), term = splat(values[1]);
  Vec<float> sums[kSums];
  SEQEXT_UNROLL
  for (int i = 0; i < kSums; ++i) sums[i] = splat(values[0] * i);
  for (int64_t round = 0; round < rounds; ++round) {
    SEQEXT_UNROLL
    for (int i = 0; i < kSums; ++i) sums[i] = sums[i] * factor + term;
  }
  SEQEXT_UNROLL
  for (int i = 0; i < kSums; ++i) *total += lane_sum(sums[i]);
  return 2.0 * rounds * kSums * kLanes<float>;
}
