#include "emulator.h"

namespace emulator {
namespace {

// Waits for the whole warp, then calls combine(offers) once, with each lane's offer.
template <class Offer, class Combine>
void with_warp(Offer& offer, Combine combine) {
  current->offer = &offer;
  meet(current->block->warps[current->index / 32], 32, [&] {
    Offer* offers[32];
    const size_t first = current->now.thread - wave.first_thread - current->index % 32;
    for (int lane = 0; lane < 32; ++lane)
      offers[lane] = static_cast<Offer*>(wave.fibers[first + lane]->offer);
    combine(offers);
  });
}

void require_tensor_cores() {
  if (settings.architecture < 80) fault("a tensor core instruction before sm_80");
}

float element(Operand type, const uint32_t* words, int i) {
  const uint32_t bits = words[i / 2] >> i % 2 * 16;
  return type == Operand::kHalf ? float(__ushort_as_half(bits)) : __uint_as_float(bits << 16);
}

}  // namespace

double shuffle(double value, int source_lane) {
  struct Offer {
    double value, result;
    int source;
  } offer{value, 0, source_lane};
  with_warp(offer, [](Offer** lanes) {
    for (int lane = 0; lane < 32; ++lane) lanes[lane]->result = lanes[lanes[lane]->source]->value;
  });
  return offer.result;
}

bool any_lane(bool predicate) {
  with_warp(predicate, [](bool** lanes) {
    const bool result = std::any_of(lanes, lanes + 32, [](bool* lane) { return *lane; });
    for (int lane = 0; lane < 32; ++lane) *lanes[lane] = result;
  });
  return predicate;
}

// The fragments of m16n8k16 and of TF32's m16n8k8, by element. They agree with the layouts in
// CUTLASS's mma_traits_sm80.hpp, and share no formula with csrc/cuda/product.h.
void mma(Operand type, float* c, uint4 a, uint32_t b0, uint32_t b1) {
  require_tensor_cores();
  struct Offer {
    uint32_t a[4], b[2];
    float* c;
  } offer{{a.x, a.y, a.z, a.w}, {b0, b1}, c};
  with_warp(offer, [type](Offer** lanes) {
    float left[16][16] = {}, right[8][16] = {};
    for (int lane = 0; lane < 32; ++lane) {
      const int group = lane / 4, member = lane % 4;
      if (type == Operand::kTf32) {
        const auto truncate = [](uint32_t bits) { return __uint_as_float(bits >> 13 << 13); };
        for (int i = 0; i < 4; ++i)
          left[group + 8 * (i % 2)][member + 4 * (i / 2)] = truncate(lanes[lane]->a[i]);
        for (int i = 0; i < 2; ++i) right[group][member + 4 * i] = truncate(lanes[lane]->b[i]);
        continue;
      }
      for (int i = 0; i < 8; ++i) {
        const int row = group + 8 * (i / 2 % 2);
        const int k = 2 * member + i % 2 + 8 * (i / 4);
        left[row][k] = element(type, lanes[lane]->a, i);
      }
      for (int i = 0; i < 4; ++i) {
        const int k = 2 * member + i % 2 + 8 * (i / 2);
        right[group][k] = element(type, lanes[lane]->b, i);
      }
    }
    for (int lane = 0; lane < 32; ++lane)
      for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 16; ++k)
          lanes[lane]->c[i] += left[lane / 4 + 8 * (i / 2)][k] * right[lane % 4 * 2 + i % 2][k];
  });
}

}  // namespace emulator
