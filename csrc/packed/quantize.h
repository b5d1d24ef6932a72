// Rounds rows of floats to integers, each on a scale of its own.
//
// A row with a NaN or an infinity gets a scale of NaN, which reaches all its results.
#pragma once

#include "packed/product.h"
#include "packed/words.h"
#include "simd/activations.h"

namespace recurra::RECURRA_ISA {

// The smallest range that gets a scale of its own. Its step is still a normal number.
constexpr float kLeastRange = 1e-30f;

// To the nearest integer, for magnitudes below 2^22. Other lanes are unspecified.
RECURRA_INLINE Signed nearest(Vec<float> v) {
  constexpr float kShifter = 0x1.8p23f;
  return Signed(Words(v + kShifter) - bit_cast<Word>(kShifter));
}

struct Extent {
  float below, above;  // magnitudes; each is at least zero
  float poison;        // NaN if a number is not finite, else zero
};

RECURRA_INLINE Extent extent_of(const float* row, Index depth) {
  Vec<float> low{}, high{};
  Words poison{};
  for_vectors<float>(depth, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
    const Vec<float> v = load(row + at, lanes);
    low = low < v ? low : v;
    high = high > v ? high : v;
    poison |= Words(v - v);
  });
  return {greatest(-low), greatest(high), total(Vec<float>(poison))};
}

// Calls integers(vector of the row) and stores the results, `Count` to a word.
template <int Count, class F>
RECURRA_INLINE void round_row(const float* row, Index depth, Word* to, F&& integers) {
  constexpr Index L = kLanes<float>;
  for (Index at = 0; at < depth; at += Count * L) {
    Signed parts[Count];
    RECURRA_UNROLL
    for (int i = 0; i < Count; ++i) {
      const Index own = at + i * L;
      parts[i] = own < depth ? integers(load(row + own, depth - own)) : Signed{};
    }
    store(to + at / Count, join_lanes(parts));
  }
}

// The largest factor at which each number fits int16, and the norm stays within kInt16Norm.
inline RowScale to_int16(const float* row, Index depth, Word* to) {
  const Extent extent = extent_of(row, depth);
  const float most = extent.below > extent.above ? extent.below : extent.above;
  // The inverse of a number above 2^126 would be flushed to zero.
  const float unit = most < kLeastRange ? kLeastRange : most < 0x1p125f ? most : 0x1p125f;
  const float inverse = 1 / unit;
  Vec<float> squares{};
  for_vectors<float>(depth, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
    const Vec<float> v = load(row + at, lanes) * inverse;
    squares += v * v;
  });
  // Rounding adds at most a half to each number, and the sum above is off by under a thousandth.
  const float room = 0.999f * float(kInt16Norm) - 0.5f * __builtin_sqrtf(depth);
  const float by_norm = __builtin_sqrtf(total(squares)) / room;
  const float by_range = (most < unit ? 1 : most * inverse) / 32767;
  const float step = by_norm > by_range ? by_norm : by_range, factor = inverse / step;
  round_row<2>(row, depth, to,
               [=](Vec<float> v) RECURRA_INLINE_LAMBDA { return nearest(v * factor); });
  return {unit * step + extent.poison, 0};
}

// The row's range, with zero, is spread over 0 to 255.
inline RowScale to_int8(const float* row, Index depth, Word* to) {
  const Extent extent = extent_of(row, depth);
  const float spread = extent.below / 255 + extent.above / 255;
  const float step = spread > kLeastRange ? spread : kLeastRange, factor = 1 / step;
  const Signed zero = nearest(splat(extent.below * factor));
  round_row<4>(row, depth, to, [=](Vec<float> v) RECURRA_INLINE_LAMBDA {
    const Signed own = Signed(Words(nearest(v * factor)) + Words(zero));
    const Signed raised = own > 0 ? own : Signed{};
    return raised < 255 ? raised : splat(255);
  });
  return {step + extent.poison, Word(zero[0])};
}

inline void quantize(Precision precision, Index rows, Index depth, Strided<const float> a,
                     WordRows to) {
  const auto convert = precision == Precision::kInt16 ? to_int16 : to_int8;
  for (Index row = 0; row < rows; ++row) {
    to.scales[row] = convert(a.data + row * a.stride, depth, to.words + row * to.stride);
  }
}

}  // namespace recurra::RECURRA_ISA
