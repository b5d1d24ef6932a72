// What the mix's two passes share. A task is a range of the numbers, and does everything for them
// while they are in the cache; only a norm over the batch has to read the layers twice.
//
// Sums over the numbers are doubles, one set for each task, and are added in order.
#pragma once

#include <algorithm>

#include "core/threads.h"
#include "mix/reader.h"

namespace recurra::RECURRA_ISA {

class MixTasks {
 public:
  explicit MixTasks(const Mix& p)
      : p_(p), blocks_(p.norm == Norm::kToken ? 1 : ceil_div(p.width, kPieceWidth)) {
    const double numbers = double(p.tokens()) * p.width * (p.sources + p.outputs);
    const Index worth = std::clamp(numbers / kNumbersPerThread, 1.0, 1e6);
    workers = worth == 1 ? 1 : smaller(worth, thread_count());
    count = smaller(workers == 1 ? 1 : kTasksPerThread * workers, p.tokens() * blocks_);
    workers = smaller(workers, count);
  }

  // Calls f(worker, task, token, columns). With a norm for each token, the columns are all.
  template <class F>
  void run(F&& f) const {
    take_tasks(count, workers, [&](Index worker, Index task) {
      const Range units = share(p_.tokens() * blocks_, task, count);
      for (Index token = units.begin / blocks_; token * blocks_ < units.end; ++token) {
        const Index first = larger(units.begin - token * blocks_, 0),
                    last = units.end - token * blocks_;
        f(worker, task, token,
          Range{first * kPieceWidth, last < blocks_ ? last * kPieceWidth : p_.width});
      }
    });
  }

  Index workers, count;

 private:
  // About ten microseconds.
  static constexpr double kNumbersPerThread = 64 << 10;
  // So that a thread that loses its core holds up little.
  static constexpr Index kTasksPerThread = 8;

  const Mix& p_;
  Index blocks_;
};

// Rows for the sums of some results, and where those sums should end.
template <class T>
class Sums {
 public:
  Sums(Scratch& scratch, const Mix& p, Index count)
      : rows(scratch.take<T*>(count)), ends(scratch.take<T*>(count)) {
    const Rows<T> all = take_rows<T>(scratch, count, smaller(p.width, kPieceWidth));
    for (Index j = 0; j < count; ++j) rows[j] = all[j];
  }

  // A result of the compute dtype is written as it is computed, unless there is `more` to do.
  void aim(Index j, const Row& result, bool more) const {
    ends[j] =
        size_of(result.dtype) == sizeof(T) && !more ? reinterpret_cast<T*>(result.data) : rows[j];
  }

  void finish(Index j, const Row& result, Index count) const {
    if (ends[j] == rows[j]) store_row(result, rows[j], count);
  }

  T **rows, **ends;
};

}  // namespace recurra::RECURRA_ISA
