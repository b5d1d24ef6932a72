// The shape of a launch, and how a cluster divides a layer.
#pragma once

#include "cuda/job.h"

namespace recurra::gpu {

constexpr int kWarp = 32;
// Such a block's threads have 128 registers each. No larger cluster is portable.
constexpr int kMostThreads = 512, kMostBlocks = 8;
// Of a grid's second axis.
constexpr int kMostGridRows = 65535;
// A kernel must ask for more shared memory than this.
constexpr int kPlainSharedBytes = 48 << 10;

struct Limits {
  int threads, blocks, shared_bytes;  // `blocks` is of a cluster; 0 if there are none
  int processors;
};

// Which blocks are certain to run at the same time.
enum class Together { kNone, kCluster, kGrid };

struct Grid {
  int x, y, z, threads;
  Index shared_bytes;
  Together together = Together::kNone;  // a cluster is the whole x axis
};

// A chunk is 16 bytes of one gate's weights. Four of each gate fill half of a thread's registers.
constexpr int kChunkBytes = 16, kHeldChunks = 4;

template <class T>
struct alignas(kChunkBytes) Four {
  T at[4];
};
using Words = Four<std::uint32_t>;

// A block owns `units` units. Each has `lanes` neighbouring threads, which divide the depth of its
// products into `chunks` apiece. Those beyond kHeldChunks lie in shared memory.
struct Division {
  int blocks = 0, units = 0, lanes = 0, chunks = 0, threads = 0;
  int depth = 0;           // the width, rounded up to whole chunks for all lanes
  int exchange_bytes = 0;  // of both halves; the weights follow them
  Index shared_bytes = 0;
};

// It has no blocks if the layer does not fit.
inline Division divide(const Job& job, bool backward, Limits limits) {
  // Fewer units than this would save less than another block costs at the barrier.
  constexpr int kLeastUnits = 16;
  const int gates = shape_of(job.cell).gates, span = kChunkBytes / size_of(job.dtype);
  if (limits.blocks == 0 || job.hidden > limits.blocks * limits.threads) return {};
  Division d;
  d.blocks = smaller(limits.blocks, ceil_div(job.hidden, kLeastUnits));
  d.units = ceil_div(job.hidden, d.blocks);
  // Each doubling adds a round of shuffles, so it stops once the weights are all in registers.
  for (d.lanes = 1; d.lanes < kWarp && 2 * d.lanes * d.units <= limits.threads; d.lanes *= 2) {
    if (d.lanes * span * kHeldChunks >= job.hidden) break;
  }
  d.chunks = ceil_div(job.hidden, d.lanes * span);
  d.threads = round_up(d.units * d.lanes, kWarp);
  d.depth = d.chunks * d.lanes * span;
  d.exchange_bytes = 2 * (backward ? gates : 1) * d.depth * sizeof(float);
  d.shared_bytes =
      d.exchange_bytes + larger(d.chunks - kHeldChunks, 0) * gates * d.threads * kChunkBytes;
  return d.shared_bytes <= limits.shared_bytes ? d : Division{};
}

}  // namespace recurra::gpu
