// sigmoid and tanh, to a few ulp. They pass NaN on, reach 0 and ±1 exactly and
// never overshoot.
//
// Both write e^x as 2^n (even + odd) / (even - odd), a Padé approximant on |x| <= ln(2) / 2,
// and fold that quotient into their own, so each costs one division and few multiplications.
#pragma once

#include "cpu/simd/bundle.h"

namespace seqext::cpu {
namespace {

template <class V>
struct Exponential {
  using T = Element<Part<V>>;
  static constexpr bool kSingle = sizeof(T) == 4;
  static constexpr int kMantissa = kSingle ? 23 : 52, kBias = kSingle ? 127 : 1023;
  static constexpr double kLn2 = 0.6931471805599453094;

  V scale, even, odd;

  // e^(kFactor x), for n from -kBias, where the scale is 0, to kBias + 1, where it is infinite.
  template <int kFactor>
  static SEQEXT_INLINE Exponential of(V x) {
    // Adding this rounds to an integer, and leaves the biased exponent in the low bits.
    constexpr T kShift = T(uint64_t{3} << (kMantissa - 1)) + kBias;
    const V shifted = x * T(kFactor / kLn2) + kShift, n = shifted - kShift;
    // The first part of ln 2 has few bits, so that its product with n is exact. tanh can do with
    // one part and a fused multiply-add, since it is flat wherever n is large.
    constexpr double kHigh = kSingle ? 0.693359375 : 0.693145751953125;
    constexpr double kLow = kSingle ? kLn2 - kHigh : 1.42860682030941723212e-6;
    const V r = kSingle && kFusedMultiplyAdd && kFactor > 0
                    ? x - n * T(kLn2 / kFactor)
                    : x - n * T(kHigh / kFactor) - n * T(kLow / kFactor);
    const V square = r * r;
    constexpr double k1 = kFactor, k2 = k1 * k1, k3 = k2 * k1;
    Exponential e;
    e.scale = map_parts(
        [](Part<V> v) SEQEXT_LAMBDA { return (Part<V>)((Bits<Part<V>>)v << kMantissa); }, shifted);
    if constexpr (kSingle) {
      e.even = square * T(k2 / 10) + 1;
      e.odd = r * (square * T(k3 / 120) + T(k1 / 2));
    } else {
      e.even = ((square * (k3 * k3 / 665280) + k2 * k2 / 792) * square + k2 * 5 / 44) * square + 1;
      e.odd = r * ((square * (k3 * k2 / 15840) + k3 / 66) * square + k1 / 2);
    }
    // One product and then plain additions, which have execution ports of their own.
    e.odd = map_parts([](Part<V> v) SEQEXT_LAMBDA { return in_register(v); }, e.odd);
    return e;
  }
};

// These take a vector or a bundle.
struct GateActivations {
  template <class V>
  static SEQEXT_INLINE V sigmoid(V x) {
    using E = Exponential<V>;
    const E e = E::template of<-1>(clamp(x, -(E::kBias + 1) * E::kLn2, E::kBias * E::kLn2));
    const V below = e.even - e.odd;
    return below / (e.scale * (e.even + e.odd) + below);
  }

  // (e^2x - 1) / (e^2x + 1), in a form that doesn't cancel near zero.
  template <class V>
  static SEQEXT_INLINE V tanh(V x) {
    using E = Exponential<V>;
    const E e = E::template of<2>(clamp(x, -20, 20));
    const V less = e.scale - 1, more = e.scale + 1;
    // Both round the product with `odd` alone, so that they are equal where tanh is 1.
    const auto round = [](Part<V> v) SEQEXT_LAMBDA { return in_register(v); };
    return (less * e.even + map_parts(round, more * e.odd)) /
           (more * e.even + map_parts(round, less * e.odd));
  }

 private:
  template <class V>
  static SEQEXT_INLINE V clamp(V x, double low, double high) {
    using T = Element<Part<V>>;
    return map_parts(
        [=](Part<V> v)
            SEQEXT_LAMBDA { return at_most(at_least(v, splat(T(low))), splat(T(high))); },
        x);
  }
};

}  // namespace
}  // namespace seqext::cpu
