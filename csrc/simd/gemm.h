// C = A B + init on one thread, in register tiles.
#pragma once

#include <array>

#include "simd/operands.h"

namespace recurra::RECURRA_ISA {

// A block of A and a panel of B take under half of a 1 MiB level-2 cache.
constexpr Index kBlockRows = 132;
constexpr Index kBlockDepth = 512;
// Half of a small level-2 cache.
constexpr Index kBlockSpanBytes = 256 << 10;
// Covers the latency of the level-3 cache.
constexpr Index kStepsAhead = 12;

template <class T>
struct Tile {
  Left<T> a;
  Rows<T> b, c, init;
  Index depth;
  Index last_lanes;   // the width of the last vector
  Index fetch, pace;  // where to prefetch, counted from B, and how far to move on at each step
};

template <class T, bool Paired, int MR, int NV>
void multiply_tile(const Tile<T>& tile) {
  constexpr int L = kLanes<T>;
  // Eight independent sums hide the latency of a fused multiply-add; small tiles split the depth.
  constexpr int kWays = MR * NV >= 6 ? 1 : MR * NV >= 3 ? 2 : 4;
  Vec<T> sums[kWays][MR][NV] = {};
  const T *a = tile.a.data, *b = tile.b.data;
  const Index a_row = tile.a.row_stride, a_step = tile.a.depth_stride, b_step = tile.b.stride;
  const Rows<T> c = tile.c, init = tile.init;
  const Index last_lanes = tile.last_lanes;

  RECURRA_UNROLL
  for (int r = 0; r < MR; ++r) {
    RECURRA_UNROLL
    for (int v = 0; v < NV; v += 64 / kVectorBytes) prefetch<Soon::kWrite>(c[r], v * L);
  }
  const auto advance = [&](int way) RECURRA_INLINE_LAMBDA {
    Vec<T> row[NV];
    RECURRA_UNROLL
    for (int v = 0; v < NV; ++v) row[v] = load(b + v * L);
    RECURRA_UNROLL
    for (int r = 0; r < MR; ++r) {
      const Vec<T> scalar = splat(a[r * a_row]);
      RECURRA_UNROLL
      for (int v = 0; v < NV; ++v) {
        if constexpr (Paired) {
          sums[way][r][v] = add_pair_products(sums[way][r][v], scalar, row[v]);
        } else {
          sums[way][r][v] += scalar * row[v];
        }
      }
    }
    a += a_step;
    b += b_step;
  };
  Index left = tile.depth;
  if (MR * NV >= 10 && a_step != 1) {  // a transposed A has a new cache line at each step
    for (; left >= 4; left -= 4) {
      RECURRA_UNROLL
      for (int i = 0; i < 4; ++i) {
        prefetch(a, kStepsAhead * a_step + MR - 1);
        advance(0);
      }
    }
  } else if (MR > 2 && tile.pace) {
    const T* start = b;
    const Index pace = tile.pace;
    for (Index fetch = tile.fetch; left >= 4; left -= 4) {
      RECURRA_UNROLL
      for (int i = 0; i < 4; ++i, fetch += pace) {
        prefetch<Soon::kLater>(start, fetch);
        advance(i % kWays);
      }
    }
  } else {
    for (; left >= 4; left -= 4) {
      RECURRA_UNROLL
      for (int i = 0; i < 4; ++i) advance(i % kWays);
    }
  }
  for (; left > 0; --left) advance(0);

  RECURRA_UNROLL
  for (int r = 0; r < MR; ++r) {
    RECURRA_UNROLL
    for (int v = 0; v < NV; ++v) {
      const Index lanes = v == NV - 1 ? last_lanes : L;
      Vec<T> sum = sums[0][r][v];
      RECURRA_UNROLL
      for (int way = 1; way < kWays; ++way) sum += sums[way][r][v];
      if (init.data) sum += load(init[r] + v * L, lanes);
      store(c[r] + v * L, sum, lanes);
    }
  }
}

template <class T, bool Paired, std::size_t... I>
constexpr auto tile_kernels(std::index_sequence<I...>) {
  return std::array{multiply_tile<T, Paired, I / kPanelVectors + 1, I % kPanelVectors + 1>...};
}

// A block of A against B's stored rows `k`.
template <bool Paired, class T>
void multiply_block(Index rows, Range k, Left<T> a, const Right<T>& b, Rows<T> c, Rows<T> init) {
  static constexpr auto kKernels =
      tile_kernels<T, Paired>(std::make_index_sequence<kTileRows * kPanelVectors>{});
  // Tiles of nearly equal height: 8 rows go as 4 + 4, not 6 + 2.
  const Index tiles = ceil_div(rows, kTileRows), height = rows / tiles, taller = rows % tiles;
  // Between them, the tiles of a panel fetch the next one, at most a cache line a step.
  const Index pace =
      b.stride || tiles == 1 ? 0 : smaller(ceil_div(kPanel<T>, tiles), 64 / sizeof(T));
  for (Index column = 0; column < b.columns; column += kPanel<T>) {
    const Index width = smaller(kPanel<T>, b.columns - column);
    const Index vectors = ceil_div(width, kLanes<T>);
    const Index last_lanes = width - (vectors - 1) * kLanes<T>;
    Tile<T> tile{a, b.panel(column).at(k.begin), c, init, k.size(), last_lanes, 0, pace};
    for (Index i = 0, row = 0; i < tiles; ++i) {
      const Index tile_rows = height + (i < taller);
      tile.a = a.at(row);
      tile.c = c.at(row, column);
      tile.init = init.at(row, column);
      if (pace) tile.fetch = b.packed_rows * kPanel<T> + i * k.size() * pace;
      kKernels[(tile_rows - 1) * kPanelVectors + vectors - 1](tile);
      row += tile_rows;
    }
  }
}

// Rounds a block of A to pairs first. One of A's strides is 1.
template <class T>
void multiply_pairs(Index rows, Range k, Left<T> a, const Right<T>& b, Rows<T> c, Rows<T> init) {
  constexpr Index kAlong = padded<T>(kBlockDepth / 2), kAcross = padded<T>(kBlockRows);
  alignas(64) T pairs[larger(kBlockRows * kAlong, kBlockDepth / 2 * kAcross)];
  const Index depth = k.size();
  Left<T> paired{pairs, kAlong, 1};
  if (a.depth_stride == 1) {
    for (Index row = 0; row < rows; ++row) {
      for (Index at = 0; at < depth; at += 2 * kLanes<T>) {
        store(pairs + row * kAlong + at / 2, load_pairs(a.at(row, at).data, depth - at));
      }
    }
  } else {
    paired = {pairs, 1, kAcross};
    for (Index at = 0; at < depth; at += 2) {
      for_vectors<T>(rows, [&](Index row, Index lanes) RECURRA_INLINE_LAMBDA {
        const Vec<T> odd = at + 1 < depth ? load(a.at(row, at + 1).data, lanes) : Vec<T>{};
        store(pairs + at / 2 * kAcross + row, pair_up(load(a.at(row, at).data, lanes), odd));
      });
    }
  }
  multiply_block<true>(rows, {k.begin / 2, ceil_div(k.end, 2)}, paired, b, c, init);
}

// `init` may be absent, a bias, or C itself. Sums start from zero in each block of depth, which
// also keeps long sums accurate.
template <class T>
void gemm(Index rows, Index depth, Left<T> a, const Right<T>& b, Rows<T> c, Rows<T> init,
          Index block_depth = kBlockDepth) {
  if (b.columns == 0) return;
  // One tile cannot reuse B. If B is row-major, shallow blocks keep its reads close to sequential.
  // Rows that lie far apart also share few of a cache's sets, from which several tiles read them.
  if (b.stride) {
    const Index spanned = larger(kBlockSpanBytes / (b.stride * Index(sizeof(T))), 64);
    block_depth = rows <= kTileRows ? 32 : smaller(block_depth, spanned);
  }
  const Index depth_blocks = ceil_div(depth, block_depth);
  const Index row_blocks = ceil_div(rows, kBlockRows);
  for (Index depth_block = 0; depth_block < depth_blocks; ++depth_block, init = c) {
    const Range k = share(depth, depth_block, depth_blocks, kPackedRows);
    for (Index row_block = 0; row_block < row_blocks; ++row_block) {
      const Range block = share(rows, row_block, row_blocks, kTileRows);
      auto multiply = multiply_block<false, T>;
      if constexpr (kPairs) multiply = b.stride ? multiply : multiply_pairs<T>;
      multiply(block.size(), k, a.at(block.begin, k.begin), b, c.at(block.begin),
               init.at(block.begin));
    }
  }
}

}  // namespace recurra::RECURRA_ISA
