// C = A W^T + bias on one thread, reading W where it lies, in its own dtype.
//
// Each result is a dot product along a row of W. That costs a reduction across lanes, and saves
// packing W, so it is for calls with few rows.
#pragma once

#include "simd/gemm.h"

namespace recurra::RECURRA_ISA {

constexpr int kDotRows = kRegisters == 32 ? 4 : 3;

// R rows of A against `columns` rows of W, at most a vector's worth.
template <int R, class T, class Stored>
void dot_tile(Rows<T> a, const Stored* w, Index columns, Index depth, const T* bias, Rows<T> c) {
  constexpr int L = kLanes<T>, kAtOnce = L < 4 ? L : 4;
  constexpr int kParts = L / kAtOnce;
  Vec<T> parts[R][kParts] = {};
  // The rows that are read at once lie apart, so that each continues into the next as a stream.
  for (int part = 0; part < kParts && part < columns; ++part) {
    const Stored* rows[kAtOnce];
    RECURRA_UNROLL
    for (int j = 0; j < kAtOnce; ++j) {
      rows[j] = w + smaller(j * kParts + part, columns - 1) * depth;
    }
    Vec<T> sums[R][kAtOnce] = {};
    for_vectors<T>(depth, [&](Index k, Index lanes) RECURRA_INLINE_LAMBDA {
      Vec<T> x[R];
      RECURRA_UNROLL
      for (int r = 0; r < R; ++r) x[r] = load(a[r] + k, lanes);
      RECURRA_UNROLL
      for (int j = 0; j < kAtOnce; ++j) {
        const Vec<T> weights = load_as<T>(rows[j] + k, lanes);
        RECURRA_UNROLL
        for (int r = 0; r < R; ++r) sums[r][j] += x[r] * weights;
      }
    });
    RECURRA_UNROLL
    for (int r = 0; r < R; ++r) parts[r][part] = fold<kAtOnce, kParts>(sums[r]);
  }
  const Vec<T> offset = bias ? load(bias, columns) : Vec<T>{};
  RECURRA_UNROLL
  for (int r = 0; r < R; ++r) store(c[r], fold<kParts>(parts[r]) + offset, columns);
}

template <int R = kDotRows, class T, class Stored>
void dot_rows(Index rows, Rows<T> a, const Stored* w, Index columns, Index depth, const T* bias,
              Rows<T> c) {
  Index row = 0;
  // One row by itself would wait for its sums: 4 rows go as 2 + 2, not 3 + 1.
  for (; row + R <= rows && (R < 3 || row + R + 1 != rows); row += R) {
    dot_tile<R>(a.at(row), w, columns, depth, bias, c.at(row));
  }
  if constexpr (R > 1) {
    if (row < rows) dot_rows<R - 1>(rows - row, a.at(row), w, columns, depth, bias, c.at(row));
  }
}

// W is contiguous, (columns, depth). `bias` may be null.
template <class T, class Stored>
void dots(Index rows, Rows<T> a, const Stored* w, Index columns, Index depth, const T* bias,
          Rows<T> c) {
  for (Index at = 0; at < columns; at += kLanes<T>) {
    dot_rows(rows, a, w + at * depth, smaller(kLanes<T>, columns - at), depth,
             bias ? bias + at : nullptr, c.at(0, at));
  }
}

}  // namespace recurra::RECURRA_ISA
