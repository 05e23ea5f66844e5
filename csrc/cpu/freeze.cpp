// Rounds a matrix for `freeze` as the kernels round unfrozen weights. It is built for the baseline
// instruction set, so that what is stored doesn't depend on the CPU's.
#include <vector>

#include "cpu/matmul/quantized.h"
#include "cpu/run.h"

namespace seqext::cpu {

bool quantize_int16(void* panels, float* scales, const float* weights, int64_t rows,
                    int64_t depth) try {
  const int64_t room = round_up(depth, 2 * kLine<float>);
  std::vector<float> factors(room), inverses(room), words(kLine<float> * room / 2);
  const Block<float> all{weights, depth, rows, depth};
  column_factors(factors.data(), all, [&](auto add) { add(all); });
  invert(inverses.data(), factors.data(), depth);
  const QuantizedMatrix result{depth, static_cast<float*>(panels), scales, nullptr,
                               round_up(rows, kLine<float>)};
  result.quantize_rows(0, all, inverses.data(), {words.data(), room / 2});
  std::copy_n(factors.data(), depth, scales + result.band_stride * divide_up(depth, kMaxBand));
  return true;
} catch (const std::bad_alloc&) {
  return false;
}

}  // namespace seqext::cpu
