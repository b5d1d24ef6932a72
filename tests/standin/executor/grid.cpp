// The library's entry: runs a launch's blocks, and their warps, in a seeded random order.
#include <algorithm>
#include <numeric>
#include <random>

#include "instructions.h"

namespace standin {
namespace {

// What a kernel finds where it has written nothing: NaN in shared memory, and a wild address.
constexpr char kUnwrittenByte = static_cast<char>(0xff);
constexpr u64 kUnwrittenRegister = 0xdeadbeefdeadbeef;
// If every block has polled so often while global memory stayed the same, none will go on.
constexpr int kMostPolls = 200;
// A cooperative block runs up to so many epochs in a row, so that some get far ahead.
constexpr int kLongestBurst = 64;

class Grid {
 public:
  explicit Grid(Launch& launch)
      : launch_(launch),
        size_(u64{launch.grid[0]} * launch.grid[1] * launch.grid[2]),
        random_(launch.seed) {
    const Instruction* first = launch.program.instructions;
    has_wgmma_ = std::any_of(first, first + launch.program.instruction_count,
                             [](const Instruction& each) { return each.op == Op::wgmma_; });
  }

  // A card may run an ordinary launch's blocks one at a time, so none may wait for another.
  void run() {
    std::vector<Block> blocks(launch_.cooperative ? size_ : 1);
    for (u64 first = 0; first < size_; first += blocks.size()) {
      for (u64 i = 0; i < blocks.size(); ++i) start(blocks[i], first + i);
      run_together(blocks);
    }
  }

 private:
  void start(Block& block, int id) {
    block.id = id;
    block.epoch = ++launch_.last_epoch;
    block.running = kAllLanes >> (32 - launch_.warps);
    block.arrived = block.polls = 0;
    block.shared.assign(launch_.shared_bytes, kUnwrittenByte);
    block.stores.assign(has_wgmma_ ? launch_.shared_bytes / 2 + 1 : 0, {});
    block.time = 1;
    block.known.assign(launch_.cooperative ? size_ : 0, 0);
    block.acquired = block.known;
    block.warps.resize(launch_.warps);
    for (u32 i = 0; i < launch_.warps; ++i) start(block.warps[i], i, id);
  }

  void start(Warp& warp, int warp_id, u32 block_id) {
    warp.registers.resize(launch_.program.register_count * kLanes, kUnwrittenRegister);
    warp.live = kAllLanes;
    warp.converged = true;
    warp.counters[0] = warp.committed_groups = warp.fence_time = 0;
    warp.copies.clear();
    u64* registers = warp.registers.data();
    std::iota(registers + kThreadId * kLanes, registers + (kThreadId + 1) * kLanes,
              warp_id * kLanes);
    std::iota(registers + kLaneId * kLanes, registers + (kLaneId + 1) * kLanes, 0);
    for (int axis = 0; axis < 3; block_id /= launch_.grid[axis++]) {
      std::fill_n(registers + (kBlockId + axis) * kLanes, kLanes, block_id % launch_.grid[axis]);
      std::fill_n(registers + (kGridSize + axis) * kLanes, kLanes, launch_.grid[axis]);
    }
  }

  void run_together(std::vector<Block>& blocks) {
    std::vector<Block*> left;
    for (Block& block : blocks) left.push_back(&block);
    const auto is_stuck = [&](const Block* block) {
      return block->polls > kMostPolls && block->changes_seen == launch_.changes;
    };
    while (!left.empty()) {
      const auto chosen = left.begin() + random_() % left.size();
      Block& block = **chosen;
      const int polls = block.polls;
      for (int turns = 1 + random_() % kLongestBurst; turns && block.running; --turns) {
        take_turn(block);
        if (block.polls > polls) break;
      }
      if (!block.running) {
        left.erase(chosen);
      } else if (std::all_of(left.begin(), left.end(), is_stuck)) {
        ++launch_.findings[{"deadlock", 0, 0}];
        throw Fault{};
      }
    }
  }

  // Each warp runs up to the next barrier, unless it spins on a flag.
  void take_turn(Block& block) {
    std::vector<int> order;
    for_lanes(block.running & ~block.arrived, [&](int warp) { order.push_back(warp); });
    std::shuffle(order.begin(), order.end(), random_);
    for (const int warp : order) {
      const Stop stop = run_warp(launch_, block, warp);
      if (stop == Stop::kFinished) block.running &= ~(1u << warp);
      if (stop == Stop::kAtBarrier) block.arrived |= 1u << warp;
    }
    if (!block.arrived || block.arrived != block.running) return;
    block.arrived = 0;
    block.epoch = ++launch_.last_epoch;
    std::ranges::transform(block.known, block.acquired, block.known.begin(), std::ranges::max);
    ++launch_.counters->barriers;
  }

  Launch& launch_;
  u64 size_;
  std::mt19937 random_;
  bool has_wgmma_;
};

}  // namespace
}  // namespace standin

#define STANDIN_NAME(name) #name " "

extern "C" const char* standin_ops() { return STANDIN_OPS(STANDIN_NAME); }
extern "C" const char* standin_types() { return STANDIN_TYPES(STANDIN_NAME); }
extern "C" const char* standin_modifiers() { return STANDIN_MODIFIERS(STANDIN_NAME); }

// Calls `report` for each finding. Gives whether the kernel ran to its end.
extern "C" bool standin_execute(const standin::Request* request,
                                void (*report)(const char* what, int line, int other_line,
                                               long count)) {
  standin::Launch launch(*request);
  bool finished = true;
  try {
    standin::Grid(launch).run();
  } catch (const standin::Fault&) {
    finished = false;
  }
  for (const auto& [finding, count] : launch.findings) {
    report(finding.what, finding.line, finding.other_line, count);
  }
  return finished;
}
