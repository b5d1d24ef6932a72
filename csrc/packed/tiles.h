// c[r, j] = init[r, j] + scale[r] scale[j] sum_k a[r, k] w[j, k], in register tiles.
//
// A tile owns some rows of A and some panels of W. Each sum runs along the depth in order, so a
// result does not depend on the tile that made it, nor on the batch or the number of threads.
#pragma once

#include <array>

#include "packed/product.h"
#include "packed/words.h"

namespace recurra::RECURRA_ISA {

constexpr int kLineVectors = kLineWords / kLanes<Word>;
constexpr int kMostPanels = 4;
// A float32 sum starts from zero in each block of lines, which keeps a long one accurate.
constexpr Index kBlockLines = 512;
// This many rows of A stay in the level-2 cache while the panels pass.
constexpr Index kPassRows = 96;
// Covers the latency of the level-3 cache.
constexpr Index kLinesAhead = 24;

// The registers that hold sums. The others hold a line, a word of A, and what is in between.
constexpr int sum_registers(Precision precision) {
  return kRegisters == 32 ? 24 : precision == Precision::kInt8 && !kVnni ? 10 : 12;
}

constexpr int tallest_tile(Precision precision) {
  return smaller(6, sum_registers(precision) / kLineVectors);
}

// A power of two.
constexpr int widest_tile(Precision precision, int rows) {
  const int fit = sum_registers(precision) / (rows * kLineVectors);
  return fit >= kMostPanels ? kMostPanels : fit >= 2 ? 2 : 1;
}

struct PackedTile {
  const PackedCall* call;
  Index row, column;  // the first of each; the column counts from the call's first
  Range lines;
};

template <Precision P>
using Sum = std::conditional_t<P == Precision::kFloat32, Vec<float>, Words>;

template <Precision P>
RECURRA_INLINE Sum<P> add_products(Sum<P> sum, Words a, Words w) {
  if constexpr (P == Precision::kFloat32) {
    return sum + Vec<float>(a) * Vec<float>(w);
  } else {
    return P == Precision::kInt16 ? add_int16_products(sum, a, w) : add_int8_products(sum, a, w);
  }
}

// Scales and stores a tile's sums, of which each row has `vectors`.
template <Precision P>
RECURRA_INLINE void finish_tile(const PackedTile& tile, int rows, int vectors, Index width,
                                const Sum<P>* sums) {
  const PackedCall& call = *tile.call;
  const Index first = call.columns.begin + tile.column;
  const Strided<float> c{call.c.data + tile.row * call.c.stride + tile.column, call.c.stride};
  Strided<const float> init = call.init;
  if (init.data) init.data += tile.row * init.stride + tile.column;
  if (tile.lines.begin) init = {c.data, c.stride};
  const float* scales = P == Precision::kFloat32 ? nullptr : call.matrix->scales(call.group, first);
  const Word* totals = P == Precision::kInt8 ? call.matrix->sums(call.group, first) : nullptr;
  const RowScale* row_scales = P == Precision::kFloat32 ? nullptr : call.a.scales + tile.row;
  RECURRA_UNROLL
  for (int r = 0; r < rows; ++r) {
    const RowScale own = P == Precision::kFloat32 ? RowScale{} : row_scales[r];
    RECURRA_UNROLL
    for (int v = 0; v < vectors; ++v) {
      const Index at = v * kLanes<float>, lanes = width - at;
      if (lanes <= 0) break;
      Sum<P> sum = sums[r * vectors + v];
      Vec<float> result;
      if constexpr (P == Precision::kFloat32) {
        result = sum;
      } else {
        if (P == Precision::kInt8) sum -= load(totals + at) * own.zero;
        result = __builtin_convertvector(Signed(sum), Vec<float>) * load(scales + at) * own.scale;
      }
      if (init.data) result += load(init.data + r * init.stride + at, lanes);
      store(c.data + r * c.stride + at, result, lanes);
    }
  }
}

// For the last columns. One copy serves every shape of tile.
template <Precision P>
__attribute__((noinline)) void finish_edge(PackedTile tile, int rows, int vectors, Index width,
                                           const Sum<P>* sums) {
  for (int r = 0; r < rows; ++r, ++tile.row) {
    PackedTile own = tile;
    for (int v = 0; v * kLanes<float> < width; ++v, own.column += kLanes<float>) {
      finish_tile<P>(own, 1, 1, width - v * kLanes<float>, sums + r * vectors + v);
    }
  }
}

template <Precision P, int Rows, int Panels>
void multiply_tile(const PackedTile& tile) {
  constexpr int kVectors = Panels * kLineVectors;
  const PackedCall& call = *tile.call;
  const PackedMatrix& matrix = *call.matrix;
  const Index a_stride = call.a.stride, panel_stride = matrix.lines * kLineWords;
  const Word* a = call.a.words + tile.row * a_stride + tile.lines.begin;
  const Word* w =
      matrix.panel(call.group, call.columns.begin + tile.column) + tile.lines.begin * kLineWords;
  Sum<P> sums[Rows * kVectors] = {};
  for (Index left = tile.lines.size(); left > 0; --left, ++a, w += kLineWords) {
    Words line[kVectors];
    RECURRA_UNROLL
    for (int v = 0; v < kVectors; ++v) {
      line[v] = load(w + v / kLineVectors * panel_stride + v % kLineVectors * kLanes<Word>);
    }
    RECURRA_UNROLL
    for (int p = 0; Rows > 2 && p < Panels; ++p) {
      prefetch(w, p * panel_stride + kLinesAhead * kLineWords);
    }
    RECURRA_UNROLL
    for (int r = 0; r < Rows; ++r) {
      Word word;  // it may be a float
      std::memcpy(&word, a + r * a_stride, sizeof word);
      RECURRA_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        Sum<P>& sum = sums[r * kVectors + v];
        sum = add_products<P>(sum, word + Words{}, line[v]);
      }
    }
  }
  const Index width = call.columns.size() - tile.column;
  if (width >= Panels * kLineWords) {
    return finish_tile<P>(tile, Rows, kVectors, Panels * kLineWords, sums);
  }
  Sum<P> copy[Rows * kVectors];  // so that the sums themselves stay in registers
  RECURRA_UNROLL
  for (int r = 0; r < Rows; ++r) {
    RECURRA_UNROLL
    for (int v = 0; v < kVectors; ++v) copy[r * kVectors + v] = sums[r * kVectors + v];
  }
  finish_edge<P>(tile, Rows, kVectors, width, copy);
}

// For each height, the kernels of 1, 2 and 4 panels. One that would be too wide is never called.
template <Precision P, std::size_t... I>
constexpr auto packed_tiles(std::index_sequence<I...>) {
  return std::array{multiply_tile<P, I / 3 + 1, smaller(1 << I % 3, widest_tile(P, I / 3 + 1))>...};
}

template <Precision P>
void multiply_rows(const PackedCall& call, Range rows, Range lines) {
  static constexpr auto kTiles = packed_tiles<P>(std::make_index_sequence<3 * tallest_tile(P)>{});
  // Tiles of nearly equal height: 8 rows go as 4 + 4, not 6 + 2.
  const Index tiles = ceil_div(rows.size(), tallest_tile(P));
  const Index height = rows.size() / tiles, taller = rows.size() % tiles;
  Index panels = widest_tile(P, height + (taller > 0));
  for (Index column = 0; column < call.columns.size(); column += panels * kLineWords) {
    while (column + (panels - 1) * kLineWords >= call.columns.size()) panels /= 2;
    for (Index i = 0, row = rows.begin; i < tiles; ++i) {
      const Index own = height + (i < taller);
      kTiles[(own - 1) * 3 + panels / 2]({&call, row, column, lines});
      row += own;
    }
  }
}

inline void multiply(const PackedCall& call) {
  const Precision precision = call.matrix->precision;
  const auto run = precision == Precision::kFloat32 ? multiply_rows<Precision::kFloat32>
                   : precision == Precision::kInt16 ? multiply_rows<Precision::kInt16>
                                                    : multiply_rows<Precision::kInt8>;
  const Index lines = call.matrix->lines, passes = ceil_div(call.rows, kPassRows);
  const Index blocks = precision == Precision::kFloat32 ? ceil_div(lines, kBlockLines) : 1;
  for (Index pass = 0; pass < passes; ++pass) {
    for (Index block = 0; block < blocks; ++block) {
      run(call, share(call.rows, pass, passes, tallest_tile(precision)),
          share(lines, block, blocks));
    }
  }
}

}  // namespace recurra::RECURRA_ISA
