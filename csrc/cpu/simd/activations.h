// The functions that cells may call, to a few ulp. All pass NaN on.
#pragma once

#include "cpu/simd/gate_activations.h"

namespace seqext::cpu {
namespace {

struct Activations : GateActivations {
  template <class V>
  static SEQEXT_INLINE V zero_unless_positive(V test, V value) {
    return test <= 0 ? V{} : value;
  }

  template <class V>
  static SEQEXT_INLINE V constant(double value) {
    return splat(Element<V>(value));
  }

  template <class V>
  static SEQEXT_INLINE V abs(V x) {
    return magnitude(x);
  }

  template <class V>
  static SEQEXT_INLINE V sqrt(V x) {
#if defined(SEQEXT_AVX512)
    if constexpr (kSingle<V>) return _mm512_maskz_sqrt_ps(-1, x);
#elif defined(SEQEXT_AVX2)
    if constexpr (kSingle<V>) return _mm256_sqrt_ps(x);
#elif defined(SEQEXT_SSE2)
    if constexpr (kSingle<V>) return _mm_sqrt_ps(x);
#endif
    for (int i = 0; i < kCountOf<V>; ++i) x[i] = __builtin_sqrt(x[i]);
    return x;
  }

  template <class V>
  static SEQEXT_INLINE V exp(V x) {
    return exponential<false>(x);
  }

  template <class V>
  static SEQEXT_INLINE V expm1(V x) {
    return exponential<true>(x);
  }

  // x is 2^n m with m within a factor of sqrt(2) of 1, and log m is 2 atanh((m - 1) / (m + 1)).
  template <class V>
  static SEQEXT_INLINE V log(V x) {
    using E = Exponential<V>;
    using T = typename E::T;
    const Bits<V> one = (Bits<V>)splat(T(1));
    const Bits<V> biased = ((Bits<V>)x + (one - (Bits<V>)splat(T(0.70710678)))) >> E::kMantissa;
    const V m = (V)((Bits<V>)x - (biased << E::kMantissa) + one);
    constexpr T kShift = T(uint64_t{1} << E::kMantissa);  // its low bits count in ones
    const V n = (V)(biased | (Bits<V>)splat(kShift)) - (kShift + E::kBias);
    const V s = (m - 1) / (m + 1), square = s * s;
    constexpr int kLast = kSingle<V> ? 9 : 21;
    V series = splat(T(2.0 / kLast));
    SEQEXT_UNROLL
    for (int k = kLast - 2; k > 0; k -= 2) series = series * square + T(2.0 / k);
    const V infinity = splat(T(__builtin_inf())), value = n * T(E::kLn2) + s * series;
    const V outside = x == 0 ? -infinity : splat(T(__builtin_nan("")));
    return x > 0 ? (x < infinity ? value : x) : outside;
  }

  // The second term puts back what rounding 1 + x lost.
  template <class V>
  static SEQEXT_INLINE V log1p(V x) {
    const V sum = 1 + x, lost = (x - (sum - 1)) / sum;
    return log(sum) + (lost == lost ? lost : V{});
  }

  // In float32, tanh of an odd polynomial: a minimax fit on [0, 4], past which erf rounds to 1.
  template <class V>
  static SEQEXT_INLINE V erf(V x) {
    if constexpr (kSingle<V>) {
      constexpr float kFit[] = {-5.6683801e-06f,  8.76362601e-05f, -0.000619780612f,
                                -0.000191836854f, 0.102769059f,    1.12837927f};
      const V square = at_most(x * x, splat(16.f));
      V sum = splat(1.41851713e-07f);
      SEQEXT_UNROLL
      for (const float coefficient : kFit) sum = sum * square + coefficient;
      return tanh(x * sum);
    } else {
      for (int i = 0; i < kCountOf<V>; ++i) x[i] = __builtin_erf(x[i]);
      return x;
    }
  }

  // Only for powers that the generator can't turn into products and roots.
  template <class V>
  static SEQEXT_INLINE V pow(V x, V y) {
    for (int i = 0; i < kCountOf<V>; ++i)
      x[i] = kSingle<V> ? __builtin_powf(x[i], y[i]) : __builtin_pow(x[i], y[i]);
    return x;
  }

  template <class V>
  static SEQEXT_INLINE V round_to_float32(V x) {
    return __builtin_convertvector(__builtin_convertvector(x, Vec<float, kCountOf<V>>), V);
  }

  // To the nearest integer, with ties to even.
  template <class V>
  static SEQEXT_INLINE V round(V x) {
    constexpr auto kShift = Element<V>(uint64_t{1} << Exponential<V>::kMantissa);
    const V size = magnitude(x);
    return with_sign_of(x, size < kShift ? size + kShift - kShift : size);
  }

  template <class V>
  static SEQEXT_INLINE V floor(V x) {
    const V nearest = round(x);
    return nearest > x ? nearest - 1 : nearest;
  }

  // 2^n is applied in two halves, so that neither overflows before the result does.
  template <class V>
  static SEQEXT_INLINE V exp2(V x) {
    using E = Exponential<V>;
    using T = typename E::T;
    const auto get_power = [](V n) SEQEXT_LAMBDA {
      return (V)((Bits<V>)(n + (T(uint64_t{3} << (E::kMantissa - 1)) + E::kBias)) << E::kMantissa);
    };
    x = at_most(at_least(x, splat(T(-2 * E::kBias + 4))), splat(T(2 * E::kBias - 4)));
    const V n = round(x), half = round(n * T(0.5));
    return exp((x - n) * T(E::kLn2)) * get_power(half) * get_power(n - half);
  }

  template <class V>
  static SEQEXT_INLINE V sin(V x) {
    return sine<0>(x);
  }

  template <class V>
  static SEQEXT_INLINE V cos(V x) {
    return sine<1>(x);
  }

  // In float32, the Taylor series on |t| <= tan(pi / 8), to which two identities reduce any x.
  template <class V>
  static SEQEXT_INLINE V atan(V x) {
    if constexpr (kSingle<V>) {
      const V size = magnitude(x), one = splat(1.f);
      const auto is_large = size > 2.41421356f, is_small = size < 0.41421356f;
      const V t = (is_large   ? -one
                   : is_small ? size
                              : size - 1) /
                  (is_large   ? size
                   : is_small ? one
                              : size + 1);
      V series{};
      SEQEXT_UNROLL
      for (int k = 17; k > 1; k -= 2) series = (series + (k % 4 == 1 ? 1.f : -1.f) / k) * (t * t);
      const V base = is_large ? splat(1.57079633f) : is_small ? V{} : splat(0.78539816f);
      return with_sign_of(x, base + (t + t * series));
    } else {
      for (int i = 0; i < kCountOf<V>; ++i) x[i] = __builtin_atan(x[i]);
      return x;
    }
  }

 private:
  template <class V>
  static SEQEXT_INLINE V with_sign_of(V x, V size) {
    return (V)((Bits<V>)size | ((Bits<V>)x & (Bits<V>)(-V{})));
  }

  // sin(x + kQuarterTurns pi / 2). In float32, a Taylor series after a reduction by pi / 2 in parts
  // whose products are exact. Beyond that range, and in float64, the C library's.
  template <int kQuarterTurns, class V>
  static SEQEXT_INLINE V sine(V x) {
    if constexpr (kSingle<V>) {
      if (lane_max(x == x ? magnitude(x) : V{}) < 4096) {
        const V shifted = x * 0.636619772f + 0x1.8p23f, n = shifted - 0x1.8p23f;
        const V r = x - n * 0x1.92p0f - n * 0x1.fb4p-12f - n * 0x1.444p-24f - n * 0x1.68c234p-39f;
        const V s = r * r;
        const V odd =
            r + r * s * (((s * (1.f / 362880) - 1.f / 5040) * s + 1.f / 120) * s - 1.f / 6);
        const V even =
            1 + s * ((((s * (-1.f / 3628800) + 1.f / 40320) * s - 1.f / 720) * s + 1.f / 24) * s -
                     0.5f);
        const Bits<V> quadrant = (Bits<V>)shifted + kQuarterTurns;
        return (V)((Bits<V>)((quadrant & 1) != 0 ? even : odd) ^ (quadrant & 2) << 30);
      }
    }
    for (int i = 0; i < kCountOf<V>; ++i)
      x[i] = kQuarterTurns ? __builtin_cos(x[i]) : __builtin_sin(x[i]);
    return x;
  }

  template <class V>
  static constexpr bool kSingle = sizeof(Element<V>) == 4;

  template <bool kLessOne, class V>
  static SEQEXT_INLINE V exponential(V x) {
    using E = Exponential<V>;
    using T = typename E::T;
    // The scale alone would overflow a little before the result does, so e^16 is kept apart.
    const V factor = x > 64 ? splat(T(8886110.520507872637)) : splat(T(1));
    x = x > 64 ? x - 16 : x;
    x = at_most(at_least(x, splat(T(-E::kBias * E::kLn2))), splat(T(E::kBias * E::kLn2)));
    const E e = E::template of<-1>(-x);
    const V excess = (e.odd + e.odd) / (e.even - e.odd);
    return (e.scale * excess + (kLessOne ? e.scale - 1 : e.scale)) * factor;
  }
};

}  // namespace
}  // namespace seqext::cpu
