// cuda/device.h on the host: a thread for each of CUDA's, so that sanitizers can watch the kernels.
//
// Shared memory is an allocation of exactly its size. It starts as NaN, and is freed when its block
// ends. Only the blocks that are certain to run together do so.
//
// EMULATED_LIMITS="threads blocks bytes processors" sets the card. EMULATED_FAULT="block" or
// "cluster" removes that barrier, for clusters from the second on; "mailbox" lets a mailbox order
// no memory; "launch" fails each launch.
#pragma once

#include <atomic>
#include <chrono>
#include <cmath>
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

template <class Condition>
void spin_until(const Condition& condition) {
  const auto late = std::chrono::steady_clock::now() + std::chrono::seconds(120);
  while (!condition()) {
    std::this_thread::yield();
    if (std::chrono::steady_clock::now() > late) fail("a thread waits for ever");
  }
}

// It only counts upward. With relaxed order, ThreadSanitizer sees no ordering of other memory.
template <bool Orders>
class Barrier {
 public:
  void arrive() {
    count_.fetch_add(1, Orders ? std::memory_order_release : std::memory_order_relaxed);
  }
  void wait(Index arrivals) const {
    spin_until([&] { return count_.load(std::memory_order_relaxed) >= arrivals; });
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
  std::atomic<std::uint32_t> offered[2][kWarp][6];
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

// The whole warp calls it. Gives a function from a lane and an index to that lane's word.
inline auto offer(std::initializer_list<std::uint32_t> words) {
  Warp& warp = self.block->warps[self.index / kWarp];
  const auto offered = warp.offered[self.shuffles % 2];
  auto* own = offered[self.index % kWarp];
  for (const std::uint32_t word : words) (own++)->store(word, std::memory_order_relaxed);
  std::atomic_thread_fence(std::memory_order_seq_cst);  // ThreadSanitizer ignores fences
  warp.barrier.arrive();
  warp.barrier.wait(++self.shuffles * kWarp);
  std::atomic_thread_fence(std::memory_order_seq_cst);
  return [offered](int lane, int i) { return offered[lane][i].load(std::memory_order_relaxed); };
}

}  // namespace emulator

inline int thread_index() { return emulator::self.index; }
inline int block_x() { return emulator::self.block->x; }
inline int block_y() { return emulator::self.cluster->y; }
inline int block_z() { return emulator::self.cluster->z; }
inline char* shared_memory() { return emulator::self.block->shared; }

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

template <class T>
T* in_block(T* own, int block) {
  char* other = emulator::self.cluster->blocks.at(block).shared;
  return reinterpret_cast<T*>(other + (reinterpret_cast<char*>(own) - shared_memory()));
}

template <class To, class From>
To same_bits(From from) {
  To to;
  std::memcpy(&to, &from, sizeof to);
  return to;
}

inline float reciprocal(float x) { return 1 / x; }
inline float power_of_two(float x) { return std::exp2(x); }
inline float from_bits(std::uint32_t bits) { return same_bits<float>(bits); }
inline std::uint32_t to_bits(float x) { return same_bits<std::uint32_t>(x); }
inline float from_half(std::uint16_t bits) { return same_bits<_Float16>(bits); }
inline std::uint16_t to_half(float x) { return same_bits<std::uint16_t>(static_cast<_Float16>(x)); }

inline std::uint16_t to_bfloat(float x) {
  return x != x ? 0x7fff : (to_bits(x) + 0x7fff + (to_bits(x) >> 16 & 1)) >> 16;
}
inline std::uint32_t to_tf32(float x) { return (x != x ? ~0u : to_bits(x) + 0x1000) & ~0x1fffu; }

inline std::uint32_t shuffle(std::uint32_t x, int lane) { return emulator::offer({x})(lane, 0); }
inline float shuffle_xor(float x, int mask) {
  return from_bits(shuffle(to_bits(x), (thread_index() ^ mask) % kWarp));
}

// By the PTX manual's figures: lane 4g + t has, in turn, the words t and t + 4 of a's rows g and
// g + 8, those of b's column g, and the columns 2t and 2t + 1 of the same rows of the sums.
inline void add_product(Dtype dtype, const Words& a, std::uint32_t b0, std::uint32_t b1,
                        Four<float>& sums) {
  const auto word = emulator::offer({a.at[0], a.at[1], a.at[2], a.at[3], b0, b1});
  const auto number = [&](std::uint32_t bits, int place) {
    if (dtype == Dtype::kFloat32) return place ? 0 : from_bits(bits & ~0x1fffu);
    bits >>= 16 * place;
    return dtype == Dtype::kFloat16 ? from_half(bits) : from_bits(bits << 16);
  };
  const int g = thread_index() % kWarp / 4, t = thread_index() % 4;
  for (int i = 0; i < 4; ++i) {
    for (int k = 0; k < 8; ++k) {
      const std::uint32_t left = word(4 * g + k % 4, i / 2 + k / 4 * 2);
      const std::uint32_t right = word(4 * (2 * t + i % 2) + k % 4, 4 + k / 4);
      sums.at[i] += number(left, 0) * number(right, 0) + number(left, 1) * number(right, 1);
    }
  }
}

inline void keep_in_registers(std::uintptr_t&) {}
template <class T>
T* in_global_memory(std::uintptr_t address) {
  return reinterpret_cast<T*>(address);
}

inline void publish(std::uint32_t* to, std::uint32_t x) {
  __atomic_store_n(to, x, __ATOMIC_RELAXED);
}
inline void publish(std::uint32_t* to, const Words& x) {
  for (int i = 0; i < 4; ++i) publish(to + i, x.at[i]);
}
inline Words peek(const std::uint32_t* from) {
  std::this_thread::yield();
  Words x;
  for (int i = 0; i < 4; ++i) x.at[i] = __atomic_load_n(from + i, __ATOMIC_RELAXED);
  return x;
}

// The bytes that are missing times 4, whether they are still to be announced times 2, and the
// parity of the phase.
using Mailbox = std::atomic<std::int64_t>;

inline void change_mailbox(Mailbox* mailbox, std::int64_t by) {
  const bool orders = emulator::self.cluster->fault != "mailbox";
  std::int64_t old = mailbox->load(std::memory_order_relaxed), changed;
  do {
    if (by % 4 && !(old & 2)) emulator::fail("a phase was announced twice");
    changed = old + by;
    if (changed >> 1 == 0) changed = 2 + !changed;
  } while (!mailbox->compare_exchange_weak(
      old, changed, orders ? std::memory_order_release : std::memory_order_relaxed,
      std::memory_order_relaxed));
}

inline void open_mailbox(Mailbox* own) { new (own) Mailbox(2); }
inline void expect_bytes(Mailbox* own, int bytes) { change_mailbox(own, 4 * bytes - 2); }
inline void await_phase(Mailbox* own, int parity) {
  emulator::spin_until([&] { return (own->load(std::memory_order_acquire) & 1) != parity; });
}
inline void send(const Words& x, void* own, Mailbox* mailbox, int block) {
  if (emulator::self.cluster->grid.x == 1) emulator::fail("st.async needs a second block");
  *in_block(static_cast<Words*>(own), block) = x;
  change_mailbox(in_block(mailbox, block), -4 * kChunkBytes);
}

inline Limits limits_of(int) {
  Limits limits{kMostThreads, kMostBlocks, 227 << 10, 132};  // an H100's
  std::sscanf(emulator::setting("EMULATED_LIMITS").c_str(), "%d %d %d %d", &limits.threads,
              &limits.blocks, &limits.shared_bytes, &limits.processors);
  return limits;
}

template <class Argument>
bool can_run(void (*)(Argument), const Grid& grid, int device) {
  const Limits limits = limits_of(device);
  const bool threads =
      grid.threads > 0 && grid.threads % kWarp == 0 && grid.threads <= kMostThreads;
  const bool blocks = grid.x > 0 && grid.y > 0 && grid.z > 0 && grid.y <= 65535 && grid.z <= 65535;
  if (!threads || !blocks) return false;
  if (grid.together == Together::kCluster) {  // twice the portable size, if it asks for that
    return grid.shared_bytes <= limits.shared_bytes && grid.x <= 2 * limits.blocks;
  }
  return grid.shared_bytes <= kPlainSharedBytes &&
         (grid.together == Together::kNone || grid.x * grid.y * grid.z <= limits.processors);
}

inline void fill_with_zeros(void* memory, Index bytes, Queue) { std::memset(memory, 0, bytes); }

template <class Argument>
void run_grid(void (*kernel)(Argument), const Grid& grid, Queue queue, const Argument& argument) {
  using namespace emulator;
  const std::string fault = setting("EMULATED_FAULT");
  if (fault == "launch" || !can_run(kernel, grid, queue.device)) {
    throw std::runtime_error("CUDA error: invalid configuration argument");
  }
  // A cooperative launch's groups do not wait for each other.
  const int together = grid.together == Together::kNone ? 1 : grid.x;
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
