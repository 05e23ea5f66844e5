// Vectors of the instruction set that this translation unit is compiled for. This file and the
// other kernel headers keep everything in an unnamed namespace, so that each set has its own copy.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "inline.h"

// Defining SEQEXT_PORTABLE_BYTES builds that vector width with no intrinsics, on any CPU.
#if defined(SEQEXT_PORTABLE_BYTES)
#define SEQEXT_VECTOR_BYTES SEQEXT_PORTABLE_BYTES
#elif defined(__AVX512F__)
#define SEQEXT_AVX512
#define SEQEXT_VECTOR_BYTES 64
#elif defined(__AVX2__)
#define SEQEXT_AVX2
#define SEQEXT_VECTOR_BYTES 32
#elif defined(__SSE2__)
#define SEQEXT_SSE2
#define SEQEXT_VECTOR_BYTES 16
#elif defined(__aarch64__)
#define SEQEXT_NEON
#define SEQEXT_VECTOR_BYTES 16
#else
#define SEQEXT_VECTOR_BYTES 16
#endif

#if defined(__SSE2__)
#include <immintrin.h>
#elif defined(__aarch64__)
#include <arm_neon.h>
#endif

// A loop over accumulators that isn't unrolled keeps them in memory.
#define SEQEXT_UNROLL _Pragma("GCC unroll 32")
#define SEQEXT_LAMBDA __attribute__((always_inline))

namespace seqext::cpu {
namespace {

constexpr int kVectorBytes = SEQEXT_VECTOR_BYTES;
#if SEQEXT_VECTOR_BYTES == 64 || defined(SEQEXT_NEON)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

#if defined(__FMA__) || defined(__aarch64__)
constexpr bool kFusedMultiplyAdd = true;
#else
constexpr bool kFusedMultiplyAdd = false;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

// A plain vector_size type: GCC spills __m256 accumulators, which may alias anything.
template <class T, int kCount>
struct VectorType {
  typedef T type __attribute__((vector_size(kCount * sizeof(T))));
};
template <class T, int kCount = kLanes<T>>
using Vec = typename VectorType<T, kCount>::type;
template <class V>
using Element = std::decay_t<decltype(V{}[0])>;
template <class V>
constexpr int kCountOf = sizeof(V) / sizeof(Element<V>);
// The unsigned integers of V's size.
template <class V>
using Bits = Vec<std::conditional_t<sizeof(Element<V>) == 4, uint32_t, uint64_t>, kCountOf<V>>;

template <class To, class From>
SEQEXT_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
SEQEXT_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // x - 0 folds to x; x + 0 doesn't, because of -0
}

// How many lanes a load or store touches: all, or only the first `count`.
struct FullMask {};
struct TailMask {
  int count;
};

template <class V>
SEQEXT_INLINE V load_as(const void* from, FullMask = {}) {
  V value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class V>
SEQEXT_INLINE void store(void* to, V value, FullMask = {}) {
  std::memcpy(to, &value, sizeof value);
}

// Copies part of a vector, or up to all of a piece, in fixed sizes, which need no call to memcpy.
template <class V>
SEQEXT_INLINE void copy_part(void* to, const void* from, int bytes) {
  if (sizeof(V) <= 16 && bytes == sizeof(V)) return void(std::memcpy(to, from, sizeof(V)));
  int done = 0;
  SEQEXT_UNROLL
  for (int piece = sizeof(V) / 2; piece >= int(sizeof(Element<V>)); piece /= 2)
    if (bytes & piece) {
      std::memcpy(static_cast<char*>(to) + done, static_cast<const char*>(from) + done, piece);
      done += piece;
    }
}

// The other lanes are zero.
template <class V>
SEQEXT_INLINE V load_as(const void* from, TailMask part) {
  const int bytes = part.count * sizeof(Element<V>);
#if defined(SEQEXT_AVX512)
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) return (V)_mm512_maskz_loadu_epi8(mask, from);
  if constexpr (sizeof(V) == 32) return (V)_mm256_maskz_loadu_epi8(mask, from);
  if constexpr (sizeof(V) == 16) return (V)_mm_maskz_loadu_epi8(mask, from);
#elif defined(SEQEXT_AVX2)
  if constexpr (sizeof(V) == 32) {
    const auto mask = Vec<int32_t>{0, 4, 8, 12, 16, 20, 24, 28} < bytes;
    return (V)_mm256_maskload_ps(static_cast<const float*>(from), (__m256i)mask);
  } else if constexpr (std::is_same_v<V, Vec<float, 4>>) {
    const auto mask = Vec<int32_t, 4>{0, 4, 8, 12} < bytes;
    return _mm_maskload_ps(static_cast<const float*>(from), (__m128i)mask);
  }
#endif
  V value{};
  copy_part<V>(&value, from, bytes);
  return value;
}

template <class V>
SEQEXT_INLINE void store(void* to, V value, TailMask part) {
  const int bytes = part.count * sizeof(Element<V>);
#if defined(SEQEXT_AVX512)
  const uint64_t mask = (uint64_t{1} << bytes) - 1;
  if constexpr (sizeof(V) == 64) return _mm512_mask_storeu_epi8(to, mask, (__m512i)value);
  if constexpr (sizeof(V) == 32) return _mm256_mask_storeu_epi8(to, mask, (__m256i)value);
  if constexpr (sizeof(V) == 16) return _mm_mask_storeu_epi8(to, mask, (__m128i)value);
#endif
  copy_part<V>(to, &value, bytes);  // AVX2's masked store is slower than this on AMD
}

template <class T, class Lanes = FullMask>
SEQEXT_INLINE Vec<T> load(const T* from, Lanes lanes = {}) {
  return load_as<Vec<T>>(from, lanes);
}

// A vector is also kPieces pieces of 16 bytes, which can lie `stride` elements apart in memory.
constexpr int kPieces = kVectorBytes / 16;
template <class T>
constexpr int kPiece = 16 / sizeof(T);

template <class T, class Lanes>
SEQEXT_INLINE Vec<T> load_pieces(const T* from, int64_t stride, Lanes lanes) {
  Vec<T, kPiece<T>> p[kPieces];
  SEQEXT_UNROLL
  for (int i = 0; i < kPieces; ++i) p[i] = load_as<Vec<T, kPiece<T>>>(from + i * stride, lanes);
#if defined(SEQEXT_AVX512)
  const __m512 half = _mm512_insertf32x4(_mm512_castps128_ps512((__m128)p[0]), (__m128)p[1], 1);
  return (Vec<T>)_mm512_insertf32x4(_mm512_insertf32x4(half, (__m128)p[2], 2), (__m128)p[3], 3);
#elif defined(SEQEXT_AVX2)
  return (Vec<T>)_mm256_set_m128((__m128)p[1], (__m128)p[0]);
#else
  return load_as<Vec<T>>(p);
#endif
}

template <class T, class Lanes>
SEQEXT_INLINE Vec<T> repeat_piece(const T* from, Lanes lanes) {
#if defined(SEQEXT_AVX512)
  return (Vec<T>)_mm512_maskz_broadcast_f32x4(-1, (__m128)load_as<Vec<T, kPiece<T>>>(from, lanes));
#elif defined(SEQEXT_AVX2)
  if constexpr (std::is_same_v<Lanes, FullMask>)
    return (Vec<T>)_mm256_broadcast_ps(reinterpret_cast<const __m128*>(from));
#endif
  return load_pieces(from, 0, lanes);
}

template <class T, class Lanes>
SEQEXT_INLINE void store_pieces(T* to, int64_t stride, Vec<T> value, Lanes lanes) {
  using Piece = Vec<T, kPiece<T>>;
  Piece p[kPieces];
#if defined(SEQEXT_AVX512)
  p[0] = (Piece)_mm512_maskz_extractf32x4_ps(-1, (__m512)value, 0);
  p[1] = (Piece)_mm512_maskz_extractf32x4_ps(-1, (__m512)value, 1);
  p[2] = (Piece)_mm512_maskz_extractf32x4_ps(-1, (__m512)value, 2);
  p[3] = (Piece)_mm512_maskz_extractf32x4_ps(-1, (__m512)value, 3);
#elif defined(SEQEXT_AVX2)
  p[0] = (Piece)_mm256_castps256_ps128((__m256)value);
  p[1] = (Piece)_mm256_extractf128_ps((__m256)value, 1);
#else
  store(p, value);
#endif
  SEQEXT_UNROLL
  for (int i = 0; i < kPieces; ++i) store(to + i * stride, p[i], lanes);
}

// Stops GCC from folding a load into every instruction that uses it, which repeats the load.
template <class V>
SEQEXT_INLINE V in_register(V value) {
#if defined(SEQEXT_AVX512) || defined(SEQEXT_AVX2)
  asm("" : "+v"(value));
#elif defined(SEQEXT_NEON)
  asm("" : "+w"(value));
#endif
  return value;
}

// Stops the compiler from computing a loop's addresses ahead, for which it has too few registers.
template <class T>
SEQEXT_INLINE T opaque(T position) {
  asm volatile("" : "+r"(position));
  return position;
}

// Calls body(index, lanes) for each vector of `count` elements.
template <class T, class Body>
SEQEXT_INLINE void each_vector(int64_t count, Body&& body) {
  int64_t i = 0;
  for (; i + kLanes<T> <= count; i += kLanes<T>) body(i, FullMask{});
  if (i < count) body(i, TailMask{int(count - i)});
}

// Both pass a NaN in `value` on.
template <class V>
SEQEXT_INLINE V at_most(V value, V bound) {
#if defined(SEQEXT_AVX512)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_maskz_min_ps(-1, bound, value);
#elif defined(SEQEXT_AVX2)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_min_ps(bound, value);
#elif defined(SEQEXT_SSE2)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm_min_ps(bound, value);
#endif
  return bound < value ? bound : value;
}

template <class V>
SEQEXT_INLINE V at_least(V value, V bound) {
#if defined(SEQEXT_AVX512)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm512_maskz_max_ps(-1, bound, value);
#elif defined(SEQEXT_AVX2)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm256_max_ps(bound, value);
#elif defined(SEQEXT_SSE2)
  if constexpr (std::is_same_v<V, Vec<float>>) return _mm_max_ps(bound, value);
#endif
  return bound > value ? bound : value;
}

template <class V>
SEQEXT_INLINE V magnitude(V value) {
  return (V)((Bits<V>)value & ~(Bits<V>)(-V{}));
}

// Lane i of the result is lane kSource[i] of a followed by b.
template <size_t... kSource, class V>
SEQEXT_INLINE V shuffle(V a, V b) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, kSource...);
#else
  return __builtin_shuffle(a, b, Bits<V>{kSource...});
#endif
}

// Of each pair of kBlock-lane blocks, takes the first (or second) from a and then the same from b.
template <int kBlock, bool kSecond, class V, size_t... kLane>
SEQEXT_INLINE V interleave(V a, V b, std::index_sequence<kLane...>) {
  return shuffle<(kLane & kBlock ? kCountOf<V> + kLane - kBlock : kLane) + kSecond * kBlock...>(a,
                                                                                                b);
}

template <int kBlock, bool kSecond, class V>
SEQEXT_INLINE V interleave(V a, V b) {
  return interleave<kBlock, kSecond>(a, b, std::make_index_sequence<kCountOf<V>>{});
}

// Exchanges the two blocks of each pair of kBlock-lane blocks.
template <int kBlock, class V>
SEQEXT_INLINE V swap_blocks(V v) {
  return [v]<size_t... kLane>(std::index_sequence<kLane...>) SEQEXT_LAMBDA {
    return shuffle<kLane ^ kBlock...>(v, v);
  }(std::make_index_sequence<kCountOf<V>>{});
}

// Of each four lanes, alternates the first (or second) two of a with the same of b.
template <bool kSecond, class V, size_t... kLane>
SEQEXT_INLINE V zip(V a, V b, std::index_sequence<kLane...>) {
  return shuffle<kLane % 2 * kCountOf<V> + kLane / 4 * 4 + kLane % 4 / 2 + 2 * kSecond...>(a, b);
}

// Transposes each square of kSize lanes in kSize vectors.
template <int kSize, int kBlock = 1, class V>
SEQEXT_INLINE void transpose(V* rows) {
  if constexpr (kBlock == 1 && sizeof(Element<V>) == 4) {
    // A zip is one instruction, where interleaving single lanes takes two.
    constexpr std::make_index_sequence<kCountOf<V>> kAll;
    SEQEXT_UNROLL
    for (V* r = rows; r < rows + kSize; r += 4) {
      const V a = zip<false>(r[0], r[2], kAll), b = zip<false>(r[1], r[3], kAll);
      const V c = zip<true>(r[0], r[2], kAll), d = zip<true>(r[1], r[3], kAll);
      r[0] = zip<false>(a, b, kAll), r[1] = zip<true>(a, b, kAll);
      r[2] = zip<false>(c, d, kAll), r[3] = zip<true>(c, d, kAll);
    }
    transpose<kSize, 4>(rows);
  } else if constexpr (kBlock < kSize) {
    SEQEXT_UNROLL
    for (int i = 0; i < kSize; ++i)
      if (!(i & kBlock)) {
        const V a = rows[i], b = rows[i + kBlock];
        rows[i] = interleave<kBlock, false>(a, b);
        rows[i + kBlock] = interleave<kBlock, true>(a, b);
      }
    transpose<kSize, 2 * kBlock>(rows);
  }
}

// Lane i of the result is the sum of the lanes of values[i % kCount]: all of them, or those of the
// run of kSpan that i lies in. Overwrites `values`.
template <int kCount, int kSpan = 0, int kBlock = 1, class V>
SEQEXT_INLINE V lane_sums(V* values) {
  if constexpr (kBlock == (kSpan ? kSpan : kCountOf<V>)) {
    return values[0];
  } else {
    SEQEXT_UNROLL
    for (int i = 0; i < kCount; i += 2) {
      const V a = values[i], b = values[kCount > 1 ? i + 1 : i];
      values[i / 2] = interleave<kBlock, false>(a, b) + interleave<kBlock, true>(a, b);
    }
    return lane_sums<(kCount + 1) / 2, kSpan, 2 * kBlock>(values);
  }
}

template <class V>
SEQEXT_INLINE Element<V> lane_sum(V value) {
  return lane_sums<1>(&value)[0];
}

template <int kBlock = 1, class V>
SEQEXT_INLINE Element<V> lane_max(V v) {
  if constexpr (kBlock == kCountOf<V>) {
    return v[0];
  } else {
    return lane_max<2 * kBlock>(at_least(v, interleave<kBlock, true>(v, v)));
  }
}

}  // namespace
}  // namespace seqext::cpu
