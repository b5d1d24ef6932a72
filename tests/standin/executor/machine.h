// The state of one launch. Nothing is global, so several threads may launch at once.
//
// The warps of a block run one after another, each up to the next block barrier. The time between
// two barriers is an epoch, whose number no other block has. Races are found from a record of who
// last touched each location, and when, so they show whichever order the warps happen to run in.
#pragma once

#include <array>
#include <bit>
#include <deque>
#include <map>
#include <memory>
#include <unordered_map>
#include <vector>

#include "program.h"

namespace standin {

constexpr int kLanes = 32;
constexpr u32 kAllLanes = ~u32{0};

template <class Function>
void for_lanes(u32 lanes, Function function) {
  for (; lanes; lanes &= lanes - 1) function(std::countr_zero(lanes));
}

struct Span {
  u64 begin, end;
};

// executor.py has the same fields.
struct Counters {
  u64 instructions, barriers, shared_passes, conflicts, mma, sectors, lines;
};

struct Request {
  Program program;
  u32 grid[3], warps, shared_bytes, cooperative, seed, span_count;
  const Span* spans;  // all the global memory that the kernel may touch
  const u64* parameters;
  Counters* counters;
  u64* passes;  // through shared memory, of each instruction; null if traffic is not counted
};

// Is thrown at a fault after which the kernel cannot go on.
struct Fault {};

struct Access {
  u32 epoch = 0, warps = 0;
  int block = -1, line = 0;
};

// The last accesses to a location.
struct History {
  Access write, read;
};

// For each block, the epoch before which all its accesses are known to be done.
using Clock = std::vector<u32>;

struct AsyncCopy {
  u32 address, size, group;
  char data[16];
};

struct Warp {
  std::vector<u64> registers;  // each once for every lane
  u32 live;
  bool converged;  // then only the first lane's program counter is kept
  std::array<int, kLanes> counters;
  std::deque<AsyncCopy> copies;
  u32 committed_groups;
  u32 fence_time;  // of its last fence.proxy.async
};

// An ordinary store to shared memory, which wgmma may read only after a fence.
struct Store {
  u32 time : 27, warp : 5;
};

struct Block {
  int id;
  u32 epoch;
  std::vector<Warp> warps;
  u32 running, arrived;  // sets of warps: not finished, and at the barrier
  std::vector<char> shared;
  std::vector<Store> stores;  // for each pair of bytes; empty if the kernel has no wgmma
  u32 time;                   // counts fences
  Clock known, acquired;      // one thread acquires, and the next barrier tells the others
  int polls;                  // of a flag, since global memory last changed
  u64 changes_seen;
};

struct Finding {
  const char* what;
  int line, other_line;
  auto operator<=>(const Finding&) const = default;
};

struct Launch : Request {
  static constexpr int kPageBytes = 512;
  using Page = std::array<History, kPageBytes / 2>;

  explicit Launch(const Request& request) : Request(request), shared_history(shared_bytes) {}

  std::map<Finding, long> findings;
  u32 last_epoch = 0;
  u64 changes = 0;  // to global memory
  // One serves all blocks, because an access matters only within its own epoch.
  std::vector<History> shared_history;
  std::unordered_map<u64, std::unique_ptr<Page>> global_history;
  u64 cached_page_number = 0;
  Page* cached_page = nullptr;
  Span cached_span{};
  std::map<u64, Clock> released;  // at each flag's address
};

// One instruction, for some lanes of one warp.
struct Step {
  Launch& launch;
  Block& block;
  int warp_id;
  Warp& warp;
  const Instruction& instruction;
  u32 lanes;

  // An operand's value in each lane.
  u64* operator[](int position) const {
    const int operand = launch.program.operands[instruction.first_operand + position];
    if (operand >= 0) return &warp.registers[operand * kLanes];
    return const_cast<u64*>(&launch.program.constants[~operand * kLanes]);
  }

  int operands() const { return instruction.operand_count; }
  bool has(Modifier modifier) const { return instruction.has(modifier); }

  // Sets the first operand to value(lane), which reads no other lane of it.
  template <class Function>
  void assign(Function value) const {
    u64* result = (*this)[0];
    if (lanes != kAllLanes) return for_lanes(lanes, [&](int lane) { result[lane] = value(lane); });
#pragma GCC ivdep
    for (int lane = 0; lane < kLanes; ++lane) result[lane] = value(lane);
  }

  void report(const char* what, int other_line = 0) const {
    ++launch.findings[{what, instruction.line, other_line}];
  }

  [[noreturn]] void fail(const char* what) const {
    report(what);
    throw Fault{};
  }
};

}  // namespace standin
