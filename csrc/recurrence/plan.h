// How a layer's work is divided among threads and cut to fit the caches.
#pragma once

#include "recurrence/problem.h"

namespace recurra {

// Slices of units begin at multiples of this: a cache line of floats, and a whole vector.
constexpr Index kUnitGrain = 16;

// There is a team for each direction and group of sequences; teams share nothing. Within a team,
// each slice owns a range of units, and the slices meet after each step.
struct Plan {
  Index threads = 1;
  Index groups = 1;
  Index slices = 1;
  Index chunk_tokens = 1;  // the products outside the recurrence take this many tokens at a time
  bool pack = false;       // whether to repack the weights, or to read them in place
};

enum class Pass { kForward, kBackward };

Plan make_plan(const Layer& layer, Pass pass, Index threads);

// Consecutive steps whose tokens fit the buffers together.
struct Chunk {
  Range steps;
  Index tokens = 0;
};

// The sequences of one team, and the order in which it takes the steps.
class Walk {
 public:
  Walk() = default;

  // Ragged batches are ranked by length, so they are dealt out in turn to keep the groups even.
  Walk(const Timeline& time, Index group, Index groups, bool descending)
      : time_(time), descending_(descending) {
    const Range range = share(time.batch, group, groups);
    first_ = time.offsets ? group : range.begin;
    stride_ = time.offsets ? groups : 1;
    rows_ = time.offsets ? ceil_div(time.batch - group, groups) : range.size();
  }

  Index rows() const { return rows_; }
  Index rank(Index row) const { return first_ + row * stride_; }
  Index sequence(Index row) const { return time_.sequence(rank(row)); }
  Index time(Index step) const { return descending_ ? time_.steps - 1 - step : step; }
  Index position(Index step) const { return time_.position(time(step)); }
  Index token(Index step, Index row) const { return time_.first_token(time(step)) + rank(row); }
  Index place(Index step, Index row) const { return time_.place(time(step), rank(row)); }

  // Rows [0, active) run at this step. None does past the end.
  Index active(Index step) const {
    if (step >= time_.steps) return 0;
    if (!time_.offsets) return rows_;
    return ceil_div(larger(time_.active(time(step)) - first_, 0), stride_);
  }

  // Whether the state is zeroed before a step of `direction`. In reverse a boundary is met a step
  // earlier, and none lies beyond a sequence's end.
  bool is_reset(const View& reset, Index direction, Index step, Index row) const {
    const Index t = time(step) + direction;
    return reset && t < time_.steps && rank(row) < time_.active(t) &&
           *reset.row(t, sequence(row)).data;
  }

  // How many tokens on lies the row that comes about `distance` rows later: for prefetching only.
  Index tokens_to(Index step, Index row, Index rows, Index distance) const {
    if (row + distance < rows) return distance * stride_;
    const Index next = smaller(step + 1, time_.steps - 1);
    return token(next, smaller(row + distance - rows, rows - 1)) - token(step, row);
  }

  // The chunk after `previous`; it has no tokens when the walk is over. Steps at which the team
  // has no sequence come only at either end.
  Chunk next(const Chunk& previous, Index capacity) const {
    Index begin = previous.steps.end;
    while (begin < time_.steps && active(begin) == 0) ++begin;
    Chunk chunk{{begin, begin}, 0};
    for (Index rows; (rows = active(chunk.steps.end)) && chunk.tokens + rows <= capacity;) {
      chunk.tokens += rows;
      ++chunk.steps.end;
    }
    return chunk;
  }

  // Calls f(index in the chunk, step, row) for the chunk's tokens that lie in `wanted`.
  template <class F>
  void for_tokens(const Chunk& chunk, Range wanted, F&& f) const {
    Index first = 0;
    for (Index step = chunk.steps.begin; step < chunk.steps.end && first < wanted.end; ++step) {
      const Index rows = active(step), end = smaller(rows, wanted.end - first);
      for (Index row = larger(wanted.begin - first, 0); row < end; ++row) f(first + row, step, row);
      first += rows;
    }
  }

 private:
  Timeline time_;
  bool descending_ = false;
  Index first_ = 0, stride_ = 1, rows_ = 0;
};

}  // namespace recurra
