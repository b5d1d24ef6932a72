// What the decoder's two loops share.
//
// There is one team. Its slices divide the columns of each product, and attention's heads.
#pragma once

#include "attention/single.h"
#include "decoder/problem.h"
#include "recurrence/masks.h"
#include "recurrence/norm.h"
#include "recurrence/plan.h"
#include "recurrence/pointwise.h"
#include "recurrence/products.h"

namespace recurra::RECURRA_ISA {

template <class T>
class DecoderTeam {
 protected:
  DecoderTeam(const Decoder& problem, Pass pass) : d_(problem) {
    Layer whole = d_.cells[0];
    whole.time = {d_.steps, d_.batch};
    const Plan plan = make_plan(whole, pass, thread_count());
    slices_ = plan.threads;
    pack_ = plan.pack;
  }

  template <class F>
  void run_team(F body) {
    run_teams(1, slices_, slices_, scratch_.make<SliceProgress>(slices_),
              [&](Index, Member& member) { body(member); });
  }

  Range columns(Index count, Index slice) const { return share(count, slice, slices_, kUnitGrain); }
  Matrix matrix(void* data, Index rows, Index width) const {
    return {data, d_.cells[0].dtype, rows, width};
  }

  // The batch at one place along the outer axes of a contiguous tensor.
  Rows<T> slot(void* data, Index index, Index width) const {
    return Rows<T>{static_cast<T*>(data), width}.at(index * d_.batch);
  }
  Rows<T> h_before(Index layer, Index t) const {
    return slot(d_.h, layer * (d_.steps + 1) + t, d_.hidden());
  }
  Rows<T> saved(Index layer, Index t) const {
    return slot(d_.saved, layer * d_.steps + t, d_.cells[0].reserve_size());
  }
  Rows<T> dropout(Index below, Index t) const {
    return slot(d_.dropout, below * d_.steps + t, d_.hidden());
  }
  Rows<T> attending(Index t) const { return h_before(d_.layers - 1, t + d_.feeds()); }

  Heads by_head(Rows<T> rows, Index width) const {
    return {reinterpret_cast<char*>(rows.data), d_.attention.dtype, {rows.stride, width, 0, 1}};
  }
  Heads per_key(void* data, Index t) const {
    const Attention& a = d_.attention;
    return by_head(slot(data, t, a.heads * a.keys), a.keys);
  }

  Attention attention_at(Index t) const {
    Attention a = d_.attention;
    a.query =
        by_head(d_.query_weight ? slot(d_.queries, t, d_.query_size()) : attending(t), a.width);
    a.reserve = slot(d_.scores, t, a.heads * (kStatistics + a.keys)).data;
    a.kept = a.reserve ? a.keys : 0;
    return a;
  }

  // Lengths often come sorted, so heads are dealt out in turn.
  template <class F>
  void for_heads(Index slice, F&& f) const {
    for (Index head = slice; head < d_.batch * d_.attention.heads; head += slices_) f(head);
  }

  // Between a tensor and a buffer, which has room for whole vectors.
  void fetch(Rows<T> to, Rows<T> from, Range columns) const {
    for (Index row = 0; from.data && row < d_.batch; ++row) {
      load_row(to[row] + columns.begin, as_row(from[row] + columns.begin), columns.size());
    }
  }
  void put(Rows<T> to, Rows<T> from, Range columns) const {
    for (Index row = 0; to.data && row < d_.batch; ++row) {
      store_row(as_row(to[row] + columns.begin), from[row] + columns.begin, columns.size());
    }
  }

  const Decoder& d_;
  Index slices_;
  bool pack_;
  Scratch scratch_;
};

}  // namespace recurra::RECURRA_ISA
