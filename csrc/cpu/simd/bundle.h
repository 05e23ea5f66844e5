// Several vectors that go through each operation together.
//
// An activation is one chain of about 50 cycles. A CPU overlaps few such chains when they follow
// each other in the code, and reaches its throughput when their instructions alternate.
#pragma once

#include "cpu/simd/vector.h"

namespace seqext::cpu {
namespace {

template <class V, int kCount>
struct Bundle {
  V parts[kCount];
};

template <class V>
struct BundleTraits {
  using Part = V;
  static constexpr int kCount = 0;  // it is no bundle
};
template <class V, int kPartCount>
struct BundleTraits<Bundle<V, kPartCount>> {
  using Part = V;
  static constexpr int kCount = kPartCount;
};
template <class V>
using Part = typename BundleTraits<V>::Part;
template <class... V>
concept AnyBundle = ((BundleTraits<V>::kCount > 0) || ...);

// A vector or a number stands for itself in every part.
template <size_t kIndex, class V>
SEQEXT_INLINE auto get_part(const V& value) {
  if constexpr (AnyBundle<V>) {
    return value.parts[kIndex];
  } else if constexpr (std::is_integral_v<V>) {
    return float(value);  // only a constant `int` converts to a vector
  } else {
    return value;
  }
}

template <class Function, size_t... kIndex, class... V>
SEQEXT_INLINE auto map_indexed(std::index_sequence<kIndex...>, Function function,
                               const V&... values) {
  using Result = decltype(function(get_part<0>(values)...));
  const auto call = [&]<size_t kPart>()
                        SEQEXT_LAMBDA { return function(get_part<kPart>(values)...); };
  return Bundle<Result, sizeof...(kIndex)>{{call.template operator()<kIndex>()...}};
}

// Calls `function` on the corresponding parts of its arguments, or on the arguments if none is a
// bundle.
template <class Function, class... V>
SEQEXT_INLINE auto map_parts(Function function, const V&... values) {
  if constexpr (AnyBundle<V...>) {
    return map_indexed(std::make_index_sequence<(BundleTraits<V>::kCount | ...)>{}, function,
                       values...);
  } else {
    return function(values...);
  }
}

#define SEQEXT_BUNDLE_OPERATOR(sign)                                               \
  template <class A, class B>                                                      \
    requires AnyBundle<A, B>                                                       \
  SEQEXT_INLINE auto operator sign(const A& a, const B& b) {                       \
    return map_parts([](auto x, auto y) SEQEXT_LAMBDA { return x sign y; }, a, b); \
  }
SEQEXT_BUNDLE_OPERATOR(+)
SEQEXT_BUNDLE_OPERATOR(-)
SEQEXT_BUNDLE_OPERATOR(*)
SEQEXT_BUNDLE_OPERATOR(/)
#undef SEQEXT_BUNDLE_OPERATOR

template <AnyBundle V>
SEQEXT_INLINE V operator-(const V& value) {
  return map_parts([](auto x) SEQEXT_LAMBDA { return -x; }, value);
}

}  // namespace
}  // namespace seqext::cpu
