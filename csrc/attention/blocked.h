// Attention for many queries: blocks of them against all their keys, on one thread.
//
// A block's scores exist only while it is worked on. Its rows are whole, so the softmax needs no
// rescaling, and the backward pass needs neither the context nor the weights.
#pragma once

#include "attention/scores.h"
#include "attention/softmax.h"

namespace recurra::RECURRA_ISA {

template <class Score, class T>
class BlockedForward {
 public:
  BlockedForward(Scratch& scratch, const AttentionForward& p)
      : p_(p),
        part_(scratch, p),
        softmax_(scratch, p),
        score_(scratch, p, part_, {true, false}),
        weights_(part_.take_block(scratch)),
        values_(take_rows<T>(scratch, p.keys, p.value_width)),
        context_(take_rows<T>(scratch, part_.most_rows, p.value_width)) {}

  void run(const Head<T>& head, Range queries) {
    const Index width = p_.value_width;
    part_.begin(head, queries, softmax_.spare());
    score_.begin(head, part_);
    part_.load_keys(values_, head.value, width);
    part_.for_blocks([&](const Block& block) {
      score_.load_queries(head, part_, block);
      score_.scores(part_, block, weights_);
      for (Index q = block.queries.begin; q < block.queries.end; ++q) {
        softmax_.forward(head, p_, q, part_.attended(q), part_.own(weights_, block, q));
        part_.clear_others(weights_, block, q);
      }
      gemm(block.queries.size(), block.keys.size(), weights_.left(),
           part_.key_rows(values_, block, width), context_, {});
      part_.store_queries(head.of(p_.context), block, context_, width);
    });
  }

 private:
  const AttentionForward& p_;
  Part<T> part_;
  Softmax<T> softmax_;
  Score score_;
  Rows<T> weights_, values_, context_;
};

// What a part of a head adds to the gradients of all its keys and values.
template <class T>
struct KeySums {
  Rows<T> keys, values;
  double* bias = nullptr;  // each takes a term from every query in turn

  KeySums(Scratch& scratch, const AttentionBackward& p) {
    if (p.grad_key || p.weight) keys = take_rows<T>(scratch, p.keys, p.width);
    if (p.grad_value) values = take_rows<T>(scratch, p.keys, p.value_width);
    if (p.grad_key_bias) bias = scratch.take<double>(p.keys);
  }

  void clear(const Attention& p, Index k) const {
    if (keys.data) zero_row(keys[k], p.width);
    if (values.data) zero_row(values[k], p.value_width);
    if (bias) bias[k] = 0;
  }

  // These write the total of `count` parts, added in order.
  static void store(const AttentionBackward& p, const Head<T>& head, Range range,
                    const KeySums* parts, Index count) {
    const auto store_total = [&](Plane to, Rows<T> KeySums::* rows, Index width) {
      for (Index k = range.begin; to && k < range.end; ++k) {
        T* total = (parts[0].*rows)[k];
        for (Index i = 1; i < count; ++i) add_row(total, as_row((parts[i].*rows)[k]), width);
        store_row(to[k], total, width);
      }
    };
    store_total(head.of(p.grad_key), &KeySums::keys, p.width);
    store_total(head.of(p.grad_value), &KeySums::values, p.value_width);
  }

  static void store_bias(const AttentionBackward& p, const Head<T>& head, Range range,
                         const KeySums* parts, Index count) {
    T* row = reinterpret_cast<T*>(head.of(p.grad_key_bias).first.data);
    for (Index k = range.begin; row && k < range.end; ++k) {
      double total = 0;
      for (Index i = 0; i < count; ++i) total += parts[i].bias[k];
      row[k] = total;
    }
  }
};

template <class Score, class T>
class BlockedBackward {
 public:
  BlockedBackward(Scratch& scratch, const AttentionBackward& p)
      : p_(p),
        through_score_(p.grad_query || p.grad_key || p.grad_weight),
        part_(scratch, p),
        softmax_(scratch, p),
        score_(scratch, p, part_, {!p.kept, bool(p.grad_query)}),
        weights_(part_.take_block(scratch)),
        grads_(part_.take_block(scratch)),
        grad_context_(take_rows<T>(scratch, part_.most_rows, p.value_width)) {
    if (p.grad_query || p.weight) grad_query_ = take_rows<T>(scratch, part_.most_rows + 1, p.width);
    if (p.grad_context && (through_score_ || p.grad_bias || p.grad_key_bias || p.grad_centers)) {
      value_columns_ = take_rows<T>(scratch, round_up(p.value_width, kLanes<T>), p.keys);
    }
  }

  // Sets `sums`, and adds to `grad_weight`.
  void run(const Head<T>& head, Range queries, const KeySums<T>& sums, T* grad_weight) {
    part_.begin(head, queries, softmax_.spare());
    if (through_score_ || !p_.kept) score_.begin(head, part_);
    if (value_columns_.data) part_.load_key_columns(value_columns_, head.value, p_.value_width);
    for (Index k = 0; k < p_.keys; ++k) sums.clear(p_, k);
    part_.for_blocks([&](const Block& block) { run_block(head, block, sums, grad_weight); });
    // Zero times a NaN in another query or key may have reached these.
    for (Index k = part_.keys.begin; k < part_.keys.end; ++k) {
      if (!part_.uses(k)) sums.clear(p_, k);
    }
  }

 private:
  void run_block(const Head<T>& head, const Block& block, const KeySums<T>& sums, T* grad_weight) {
    const Index rows = block.queries.size(), keys = block.keys.size(), width = p_.value_width;
    if (through_score_ || !p_.kept) score_.load_queries(head, part_, block);
    if (!p_.kept) score_.scores(part_, block, weights_);
    if (p_.grad_context) part_.load_queries(grad_context_, block, head.of(p_.grad_context), width);
    if (value_columns_.data) {
      part_.multiply(block, grad_context_, value_columns_, width, grads_);
    } else {
      for (Index row = 0; row < rows; ++row) zero_row(grads_[row], keys);
    }
    for (Index q = block.queries.begin; q < block.queries.end; ++q) {
      softmax_.backward(head, p_, q, part_.attended(q), part_.own(weights_, block, q),
                        part_.own(grads_, block, q), sums.bias);
      part_.clear_others(weights_, block, q);
      part_.clear_others(grads_, block, q);
    }
    if (p_.grad_context && p_.grad_value) {
      const Rows<T> dv = sums.values.at(block.keys.begin);
      gemm(keys, rows, weights_.transposed(), Right<T>::row_major(grad_context_, width), dv, dv);
    }
    if (!through_score_) return;
    score_.gradients(part_, block, grads_, grad_query_, sums.keys.at(block.keys.begin),
                     grad_weight);
    if (p_.grad_query) part_.store_queries(head.of(p_.grad_query), block, grad_query_, p_.width);
  }

  const AttentionBackward& p_;
  bool through_score_;
  Part<T> part_;
  Softmax<T> softmax_;
  Score score_;
  Rows<T> weights_, grads_, grad_context_, grad_query_, value_columns_;
};

}  // namespace recurra::RECURRA_ISA
