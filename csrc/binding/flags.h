// The ops' flags travel in one integer, since every argument of an op costs time on each call.
// Exported programs and frozen pickles hold these bits, so none may change its meaning.
#pragma once

#include <cstdint>

namespace seqext::flags {

constexpr int64_t bit(int index) { return int64_t{1} << index; }

// The stack.
// A mask: the index into BuiltinCells, or with kCustomCell a custom cell, as binding/cells.h says.
constexpr int64_t kCell = 0xff | int64_t{0x7f} << 56, kCustomCell = bit(7);
constexpr int64_t kBidirectional = bit(8), kBias = bit(9), kProjection = bit(10);
constexpr int64_t kLayerNorm = bit(11);
constexpr int64_t kStep = bit(12);  // a *Cell module: no step or direction dimension, no output
constexpr int64_t kPrecomputedInput = bit(38);  // the input stands for its product with weight_ih
constexpr int kDepthShift = 40;                 // the layers after the first, in 16 bits

constexpr int64_t later_layer_count(int64_t flags) { return flags >> kDepthShift & 0xffff; }

// The results that are requested.
constexpr int64_t kAllStates = bit(13);  // every state of every layer at every step
constexpr int64_t kSave = bit(14);       // what backward needs
constexpr int64_t kInputGrad = bit(15), kStateGrad = bit(16), kWeightGrad = bit(17);
// Backward only, where kSave has no meaning: `clip` doesn't apply to the initial states' gradients.
constexpr int64_t kUnclippedInitial = kSave;

// CUDA.
constexpr int64_t kTf32 = bit(18);  // float32 products may round their operands to 11 bits
constexpr int kVariantShift = 19;   // the cuda::KernelVariant to use, where 0 lets the plan choose
constexpr int64_t kVariant = 7 << kVariantShift;
constexpr int64_t kRanked = bit(39);  // kVariant is a candidate plan's rank instead

// The optional tensors that are given.
constexpr int64_t kStates = bit(22), kBatchSizes = bit(23), kLengths = bit(24), kReset = bit(25);
constexpr int64_t kDropout = bit(26), kRecurrentMask = bit(27), kZoneoutMask = bit(28);
// Backward's gradients, a bit for each: of the output, each final state, each state's history.
constexpr int kGivenShift = 29;

}  // namespace seqext::flags
