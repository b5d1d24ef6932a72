// Elementary functions on vectors, over their whole range, with C's infinities and NaNs.
//
// float32 is right to a few ulps. float64 and rare arguments go to the C library, a lane at a time.
#pragma once

#include <cmath>
#include <limits>

#include "simd/activations.h"

namespace recurra::RECURRA_ISA {

template <class V>
constexpr bool kSingle = sizeof(Lane<V>) == 4;

template <class F, class V, class... More>
RECURRA_INLINE V by_lane(F f, V x, More... more) {
  V result{};
  for (int i = 0; i < kLanes<Lane<V>>; ++i) result[i] = f(x[i], more[i]...);
  return result;
}

// c0 + c1 x + c2 x^2 + ...
template <class V, class... Rest>
RECURRA_INLINE V polynomial(V x, double first, Rest... rest) {
  if constexpr (sizeof...(rest) == 0) {
    return splat(Lane<V>(first));
  } else {
    return polynomial(x, rest...) * x + Lane<V>(first);
  }
}

template <class V>
RECURRA_INLINE Bits<Lane<V>> sign_bit(V x) {
  return bit_cast<Bits<Lane<V>>>(x) & bit_cast<Bits<Lane<V>>>(splat(Lane<V>(-0.0)));
}

template <class V>
RECURRA_INLINE V flip_sign(V x, Bits<Lane<V>> sign) {
  return bit_cast<V>(bit_cast<Bits<Lane<V>>>(x) ^ sign);
}

template <class V>
RECURRA_INLINE V abs(V x) {
  return flip_sign(x, sign_bit(x));
}

// Ties go to the even number.
template <class V>
RECURRA_INLINE V round(V x) {
  constexpr Lane<V> whole = kSingle<V> ? 0x1p23 : 0x1p52;  // from here on there are no fractions
  const V size = abs(x);
  return size < whole ? flip_sign(size + whole - whole, sign_bit(x)) : x;
}

template <class V>
RECURRA_INLINE V floor(V x) {
  const V near = round(x);
  return near > x ? near - Lane<V>(1) : near;
}

template <class V>
RECURRA_INLINE V sqrt(V x) {
#if defined(__AVX512F__)
  if constexpr (kSingle<V>) return _mm512_maskz_sqrt_ps(0xffff, x);
#elif defined(__AVX2__)
  if constexpr (kSingle<V>) return _mm256_sqrt_ps(x);
#endif
  return by_lane([](auto a) { return std::sqrt(a); }, x);
}

// A scale of 2^128 does not exist, so near the top the argument gives up 1 and the result gains e.
template <class V>
RECURRA_INLINE V exp(V x) {
  using T = Lane<V>;
  constexpr T top = kSingle<V> ? 88 : 709;
  const auto high = x > top;
  const V value = decay(high ? at_most(x - T(1), top + T(0.25)) : x);
  return high ? value * T(2.718281828459045) : value;
}

template <class V>
RECURRA_INLINE V expm1(V x) {
  const Exponential<V> e = exponential(clamp(x, Lane<V>(-40), Lane<V>(40)));
  return x > Lane<V>(40) ? exp(x) : e.scale * e.rest + (e.scale - Lane<V>(1));
}

// x = 2^n m with m near 1, and log m = 2 atanh((m - 1) / (m + 1)).
template <class V>
RECURRA_INLINE V log(V x) {
  if constexpr (kSingle<V>) {
    constexpr float infinity = std::numeric_limits<float>::infinity();
    const auto tiny = x < std::numeric_limits<float>::min();
    constexpr std::uint32_t kOne = 0x3f800000, kRootOfHalf = 0x3f3504f3;
    const auto bits = bit_cast<Bits<float>>(tiny ? x * 0x1p24f : x) + (kOne - kRootOfHalf);
    const V biased = __builtin_convertvector(bit_cast<Vec<std::int32_t>>(bits >> 23), V);
    const V n = biased - (tiny ? splat(151.0f) : splat(127.0f));
    const V f = bit_cast<V>((bits & 0x7fffff) + kRootOfHalf) - 1.0f, s = f / (f + 2.0f);
    const V odd = s * s * polynomial(s * s, 2.0 / 3, 2.0 / 5, 2.0 / 7, 2.0 / 9);
    const V value = n * 0x1.62e4p-1f + (f - s * (f - odd) + n * 1.4286068203094172e-6f);
    const V special = x == 0.0f ? splat(-infinity) : x < 0.0f ? splat(std::nanf("")) : x;
    return ((x > 0.0f) & (x < infinity)) ? value : special;
  } else {
    return by_lane([](double a) { return std::log(a); }, x);
  }
}

// The second term gives back what rounding took from 1 + x.
template <class V>
RECURRA_INLINE V log1p(V x) {
  using T = Lane<V>;
  const V sum = x + T(1), lost = (x - (sum - T(1))) / sum;
  return log(sum) + (lost == lost ? lost : V{});
}

// Chebyshev interpolants of erf(x) / x up to 1, and of erfc(x) exp(x^2) from there to 4.
template <class V>
RECURRA_INLINE V erf(V x) {
  if constexpr (kSingle<V>) {
    const V size = at_most(abs(x), 4.0f), square = size * size;
    const V near = size * polynomial(square, 1.1283791658, -0.3761262667, 0.1128359472,
                                     -0.0268542120, 0.0051890874, -0.0008016864, 0.0000787588);
    const V far =
        polynomial(1.0f / at_least(size, 1.0f), 0.0003815323, 0.5572926350, 0.0535994936,
                   -0.5138991224, 0.5898971730, -0.3685625586, 0.1284794506, -0.0196050294);
    return flip_sign(size < 1.0f ? near : 1.0f - decay(-square) * far, sign_bit(x));
  } else {
    return by_lane([](double a) { return std::erf(a); }, x);
  }
}

// sin(x + Quarters pi / 2), by Taylor's series around the nearest multiple of pi / 2.
template <int Quarters, class V>
RECURRA_INLINE V sine(V x) {
  if constexpr (kSingle<V>) {
    // pi / 2 comes in parts whose multiples are exact this far.
    if (greatest(abs(x) < 6000.0f ? V{} : splat(1.0f)) == 0) {
      constexpr float shifter = 0x1.8p23f;
      const V shifted = x * 0.6366197723675814f + shifter, n = shifted - shifter;
      const V r = x - n * 0x1.92p0f - n * 0x1.fb4p-12f - n * 0x1.444p-24f - n * 2.5633441e-12f;
      const V s = r * r;
      const V odd = r + r * s * polynomial(s, -1.0 / 6, 1.0 / 120, -1.0 / 5040, 1.0 / 362880);
      const V even = polynomial(s, 1, -0.5, 1.0 / 24, -1.0 / 720, 1.0 / 40320, -1.0 / 3628800);
      const Bits<float> quarter = bit_cast<Bits<float>>(shifted) + Quarters;
      return flip_sign((quarter & 1) != 0 ? even : odd, (quarter & 2) << 30);
    }
  }
  return by_lane([](auto a) { return Quarters ? std::cos(a) : std::sin(a); }, x);
}

template <class V>
RECURRA_INLINE V pow(V x, V y) {
  return by_lane([](auto a, auto b) { return std::pow(a, b); }, x, y);
}

}  // namespace recurra::RECURRA_ISA
