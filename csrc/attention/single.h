// Attention for one query, as a decoder asks at each step.
//
// Each key and value is used once, so they are read where they lie, and tanh is not factored.
#pragma once

#include "attention/softmax.h"
#include "attention/terms.h"
#include "core/threads.h"
#include "simd/operands.h"

namespace recurra::RECURRA_ISA {

// Both passes need the rows of the keys and values to be contiguous.
template <class T>
class SingleQuery {
 public:
  SingleQuery(Scratch& scratch, const Attention& p)
      : softmax_(scratch, p),
        query_(scratch.take<T>(p.width + L)),
        weight_(scratch.take<T>(p.width + L)),
        grad_query_(scratch.take<T>(p.width + L)),
        context_(scratch.take<T>(p.value_width + L)),
        partial_(take_rows<T>(scratch, 2, larger(p.width, p.value_width))),
        row_(scratch.take<T>(p.band() + 2 * L)),
        grads_(scratch.take<T>(p.band() + 2 * L)) {}

  // A team's slices share this object. They divide the keys, and then the columns of the values.
  void forward(const Head<T>& head, const AttentionForward& p, Member& member, Index slices) {
    member.phase([&](Index slice) {
      if (slice == 0) begin(head);
    });
    member.phase([&](Index slice) { score(head, share(keys_.size(), slice, slices, L)); });
    member.phase([&](Index slice) {
      if (slice == 0) softmax_.forward(head, p, 0, keys_, row_);
    });
    member.phase([&](Index slice) {
      const Range columns = share(p.value_width, slice, slices, 64 / sizeof(T));
      if (!columns.size()) return;
      T* sums = context_ + columns.begin;
      weigh(row_, head.value, columns, sums);
      store_row(head.of(p.context)[0].from(columns.begin), sums, columns.size());
    });
  }

  // Adds to `grad_weight`.
  void backward(const Head<T>& head, const AttentionBackward& p, T* grad_weight) {
    begin(head);
    const Range all{0, keys_.size()};
    if (!p.kept) score(head, all);
    if (p.grad_context && all.size()) {
      load_row(context_, head.of(p.grad_context)[0], p.value_width);
      sum_rows<KeyAlone>(context_, context_, head.value, all, p.value_width, grads_);
    } else {
      zero_row(context_, p.value_width);
      zero_row(grads_, all.size());
    }
    softmax_.backward(head, p, 0, keys_, row_, grads_);
    store_outer(head.of(p.grad_value), p.keys, row_, context_, p.value_width);
    if (!p.weight) {
      store_outer(head.of(p.grad_key), p.keys, grads_, query_, p.width);
      if (p.grad_query) weigh(grads_, head.key, {0, p.width}, grad_query_);
    } else if (p.grad_query || p.grad_key || p.grad_weight) {
      additive_gradients(head, head.of(p.grad_key), grad_weight);
    }
    if (p.grad_query) store_row(head.of(p.grad_query)[0], grad_query_, p.width);
  }

 private:
  static constexpr int L = kLanes<T>;
  // Sums over keys go in runs of this many, which keeps long ones accurate.
  static constexpr Index kRun = 64;

  void begin(const Head<T>& head) {
    const Attention& p = head.problem;
    keys_ = head.attended(0, softmax_.spare());
    load_row(query_, head.query[0], p.width);
    if (p.weight) load_row(weight_, head.of(p.weight)[0], p.width);
  }

  // `some` counts from the first key that is attended to.
  template <class Form>
  void sum_rows(const T* query, const T* weight, Plane rows, Range some, Index width, T* to) const {
    if (!some.size()) return;
    const Row first = rows[keys_.begin + some.begin];
    with_stored<T>(first.data, first.dtype, [&](const auto* from) {
      sum_terms<Form>(query, weight, from, rows.stride, some.size(), width, to + some.begin);
    });
  }

  void score(const Head<T>& head, Range some) const {
    const Attention& p = head.problem;
    if (p.weight) return sum_rows<PlainTanh>(query_, weight_, head.key, some, p.width, row_);
    sum_rows<KeyAlone>(query_, query_, head.key, some, p.width, row_);
  }

  // sums = sum_k factors[k] * rows[k][columns]. A row whose factor is zero is not read.
  void weigh(const T* factors, Plane rows, Range columns, T* sums) const {
    T* partial = partial_[0] + columns.begin;
    zero_row(sums, columns.size());
    zero_row(partial, columns.size());
    with_stored<T>(rows.first.data, rows.first.dtype, [&](const auto* base) {
      constexpr int kAtOnce = 4;
      decltype(base) from[kAtOnce];
      Vec<T> by[kAtOnce];
      const auto add = [&](auto count, int first) RECURRA_INLINE_LAMBDA {
        for_vectors<T>(columns.size(), [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
          Vec<T> sum{};
          RECURRA_UNROLL
          for (int i = 0; i < count.value; ++i) {
            sum += by[first + i] * load_as<T>(from[first + i] + at, lanes);
          }
          store(partial + at, load(partial + at) + sum);
        });
      };
      int waiting = 0;
      for (Index k = 0; k < keys_.size(); ++k) {
        if (k % kRun == kRun - 1) move_into(sums, partial, columns.size());
        if (factors[k] == 0) continue;
        from[waiting] = base + (keys_.begin + k) * rows.stride + columns.begin;
        by[waiting++] = splat(factors[k]);
        if (waiting < kAtOnce) continue;
        add(std::integral_constant<int, kAtOnce>{}, 0);
        waiting = 0;
      }
      while (waiting > 0) add(std::integral_constant<int, 1>{}, --waiting);
    });
    move_into(sums, partial, columns.size());
  }

  static void move_into(T* sums, T* partial, Index count) {
    add_row(sums, as_row(partial), count);
    zero_row(partial, count);
  }

  // Calls f(k, factor, row) for the keys whose factor is not zero, and clears the others' rows.
  template <class F>
  void for_results(Plane to, Index count, const T* factors, Index width, F&& f) const {
    with_stored<T>(to.first.data, to.first.dtype, [&](auto* base) {
      for (Index k = 0; k < count; ++k) {
        const T factor = k >= keys_.begin && k < keys_.end ? factors[k - keys_.begin] : 0;
        if (factor != 0) {
          f(k, splat(factor), to ? base + k * to.stride : nullptr);
        } else if (to) {
          clear(to[k], width);
        }
      }
    });
  }

  void store_outer(Plane to, Index count, const T* factors, const T* vector, Index width) const {
    if (!to) return;
    for_results(to, count, factors, width, [&](Index, Vec<T> factor, auto* row) {
      for_vectors<T>(width, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
        store_as<T>(row + at, factor * load(vector + at), lanes);
      });
    });
  }

  void additive_gradients(const Head<T>& head, Plane grad_key, T* grad_weight) const {
    const Attention& p = head.problem;
    zero_row(grad_query_, p.width);
    T *dq = partial_[0], *dw = partial_[1];
    zero_row(dq, p.width);
    zero_row(dw, p.width);
    Index done = 0;
    const auto end_run = [&] {
      move_into(grad_query_, dq, p.width);
      move_into(grad_weight, dw, p.width);
    };
    grad_key.first.dtype = p.dtype;  // also when it is absent
    for_results(grad_key, p.keys, grads_, p.width, [&](Index k, Vec<T> ds, auto* row) {
      const auto* key = reinterpret_cast<decltype(row)>(head.key[k].data);
      for_vectors<T>(p.width, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
        const auto t = PlainTanh::one(load(query_ + at) + load_as<T>(key + at, lanes));
        const Vec<T> grad = ds * t.slope * load(weight_ + at);
        store(dw + at, load(dw + at) + ds * t.value);
        store(dq + at, load(dq + at) + grad);
        if (row) store_as<T>(row + at, grad, lanes);
      });
      if (++done % kRun == 0) end_run();
    });
    end_run();
  }

  Softmax<T> softmax_;
  T *query_, *weight_, *grad_query_, *context_;
  Rows<T> partial_;
  T *row_, *grads_;
  Range keys_;
};

}  // namespace recurra::RECURRA_ISA
