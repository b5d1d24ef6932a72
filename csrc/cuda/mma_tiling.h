// How the tensor-core kernels divide a layer.
#pragma once

#include "cuda/grid.h"

namespace recurra::gpu::mma {

constexpr int kWarps = 8, kThreads = kWarps * kWarp;
// One instruction gives a tile of sums: 16 units of 8 sequences.
constexpr int kTileUnits = 16, kRows = 8, kTileWords = kTileUnits * kRows;
// A slab is a tile's weights for 64 bytes of depth. It takes 8 registers of each thread of a warp,
// so the most slabs fill half of a thread's registers.
constexpr int kSlabBytes = 64, kMostSlabs = 16;
// The loads of this many overlap: of their weights, and in a step those of the operand.
constexpr int kSlabsAtOnce = 4;
// A block's units. The most slabs then allow 16 blocks in a cluster, and 64 without one.
constexpr int kClusterUnits = 32, kGridUnits = 16;

// Of an operand's row in shared memory. Neighbouring rows begin 16 banks apart.
constexpr int row_bytes(int slabs) { return (slabs | 1) * kSlabBytes; }

struct Tiling {
  int blocks = 0;  // in a group, which takes kRows sequences through time in one direction
  int groups = 0;  // of each direction
  int slabs = 0;   // of each warp in the forward pass
  int tiles = 0;   // of each warp in the backward pass
  int shared_bytes = 0;
  Index exchange_words = 0;  // in global memory; they must start as zeros
};

// Shared memory, in the order in which the exchanges lay it out.
constexpr int kMailboxBytes = 16;
constexpr int kSumsBytes = kWarps * kTileWords * sizeof(float);
constexpr int gradient_slabs(int gates, int units, int size) {
  return ceil_div(gates * units * size, kSlabBytes);
}

// It has no blocks if the layer does not fit.
inline Tiling tile(const Job& job, bool backward, bool clustered, Limits limits) {
  const int units = clustered ? kClusterUnits : kGridUnits, size = size_of(job.dtype);
  const int splits = kClusterUnits / units;  // warps that share the depth of a forward product
  Tiling t;
  // `st.async` is undefined in a cluster of one block.
  t.blocks = larger(ceil_div(job.hidden, units), clustered ? 2 : 1);
  t.slabs = round_up(ceil_div(Index{t.blocks} * units * size, splits * kSlabBytes), kSlabsAtOnce);
  t.tiles = ceil_div(ceil_div(Index{t.blocks} * units, kTileUnits), kWarps);
  t.groups = smaller(ceil_div(job.batch, kRows), kMostGridRows);
  // Without a cluster, all the blocks must run at once.
  if (!clustered) t.groups = smaller(t.groups, limits.processors / (t.blocks * job.directions));
  if (job.tokens > UINT32_MAX) return {};
  if (t.slabs > kMostSlabs || t.groups == 0 || (clustered && limits.blocks == 0)) return {};

  const int gates = shape_of(job.cell).gates;
  if (backward) {
    t.shared_bytes =
        2 * kRows * row_bytes(gradient_slabs(gates, units, size)) +
        (clustered ? 2 * round_up(t.blocks, 4) * units * kRows * sizeof(float) : kSumsBytes);
  } else {
    t.shared_bytes = 2 * kSumsBytes + (clustered ? 2 : 1) * kRows * row_bytes(t.slabs * splits);
  }
  t.shared_bytes += kMailboxBytes;
  if (!clustered) {
    t.exchange_words = Index{2} * t.groups * job.directions * t.blocks * kTileWords;
    if (backward) t.exchange_words *= t.blocks;
  }
  return t;
}

}  // namespace recurra::gpu::mma
