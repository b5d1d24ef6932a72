// Products of bfloat16 numbers two at a time, summed in float32 (AVX512-BF16).
//
// A pair is two neighbours along the depth of a product, and travels as the bits of one float.
#pragma once

#include "simd/convert.h"

namespace recurra::RECURRA_ISA {

#ifdef RECURRA_PAIRS

constexpr bool kPairs = true;

RECURRA_INLINE Vec<float> add_pair_products(Vec<float> sum, Vec<float> a, Vec<float> b) {
  return _mm512_dpbf16_ps(sum, bit_cast<__m512bh>(a), bit_cast<__m512bh>(b));
}

// Lane i pairs lane i of `even` with that of `odd`.
RECURRA_INLINE Vec<float> pair_up(Vec<float> even, Vec<float> odd) {
  const auto rounded = [](Vec<float> v) { return extend(bit_cast<Shorts>(_mm512_cvtneps_pbh(v))); };
  return bit_cast<Vec<float>>(rounded(even) | rounded(odd) << 16);
}

// Up to two vectors' worth of consecutive numbers, padded with zeros.
RECURRA_INLINE Vec<float> load_pairs(const float* from, Index count) {
  const Vec<float> high = count > 16 ? load(from + 16, count - 16) : Vec<float>{};
  return bit_cast<Vec<float>>(_mm512_cvtne2ps_pbh(high, load(from, count)));
}

template <class Stored>
RECURRA_INLINE Vec<float> load_pairs(const Stored* from, Index count) {
  const __mmask32 mask = count >= 32 ? ~0u : (1u << count) - 1;
  return bit_cast<Vec<float>>(_mm512_maskz_loadu_epi16(mask, from));
}

#else

constexpr bool kPairs = false;

// Named only in code that `kPairs` discards.
template <class V>
V add_pair_products(V, V, V);
template <class V>
V pair_up(V, V);
template <class Stored>
Vec<float> load_pairs(const Stored*, Index);

#endif

}  // namespace recurra::RECURRA_ISA
