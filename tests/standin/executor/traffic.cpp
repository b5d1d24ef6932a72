// Counts what accesses would cost a card: passes through shared memory, and sectors of global.
#include <algorithm>

#include "memory.h"

namespace standin {
namespace {

constexpr int kBanks = 32, kWordBytes = 4, kSectorBytes = 32, kLineBytes = 128;

// The different values of address / unit among some lanes.
std::vector<u64> distinct(const u64* addresses, u64 offset, u64 mask, u32 lanes, int unit) {
  std::vector<u64> found;
  for_lanes(lanes, [&](int lane) { found.push_back(((addresses[lane] + offset) & mask) / unit); });
  std::sort(found.begin(), found.end());
  found.erase(std::unique(found.begin(), found.end()), found.end());
  return found;
}

}  // namespace

// A pass serves 128 bytes' worth of lanes, and one word from each bank.
void count_shared(const Step& step, const u64* addresses, u32 lanes, int size) {
  Launch& launch = step.launch;
  if (!launch.passes) return;
  const int together = kBanks * kWordBytes / std::max(size, kWordBytes);
  for (int first = 0; first < kLanes; first += together) {
    const u32 group = lanes & (kAllLanes >> (kLanes - together) << first);
    int words[kBanks] = {};
    for (u64 word : distinct(addresses, step.instruction.offset, ~u32{0}, group, kWordBytes)) {
      ++words[word % kBanks];
    }
    const int passes = *std::max_element(words, words + kBanks);
    launch.counters->shared_passes += passes;
    launch.counters->conflicts += std::max(passes - 1, 0);
    launch.passes[&step.instruction - launch.program.instructions] += passes;
  }
}

void count_global(const Step& step, const u64* addresses, i64 offset) {
  if (!step.launch.passes) return;
  Counters& counters = *step.launch.counters;
  counters.sectors += distinct(addresses, offset, ~u64{0}, step.lanes, kSectorBytes).size();
  counters.lines += distinct(addresses, offset, ~u64{0}, step.lanes, kLineBytes).size();
}

}  // namespace standin
