// Sums over a few runs of numbers that are read from memory side by side.
#pragma once

#include "simd/convert.h"

namespace recurra::RECURRA_ISA {

// Runs that are read at once. With more, their lines evict each other from the level-1 cache.
constexpr Index kStreams = 8;
// Results whose sums fill the registers.
constexpr Index kMostSums = 6;
// How far ahead each run is fetched. It covers the latency of memory, also across a page's end.
constexpr Index kBytesAhead = 384;
// A run that is read alone needs as many lines on their way as all those together.
constexpr Index kBytesAheadAlone = 4096;

// A contiguous run, from each of whose numbers `shift` is taken.
template <class T>
struct Stream {
  const void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  T shift = 0;
};

// Calls f(offset, lanes of the first, lanes of the second) for each two vectors of [0, count).
template <class T, class F>
RECURRA_INLINE void for_vector_pairs(Index count, F&& f) {
  constexpr Index L = kLanes<T>;
  Index at = 0;
  for (; at + 2 * L <= count; at += 2 * L) f(at, L, L);
  for (; at < count; at += L) f(at, smaller(count - at, L), Index{0});
}

// Lanes past the end are not zero.
template <class Stored, Index Ahead, bool Shifted = true, class T>
RECURRA_INLINE void load_two(const Stream<T>& run, Index at, Index first, Index second,
                             Vec<T>* to) {
  const Stored* from = static_cast<const Stored*>(run.data) + at;
  RECURRA_UNROLL
  for (std::size_t line = 0; line < 2 * kLanes<T> * sizeof(Stored); line += 64) {
    prefetch(reinterpret_cast<const char*>(from), Ahead + line);
  }
  const T shift = Shifted ? run.shift : 0;
  to[0] = load_as<T>(from, first) - shift;
  to[1] = second ? load_as<T>(from + kLanes<T>, second) - shift : Vec<T>{};
}

// Calls f(first, n) for pieces of [0, count), where n is a constant up to kMostSums.
template <int N = kMostSums, class F>
RECURRA_INLINE void for_tiles(Index count, F&& f, Index first = 0) {
  for (; first + N <= count; first += N) f(first, std::integral_constant<int, N>{});
  if constexpr (N > 1) {
    if (first < count) for_tiles<N - 1>(count, f, first);
  }
}

// Up to kStreams runs of one dtype, and a row of weights for each.
template <class T>
struct Terms {
  Stream<T> runs[kStreams];
  const T* weights[kStreams];
  Index count = 0;
};

template <int N, class Stored, bool Shifted, class T>
void combine_tile(const Terms<T>& terms, Index column, Index count, T* const* start, T* const* to) {
  constexpr int L = kLanes<T>;
  T weights[kStreams][N];
  for (Index i = 0; i < terms.count; ++i)
    std::memcpy(weights[i], terms.weights[i] + column, N * sizeof(T));
  for_vector_pairs<T>(count, [&](Index at, Index first, Index second) RECURRA_INLINE_LAMBDA {
    Vec<T> sums[N][2] = {};
    for (Index i = 0; i < terms.count; ++i) {
      Vec<T> x[2];
      load_two<Stored, kBytesAhead, Shifted>(terms.runs[i], at, first, second, x);
      RECURRA_UNROLL
      for (int j = 0; j < N; ++j) {
        sums[j][0] += weights[i][j] * x[0];
        sums[j][1] += weights[i][j] * x[1];
      }
    }
    RECURRA_UNROLL
    for (int j = 0; j < N; ++j) {
      T* end = to[j] + at;
      const T* held = start ? start[j] + at : nullptr;
      prefetch<Soon::kWrite>(end, kBytesAhead / sizeof(T));
      store(end, start ? sums[j][0] + load(held) : sums[j][0], first);
      if (second) store(end + L, start ? sums[j][1] + load(held + L) : sums[j][1]);
    }
  });
}

// to[j] = start[j] + sum_i weights[i][j] * runs[i], for `count` numbers. `start` may be null.
template <class T>
void combine(const Terms<T>& terms, Index count, Index results, T* const* start, T* const* to) {
  bool shifted = false;
  for (Index i = 0; i < terms.count; ++i) shifted |= terms.runs[i].shift != 0;
  with_stored<T>(nullptr, terms.runs[0].dtype, [&](auto* none) {
    for_tiles(results, [&](Index j, auto n) {
      using Stored = std::remove_pointer_t<decltype(none)>;
      // Only a full tile is short of arithmetic units, and worth a version without the shift.
      constexpr bool kFull = n.value == kMostSums;
      const auto tile = shifted ? combine_tile<n.value, Stored, true, T>
                                : combine_tile<n.value, Stored, !kFull, T>;
      tile(terms, j, count, start ? start + j : nullptr, to + j);
    });
  });
}

template <int N, class Stored, class T>
void product_tile(Stream<T> run, const T* const* others, Index count, double scale, double* sums) {
  Vec<T> parts[N][2] = {};
  for_vector_pairs<T>(count, [&](Index at, Index first, Index second) RECURRA_INLINE_LAMBDA {
    Vec<T> x[2];
    load_two<Stored, kBytesAheadAlone>(run, at, first, second, x);
    RECURRA_UNROLL
    for (int j = 0; j < N; ++j) {
      parts[j][0] += x[0] * load(others[j] + at, first);
      if (second) parts[j][1] += x[1] * load(others[j] + at + kLanes<T>);
    }
  });
  RECURRA_UNROLL
  for (int j = 0; j < N; ++j) sums[j] += scale * total(parts[j][0] + parts[j][1]);
}

// sums[j] += scale * (run . others[j]), for `count` numbers.
template <class T>
void add_products(Stream<T> run, const T* const* others, Index results, Index count, double scale,
                  double* sums) {
  with_stored<T>(nullptr, run.dtype, [&](auto* none) {
    for_tiles(results, [&](Index j, auto n) {
      using Stored = std::remove_pointer_t<decltype(none)>;
      product_tile<n.value, Stored>(run, others + j, count, scale, sums + j);
    });
  });
}

// found[i] = runs[i] . other. With so little arithmetic, memory is faster for several runs at once.
template <class T>
void products_with_one(const Terms<T>& terms, const T* other, Index count, T* found) {
  Vec<T> parts[kStreams] = {};
  with_stored<T>(nullptr, terms.runs[0].dtype, [&](auto* none) RECURRA_INLINE_LAMBDA {
    for_vector_pairs<T>(count, [&](Index at, Index first, Index second) RECURRA_INLINE_LAMBDA {
      const Vec<T> y0 = load(other + at, first),
                   y1 = second ? load(other + at + kLanes<T>) : Vec<T>{};
      prefetch(other + at, kBytesAhead / sizeof(T));
      RECURRA_UNROLL
      for (int i = 0; i < kStreams; ++i) {
        if (i >= terms.count) break;
        Vec<T> x[2];
        load_two<std::remove_pointer_t<decltype(none)>, kBytesAhead>(terms.runs[i], at, first,
                                                                     second, x);
        parts[i] += x[0] * y0 + x[1] * y1;
      }
    });
  });
  for (Index i = 0; i < terms.count; ++i) found[i] = total(parts[i]);
}

// The sum of a run's numbers, and that of their squares.
template <class T>
std::pair<T, T> sum_up(Stream<T> run, Index count) {
  Vec<T> sums[2] = {}, squares[2] = {};
  with_stored<T>(nullptr, run.dtype, [&](auto* none) RECURRA_INLINE_LAMBDA {
    for_vector_pairs<T>(count, [&](Index at, Index first, Index second) RECURRA_INLINE_LAMBDA {
      Vec<T> x[2];
      load_two<std::remove_pointer_t<decltype(none)>, kBytesAheadAlone>(run, at, first, second, x);
      if (first < kLanes<T>) x[0] = lane_numbers<T>() < T(first) ? x[0] : Vec<T>{};
      RECURRA_UNROLL
      for (int i = 0; i < 2; ++i) {
        sums[i] += x[i];
        squares[i] += x[i] * x[i];
      }
    });
  });
  return {total(sums[0] + sums[1]), total(squares[0] + squares[1])};
}

}  // namespace recurra::RECURRA_ISA
