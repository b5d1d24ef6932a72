// Adds a tile's gradients to a thread's sums for a source that is no table.
#pragma once

#include "flex/tile.h"

namespace recurra::RECURRA_ISA {

// For consecutive keys. Those a vector apart follow each other, because a load that overlaps a part
// of a recent store must wait for it.
template <class T>
void add_diagonals(Index keys, Index queries, Index lanes, TileGradient<T> grad, double* sums) {
  constexpr int L = kLanes<T>;
  T diagonals[kTileKeys + kGroupQueries] = {};
  for (Index start = 0; start < L; ++start) {
    for (Index k = start; k < keys; k += L) {
      T* to = diagonals + (keys - 1 - k);
      for (Index at = 0; at < lanes; at += L) {
        store(to + at, load(to + at) + grad.vector(k * lanes + at));
      }
    }
  }
  for (Index i = 0; i < keys + queries - 1; ++i) sums[i] += diagonals[i];
}

// `sums` points to the first query's number; along the distance, to that for key 0.
template <class T>
void add_to_source(flex::Axis axis, TileKeys keys, Index queries, Index lanes, TileGradient<T> grad,
                   double* sums) {
  using flex::Axis;
  constexpr int L = kLanes<T>;
  if (axis == Axis::kDistance && keys.is_consecutive()) {
    return add_diagonals(keys.count, queries, lanes, grad, sums - keys.at[keys.count - 1]);
  }
  const bool over_keys = axis == Axis::kNone || axis == Axis::kQuery;
  alignas(64) T row[kGroupQueries] = {};
  for (Index k = 0; k < keys.count; ++k) {
    for (Index at = 0; at < lanes; at += L) {
      store(row + at, grad.vector(k * lanes + at) + (over_keys ? load(row + at) : Vec<T>{}));
    }
    if (over_keys && k + 1 < keys.count) continue;
    const Index key = over_keys ? 0 : keys.at[k];
    if (axis == Axis::kNone || axis == Axis::kKey) {
      Vec<T> sum{};
      for (Index at = 0; at < lanes; at += L) sum += load(row + at);
      sums[key] += total(sum);
    } else {
      for (Index q = 0; q < queries; ++q) sums[q - key] += row[q];
    }
  }
}

}  // namespace recurra::RECURRA_ISA
