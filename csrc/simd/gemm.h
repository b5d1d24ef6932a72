// C = A B + init on one thread, in register tiles.
#pragma once

#include <array>

#include "simd/convert.h"

namespace recurra::RECURRA_ISA {

// A tile's sums, one row of B and one element of A fill the register file.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
template <class T>
constexpr Index kPanel = kPanelVectors * kLanes<T>;

// A block of A and a panel of B take well under half of a 1 MiB level-2 cache.
constexpr Index kBlockRows = 96;
constexpr Index kBlockDepth = 512;
// Covers the latency of the level-3 cache.
constexpr Index kStepsAhead = 12;

// A row length for a buffer: whole cache lines, and an odd number of them, so that a column spreads
// over the cache's sets. A vector may be read from any of its `columns`, but for the last row.
template <class T>
constexpr Index padded(Index columns) {
  constexpr Index line = 64 / sizeof(T);
  const Index lines = ceil_div(columns, line);
  return (lines < 8 ? lines : lines | 1) * line;
}

// A, with any strides.
template <class T>
struct Left {
  const T* data;
  Index row_stride, depth_stride = 1;
};

// C, or what is added to it. A stride of zero repeats one row.
template <class T>
struct Rows {
  T* data = nullptr;
  Index stride = 0;

  T* operator[](Index row) const { return data + row * stride; }
  Rows at(Index row, Index column = 0) const {
    return {data ? data + row * stride + column : nullptr, stride};
  }
  Left<T> left() const { return {data, stride, 1}; }
  Left<T> transposed() const { return {data, 1, stride}; }
};

// B, whose rows can be read in whole vectors. It is either row-major or packed: cut into panels
// of kPanel columns, each of which is contiguous.
template <class T>
struct Right {
  T* data = nullptr;
  Index columns = 0;
  Index depth = 0;   // the rows that a packed B has room for
  Index stride = 0;  // zero when packed

  static Index packed_size(Index depth, Index columns) {
    return depth * round_up(columns, kLanes<T>);
  }

  // The panel that starts at `column`, a multiple of kPanel.
  Rows<T> panel(Index column) const {
    if (stride) return {data + column, stride};
    return {data + column * depth, smaller(kPanel<T>, round_up(columns - column, kLanes<T>))};
  }

  Right slice(Range range) const {
    return {panel(range.begin).data, range.size(), depth, stride};
  }

  // `range` begins at a whole vector.
  RECURRA_INLINE void set_row(Index row, Row from, Range range) const {
    const Right b = *this;
    read_row<T>(from.from(range.begin), range.size(), [=](Index at, Vec<T> v, Index) RECURRA_INLINE_LAMBDA {
      const Index column = range.begin + at, within = column & (kPanel<T> - 1);
      store(b.panel(column - within)[row] + within, v);
    });
  }

  void set_row(Index row, Row from) const { set_row(row, from, {0, columns}); }
};

template <class T>
struct Tile {
  Left<T> a;
  Rows<T> b, c, init;
  Index depth;
  Index last_lanes;  // the width of the last vector
};

template <class T, int MR, int NV>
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
    for (int v = 0; v < NV; v += 64 / kVectorBytes) prefetch<true>(c[r], v * L);
  }
  const auto advance = [&](int way) RECURRA_INLINE_LAMBDA {
    Vec<T> row[NV];
    RECURRA_UNROLL
    for (int v = 0; v < NV; ++v) row[v] = load(b + v * L);
    RECURRA_UNROLL
    for (int r = 0; r < MR; ++r) {
      const Vec<T> scalar = splat(a[r * a_row]);
      RECURRA_UNROLL
      for (int v = 0; v < NV; ++v) sums[way][r][v] += scalar * row[v];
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

template <class T, std::size_t... I>
constexpr auto tile_kernels(std::index_sequence<I...>) {
  return std::array{multiply_tile<T, I / kPanelVectors + 1, I % kPanelVectors + 1>...};
}

// `init` may be absent, a bias, or C itself. Sums start from zero in each block of depth, which
// also keeps long sums accurate.
template <class T>
void gemm(Index rows, Index depth, Left<T> a, const Right<T>& b, Rows<T> c, Rows<T> init) {
  static constexpr auto kKernels =
      tile_kernels<T>(std::make_index_sequence<kTileRows * kPanelVectors>{});
  // One tile cannot reuse B. If B is row-major, shallow blocks keep its reads close to sequential.
  const Index block_depth = b.stride && rows <= kTileRows ? 32 : kBlockDepth;
  const Index depth_blocks = ceil_div(depth, block_depth);
  const Index row_blocks = ceil_div(rows, kBlockRows);
  for (Index depth_block = 0; depth_block < depth_blocks; ++depth_block, init = c) {
    const Range k = share(depth, depth_block, depth_blocks);
    for (Index row_block = 0; row_block < row_blocks; ++row_block) {
      const Range block = share(rows, row_block, row_blocks, kTileRows);
      // Tiles of nearly equal height: 8 rows go as 4 + 4, not 6 + 2.
      const Index tiles = ceil_div(block.size(), kTileRows);
      const Index height = block.size() / tiles, taller = block.size() % tiles;
      for (Index column = 0; column < b.columns; column += kPanel<T>) {
        const Index width = smaller(kPanel<T>, b.columns - column);
        const Index vectors = ceil_div(width, kLanes<T>);
        Tile<T> tile{a, b.panel(column).at(k.begin), c, init, k.size(),
                     width - (vectors - 1) * kLanes<T>};
        for (Index i = 0, row = block.begin; i < tiles; ++i) {
          const Index tile_rows = height + (i < taller);
          tile.a.data = a.data + row * a.row_stride + k.begin * a.depth_stride;
          tile.c = c.at(row, column);
          tile.init = init.at(row, column);
          kKernels[(tile_rows - 1) * kPanelVectors + vectors - 1](tile);
          row += tile_rows;
        }
      }
    }
  }
}

}  // namespace recurra::RECURRA_ISA
