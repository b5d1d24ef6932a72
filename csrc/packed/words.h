// The sum of the products of the integers in two words, in each lane of a vector.
//
// Sums wrap around, and the limits in matrix.h make the last one exact. So every form here gives
// the same bits.
#pragma once

#include "packed/matrix.h"
#include "simd/vector.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif
#ifdef RECURRA_EMULATED_VNNI
#include "tests/vnni.h"
#endif

namespace recurra::RECURRA_ISA {

using Words = Vec<Word>;
using Signed = Vec<std::int32_t>;

#if defined(__AVX512VNNI__) || defined(__AVXVNNI__) || defined(RECURRA_EMULATED_VNNI)
constexpr bool kVnni = true;
#else
constexpr bool kVnni = false;
#endif

// Calls an intrinsic of this vector width, and gives words.
#if defined(RECURRA_EMULATED_VNNI)
using Register = Words;
#define RECURRA_INTRINSIC(name, ...) tests::name(__VA_ARGS__)
#elif defined(__AVX512F__)
using Register = __m512i;
#define RECURRA_INTRINSIC(name, ...) Words(_mm512_##name(__VA_ARGS__))
#elif defined(__AVX2__)
using Register = __m256i;
#define RECURRA_INTRINSIC(name, ...) Words(_mm256_##name(__VA_ARGS__))
#elif defined(__SSE2__) && !defined(RECURRA_WIDE)
using Register = __m128i;
#define RECURRA_INTRINSIC(name, ...) Words(_mm_##name(__VA_ARGS__))
#endif

// Both words hold two int16.
RECURRA_INLINE Words add_int16_products(Words sum, Words a, Words w) {
#if defined(__AVX512VNNI__) || defined(RECURRA_EMULATED_VNNI)
  return RECURRA_INTRINSIC(dpwssd_epi32, Register(sum), Register(a), Register(w));
#elif defined(__AVXVNNI__)
  return RECURRA_INTRINSIC(dpwssd_avx_epi32, Register(sum), Register(a), Register(w));
#elif defined(RECURRA_INTRINSIC)
  return sum + RECURRA_INTRINSIC(madd_epi16, Register(a), Register(w));
#else
  const auto high = [](Words v) RECURRA_INLINE_LAMBDA { return Words(Signed(v) >> 16); };
  return sum + high(a << 16) * high(w << 16) + high(a) * high(w);
#endif
}

// `a` holds four unsigned bytes, and `w` four signed ones.
RECURRA_INLINE Words add_int8_products(Words sum, Words a, Words w) {
#if defined(__AVX512VNNI__) || defined(RECURRA_EMULATED_VNNI)
  return RECURRA_INTRINSIC(dpbusd_epi32, Register(sum), Register(a), Register(w));
#elif defined(__AVXVNNI__)
  return RECURRA_INTRINSIC(dpbusd_avx_epi32, Register(sum), Register(a), Register(w));
#else
#if defined(__AVX2__)
  const Words pairs = RECURRA_INTRINSIC(maddubs_epi16, Register(a), Register(w));
#else
  using Halves = Vec<std::uint16_t>;
  const auto high = [](Halves v)
                        RECURRA_INLINE_LAMBDA { return Halves(Vec<std::int16_t>(v) >> 8); };
  const auto pairs =
      Words((Halves(a) & 0xff) * high(Halves(w) << 8) + (Halves(a) >> 8) * high(Halves(w)));
#endif
  return add_int16_products(sum, pairs, splat(Word{0x00010001}));
#endif
}

// The low 16 or 8 bits of each lane, side by side: 2 or 4 vectors become one.
template <int Count>
RECURRA_INLINE Words join_lanes(const Signed (&v)[Count]) {
#if defined(__AVX2__) && !defined(__AVX512F__)  // GCC's own form takes three times as long
  const Words first = RECURRA_INTRINSIC(packs_epi32, Register(v[0]), Register(v[1]));
  if constexpr (Count == 2) {
    return Words(_mm256_permute4x64_epi64(Register(first), 0xd8));
  } else {
    const Words second = RECURRA_INTRINSIC(packs_epi32, Register(v[2]), Register(v[3]));
    const Words bytes = RECURRA_INTRINSIC(packus_epi16, Register(first), Register(second));
    return RECURRA_INTRINSIC(permutevar8x32_epi32, Register(bytes),
                             Register(Words{0, 4, 1, 5, 2, 6, 3, 7}));
  }
#else
  using Narrow = std::conditional_t<Count == 2, std::uint16_t, std::uint8_t>;
  typename VectorOf<Narrow, kLanes<Word> >::type parts[Count];
  RECURRA_UNROLL
  for (int i = 0; i < Count; ++i) {
    parts[i] = __builtin_convertvector(v[i], std::decay_t<decltype(parts[0])>);
  }
  Words joined;
  std::memcpy(&joined, parts, sizeof joined);
  return joined;
#endif
}

}  // namespace recurra::RECURRA_ISA
