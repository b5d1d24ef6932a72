// The decoder's backward loop. It takes only what the step before needs, and leaves each step's
// gradients of the gates, queries and contexts for the sums that are taken once, afterwards.
#pragma once

#include "decoder/team.h"

namespace recurra::RECURRA_ISA {

template <class T>
class DecoderBackwardLoop : DecoderTeam<T> {
  using Team = DecoderTeam<T>;
  using Team::columns, Team::matrix, Team::scratch_, Team::slices_, Team::slot, Team::pack_;

 public:
  explicit DecoderBackwardLoop(const DecoderBackward& problem)
      : Team(problem, Pass::kBackward), p_(problem) {}

  void run() {
    set_up();
    this->run_team([&](Member& member) {
      member.phase([&](Index i) { start(i); });
      for (Index t = p_.steps - 1; t >= 0; --t) {
        member.phase([&](Index i) { take_grad_output(i, t); });
        if (p_.feeds()) {
          member.phase([&](Index i) { through_output(i, t); });
          through_attention(member, t);
        }
        for (Index layer = p_.layers - 1; layer >= 0; --layer) {
          member.phase([&](Index i) { retreat(i, layer, t); });
          member.phase([&](Index i) { carry(i, layer, t); });
        }
        if (!p_.feeds()) through_attention(member, t);
      }
      member.phase([&](Index i) { finish(i); });
    });
    if (has_norm()) add_up_norms();
  }

 private:
  struct State {
    Rows<T> dh, dc;
  };

  struct Products {
    BackwardProduct<T> ih, hh;
    NormedLstm<T> normed;
  };

  struct Slice {
    Products* layers;
    BackwardProduct<T> query, to_context, to_h;
    T* unused;  // attention's share of the score weight's gradient
  };

  bool has_norm() const { return shape_.has_c && p_.cells[0].has_norm(); }
  Rows<T> top() const { return states_[p_.layers - 1].dh; }
  Rows<T> per_gate(void* data, Index layer, Index t) const {
    return slot(data, layer * p_.steps + t, shape_.gates * H);
  }

  void set_up() {
    const Index B = p_.batch, G = shape_.gates * H, V = p_.context_size();
    states_ = scratch_.template make<State>(p_.layers);
    for (Index layer = 0; layer < p_.layers; ++layer) {
      states_[layer].dh = take_rows<T>(scratch_, B, H);
      if (shape_.has_c) states_[layer].dc = take_rows<T>(scratch_, B, H);
    }
    d_input_ = take_rows<T>(scratch_, B, H);
    d_context_ = take_rows<T>(scratch_, B, V);
    attenders_ = scratch_.template make_each<SingleQuery<T>>(slices_, p_.attention);
    own_ = scratch_.template make<Slice>(slices_);
    for (Index i = 0; i < slices_; ++i) {
      Slice& slice = own_[i];
      const Range units = columns(H, i);
      slice.layers = scratch_.template make<Products>(p_.layers);
      for (Index layer = 0; layer < p_.layers; ++layer) {
        const Layer& cell = p_.cells[layer];
        Products& own = slice.layers[layer];
        own.ih = {scratch_, matrix(cell.weights[0].ih, G, cell.input_size),
                  columns(cell.input_size, i), pack_};
        own.hh = {scratch_, matrix(cell.weights[0].hh, G, H), units, pack_};
        if (has_norm()) own.normed = {scratch_, cell, 0, true};
      }
      if (p_.query_weight) {
        slice.query = {scratch_, matrix(p_.query_weight, p_.query_size(), H), units, pack_};
      }
      if (p_.feeds()) {
        const Matrix output = matrix(p_.output_weight, H, V + H);
        slice.to_context = {scratch_, output, columns(V, i), pack_};
        slice.to_h = {scratch_, output, {V + units.begin, V + units.end}, pack_};
      }
      slice.unused = take_rows<T>(scratch_, 1, p_.attention.width).data;
    }
  }

  void start(Index i) const {
    const Slice& slice = own_[i];
    const Range units = columns(H, i);
    for (const auto* product : {&slice.query, &slice.to_context, &slice.to_h}) product->prepare();
    zero_row(slice.unused, p_.attention.width);
    for (Index layer = 0; layer < p_.layers; ++layer) {
      slice.layers[layer].ih.prepare();
      slice.layers[layer].hh.prepare();
      slice.layers[layer].normed.prepare();
      this->fetch(states_[layer].dh, slot(p_.dh, layer, H), units);
      this->fetch(states_[layer].dc, slot(p_.dc, layer, H), units);
    }
    for (Index row = 0; row < p_.batch; ++row) zero_row(d_input_[row] + units.begin, units.size());
  }

  void finish(Index i) const {
    for (Index layer = 0; layer < p_.layers; ++layer) {
      this->put(slot(p_.dh, layer, H), states_[layer].dh, columns(H, i));
      this->put(slot(p_.dc, layer, H), states_[layer].dc, columns(H, i));
    }
    this->put(slot(p_.d_feed, 0, H), d_input_, columns(H, i));
  }

  void add(Rows<T> to, Rows<T> from, Range units) const {
    for (Index row = 0; from.data && row < p_.batch; ++row) {
      add_row(to[row] + units.begin, as_row(from[row] + units.begin), units.size());
    }
  }

  // With input feeding, the output is also the next step's input, and came from a tanh.
  void take_grad_output(Index i, Index t) const {
    const Range units = columns(H, i);
    add(p_.feeds() ? d_input_ : top(), slot(p_.grad_outputs, t, H), units);
    for (Index row = 0; p_.feeds() && row < p_.batch; ++row) {
      const T *output = slot(p_.fed, t + 1, H)[row] + units.begin,
              *grad = d_input_[row] + units.begin;
      T* to = slot(p_.d_outputs, t, H)[row] + units.begin;
      for_vectors<T>(units.size(), [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
        const Vec<T> y = load(output + at, lanes);
        store(to + at, load(grad + at) * (1 - y * y), lanes);
      });
    }
  }

  void through_output(Index i, Index t) const {
    const Rows<T> grad = slot(p_.d_outputs, t, H), dh = top().at(0, columns(H, i).begin);
    own_[i].to_h.apply(p_.batch, grad, dh, dh);
    to_context(own_[i].to_context, grad, i, t);
  }

  void to_context(const BackwardProduct<T>& product, Rows<T> grad, Index i, Index t) const {
    const Range own = columns(p_.context_size(), i);
    product.apply(p_.batch, grad, d_context_.at(0, own.begin));
    this->put(slot(p_.d_contexts, t, p_.context_size()), d_context_, own);
  }

  void through_attention(Member& member, Index t) const {
    const Rows<T> d_queries = slot(p_.d_queries, t, p_.query_size());
    AttentionBackward call;
    static_cast<Attention&>(call) = this->attention_at(t);
    call.grad_context = this->by_head(d_context_, call.value_width);
    call.grad_weights = this->per_key(p_.grad_alignments, t);
    call.grad_query = this->by_head(d_queries, call.width);
    member.phase([&](Index i) {
      this->for_heads(
          i, [&](Index head) { attenders_[i].backward({call, head}, call, own_[i].unused); });
    });
    member.phase([&](Index i) {
      if (!p_.query_weight) return add(top(), d_queries, columns(H, i));
      const Rows<T> dh = top().at(0, columns(H, i).begin);
      own_[i].query.apply(p_.batch, d_queries, dh, dh);
    });
  }

  void retreat(Index i, Index layer, Index t) const {
    const State& state = states_[layer];
    const Rows<T> saved = this->saved(layer, t);
    const Rows<T> dx = per_gate(p_.dx, layer, t), dr = per_gate(p_.dr, layer, t);
    if (has_norm()) {
      const NormedLstm<T>& normed = own_[i].layers[layer].normed;
      const Range rows = share(p_.batch, i, slices_);
      for (Index row = rows.begin; row < rows.end; ++row) {
        normed.backward(saved[row], state.dh[row], state.dc[row], dx[row], nullptr);
      }
      return normed.close_sums();
    }
    const Range units = columns(H, i);
    for (Index row = 0, unit = units.begin; row < p_.batch; ++row) {
      const GradientRun<T> run{state.dh[row] + unit, state.dc.at(row, unit).data, dx[row] + unit,
                               dr[row] + unit, nullptr};
      if (shape_.has_c) {
        retreat_cell<Lstm>(variant_, H, units.size(), saved[row] + unit, run, 2 * saved.stride);
      } else {
        retreat_cell<Gru>(variant_, H, units.size(), saved[row] + unit, run, 2 * saved.stride);
      }
    }
  }

  // Through a cell's two products.
  void carry(Index i, Index layer, Index t) const {
    const Products& own = own_[i].layers[layer];
    const Range units = columns(H, i);
    const Rows<T> dh = states_[layer].dh.at(0, units.begin), dx = per_gate(p_.dx, layer, t);
    own.hh.apply(p_.batch, per_gate(p_.dr, layer, t), dh, shape_.has_c ? Rows<T>{} : dh);
    if (layer == 0 && !p_.feeds()) return to_context(own.ih, dx, i, t);
    own.ih.apply(p_.batch, dx, d_input_.at(0, units.begin));
    if (layer == 0) return;
    for (Index row = 0; p_.dropout && row < p_.batch; ++row) {
      T* grad = d_input_[row] + units.begin;
      multiply_row(grad, grad, as_row(this->dropout(layer - 1, t)[row] + units.begin),
                   units.size());
    }
    add(states_[layer - 1].dh, d_input_, units);
  }

  void add_up_norms() const {
    T* sum = static_cast<T*>(p_.d_norms);
    for (Index layer = 0; layer < p_.layers; ++layer) {
      const Layer& cell = p_.cells[layer];
      for (int n = 0; n < cell.norm_count(); sum += cell.norm_size(n++)) {
        for (Index i = 0; i < slices_; ++i) {
          const T* term = own_[i].layers[layer].normed.sums(n);
          for (Index k = 0; k < cell.norm_size(n); ++k) sum[k] = term[k] + (i ? sum[k] : 0);
        }
      }
    }
  }

  const DecoderBackward& p_;
  const Index H = p_.hidden();
  const CellShape shape_ = shape_of(p_.cells[0].cell);  // an LSTM's or a GRU's
  const Variant<T> variant_{p_.cells[0].options};
  State* states_ = nullptr;
  Slice* own_ = nullptr;
  SingleQuery<T>* attenders_ = nullptr;
  Rows<T> d_input_, d_context_;  // the first is of a layer's input, if that is as wide as h
};

}  // namespace recurra::RECURRA_ISA
