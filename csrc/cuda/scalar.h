// One number for each thread: what recurrence/cells.h needs in the place of simd/, and the dtypes.
#pragma once

#include <math.h>

#include "cuda/device.h"

#define RECURRA_ISA gpu
#define RECURRA_SCALAR

namespace recurra::gpu {

template <class V>
using Lane = V;

RECURRA_INLINE float sigmoid(float x) { return reciprocal(1 + power_of_two(x * -1.442695041f)); }
RECURRA_INLINE float tanh(float x) { return tanhf(x); }
// These keep NaN.
RECURRA_INLINE float clamp(float x, float low, float high) {
  return x < low ? low : x > high ? high : x;
}
RECURRA_INLINE float where_positive(float test, float value) { return test <= 0 ? 0 : value; }

// Each turns the bits that are stored into a float, and back to the nearest. `as_operand`
// rounds them to what the tensor cores read.
struct Single {
  using Bits = std::uint32_t;
  static constexpr Dtype kDtype = Dtype::kFloat32;
  static RECURRA_INLINE Bits as_operand(Bits bits) { return to_tf32(from_bits(bits)); }
  static RECURRA_INLINE float widen(Bits bits) { return from_bits(bits); }
  static RECURRA_INLINE Bits narrow(float x) { return to_bits(x); }
};

struct Half {
  using Bits = std::uint16_t;
  static constexpr Dtype kDtype = Dtype::kFloat16;
  static RECURRA_INLINE Bits as_operand(Bits bits) { return bits; }
  static RECURRA_INLINE float widen(Bits bits) { return from_half(bits); }
  static RECURRA_INLINE Bits narrow(float x) { return to_half(x); }
};

struct Bfloat {
  using Bits = std::uint16_t;
  static constexpr Dtype kDtype = Dtype::kBfloat16;
  static RECURRA_INLINE Bits as_operand(Bits bits) { return bits; }
  static RECURRA_INLINE float widen(Bits bits) { return from_bits(std::uint32_t{bits} << 16); }
  static RECURRA_INLINE Bits narrow(float x) { return to_bfloat(x); }
};

template <class S>
RECURRA_INLINE typename S::Bits bits_at(const void* tensor, Index at) {
  return static_cast<const typename S::Bits*>(tensor)[at];
}

// An absent tensor reads as zeros, and is not written.
template <class S>
RECURRA_INLINE float read(const void* tensor, Index at) {
  return tensor ? S::widen(bits_at<S>(tensor, at)) : 0;
}

template <class S>
RECURRA_INLINE void write(void* tensor, Index at, float x) {
  if (tensor) static_cast<typename S::Bits*>(tensor)[at] = S::narrow(x);
}

// Adds each number up over runs of `lanes` threads, all of which get the same totals.
template <int Count>
RECURRA_INLINE void add_across(float (&sums)[Count], int lanes) {
  for (int mask = lanes / 2; mask > 0; mask /= 2) {
    RECURRA_UNROLL
    for (int i = 0; i < Count; ++i) sums[i] += shuffle_xor(sums[i], mask);
  }
}

}  // namespace recurra::gpu
