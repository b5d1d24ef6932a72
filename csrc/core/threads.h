// Running on the host framework's threads.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/view.h"

namespace recurra {

// The signatures of torch_parallel_for and torch_get_num_threads.
struct ThreadPool {
  using Body = void (*)(std::int64_t begin, std::int64_t end, void* context);
  std::int32_t (*parallel_for)(std::int64_t begin, std::int64_t end, std::int64_t grain, Body,
                               void* context) = nullptr;
  std::int32_t (*num_threads)(std::uint32_t*) = nullptr;
};

void set_thread_pool(ThreadPool pool);
Index thread_count();
void run_on_pool(Index count, ThreadPool::Body body, void* context);

// Calls body(range) on ranges that cover [0, count), in any order and not necessarily at the same
// time. Results too small to be normal numbers are flushed to zero meanwhile. It must not throw.
template <class F>
void parallel(Index count, F body) {
  const auto call = [](std::int64_t begin, std::int64_t end, void* context) {
    (*static_cast<F*>(context))(Range{begin, end});
  };
  run_on_pool(count, call, &body);
}

// Calls body(worker, task) for each task, in the order in which workers become free. No two calls
// for one worker overlap.
template <class F>
void take_tasks(Index tasks, Index workers, F body) {
  std::atomic<Index> next{0};
  parallel(workers, [&](Range own) {
    for (Index task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) {
      body(own.begin, task);
    }
  });
}

// The progress of one slice of a team's work. Each counter has its own pair of cache lines,
// because the prefetcher fetches lines in pairs.
struct SliceProgress {
  alignas(64) std::atomic<Index> claimed{0};
  char gap[120];
  std::atomic<Index> finished{0};
  char end_gap[120];
};

// One thread's part in a team that goes through phases together.
//
// Every member makes the same calls to phase(). A phase runs work(slice) once for each slice and
// ends when all are finished. A member runs its own slices, then waits; a slice that nobody has
// started by then, it runs itself. So the team finishes even if its members run one after another
// or lose their cores. Work must keep its state by slice, never by thread.
class Member {
 public:
  Member(SliceProgress* progress, Index slices, Range own)
      : progress_(progress), slices_(slices), own_(own) {}

  template <class F>
  void phase(F&& body) {
    // Inlined, it would be compiled three times.
    const auto work = [&](Index slice) __attribute__((noinline)) { body(slice); };
    if (slices_ == 1) return work(Index{0});
    ++phase_;
    const auto run = [&](Index slice) {
      work(slice);
      progress_[slice].finished.store(phase_, std::memory_order_release);
    };
    for (Index slice = own_.begin; slice < own_.end; ++slice) {
      if (claim(slice)) run(slice);
    }
    for (Index slice = 0; slice < slices_; ++slice) {
      if (!finished(slice) && wait_or_claim(slice)) run(slice);
    }
  }

 private:
  bool finished(Index slice) const {
    return progress_[slice].finished.load(std::memory_order_acquire) >= phase_;
  }

  bool claim(Index slice) {
    Index previous = phase_ - 1;
    return progress_[slice].claimed.compare_exchange_strong(previous, phase_,
                                                            std::memory_order_relaxed);
  }

  // Returns false once the slice is finished, or true if it is now this member's to run.
  bool wait_or_claim(Index slice);

  SliceProgress* progress_;
  Index slices_;
  Range own_;
  Index phase_ = 0;
};

// Calls body(team, member) for the members of `teams` independent teams of `slices` slices each.
// `progress` holds teams * slices fresh entries.
template <class F>
void run_teams(Index teams, Index slices, Index threads, SliceProgress* progress, F body) {
  const auto run_slots = [&](Range slots) {
    for (Index team = slots.begin / slices; team * slices < slots.end; ++team) {
      const Index first = team * slices;
      const Range own{larger(slots.begin - first, 0), smaller(slots.end - first, slices)};
      Member member(progress + first, slices, own);
      body(team, member);
    }
  };
  parallel(threads, [&](Range workers) {
    run_slots({share(teams * slices, workers.begin, threads).begin,
               share(teams * slices, workers.end - 1, threads).end});
  });
}

}  // namespace recurra
