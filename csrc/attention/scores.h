// The two scores, for blocks of queries. Each has:
//
//   begin(head, part)                   loads the part's keys
//   load_queries(head, part, block)
//   scores(part, block, S)              at least those of each query's own keys
//   gradients(part, block, dS, dq, dk, dw)
//       sets dq, and adds to dk and dw; dS is zero outside a query's own keys
#pragma once

#include "attention/part.h"
#include "attention/terms.h"

namespace recurra::RECURRA_ISA {

// What a pass asks of a score.
struct Wanted {
  bool scores, query_gradient;
};

template <class T>
class DotScore {
 public:
  DotScore(Scratch& scratch, const Attention& p, const Part<T>& part, Wanted wanted)
      : width_(p.width), queries_(take_rows<T>(scratch, part.most_rows, p.width)) {
    if (wanted.scores) columns_ = take_rows<T>(scratch, round_up(p.width, kLanes<T>), p.keys);
    if (wanted.query_gradient) keys_ = take_rows<T>(scratch, p.keys, p.width);
  }

  void begin(const Head<T>& head, const Part<T>& part) const {
    if (columns_.data) part.load_key_columns(columns_, head.key, width_);
    if (keys_.data) part.load_keys(keys_, head.key, width_);
  }

  void load_queries(const Head<T>& head, const Part<T>& part, const Block& block) const {
    part.load_queries(queries_, block, head.query, width_);
  }

  void scores(const Part<T>& part, const Block& block, Rows<T> s) const {
    part.multiply(block, queries_, columns_, width_, s);
  }

  // dq and dk may be absent.
  void gradients(const Part<T>& part, const Block& block, Rows<T> ds, Rows<T> dq, Rows<T> dk,
                 T*) const {
    const Index rows = block.queries.size(), keys = block.keys.size();
    if (dq.data) gemm(rows, keys, ds.left(), part.key_rows(keys_, block, width_), dq, {});
    if (dk.data) gemm(keys, rows, ds.transposed(), Right<T>::row_major(queries_, width_), dk, dk);
  }

 private:
  Index width_;
  Rows<T> queries_, columns_, keys_;
};

template <class T>
class AdditiveScore {
 public:
  AdditiveScore(Scratch& scratch, const Attention& p, const Part<T>& part, Wanted)
      : width_(p.width),
        weight_(scratch.take<T>(p.width + L)),
        queries_(take_rows<T>(scratch, part.most_rows + 1, p.width)),
        keys_(take_rows<T>(scratch, p.keys, p.width)) {}

  void begin(const Head<T>& head, const Part<T>& part) {
    load_row(weight_, head.of(head.problem.weight)[0], width_);
    part.load_keys(keys_, head.key, width_);
    // The bits of magnitudes are in their order, with NaN last.
    Bits<T> most{};
    const auto note = [&](Index, Vec<T> v, Index) RECURRA_INLINE_LAMBDA {
      const Bits<T> size = bit_cast<Bits<T>>(v) << 1 >> 1;
      most = size > most ? size : most;
    };
    for (Index k = 0; k < part.keys.size(); ++k) read_row<T>(as_row(keys_[k]), width_, note);
    for (Index q = part.queries.begin; q < part.queries.end; ++q) {
      if (part.attended(q).size()) read_row<T>(head.query[q], width_, note);
    }
    size_ = bit_cast<T>(greatest(most));
    transform(keys_, part.keys.size());
  }

  void load_queries(const Head<T>& head, const Part<T>& part, const Block& block) const {
    part.load_queries(queries_, block, head.query, width_);
    zero_row(queries_[block.queries.size()], width_);  // the partner of an odd query
    transform(queries_, block.queries.size() + 1);
  }

  void scores(const Part<T>& part, const Block& block, Rows<T> s) const {
    // Keys that every query of the block meets while they are in the level-1 cache.
    const Index strip = round_up(larger(kStripBytes / sizeof(T) / width_, 1), L);
    with_tanh(size_, [&](auto form) {
      for (Index first = block.keys.begin; first < block.keys.end; first += strip) {
        for (Index row = 0; row < block.queries.size(); ++row) {
          const Range keys =
              overlap(part.attended(block.queries.begin + row), {first, first + strip});
          if (!keys.size()) continue;
          sum_terms<decltype(form)>(queries_[row], weight_, keys_[keys.begin - part.keys.begin],
                                    keys_.stride, keys.size(), round_up(width_, L),
                                    s[row] + (keys.begin - block.keys.begin));
        }
      }
    });
  }

  // All three come from one evaluation of tanh.
  void gradients(const Part<T>& part, const Block& block, Rows<T> ds, Rows<T> dq, Rows<T> dk,
                 T* dw) const {
    const Index rows = block.queries.size();
    zero_row(ds[rows], block.keys.size());
    for (Index row = 0; row <= rows; ++row) zero_row(dq[row], width_);
    for (Index first = block.keys.begin; first < block.keys.end; first += kStripKeys) {
      const Index column = first - block.keys.begin;
      const Index count = smaller(kStripKeys, block.keys.end - first);
      Range columns[kMostPairs];
      for (Index row = 0; row < rows; row += 2) {
        const Index q = block.queries.begin + row;
        const Range both = hull(part.attended(q), row + 1 < rows ? part.attended(q + 1) : Range{});
        const Range some = overlap(both, {first, first + kStripKeys});
        columns[row / 2] = {some.begin - first, some.end - first};
      }
      with_tanh(size_, [&](auto form) {
        for (Index at = 0; at < width_; at += L) {
          add_gradients<decltype(form)>(rows, count, columns, ds.at(0, column), queries_.at(0, at),
                                        keys_.at(first - part.keys.begin, at), load(weight_ + at),
                                        dq.at(0, at), dk.at(column, at), dw + at);
        }
      });
    }
  }

 private:
  static constexpr int L = kLanes<T>;
  static constexpr Index kStripBytes = 16 << 10;
  // A vector of each key and of its gradient, and a block's dS, fit the level-1 cache.
  static constexpr Index kStripKeys = 64;
  static constexpr Index kMostPairs = Part<T>::kMostRows / 2;

  void transform(Rows<T> rows, Index count) const {
    with_tanh(size_, [&](auto form) {
      for (Index row = 0; row < count; ++row) {
        T* x = rows[row];
        for (Index at = 0; at < width_; at += L) store(x + at, form.transform(load(x + at)));
      }
    });
  }

  // One vector of the width, for a strip of keys: each pair of queries with its own `columns`.
  template <class Form>
  static void add_gradients(Index rows, Index count, const Range* columns, Rows<T> ds,
                            Rows<T> queries, Rows<T> keys, Vec<T> weight, Rows<T> dq, Rows<T> dk,
                            T* dw) {
    Vec<T> dw_all{}, strip[kStripKeys], dk_strip[kStripKeys];
    for (Index k = 0; k < count; ++k) {
      strip[k] = load(keys[k]);
      dk_strip[k] = Vec<T>{};
    }
    for (Index row = 0; row < rows; row += 2) {
      const Vec<T> q1 = load(queries[row]), q2 = load(queries[row + 1]);
      const T *ds1 = ds[row], *ds2 = ds[row + 1];
      const Range own = columns[row / 2];
      Vec<T> dq1{}, dq2{}, dw1{}, dw2{};
      for (Index k = own.begin; k < own.end; ++k) {
        const Vec<T> s1 = splat(ds1[k]), s2 = splat(ds2[k]);
        const auto [t1, t2] = Form::pair(q1, strip[k], q2, strip[k]);
        const Vec<T> g1 = s1 * t1.slope, g2 = s2 * t2.slope;
        dw1 += s1 * t1.value;
        dw2 += s2 * t2.value;
        dq1 += g1;
        dq2 += g2;
        dk_strip[k] += g1 + g2;
      }
      store(dq[row], load(dq[row]) + weight * dq1);
      store(dq[row + 1], load(dq[row + 1]) + weight * dq2);
      dw_all += dw1 + dw2;
    }
    for (Index k = 0; k < count; ++k) store(dk[k], load(dk[k]) + weight * dk_strip[k]);
    store(dw, load(dw) + dw_all);
  }

  Index width_;
  T* weight_;
  Rows<T> queries_, keys_;
  T size_ = 0;  // of the largest query or key
};

}  // namespace recurra::RECURRA_ISA
