// The keys that a group of queries sees, a chunk at a time, and what both passes do with them.
//
// Scores are transposed: a row for each key, and a lane for each query. So a single key can be
// skipped, no key is transposed, and the softmax needs no sum across lanes.
#pragma once

#include "attention/softmax.h"
#include "flex/key_rows.h"
#include "flex/layout.h"
#include "simd/dots.h"

namespace recurra::RECURRA_ISA {

template <class T>
void multiply_all(T* numbers, Index count, T factor) {
  for (Index at = 0; factor != 1 && at < count; at += kLanes<T>) {
    store(numbers + at, load(numbers + at) * factor);
  }
}

// A group's rows of a tensor, and the same as columns.
template <class T>
class GroupRows {
 public:
  GroupRows(Scratch& scratch, Index lanes, Index width)
      : rows(take_rows<T>(scratch, lanes, width)),
        columns(take_rows<T>(scratch, round_up(width, L), lanes)),
        lanes_(lanes),
        width_(width) {}

  // The queries that `wanted` leaves out get zeros.
  void load_from(Plane from, Index first, QueryBits wanted, T factor = 1) const {
    for (Index q = 0; q < lanes_; ++q) {
      wanted >> q & 1 ? load_row(rows[q], from[first + q], width_) : zero_row(rows[q], width_);
      multiply_all(rows[q], width_, factor);
      prefetch_for_next_group(from, first + q, width_);
    }
    for (Index q = 0; q < lanes_; q += L) {
      for (Index at = 0; at < width_; at += L) {
        Vec<T> square[L];
        RECURRA_UNROLL
        for (int i = 0; i < L; ++i) square[i] = load(rows[q + i] + at);
        transpose(square);
        RECURRA_UNROLL
        for (int i = 0; i < L; ++i) store(columns[at + i] + q, square[i]);
      }
    }
  }

  // The product of each of `count` keys' rows with each of the first `queries` of these.
  void multiply(Rows<T> keys, Index count, Index queries, Rows<T> to) const {
    if (queries <= kFewQueries) {
      T found[kFewQueries][kChunkKeys];
      dots<T>(queries, rows, keys.data, count, keys.stride, nullptr, {found[0], kChunkKeys});
      for (Index k = 0; k < count; ++k) {
        for (Index q = 0; q < queries; ++q) to[k][q] = found[q][k];
      }
      return;
    }
    // The softmax turns an error in a sum into a relative one, so long sums go in short pieces.
    constexpr Index kSumDepth = 128;
    gemm(count, width_, keys.left(), Right<T>::row_major(columns, lanes_), to, {}, kSumDepth);
  }

  const Rows<T> rows, columns;

 private:
  static constexpr int L = kLanes<T>;
  // So few would leave most lanes of the GEMM idle, as in decoding.
  static constexpr Index kFewQueries = L / 2;
  const Index lanes_, width_;
};

template <class T>
class KeyChunk {
 public:
  KeyChunk(Scratch& scratch, const Attention& p)
      : lanes(lanes_for<T>(p)),
        scores(take_chunk<T>(scratch, lanes)),
        key(scratch, p, p.key, p.width),
        value(scratch, p, p.value, p.value_width) {}

  template <class F>
  void for_each(const Head<T>& head, Segments segments, F&& f) {
    count = 0;
    for (const Segment* own = segments.data; own < segments.data + segments.count; ++own) {
      // Keys on both sides of a gap must be copied, which costs more than a short chunk.
      if (2 * count >= kChunkKeys && own->first > keys[count - 1] + 1 && is_consecutive()) {
        finish(head, f);
      }
      for (Index k = own->first; k < own->first + own->count; ++k) {
        if (count == kChunkKeys) finish(head, f);
        keys[count] = k, bits[count++] = own->bits;
      }
    }
    if (count) finish(head, f);
  }

  bool is_consecutive() const { return TileKeys{keys, count}.is_consecutive(); }

  // `score` where key k is seen by the queries of a vector, and kExcluded elsewhere.
  static RECURRA_INLINE Vec<T> masked(Vec<T> score, QueryBits seen, Bits<T> lane_bits) {
    return (lane_bits & seen) != 0 ? score : splat(kExcluded<T>);
  }

  const Index lanes;
  const Rows<T> scores;
  Index count = 0, keys[kChunkKeys];
  QueryBits bits[kChunkKeys];
  KeyRows<T> key, value;

 private:
  template <class F>
  void finish(const Head<T>& head, F& f) {
    key.load_from(head.key, {keys, count});
    value.load_from(head.value, {keys, count});
    f();
    count = 0;
  }
};

// What dropout multiplies the weights of a vector of queries by. The mask is that of softmax.h.
template <class T>
class DropoutLanes {
 public:
  DropoutLanes(const Head<T>& head, Index first)
      : dropped_(std::floor(head.problem.dropout * (1 << 24))),
        gain_(head.problem.dropout < 1 ? 1 / (1 - head.problem.dropout) : 0) {
    const std::uint32_t index = head.index, *seed = head.problem.seed;
    const Words queries = __builtin_convertvector(lane_numbers<T>(), Words) + std::uint32_t(first);
    a_ = scramble(scramble(seed[0] + index) + queries);
    b_ = scramble(scramble(seed[1] + queries) + index);
  }

  RECURRA_INLINE Vec<T> at(Index key) const {
    const Words draw = scramble(scramble(a_ + std::uint32_t(key)) + b_) >> 8;
    const auto level = bit_cast<typename VectorOf<int, kLanes<T>>::type>(draw);
    return __builtin_convertvector(level, Vec<T>) < dropped_ ? Vec<T>{} : splat(gain_);
  }

 private:
  using Words = typename VectorOf<std::uint32_t, kLanes<T>>::type;
  T dropped_, gain_;
  Words a_, b_;
};

}  // namespace recurra::RECURRA_ISA
