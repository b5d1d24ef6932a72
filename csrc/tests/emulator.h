// cuda/device.h on the host: a thread for each of CUDA's, so that sanitizers can watch the kernels.
//
// Shared memory is an allocation of exactly its size. It starts as NaN, and is freed when its block
// ends. The clusters of a grid, or its blocks if it has none, run one after another.
//
// EMULATED_LIMITS="threads blocks bytes" sets the card. EMULATED_FAULT="block" or "cluster" removes
// that barrier, for clusters from the second on; "launch" fails each launch.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <deque>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

#include "cuda/grid.h"

#define RECURRA_INLINE inline
#define RECURRA_KERNEL(threads) void
#define RECURRA_PARAMETER const
#define RECURRA_UNROLL
#define RECURRA_UNROLL_BY_4
#define RECURRA_NO_UNROLL
#define RECURRA_CLUSTERS

namespace recurra::gpu {

constexpr int kMemory = 1;

namespace emulator {

[[noreturn]] inline void fail(const char* why) {
  std::fprintf(stderr, "emulator: %s\n", why);
  std::_Exit(3);
}

// It only counts upward. With relaxed order, ThreadSanitizer sees no ordering of other memory.
template <bool Orders>
class Barrier {
 public:
  void arrive() {
    count_.fetch_add(1, Orders ? std::memory_order_release : std::memory_order_relaxed);
  }
  void wait(Index arrivals) const {
    const auto late = std::chrono::steady_clock::now() + std::chrono::seconds(120);
    while (count_.load(std::memory_order_relaxed) < arrivals) {
      std::this_thread::yield();
      if (std::chrono::steady_clock::now() > late) fail("not every thread reached a barrier");
    }
    if (Orders) count_.load(std::memory_order_acquire);
  }

 private:
  std::atomic<Index> count_{0};
};

// One for each round, so that a late waiter does not acquire what others did in the next.
struct Rounds {
  Barrier<true> halves[2];
  void arrive(Index round) { halves[round % 2].arrive(); }
  void wait(Index round, Index threads) const { halves[round % 2].wait((round / 2 + 1) * threads); }
};

struct Warp {
  Barrier<false> barrier;  // a shuffle orders no memory
  std::atomic<float> offered[2][kWarp];
};

struct Block {
  Block(int x, const Grid& grid)
      : x(x),
        shared(new char[grid.shared_bytes]),
        warps(grid.threads / kWarp),
        running(grid.threads) {
    std::memset(shared, 0xff, grid.shared_bytes);
  }

  const int x;
  char* const shared;
  std::vector<Warp> warps;
  Rounds barrier;
  std::atomic<int> running;
};

struct Cluster {
  const Grid& grid;
  int y, z;
  std::string fault;
  std::deque<Block> blocks{};
  Rounds barrier{};
};

struct Thread {
  Cluster* cluster;
  Block* block;
  int index;
  Index shuffles = 0, block_rounds = 0, arrivals = 0, waits = 0;
};

inline thread_local Thread self;

inline std::string setting(const char* name) {
  const char* value = std::getenv(name);
  return value ? value : "";
}

}  // namespace emulator

inline int thread_index() { return emulator::self.index; }
inline int block_x() { return emulator::self.block->x; }
inline int block_y() { return emulator::self.cluster->y; }
inline int block_z() { return emulator::self.cluster->z; }
inline char* shared_memory() { return emulator::self.block->shared; }

inline float shuffle_xor(float x, int mask) {
  emulator::Thread& self = emulator::self;
  emulator::Warp& warp = self.block->warps[self.index / kWarp];
  auto& offered = warp.offered[self.shuffles % 2];
  offered[self.index % kWarp].store(x, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // ThreadSanitizer ignores fences
  warp.barrier.arrive();
  warp.barrier.wait(++self.shuffles * kWarp);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return offered[(self.index ^ mask) % kWarp].load(std::memory_order_relaxed);
}

inline void block_barrier() {
  emulator::Thread& self = emulator::self;
  if (self.cluster->fault == "block") return;
  self.block->barrier.arrive(self.block_rounds);
  self.block->barrier.wait(self.block_rounds++, self.cluster->grid.threads);
}

inline void cluster_arrive() {
  emulator::Thread& self = emulator::self;
  if (self.arrivals != self.waits) emulator::fail("a thread arrived twice without waiting");
  self.cluster->barrier.arrive(self.arrivals++);
}

inline void cluster_wait() {
  emulator::Thread& self = emulator::self;
  const Grid& grid = self.cluster->grid;
  const Index round = self.waits++;
  if (self.arrivals != self.waits) emulator::fail("a thread waited without arriving");
  if (round == 0 || self.cluster->fault != "cluster")
    self.cluster->barrier.wait(round, grid.x * grid.threads);
}

inline float* in_block(float* own, int block) {
  char* other = emulator::self.cluster->blocks.at(block).shared;
  return reinterpret_cast<float*>(other + (reinterpret_cast<char*>(own) - shared_memory()));
}

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float reciprocal(float x) { return 1 / x; }
inline float from_bits(std::uint32_t bits) { return same_bits<float>(bits); }
inline std::uint32_t to_bits(float x) { return same_bits<std::uint32_t>(x); }
inline float from_half(std::uint16_t bits) { return same_bits<_Float16>(bits); }
inline std::uint16_t to_half(float x) { return same_bits<std::uint16_t>(static_cast<_Float16>(x)); }

inline Limits limits_of(int) {
  Limits limits{kMostThreads, kMostBlocks, 227 << 10};  // an H100's
  std::sscanf(emulator::setting("EMULATED_LIMITS").c_str(), "%d %d %d", &limits.threads,
              &limits.blocks, &limits.shared_bytes);
  return limits;
}

template <class Argument>
bool can_run(void (*)(Argument), const Grid& grid, int device) {
  const Limits limits = limits_of(device);
  const bool threads =
      grid.threads > 0 && grid.threads % kWarp == 0 && grid.threads <= kMostThreads;
  const bool blocks = grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.y <= 65535 && grid.z <= 65535;
  return threads && blocks &&
         grid.shared_bytes <= (grid.clustered ? limits.shared_bytes : 48 << 10) &&
         (!grid.clustered || grid.x <= limits.blocks);
}

template <class Argument>
void run_grid(void (*kernel)(Argument), const Grid& grid, Queue queue, const Argument& argument) {
  using namespace emulator;
  const std::string fault = setting("EMULATED_FAULT");
  if (fault == "launch" || !can_run(kernel, grid, queue.device)) {
    throw std::runtime_error("CUDA error: invalid configuration argument");
  }
  const int together = grid.clustered ? grid.x : 1;
  for (Index i = 0; i < Index{grid.x} * grid.y * grid.z; i += together) {
    Cluster cluster{grid, int(i / grid.x % grid.y), int(i / grid.x / grid.y), fault};
    for (int x = 0; x < together; ++x) cluster.blocks.emplace_back(i % grid.x + x, grid);
    std::vector<std::thread> threads;
    for (Block& block : cluster.blocks) {
      for (int index = 0; index < grid.threads; ++index) {
        threads.emplace_back([&, own = &block, index] {
          self = {&cluster, own, index};
          kernel(argument);
          if (self.arrivals != self.waits) fail("a thread ended between arriving and waiting");
          if (own->running.fetch_sub(1, std::memory_order_acq_rel) == 1) delete[] own->shared;
        });
      }
    }
    for (std::thread& thread : threads) thread.join();
  }
}

}  // namespace recurra::gpu
