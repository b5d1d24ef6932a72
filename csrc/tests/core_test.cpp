#include <algorithm>
#include <stdexcept>
#include <vector>

#include "core/scratch.h"
#include "core/threads.h"
#include "tests/harness.h"

namespace recurra::tests {

// In each phase, every slice must find that all the slices of its team have finished the last one.
void test_teams() {
  constexpr Index kTeams = 2, kSlices = 3, kPhases = 300;
  for (Schedule schedule :
       {Schedule::kConcurrent, Schedule::kOneCall, Schedule::kBackwards, Schedule::kStaggered}) {
    for (Index threads : {1, 2, 4, 6}) {
      use_pool(schedule, threads);
      std::vector<SliceProgress> progress(kTeams * kSlices);
      std::vector<Index> values((kPhases + 1) * kTeams * kSlices, 0);
      run_teams(kTeams, kSlices, threads, progress.data(), [&](Index team, Member& member) {
        for (Index phase = 0; phase < kPhases; ++phase) {
          Index* last = &values[(phase * kTeams + team) * kSlices];
          member.phase([&](Index slice) {
            last[kTeams * kSlices + slice] += *std::min_element(last, last + kSlices) + 1;
          });
        }
      });
      const auto finished = [](Index value) { return value == kPhases; };
      expect(std::all_of(values.end() - kTeams * kSlices, values.end(), finished),
             "each slice runs each phase once, in order");
    }
  }
}

void test_scratch() {
  Scratch scratch;
  for (Index count : {0, 1, 17, 100000}) {
    const auto address = reinterpret_cast<std::uintptr_t>(scratch.take<float>(count));
    expect(address && address % 64 == 0, "scratch is aligned");
  }
  for (Index count : {Index{-1}, Index{1} << 58, Index{1} << 62}) {
    bool refused = false;
    try {
      scratch.take<double>(count);
    } catch (const std::runtime_error&) {
      refused = true;
    }
    expect(refused, "an impossible allocation throws");
  }
}

}  // namespace recurra::tests
