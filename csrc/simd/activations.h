// Activations on vectors. They are right to a few ulps, saturate exactly, and keep NaN.
#pragma once

#include "simd/vector.h"

namespace recurra::RECURRA_ISA {

// exp(x) = scale * (1 + rest), with scale a power of two.
template <class V>
struct Exponential {
  V scale, rest;

  // Not scale * rest + scale, whose product may be flushed to zero where the result is not.
  RECURRA_INLINE V value() const { return scale * (rest + Lane<V>(1)); }
};

constexpr double inverse_factorial(int n) { return n <= 1 ? 1.0 : inverse_factorial(n - 1) / n; }

// The sum of r^(n - From) / n! for n from From to To.
template <int From, int To, class V>
RECURRA_INLINE V taylor(V r) {
  constexpr auto coefficient = static_cast<Lane<V>>(inverse_factorial(From));
  if constexpr (From == To) {
    return splat(coefficient);
  } else {
    return taylor<From + 1, To>(r) * r + coefficient;
  }
}

// x must lie between the logarithms of the smallest normal number and of 1.4 times the largest.
template <class V>
RECURRA_INLINE Exponential<V> exponential(V x) {
  using T = Lane<V>;
  constexpr bool single = sizeof(T) == 4;
  constexpr int mantissa = single ? 23 : 52;
  // Adding this rounds to an integer and leaves it, with the exponent's bias, in the low bits.
  constexpr T shifter = T(3) * T(std::int64_t{1} << (mantissa - 1)) + (single ? 127 : 1023);
  // ln 2 in two parts, the first short enough for its multiples to be exact.
  constexpr T ln2_high = single ? 0x1.62e4p-1 : 0x1.62e42feep-1;
  constexpr T ln2_low = single ? 1.4286068203094172e-6 : 1.9082149292705877e-10;
  const V shifted = x * T(1.4426950408889634) + shifter;
  const V n = shifted - shifter;
  const V r = x - n * ln2_high - n * ln2_low;
  const V scale = bit_cast<V>(bit_cast<Bits<T>>(shifted) << mantissa);
  return {scale, r * r * taylor<2, single ? 7 : 13>(r) + r};
}

template <class V>
RECURRA_INLINE V at_least(V x, Lane<V> low) {
#if defined(__AVX512F__) && !defined(__clang__)  // GCC would compare and blend
  if constexpr (sizeof(low) == 4) return _mm512_maskz_max_ps(0xffff, _mm512_set1_ps(low), x);
#elif defined(__AVX2__) && !defined(__clang__)
  if constexpr (sizeof(low) == 4) return _mm256_max_ps(_mm256_set1_ps(low), x);
#endif
  return x < low ? splat(low) : x;
}

template <class V>
RECURRA_INLINE V at_most(V x, Lane<V> high) {
#if defined(__AVX512F__) && !defined(__clang__)
  if constexpr (sizeof(high) == 4) return _mm512_maskz_min_ps(0xffff, _mm512_set1_ps(high), x);
#elif defined(__AVX2__) && !defined(__clang__)
  if constexpr (sizeof(high) == 4) return _mm256_min_ps(_mm256_set1_ps(high), x);
#endif
  return x > high ? splat(high) : x;
}

template <class V>
RECURRA_INLINE V clamp(V x, Lane<V> low, Lane<V> high) {
  return at_most(at_least(x, low), high);
}

// exp(x) for x up to zero. Results too small to be normal numbers are zero.
template <class V>
RECURRA_INLINE V decay(V x) {
  using T = Lane<V>;
  // At this limit the exponent's bits are all zero.
  return exponential(at_least(x, T(sizeof(T) == 4 ? -88 : -709))).value();
}

template <class V>
RECURRA_INLINE V sigmoid(V x) {
  using T = Lane<V>;
  // At the upper limit the scale is infinite, and so the result is exactly zero.
  const Exponential<V> e = exponential(clamp(-x, T(-60), T(sizeof(T) == 4 ? 88.7 : 709.7)));
  // Towards 1 it is 1 - e / (e + 1), which rounds correctly there; the slope needs that last place.
  const V power = e.value(), share = at_most(power, T(1)) / (power + T(1));
  return power < T(1) ? T(1) - share : share;
}

// exp(2 x), as far as it matters to tanh.
template <class V>
RECURRA_INLINE Exponential<V> twice_exponential(V x) {
  return exponential(clamp(x + x, Lane<V>(-40), Lane<V>(40)));
}

template <class V>
RECURRA_INLINE V tanh(Exponential<V> twice) {
  using T = Lane<V>;
  const V expm1 = twice.scale * twice.rest + (twice.scale - T(1));  // accurate also near zero
  return expm1 / (expm1 + T(2));
}

// Towards 1 it is 1 - 2 / (exp(2 |x|) + 1), which rounds correctly there. A cell's slope is
// 1 - tanh^2, so a saturated unit's gradient depends on that last place.
template <class V>
RECURRA_INLINE V tanh(V x) {
  using T = Lane<V>;
  const auto sign = bit_cast<Bits<T>>(x) & bit_cast<Bits<T>>(splat(T(-0.0)));
  const V size = bit_cast<V>(bit_cast<Bits<T>>(x) ^ sign);
  const Exponential<V> twice = exponential(at_most(size + size, T(40)));
  const V expm1 = twice.scale * twice.rest + (twice.scale - T(1));
  const V share = at_most(expm1, T(2)) / (expm1 + T(2));
  return bit_cast<V>(bit_cast<Bits<T>>(expm1 > T(2) ? T(1) - share : share) | sign);
}

// `value` where `test` is positive or NaN, and zero elsewhere.
template <class V>
RECURRA_INLINE V where_positive(V test, V value) {
  return test <= Lane<V>(0) ? V{} : value;
}

}  // namespace recurra::RECURRA_ISA
