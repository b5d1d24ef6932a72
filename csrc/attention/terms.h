// The terms of a score along the width, and their sums.
//
// tanh(q + k) needs no exponential of its own if q and k are transformed apart, once each. A form
// has that `transform`, and `pair`, which gives two terms from transformed numbers with one
// division.
#pragma once

#include "simd/activations.h"
#include "simd/convert.h"

namespace recurra::RECURRA_ISA {

template <class V>
struct Term {
  V value;
  V slope;  // 1 - tanh^2, without the cancellation of that formula
};

template <class V>
struct Two {
  Term<V> first, second;
};

// For any numbers.
struct PlainTanh {
  template <class V>
  static RECURRA_INLINE V transform(V x) {
    return x;
  }
  template <class V>
  static RECURRA_INLINE Term<V> one(V x) {
    using T = Lane<V>;
    const Exponential<V> e = twice_exponential(x);
    const V power = e.value(), d = power + T(1);
    return {tanh(e), T(4) * power / (d * d)};
  }
  template <class V>
  static RECURRA_INLINE Two<V> pair(V q1, V k1, V q2, V k2) {
    return {one(q1 + k1), one(q2 + k2)};
  }
};

// 1 - 2 / (1 + e^2q e^2k), where neither exponential leaves the normal numbers.
struct FactoredTanh {
  template <class T>
  static constexpr T kLimit = sizeof(T) == 4 ? 43 : 350;

  template <class V>
  static RECURRA_INLINE V transform(V x) {
    return exponential(x + x).value();
  }
  template <class V>
  static RECURRA_INLINE Two<V> pair(V q1, V k1, V q2, V k2) {
    using T = Lane<V>;
    // Here tanh has long rounded to one. The product of two such denominators is still finite.
    constexpr T saturated = sizeof(T) == 4 ? 0x1p60 : 0x1p500;
    const V e1 = at_most(q1 * k1, saturated), e2 = at_most(q2 * k2, saturated);
    const V d2 = e2 + T(1), shared = T(2) / (e1 * d2 + d2);
    const V r1 = d2 * shared, r2 = e1 * shared + shared;
    return {{T(1) - r1, e1 * r1 * r1}, {T(1) - r2, e2 * r2 * r2}};
  }
};

// (tanh q + tanh k) / (1 + tanh q tanh k), for numbers so small that the last form would lose
// their relative accuracy. With larger ones, this denominator would cancel.
struct SummedTanh {
  template <class T>
  static constexpr T kLimit = 1;

  template <class V>
  static RECURRA_INLINE V transform(V x) {
    return tanh(x);
  }
  template <class V>
  static RECURRA_INLINE Two<V> pair(V q1, V k1, V q2, V k2) {
    using T = Lane<V>;
    const V d1 = q1 * k1 + T(1), d2 = q2 * k2 + T(1), shared = T(1) / (d1 * d2);
    const V t1 = (q1 + k1) * d2 * shared, t2 = (q2 + k2) * d1 * shared;
    return {{t1, T(1) - t1 * t1}, {t2, T(1) - t2 * t2}};
  }
};

// Calls f with the quickest form that is accurate for numbers up to `size`, which may be NaN.
template <class T, class F>
void with_tanh(T size, F&& f) {
  if (size <= SummedTanh::kLimit<T>) return f(SummedTanh{});
  if (size <= FactoredTanh::kLimit<T>) return f(FactoredTanh{});
  f(PlainTanh{});
}

// The key itself. With the query as the weight, the sum is a dot product.
struct KeyAlone {
  template <class V>
  static RECURRA_INLINE Two<V> pair(V, V k1, V, V k2) {
    return {{k1, V{}}, {k2, V{}}};
  }
};

// sums[i] = sum_d weight[d] * term(query[d], keys[i * stride + d]), for i below `count`. The query
// and the weight are read, and `sums` is written, in whole vectors.
template <class Form, class T, class Stored>
void sum_terms(const T* query, const T* weight, const Stored* keys, Index stride, Index count,
               Index width, T* sums) {
  constexpr int L = kLanes<T>, kAtOnce = L < 4 ? L : 4;
  for (Index first = 0; first < count; first += L) {
    Vec<T> parts[L / kAtOnce] = {};
    for (int part = 0; part * kAtOnce < smaller(L, count - first); ++part) {
      const Stored* rows[kAtOnce];
      RECURRA_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        rows[j] = keys + smaller(first + part * kAtOnce + j, count - 1) * stride;
      }
      Vec<T> lanes_of[kAtOnce] = {};
      for_vectors<T>(width, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
        const Vec<T> q = load(query + at), w = load(weight + at);
        RECURRA_UNROLL
        for (int j = 0; j < kAtOnce; j += 2) {
          const auto terms = Form::pair(q, load_as<T>(rows[j] + at, lanes), q,
                                        load_as<T>(rows[j + 1] + at, lanes));
          lanes_of[j] += w * terms.first.value;
          lanes_of[j + 1] += w * terms.second.value;
        }
      });
      parts[part] = fold<kAtOnce>(lanes_of);
    }
    store(sums + first, fold<L / kAtOnce, kAtOnce>(parts));
  }
}

}  // namespace recurra::RECURRA_ISA
