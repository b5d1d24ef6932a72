// One head of one sequence: its tensors, and which keys each of its queries attends to.
#pragma once

#include <cmath>
#include <limits>

#include "attention/problem.h"
#include "simd/convert.h"

namespace recurra::RECURRA_ISA {

// The score of a key that is not attended to.
template <class T>
constexpr T kExcluded = -std::numeric_limits<T>::infinity();

constexpr Range hull(Range a, Range b) {
  if (a.size() <= 0) return b;
  return b.size() <= 0 ? a : Range{smaller(a.begin, b.begin), larger(a.end, b.end)};
}

constexpr Range overlap(Range a, Range b) {
  const Index begin = larger(a.begin, b.begin);
  return {begin, larger(begin, smaller(a.end, b.end))};
}

template <class T>
class Head {
 public:
  Head(const Attention& p, Index flat) : problem(p), index(flat) {}

  Plane of(const Heads& tensor) const {
    return tensor.at(index / problem.heads, index % problem.heads);
  }

  T center(Index q) const { return *reinterpret_cast<const T*>(centers[0].from(q).data); }

  // The keys in a query's window, or all of them.
  Range window(Index q) const {
    const Attention& p = problem;
    if (p.window < 0) return {0, p.keys};
    Index low = q + offset, high = low;
    if (centers) {
      // A NaN centre is given keys, so that it shows in the result.
      const double at = center(q), bounded = at == at ? std::fmin(std::fmax(at, -1e15), 1e15) : 0;
      low = static_cast<Index>(std::ceil(bounded));
      high = static_cast<Index>(std::floor(bounded));
    }
    return overlap({0, p.keys}, {smaller(low - p.window, p.keys), high + p.window + 1});
  }

  // The keys that the window, the length and causality leave to a query.
  Range reach(Index q) const {
    const Attention& p = problem;
    const Index length = p.lengths ? p.lengths[index / p.heads] : p.keys;
    return overlap(window(q), {0, p.causal ? smaller(length, q + offset + 1) : length});
  }

  // Fills `offsets`, from the first of `keys` on, with a query's bias, or kExcluded under the mask.
  // It needs room for a vector more.
  void load_offsets(Index q, Range keys, T* offsets) const {
    if (bias) {
      load_row(offsets, bias[q].from(keys.begin), keys.size());
    } else {
      zero_row(offsets, keys.size());
    }
    if (!mask) return;
    const Row flags = mask[q].from(keys.begin);
    Index at = 0;
    for (; flags.stride == 1 && at + kLanes<T> <= keys.size(); at += kLanes<T>) {
      const auto attends = load_flags<T>(flags.data + at) != 0;
      store(offsets + at, attends ? load(offsets + at) : splat(kExcluded<T>));
    }
    for (; at < keys.size(); ++at) {
      if (!flags.data[at * flags.stride]) offsets[at] = kExcluded<T>;
    }
  }

  // From the first key that a query attends to, to the last; {0, 0} if there is none. If there is
  // a mask or a bias, each such key's place in `used` is set to one.
  Range attended(Index q, T* offsets, T* used = nullptr) const {
    Range keys = reach(q);
    if (keys.size() > 0 && (mask || bias)) {
      load_offsets(q, keys, offsets);
      const Index first = keys.begin;
      while (keys.size() > 0 && offsets[keys.end - 1 - first] == kExcluded<T>) --keys.end;
      while (keys.size() > 0 && offsets[keys.begin - first] == kExcluded<T>) ++keys.begin;
      if (used) mark(used + first, offsets, keys.size() ? keys.end - first : 0);
    }
    return keys.size() > 0 ? keys : Range{};
  }

  T* reserve(Index q) const {
    const Index row = index * problem.queries + q;
    return static_cast<T*>(problem.reserve) + row * (kStatistics + problem.kept);
  }

  const Attention& problem;
  const Index index;
  const Index offset =
      problem.offset + (problem.offsets ? problem.offsets[index / problem.heads] : 0);
  const Plane query = of(problem.query), key = of(problem.key), value = of(problem.value);
  const Plane mask = of(problem.mask), bias = of(problem.bias), centers = of(problem.centers);

 private:
  static void mark(T* used, const T* offsets, Index count) {
    for_vectors<T>(count, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      const auto excluded = load(offsets + at) == kExcluded<T>;
      store(used + at, excluded ? load(used + at) : splat(T(1)), lanes);
    });
  }
};

// `count` zeros, at the start of a result's row.
inline void clear(const Row& row, Index count) {
  std::memset(row.data, 0, count * size_of(row.dtype));
}

// A result's row of `count` columns: `from` on `keys`, and zeros elsewhere.
template <class T>
void store_within(const Row& row, Index count, Range keys, const T* from) {
  clear(row, keys.begin);
  store_row(row.from(keys.begin), from, keys.size());
  clear(row.from(keys.end), count - keys.end);
}

}  // namespace recurra::RECURRA_ISA
