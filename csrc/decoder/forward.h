// The decoder's forward loop: attention and the cells, on weights that are packed once.
#pragma once

#include "decoder/team.h"

namespace recurra::RECURRA_ISA {

template <class T>
class DecoderForwardLoop : DecoderTeam<T> {
  using Team = DecoderTeam<T>;
  using Team::columns, Team::matrix, Team::scratch_, Team::slices_, Team::slot, Team::pack_;

 public:
  explicit DecoderForwardLoop(const DecoderForward& problem)
      : Team(problem, Pass::kForward), p_(problem) {}

  void run() {
    set_up();
    this->run_team([&](Member& member) {
      member.phase([&](Index i) { start(i); });
      for (Index t = 0; t < p_.steps; ++t) {
        if (!p_.feeds()) attend(member, t);
        for (Index layer = 0; layer < p_.layers; ++layer) advance(member, layer, t);
        if (!p_.feeds()) continue;
        attend(member, t);
        member.phase([&](Index i) { feed(i, t); });
      }
      member.phase([&](Index i) {
        for (Index layer = 0; layer < p_.layers; ++layer) {
          this->put(slot(p_.c, layer, H), states_[layer].c, columns(H, i));
        }
      });
    });
  }

 private:
  struct State {
    Rows<T> h[2], c;
    Rows<T> dropped;  // h, as the next layer takes it
  };

  struct Products {
    ForwardProduct<T> ih, hh;
    NormedLstm<T> normed;
  };

  struct Slice {
    Products* layers;
    ForwardProduct<T> query, output;
    Rows<T> x, r;  // for one strip of one block of rows
  };

  bool has_norm() const { return shape_.has_c && p_.cells[0].has_norm(); }

  void set_up() {
    const Index B = p_.batch, G = shape_.gates * H, A = p_.query_size();
    states_ = scratch_.template make<State>(p_.layers);
    for (Index layer = 0; layer < p_.layers; ++layer) {
      for (Rows<T>& h : states_[layer].h) h = take_rows<T>(scratch_, B, H);
      if (shape_.has_c) states_[layer].c = take_rows<T>(scratch_, B, H);
      if (p_.dropout) states_[layer].dropped = take_rows<T>(scratch_, B, H);
    }
    wide_ = take_rows<T>(scratch_, B, larger(has_norm() ? G : H, A));
    attenders_ = scratch_.template make_each<SingleQuery<T>>(slices_, p_.attention);
    own_ = scratch_.template make<Slice>(slices_);
    for (Index i = 0; i < slices_; ++i) {
      Slice& slice = own_[i];
      const Range units = columns(H, i);
      slice.layers = scratch_.template make<Products>(p_.layers);
      for (Index layer = 0; layer < p_.layers; ++layer) {
        const Layer& cell = p_.cells[layer];
        const Weights& w = cell.weights[0];
        Products& own = slice.layers[layer];
        own.ih = {scratch_, matrix(w.ih, G, cell.input_size), w.bias_ih, shape_.gates, units,
                  pack_};
        own.hh = {scratch_, matrix(w.hh, G, H), w.bias_hh, shape_.gates, units, pack_};
        if (has_norm()) own.normed = {scratch_, cell, 0, false};
      }
      if (p_.query_weight) {
        slice.query = {scratch_, matrix(p_.query_weight, A, H), nullptr, 1, columns(A, i), pack_};
      }
      if (p_.feeds()) {
        slice.output = {scratch_, matrix(p_.output_weight, H, p_.joined_size()), nullptr, 1, units,
                        pack_};
      }
      for (Rows<T>* rows : {&slice.x, &slice.r}) {
        *rows = take_rows<T>(scratch_, smaller(B, kBlockRows), shape_.gates * kStripUnits);
      }
    }
  }

  void start(Index i) const {
    own_[i].query.prepare();
    own_[i].output.prepare();
    for (Index layer = 0; layer < p_.layers; ++layer) {
      const Products& own = own_[i].layers[layer];
      own.ih.prepare();
      own.hh.prepare();
      own.normed.prepare();
      this->fetch(states_[layer].h[0], this->h_before(layer, 0), columns(H, i));
      this->fetch(states_[layer].c, slot(p_.c, layer, H), columns(H, i));
    }
  }

  void attend(Member& member, Index t) const {
    if (p_.query_weight) {
      member.phase([&](Index i) {
        const Range own = columns(p_.query_size(), i);
        own_[i].query.apply(p_.batch, this->attending(t), {0, own.size()}, wide_.at(0, own.begin));
        this->put(slot(p_.queries, t, p_.query_size()), wide_, own);
      });
    }
    const Index V = p_.context_size();
    const Rows<T> contexts = p_.feeds() ? slot(p_.joined, t, V + H) : slot(p_.fed, t, V);
    const AttentionForward call{this->attention_at(t),
                                this->by_head(contexts, p_.attention.value_width),
                                this->per_key(p_.alignments, t)};
    member.phase([&](Index i) {
      Member alone(nullptr, 1, {0, 1});
      this->for_heads(i, [&](Index head) { attenders_[i].forward({call, head}, call, alone, 1); });
      if (p_.feeds()) this->put(contexts.at(0, V), states_[p_.layers - 1].h[~t & 1], columns(H, i));
    });
  }

  void advance(Member& member, Index layer, Index t) const {
    const State& state = states_[layer];
    member.phase([&](Index i) {
      const Range units = columns(H, i);
      const Index strips = ceil_div(units.size(), kStripUnits);
      for (Index first = 0; first < p_.batch; first += kBlockRows) {
        for (Index n = 0; n < strips; ++n) {
          // Back and forth, so that the weights that come first are still in the cache.
          const Index begin = (t & 1 ? strips - 1 - n : n) * kStripUnits;
          advance_strip(i, layer, t, {first, smaller(first + kBlockRows, p_.batch)},
                        {begin, smaller(begin + kStripUnits, units.size())});
        }
      }
      if (!has_norm()) conclude(layer, t, {0, p_.batch}, units);
    });
    if (!has_norm()) return;
    member.phase([&](Index i) {
      const Range rows = share(p_.batch, i, slices_);
      for (Index row = rows.begin; row < rows.end; ++row) {
        own_[i].layers[layer].normed.forward(wide_[row], state.c[row], state.c[row],
                                             state.h[~t & 1][row],
                                             this->saved(layer, t).at(row).data);
      }
      conclude(layer, t, rows, {0, H});
    });
  }

  void advance_strip(Index i, Index layer, Index t, Range rows, Range strip) const {
    const Slice& slice = own_[i];
    const State& state = states_[layer];
    const Index unit = columns(H, i).begin + strip.begin, count = strip.size();
    const Rows<T> input = layer == 0   ? slot(p_.fed, t, p_.cells[0].input_size)
                          : p_.dropout ? states_[layer - 1].dropped
                                       : states_[layer - 1].h[~t & 1];
    slice.layers[layer].ih.apply(rows.size(), input.at(rows.begin), strip, slice.x);
    slice.layers[layer].hh.apply(rows.size(), state.h[t & 1].at(rows.begin), strip, slice.r);
    const Rows<T> given = slot(p_.gates, t, shape_.gates * H), saved = this->saved(layer, t);
    for (Index row = rows.begin; row < rows.end; ++row) {
      T *x = slice.x[row - rows.begin], *r = slice.r[row - rows.begin];
      for (int gate = 0; layer == 0 && gate < shape_.gates; ++gate) {
        for (Index at = 0; at < count; at += 64 / sizeof(T)) {
          prefetch(given[row], 2 * given.stride + gate * H + unit + at);
        }
        add_row(x + gate * count, as_row(given[row] + gate * H + unit), count);
      }
      if (has_norm()) {
        sum_gates(H, {count, kStripUnits}, x, r, wide_[row] + unit);
        continue;
      }
      T* c = state.c.at(row, unit).data;
      const StateRun<T> run{state.h[t & 1][row] + unit, c, state.h[~t & 1][row] + unit, c};
      T* kept = saved.at(row, unit).data;
      if (shape_.has_c) {
        apply_cell<Lstm>(variant_, H, {count, kStripUnits}, x, r, run, kept, 4 * saved.stride);
      } else {
        apply_cell<Gru>(variant_, H, {count, kStripUnits}, x, r, run, kept, 4 * saved.stride);
      }
    }
  }

  void conclude(Index layer, Index t, Range rows, Range units) const {
    const State& state = states_[layer];
    const Index unit = units.begin, count = units.size();
    for (Index row = rows.begin; row < rows.end; ++row) {
      const T* h = state.h[~t & 1][row] + unit;
      store_row(as_row(this->h_before(layer, t + 1)[row] + unit), h, count);
      if (p_.saved) {
        T* entered = this->saved(layer, t)[row] + p_.cells[0].saved_size() + unit;
        store_row(as_row(entered), state.h[t & 1][row] + unit, count);
      }
      if (p_.dropout && layer + 1 < p_.layers) {
        multiply_row(state.dropped[row] + unit, h, as_row(this->dropout(layer, t)[row] + unit),
                     count);
      }
    }
  }

  void feed(Index i, Index t) const {
    const Range units = columns(H, i);
    own_[i].output.apply(p_.batch, slot(p_.joined, t, p_.joined_size()), {0, units.size()},
                         wide_.at(0, units.begin));
    for (Index row = 0; row < p_.batch; ++row) {
      const T* from = wide_[row] + units.begin;
      T* to = slot(p_.fed, t + 1, H)[row] + units.begin;
      for_vectors<T>(units.size(), [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
        store(to + at, tanh(load(from + at, lanes)), lanes);
      });
    }
  }

  const DecoderForward& p_;
  const Index H = p_.hidden();
  const CellShape shape_ = shape_of(p_.cells[0].cell);  // an LSTM's or a GRU's
  const Variant<T> variant_{p_.cells[0].options};
  State* states_ = nullptr;
  Slice* own_ = nullptr;
  SingleQuery<T>* attenders_ = nullptr;
  Rows<T> wide_;  // a product's results, within one phase or for a norm's
};

}  // namespace recurra::RECURRA_ISA
