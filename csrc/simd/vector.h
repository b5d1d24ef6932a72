// Vectors of the width that this translation unit is compiled for.
#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>
#include <utility>

#include "core/view.h"

#ifdef __AVX2__
#include <immintrin.h>
#endif

#define RECURRA_INLINE inline __attribute__((always_inline))
#define RECURRA_INLINE_LAMBDA __attribute__((always_inline))
#define RECURRA_UNROLL _Pragma("GCC unroll 16")

namespace recurra::RECURRA_ISA {

#if defined(__AVX512F__) || defined(RECURRA_WIDE)
constexpr int kVectorBytes = 64, kRegisters = 32;
#elif defined(__AVX2__)
constexpr int kVectorBytes = 32, kRegisters = 16;
#elif defined(__aarch64__)
constexpr int kVectorBytes = 16, kRegisters = 32;
#else
constexpr int kVectorBytes = 16, kRegisters = 16;
#endif

template <class T>
constexpr int kLanes = kVectorBytes / sizeof(T);

template <class T, int N>
struct VectorOf {
  typedef T type __attribute__((vector_size(N * sizeof(T))));
};

template <class T>
using Vec = typename VectorOf<T, kLanes<T>>::type;

template <class V>
using Lane = std::decay_t<decltype(std::declval<V>()[0])>;

// Unsigned lanes as wide as T.
template <class T>
using Bits = Vec<std::conditional_t<sizeof(T) == 4, std::uint32_t, std::uint64_t>>;

template <class To, class From>
RECURRA_INLINE To bit_cast(From from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

template <class T>
RECURRA_INLINE Vec<T> splat(T value) {
  return value - Vec<T>{};  // unlike adding zero, this is exact for -0 and so compiles away
}

template <class T>
RECURRA_INLINE Vec<T> load(const T* from) {
  Vec<T> v;
  std::memcpy(&v, from, sizeof v);
  return v;
}

template <class T>
RECURRA_INLINE void store(T* to, Vec<T> v) {
  std::memcpy(to, &v, sizeof v);
}

// The first `count` lanes, the rest zero. Memory past them is not touched.
template <class T>
RECURRA_INLINE Vec<T> load(const T* from, Index count) {
  if (count >= kLanes<T>) return load(from);
#if defined(__AVX512F__)
  const __mmask16 mask = (1u << (count * sizeof(T) / 4)) - 1;
  return bit_cast<Vec<T>>(_mm512_maskz_loadu_ps(mask, from));
#elif defined(__AVX2__)
  const auto mask = Vec<int>{0, 1, 2, 3, 4, 5, 6, 7} < static_cast<int>(count * sizeof(T) / 4);
  return bit_cast<Vec<T>>(
      _mm256_maskload_ps(reinterpret_cast<const float*>(from), bit_cast<__m256i>(mask)));
#else
  Vec<T> v{};
  std::memcpy(&v, from, count * sizeof(T));
  return v;
#endif
}

template <class T>
RECURRA_INLINE void store(T* to, Vec<T> v, Index count) {
  if (count >= kLanes<T>) return store(to, v);
#if defined(__AVX512F__)
  _mm512_mask_storeu_ps(to, (1u << (count * sizeof(T) / 4)) - 1, bit_cast<__m512>(v));
#else
  // In pieces of fixed size, which need no library call. AVX2's masked store is slower on AMD.
  T lanes[kLanes<T>];
  store(lanes, v);
  const T* from = lanes;
  RECURRA_UNROLL
  for (int piece = kLanes<T> / 2; piece > 0; piece /= 2) {
    if (!(count & piece)) continue;
    std::memcpy(to, from, piece * sizeof(T));
    to += piece;
    from += piece;
  }
#endif
}

enum class Soon { kRead, kWrite, kLater };  // kLater goes no nearer than the level-2 cache

// The address need not be valid, so the arithmetic is on integers.
template <Soon Use = Soon::kRead, class T>
RECURRA_INLINE void prefetch(const T* base, Index offset = 0) {
  const std::uintptr_t address = reinterpret_cast<std::uintptr_t>(base) + offset * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), Use == Soon::kWrite,
                     Use == Soon::kLater ? 2 : 3);
}

// Calls f(offset, lanes) over [0, count). For whole vectors, `lanes` is a compile-time constant.
template <class T, class F>
RECURRA_INLINE void for_vectors(Index count, F&& f) {
  Index at = 0;
  for (; at + kLanes<T> <= count; at += kLanes<T>) f(at, Index{kLanes<T>});
  if (at < count) f(at, count - at);
}

// Lane i of the result is lane Pick::at(i) of a followed by b.
template <class Pick, class V, std::size_t... I>
RECURRA_INLINE V shuffle(V a, V b, std::index_sequence<I...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pick::at(I)...);
#else
  return __builtin_shuffle(a, b, Bits<Lane<V>>{Pick::at(I)...});
#endif
}

// Two vectors as blocks of `Block` lanes: the even blocks of both interleaved, or the odd ones.
template <int Lanes, int Block, int Odd>
struct Interleave {
  static constexpr unsigned at(unsigned i) {
    return (i & Block ? Lanes + i - Block : i) + Odd * Block;
  }
};

template <int Block, int Odd, class V>
RECURRA_INLINE V interleave(V a, V b) {
  constexpr int lanes = kLanes<Lane<V>>;
  return shuffle<Interleave<lanes, Block, Odd>>(a, b, std::make_index_sequence<lanes>{});
}

// Transposes a square of kLanes vectors.
template <int Block = 1, class V>
RECURRA_INLINE void transpose(V* rows) {
  constexpr int lanes = kLanes<Lane<V>>;
  if constexpr (Block < lanes) {
    RECURRA_UNROLL
    for (int i = 0; i < lanes; ++i) {
      if (i & Block) continue;
      const V a = rows[i], b = rows[i + Block];
      rows[i] = interleave<Block, 0>(a, b);
      rows[i + Block] = interleave<Block, 1>(a, b);
    }
    transpose<2 * Block>(rows);
  }
}

// Adds `Count` vectors into one. With Count = kLanes, lane i is the sum of v[i]'s lanes. The work
// may be done in two stages: fold<4, n> on each four vectors that are n apart, then fold<n>.
template <int Count, int Block = 1, class V>
RECURRA_INLINE V fold(const V* v) {
  if constexpr (Count == 1) {
    return v[0];
  } else {
    constexpr int half = Count / 2;
    const V a = fold<half, Block>(v), b = fold<half, Block>(v + half);
    return interleave<half * Block, 0>(a, b) + interleave<half * Block, 1>(a, b);
  }
}

// Combines the lanes of a vector in pairs.
template <int Block = 1, class V, class F>
RECURRA_INLINE Lane<V> across(V v, F combine) {
  if constexpr (Block == kLanes<Lane<V>>) {
    return v[0];
  } else {
    return across<2 * Block>(combine(v, interleave<Block, 1>(v, v)), combine);
  }
}

template <class V>
RECURRA_INLINE Lane<V> total(V v) {
  return across(v, [](V a, V b) RECURRA_INLINE_LAMBDA { return a + b; });
}

template <class V>
RECURRA_INLINE Lane<V> greatest(V v) {
  return across(v, [](V a, V b) RECURRA_INLINE_LAMBDA { return a > b ? a : b; });
}

// 0, 1, 2, ...
template <class T>
RECURRA_INLINE Vec<T> lane_numbers() {
  static constexpr T kNumbers[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return load(kNumbers);
}

}  // namespace recurra::RECURRA_ISA
