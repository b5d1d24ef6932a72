// A task's range of queries, the keys that they attend to, and its division into blocks.
#pragma once

#include <algorithm>

#include "attention/head.h"
#include "simd/gemm.h"

namespace recurra::RECURRA_ISA {

// Queries that are computed together. Their matrices have a column for each of `keys`.
struct Block {
  Range queries, keys;
};

template <class T>
class Part {
 public:
  static constexpr Index kMostRows = 10 * kTileRows;

  Part(Scratch& scratch, const Attention& p)
      // A block's scores take at most a quarter of a megabyte, if they are not too few.
      : most_rows(std::clamp<Index>((256 << 10) / sizeof(T) / p.band() / kTileRows * kTileRows,
                                    kLeastRows, kMostRows)),
        most_columns(smaller(p.keys, p.band() + p.band() / 2 + kSlack)),
        attended_(scratch.take<Range>(p.queries)),
        used_(scratch.take<T>(p.keys + kLanes<T>)),
        rows_(take_rows<T>(scratch, kLanes<T>, larger(p.width, p.value_width))) {}

  // `spare` has room for a band of keys.
  void begin(const Head<T>& head, Range own, T* spare) {
    queries = own;
    keys = {};
    zero_row(used_, head.problem.keys);
    Range marked;
    for (Index q = own.begin; q < own.end; ++q) {
      const Range range = attended_[q] = head.attended(q, spare, used_);
      keys = hull(keys, range);
      if (head.mask || head.bias || !range.size()) continue;
      if (range.begin < marked.begin || range.begin > marked.end)
        marked = {range.begin, range.begin};
      for (; marked.end < range.end; ++marked.end) used_[marked.end] = 1;
    }
  }

  Range attended(Index q) const { return attended_[q]; }
  // Whether any of these queries attends to the key. If none does, it may hold NaN.
  bool uses(Index key) const { return used_[key] != 0; }

  // A block ends early where the next query would add many keys that the others have no use for.
  template <class F>
  void for_blocks(F&& f) const {
    const Index blocks = ceil_div(queries.size(), most_rows);
    const Index rows = round_up(ceil_div(queries.size(), blocks), kTileRows);
    for (Index q = queries.begin; q < queries.end;) {
      Block block{{q, q}, {}};
      for (Index widest = 0; q < queries.end && q - block.queries.begin < rows; ++q) {
        widest = larger(widest, attended_[q].size());
        const Range grown = hull(block.keys, attended_[q]);
        if (grown.size() > widest + widest / 2 + kSlack) break;
        block.keys = grown;
      }
      block.queries.end = q;
      if (!block.keys.size()) block.keys = {keys.begin, keys.begin};
      f(block);
    }
  }

  // The rows of the block's queries; zeros for one that attends to nothing.
  void load_queries(Rows<T> to, const Block& block, Plane from, Index width) const {
    for (Index q = block.queries.begin; q < block.queries.end; ++q) {
      load_if(attended_[q].size(), to[q - block.queries.begin], from[q], width);
    }
  }

  void store_queries(Plane to, const Block& block, Rows<T> from, Index width) const {
    for (Index q = block.queries.begin; q < block.queries.end; ++q) {
      const T* row = from[q - block.queries.begin];
      attended_[q].size() ? store_row(to[q], row, width) : clear(to[q], width);
    }
  }

  // The rows of `keys`, from row 0 on; zeros for one that is not used.
  void load_keys(Rows<T> to, Plane from, Index width) const {
    for (Index k = keys.begin; k < keys.end; ++k)
      load_if(uses(k), to[k - keys.begin], from[k], width);
  }

  // The same, as columns. `to` has `width` rows, rounded up to a vector.
  void load_key_columns(Rows<T> to, Plane from, Index width) const {
    constexpr int L = kLanes<T>;
    for (Index first = keys.begin; first < keys.end; first += L) {
      for (Index k = first; k < first + L; ++k) {
        load_if(k < keys.end && uses(k), rows_[k - first], from[smaller(k, keys.end - 1)], width);
      }
      for (Index at = 0; at < width; at += L) {
        Vec<T> square[L];
        RECURRA_UNROLL
        for (int i = 0; i < L; ++i) square[i] = load(rows_[i] + at);
        transpose(square);
        RECURRA_UNROLL
        for (int i = 0; i < L; ++i) store(to[at + i] + (first - keys.begin), square[i]);
      }
    }
  }

  // Where a block's keys lie among those that were loaded.
  Right<T> key_rows(Rows<T> loaded, const Block& block, Index width) const {
    return Right<T>::row_major(loaded.at(block.keys.begin - keys.begin), width);
  }

  // The product of each of the block's `rows` with each of its keys among the loaded `columns`.
  void multiply(const Block& block, Rows<T> rows, Rows<T> columns, Index width, Rows<T> to) const {
    const Rows<T> own = columns.at(0, block.keys.begin - keys.begin);
    gemm(block.queries.size(), width, rows.left(), Right<T>::row_major(own, block.keys.size()), to,
         {}, kSumDepth);
  }

  // A matrix for any block, with a spare row, and a spare vector at the end of each.
  Rows<T> take_block(Scratch& scratch) const {
    return take_rows<T>(scratch, most_rows + 1, most_columns + kLanes<T>);
  }

  // Where a query's own keys begin in a block's matrix.
  T* own(Rows<T> matrix, const Block& block, Index q) const {
    const Range range = attended_[q];
    return matrix[q - block.queries.begin] + (range.size() ? range.begin - block.keys.begin : 0);
  }

  void clear_others(Rows<T> matrix, const Block& block, Index q) const {
    T *row = matrix[q - block.queries.begin], *first = own(matrix, block, q);
    std::fill(row, first, T(0));
    std::fill(first + attended_[q].size(), row + block.keys.size(), T(0));
  }

  const Index most_rows, most_columns;
  Range queries, keys;

 private:
  static constexpr Index kSlack = 16;
  // Each block reads all its keys and values, which may lie beyond the level-2 cache.
  static constexpr Index kLeastRows = 6 * kTileRows;
  // The softmax turns an error in a sum into a relative one, so long sums go in short pieces.
  static constexpr Index kSumDepth = 128;

  static void load_if(bool wanted, T* to, const Row& from, Index width) {
    wanted ? load_row(to, from, width) : zero_row(to, width);
  }

  Range* attended_;
  T* used_;
  Rows<T> rows_;
};

}  // namespace recurra::RECURRA_ISA
