// The rows of the keys or of the values, dense and in the compute dtype, a chunk at a time.
#pragma once

#include <algorithm>

#include "flex/tile.h"
#include "simd/convert.h"
#include "simd/operands.h"

namespace recurra::RECURRA_ISA {

// Whole tiles of both the GEMM and the interpreter. Its scores take 12 KiB in float32.
constexpr Index kChunkKeys = 96;

// With a row for each key, and no gaps.
template <class T>
Rows<T> take_chunk(Scratch& scratch, Index columns) {
  return {scratch.make<T>(kChunkKeys * columns + kLanes<T>), columns};
}

// The row that the next group of queries is likely to need. Where heads were cut from one
// projection, rows lie too far apart for the hardware's prefetcher.
inline void prefetch_for_next_group(Plane rows, Index row, Index width) {
  const Index size = size_of(rows.first.dtype), start = (row + kGroupQueries) * rows.stride * size;
  for (Index at = 0; at < width * size; at += 64)
    prefetch<Soon::kLater>(rows.first.data, start + at);
}

// One thread's. Only the rows that are asked for are read.
template <class T>
class KeyRows {
 public:
  KeyRows(Scratch& scratch, const Attention& p, const Heads& tensor, Index width)
      : width_(width),
        copies_(take_chunk<T>(scratch, round_up(width, L))),
        is_dense_(size_of(tensor.dtype) == sizeof(T) && tensor.strides[3] == 1 &&
                  tensor.strides[2] == copies_.stride && width == copies_.stride) {
    const Index count = p.keys * copies_.stride;
    if (is_dense_ || p.queries <= kGroupQueries || count * sizeof(T) > kMostKeptBytes) return;
    kept_ = {scratch.take<T>(count + L), copies_.stride};
    kept_of_ = scratch.make<const char*>(p.keys);
  }

  void load_from(Plane from, TileKeys keys) {
    const Index first = keys.at[0];
    if (!keys.is_consecutive() || !(is_dense_ || kept_of_)) {
      for (Index k = 0; k < keys.count; ++k) load_row(copies_[k], from[keys.at[k]], width_);
      rows = copies_;
    } else if (is_dense_) {
      rows = {reinterpret_cast<T*>(from[first].data), width_};
    } else {
      for (Index k = first; k < first + keys.count; ++k) {
        if (std::exchange(kept_of_[k], from.first.data) == from.first.data) continue;
        load_row(kept_[k], from[k], width_);
        prefetch_for_next_group(from, k, width_);
      }
      rows = kept_.at(first);
    }
  }

  // score_mod can exclude a key from every query, and zero times its NaN would reach them all. Such
  // a key has only `mark` in its row of `marks`.
  void clear_unseen(Index count, Rows<T> marks, T mark) {
    const auto is_unseen = [&](Index k) {
      return std::all_of(marks[k], marks[k + 1], [&](T own) { return own == mark; });
    };
    Index seen = 0;
    while (seen < count && !is_unseen(seen)) ++seen;
    if (seen == count) return;
    for (Index k = 0; k < count; ++k) {
      is_unseen(k) ? zero_row(copies_[k], width_) : load_row(copies_[k], as_row(rows[k]), width_);
    }
    rows = copies_;
  }

  Rows<T> rows;

 private:
  static constexpr int L = kLanes<T>;
  // Rows that had to be converted or gathered are kept for the head's other groups of queries.
  // This bounds what each thread takes for that.
  static constexpr std::size_t kMostKeptBytes = 4 << 20;

  const Index width_;
  const Rows<T> copies_;
  const bool is_dense_;
  Rows<T> kept_;
  const char** kept_of_ = nullptr;  // for each kept row, where its head begins
};

}  // namespace recurra::RECURRA_ISA
