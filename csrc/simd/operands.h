// The matrices of a product C = A B.
#pragma once

#include "core/scratch.h"
#include "simd/pairs.h"

namespace recurra::RECURRA_ISA {

// A tile's sums, one row of B and one element of A fill the register file.
constexpr int kTileRows = 6;
constexpr int kPanelVectors = kRegisters == 32 ? 4 : 2;
template <class T>
constexpr Index kPanel = kPanelVectors * kLanes<T>;

// A row length for a buffer: whole cache lines, and if there are many an odd number of them, so
// that a column spreads over the cache's sets.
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
  Index row_stride, depth_stride;

  Left at(Index row, Index k = 0) const {
    return {data + row * row_stride + k * depth_stride, row_stride, depth_stride};
  }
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

// A vector may be read from any column of any row.
template <class T>
Rows<T> take_rows(Scratch& scratch, Index rows, Index columns) {
  const Index stride = padded<T>(columns);
  return {scratch.take<T>(rows * stride + kLanes<T>), stride};
}

// The rows of B that share one packed row.
constexpr Index kPackedRows = kPairs ? 2 : 1;

// B, whose rows can be read in whole vectors. It is either row-major or packed: cut into panels
// of kPanel columns, each of which is contiguous. With kPairs, a packed B holds pairs.
template <class T>
struct Right {
  T* data = nullptr;
  Index columns = 0;
  Index packed_rows = 0;
  Index stride = 0;  // zero when packed

  static Right row_major(Rows<T> rows, Index columns) {
    return {rows.data, columns, 0, rows.stride};
  }

  static Right packed(Scratch& scratch, Index depth, Index columns) {
    const Index rows = ceil_div(depth, kPackedRows);
    return {scratch.take<T>(rows * round_up(columns, kLanes<T>)), columns, rows, 0};
  }

  // The panel that starts at `column`, a multiple of kPanel.
  Rows<T> panel(Index column) const {
    if (stride) return {data + column, stride};
    return {data + column * packed_rows, smaller(kPanel<T>, round_up(columns - column, kLanes<T>))};
  }

  Right slice(Range range) const {
    return {panel(range.begin).data, range.size(), packed_rows, stride};
  }

  // Fills a packed B. `range` begins at a whole vector. Rows that share a packed row come in order.
  RECURRA_INLINE void set_row(Index row, Row from, Range range) const {
    const auto set = [b = *this, row, range](Index at, Vec<T> v, Index) RECURRA_INLINE_LAMBDA {
      const Index column = range.begin + at, within = column & (kPanel<T> - 1);
      T* to = b.panel(column - within)[row / kPackedRows] + within;
      if constexpr (kPairs) {
        v = row % 2 ? pair_up(bit_cast<Vec<T>>(bit_cast<Bits<T>>(load(to)) << 16), v)
                    : pair_up(v, Vec<T>{});
      }
      store(to, v);
    };
    read_row<T>(from.from(range.begin), range.size(), set);
  }

  void set_row(Index row, const Row& from) const { set_row(row, from, {0, columns}); }
};

}  // namespace recurra::RECURRA_ISA
