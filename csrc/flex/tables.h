// Reads a tile's places in a table, and adds their gradients to it.
//
// A table's rows usually run along the keys, and a tile's run along the queries. So where a
// vector's worth of keys have neighbouring places, a square is moved at once, and transposed.
#pragma once

#include "flex/separable.h"

namespace recurra::RECURRA_ISA {

// A tile's places, in one of two forms.
struct Places {
  const Separable* separable;  // only if all lie inside the table
  const Index* written;        // one outside reads the first number, and is given nothing
  Index keys, queries, lanes;
  std::uint64_t length;  // of the table
};

// Each query's row is a stream of its own, which is more than the hardware's prefetcher follows.
constexpr Index kPlacesAhead = 3 * kTileKeys;

// 1 or -1 if each of Count parts is so much more than the last, and otherwise 0.
template <int Count>
int step_of(const Separable::Part* parts) {
  const int step = parts[1] - parts[0];
  bool even = step == 1 || step == -1;
  for (int i = 2; i < Count; ++i) even &= parts[i] - parts[i - 1] == step;
  return even ? step : 0;
}

template <class U>
void gather(U* to, const U* table, const Places& places) {
  constexpr int L = kLanes<U>;
  const Index lanes = places.lanes;
  if (!places.separable) {
    for (Index n = 0; n < places.keys * lanes; ++n) {
      to[n] = table[std::uint64_t(places.written[n]) < places.length ? places.written[n] : 0];
    }
    return;
  }
  const Separable::Part* by_query = places.separable->by_query();
  const Separable::Part* by_key = places.separable->by_key();
  for (Index k = 0; k < places.keys; k += L) {
    const Index step = step_of<L>(by_key + k), first = step < 0 ? k + L - 1 : k;
    for (Index q = 0; step && q < lanes; q += L) {
      Vec<U> square[L];
      RECURRA_UNROLL
      for (int i = 0; i < L; ++i) {
        const U* row = table + (by_query[q + i] + by_key[first]);
        prefetch<Soon::kLater>(row, step * kPlacesAhead);
        square[i] = load(row);
      }
      transpose(square);
      RECURRA_UNROLL
      for (int i = 0; i < L; ++i) store(to + (first + i * step) * lanes + q, square[i]);
    }
    for (Index own = k; !step && own < smaller(k + L, places.keys); ++own) {
      const Index by_own = by_key[own];
      for (Index q = 0; q < lanes; ++q) to[own * lanes + q] = table[by_own + by_query[q]];
    }
  }
}

template <class Sum, class T>
void scatter(Sum* table, const Places& places, TileGradient<T> grad) {
  constexpr int L = kLanes<T>;
  using Sums = typename VectorOf<Sum, L>::type;
  const Index lanes = places.lanes;
  for (Index k = 0; k < places.keys; k += L) {
    const Separable* own = places.separable;
    const Index step = own ? step_of<L>(own->by_key() + k) : 0, first = step < 0 ? k + L - 1 : k;
    for (Index q = 0; step && q < places.queries; q += L) {
      Vec<T> square[L];
      RECURRA_UNROLL
      for (int i = 0; i < L; ++i) square[i] = grad.vector((first + i * step) * lanes + q);
      transpose(square);
      for (Index i = 0; i < smaller(L, places.queries - q); ++i) {
        Sum* row = table + (own->by_query()[q + i] + own->by_key()[first]);
        prefetch<Soon::kLater>(row, step * kPlacesAhead);
        Sums sums;
        std::memcpy(&sums, row, sizeof sums);
        sums += __builtin_convertvector(square[i], Sums);
        std::memcpy(row, &sums, sizeof sums);
      }
    }
    for (Index key = k; !step && key < smaller(k + L, places.keys); ++key) {
      T row[kGroupQueries];
      for (Index at = 0; at < lanes; at += L) store(row + at, grad.vector(key * lanes + at));
      for (Index q = 0; q < places.queries; ++q) {
        const std::uint64_t place =
            own ? own->by_query()[q] + own->by_key()[key] : places.written[key * lanes + q];
        if (row[q] != 0 && place < places.length) table[place] += row[q];
      }
    }
  }
}

}  // namespace recurra::RECURRA_ISA
