// A tile is a few keys by a group's queries. Its buffers have a row for each key, along which the
// queries lie.
#pragma once

#include "flex/problem.h"
#include "simd/vector.h"

namespace recurra::RECURRA_ISA {

// A bit for each of a group's queries.
using QueryBits = std::uint32_t;
constexpr Index kGroupQueries = 32;
// Each buffer then takes 4 KiB in float32, so a small function stays in the level-1 cache.
constexpr Index kTileKeys = 32;

// Consecutive queries of one head.
struct QueryGroup {
  Index sequence, head;
  Range queries;

  QueryBits all() const { return ~QueryBits{0} >> (kGroupQueries - queries.size()); }
};

// The length of a key's row: a whole group, or fewer vectors if those hold all the queries.
template <class T>
Index lanes_for(const Attention& p) {
  return smaller(kGroupQueries, round_up(p.queries, kLanes<T>));
}

// At least one, in rising order.
struct TileKeys {
  const Index* at;
  Index count;

  bool is_consecutive() const { return at[count - 1] - at[0] == count - 1; }
};

// Where a probability is zero it is zero, whatever the function gave there.
template <class T>
struct TileGradient {
  const T *values, *probabilities;

  RECURRA_INLINE Vec<T> vector(Index at) const {
    return load(probabilities + at) == 0 ? Vec<T>{} : load(values + at);
  }
};

}  // namespace recurra::RECURRA_ISA
