// Moving numbers between a tensor's dtype and the type that is computed in.
#pragma once

#include "simd/vector.h"

namespace recurra::RECURRA_ISA {

enum class Half : std::uint16_t {};
enum class Bfloat : std::uint16_t {};

using Shorts = VectorOf<std::uint16_t, kLanes<float>>::type;

RECURRA_INLINE Bits<float> extend(Shorts v) {
#if defined(__AVX512F__)
  return bit_cast<Bits<float>>(_mm512_maskz_cvtepu16_epi32(0xffff, bit_cast<__m256i>(v)));
#elif defined(__AVX2__)
  return bit_cast<Bits<float>>(_mm256_cvtepu16_epi32(bit_cast<__m128i>(v)));
#else
  return __builtin_convertvector(v, Bits<float>);
#endif
}

RECURRA_INLINE Vec<float> widen(Shorts v, Bfloat) { return bit_cast<Vec<float>>(extend(v) << 16); }

RECURRA_INLINE Vec<float> widen(Shorts v, Half) {
#if defined(__AVX512F__)
  return _mm512_maskz_cvtph_ps(0xffff, bit_cast<__m256i>(v));
#elif defined(__AVX2__)
  return _mm256_cvtph_ps(bit_cast<__m128i>(v));
#else
  const Bits<float> bits = extend(v), size = bits & 0x7fff;
  const Bits<float> normal = (size << 13) + (112u << 23);
  const auto tiny = __builtin_convertvector(bit_cast<Vec<int>>(size), Vec<float>) * 0x1p-24f;
  Bits<float> result = size >= 0x7c00 ? normal + (112u << 23) : normal;
  result = size < 0x400 ? bit_cast<Bits<float>>(tiny) : result;
  return bit_cast<Vec<float>>(result | (bits & 0x8000) << 16);
#endif
}

// Both round to the nearest, and ties to even.
RECURRA_INLINE Shorts narrow(Vec<float> v, Bfloat) {
  const auto bits = bit_cast<Bits<float>>(v);
  const Bits<float> rounded = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  return __builtin_convertvector(v != v ? splat(0x7fc0u) : rounded, Shorts);
}

RECURRA_INLINE Shorts narrow(Vec<float> v, Half) {
#if defined(__AVX512F__)
  return bit_cast<Shorts>(_mm512_maskz_cvtps_ph(0xffff, v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(__AVX2__)
  return bit_cast<Shorts>(_mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#else
  const auto bits = bit_cast<Bits<float>>(v);
  const Bits<float> size = bits & 0x7fffffff;
  // The last place of 0.5 is the spacing of subnormal halves, so the addition does the rounding.
  const auto tiny = bit_cast<Bits<float>>(bit_cast<Vec<float>>(size) + 0.5f) - 0x3f000000;
  Bits<float> result = (size - (112u << 23) + 0xfff + (size >> 13 & 1)) >> 13;
  result = size < 0x38800000 ? tiny : result;
  result = size >= 0x47800000 ? splat(0x7c00u) : result;
  result = size > 0x7f800000 ? splat(0x7e00u) : result;
  return __builtin_convertvector(result | (bits >> 16 & 0x8000), Shorts);
#endif
}

// The first `count` numbers at `from` as a vector of T, padded with zeros.
template <class T, class Stored>
RECURRA_INLINE Vec<T> load_as(const Stored* from, Index count) {
  if constexpr (std::is_same_v<T, Stored>) {
    return load(from, count);
  } else {
    Shorts v{};
    if (count >= kLanes<T>) {
      std::memcpy(&v, from, sizeof v);
    } else {
#ifdef __AVX512F__
      v = bit_cast<Shorts>(_mm256_maskz_loadu_epi16((1u << count) - 1, from));
#else
      std::memcpy(&v, from, count * sizeof(Stored));
#endif
    }
    return widen(v, Stored{});
  }
}

template <class T, class Stored>
RECURRA_INLINE void store_as(Stored* to, Vec<T> v, Index count) {
  if constexpr (std::is_same_v<T, Stored>) {
    store(to, v, count);
  } else {
    const Shorts shorts = narrow(v, Stored{});
    std::memcpy(to, &shorts, count * sizeof(Stored));
  }
}

// A vector's worth of bytes, each in a lane as wide as T.
template <class T>
RECURRA_INLINE Bits<T> load_flags(const char* from) {
  typename VectorOf<std::uint8_t, kLanes<T>>::type bytes;
  std::memcpy(&bytes, from, sizeof bytes);
#if defined(__AVX512F__)
  if constexpr (sizeof(T) == 4) {
    return bit_cast<Bits<T>>(_mm512_maskz_cvtepu8_epi32(0xffff, bit_cast<__m128i>(bytes)));
  }
#elif defined(__AVX2__)
  if constexpr (sizeof(T) == 4) {
    return bit_cast<Bits<T>>(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(bit_cast<long long>(bytes))));
  }
#endif
  return __builtin_convertvector(bytes, Bits<T>);
}

// Calls f with `data` as a pointer to its dtype, which is T or, for float, a 16-bit one.
template <class T, class F>
RECURRA_INLINE void with_stored(const void* data, Dtype dtype, F&& f) {
  void* address = const_cast<void*>(data);
  if constexpr (std::is_same_v<T, float>) {
    if (dtype == Dtype::kFloat16) return f(static_cast<Half*>(address));
    if (dtype == Dtype::kBfloat16) return f(static_cast<Bfloat*>(address));
  }
  f(static_cast<T*>(address));
}

// Calls f(offset, vector, lanes) along `count` numbers of a row.
template <class T, class F>
RECURRA_INLINE void read_row(Row row, Index count, F&& f) {
  with_stored<T>(row.data, row.dtype, [&](const auto* from) RECURRA_INLINE_LAMBDA {
    if (row.stride == 1) {
      return for_vectors<T>(count, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
        f(at, load_as<T>(from + at, lanes), lanes);
      });
    }
    for_vectors<T>(count, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      std::decay_t<decltype(*from)> gathered[kLanes<T>] = {};
      if (row.stride == 0) {  // the gradient of a sum
        for (Index i = 0; i < lanes; ++i) gathered[i] = *from;
      } else {
        for (Index i = 0; i < lanes; ++i) gathered[i] = from[(at + i) * row.stride];
      }
      f(at, load_as<T>(gathered, kLanes<T>), lanes);
    });
  });
}

template <class T>
Row as_row(const T* data) {
  return {reinterpret_cast<char*>(const_cast<T*>(data)),
          sizeof(T) == 4 ? Dtype::kFloat32 : Dtype::kFloat64, 1};
}

// These three write whole vectors: `to` needs room for `count` rounded up to one.
template <class T>
void load_row(T* to, const Row& from, Index count) {
  read_row<T>(from, count, [&](Index at, Vec<T> v, Index) { store(to + at, v); });
}

template <class T>
void add_row(T* to, const Row& from, Index count) {
  read_row<T>(from, count, [&](Index at, Vec<T> v, Index) { store(to + at, load(to + at) + v); });
}

template <class T>
void zero_row(T* to, Index count) {
  for (Index at = 0; at < count; at += kLanes<T>) store(to + at, Vec<T>{});
}

// The columns of a row of `from`, or zeros if the tensor is absent.
template <class T>
void load_or_zero(T* to, const View& from, Index outer, Index row, Range columns) {
  if (!from) return zero_row(to + columns.begin, columns.size());
  load_row(to + columns.begin, from.row(outer, row, columns.begin), columns.size());
}

// `to` is contiguous; `from` is read in whole vectors.
template <class T>
void store_row(const Row& to, const T* from, Index count) {
  with_stored<T>(to.data, to.dtype, [&](auto* stored) {
    for_vectors<T>(count, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      store_as<T>(stored + at, load(from + at), lanes);
    });
  });
}

}  // namespace recurra::RECURRA_ISA
