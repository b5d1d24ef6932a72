// The backward pass of one group of queries. The scores are computed again.
//
//   dA = d_context value^T     dS = P * (dA * dropout - (d_context . context - d_log_sum))
#pragma once

#include "attention/run.h"
#include "flex/chunk.h"

namespace recurra::RECURRA_ISA {

template <class T>
class FlexBackward {
 public:
  FlexBackward(Scratch& scratch, const flex::Backward& p)
      : source_sums(scratch.make<double*>(p.sources.size())),
        p_(p),
        chunk_(scratch, p),
        score_(scratch, p, p, p.code->score),
        queries_(scratch, chunk_.lanes, p.width),
        grad_context_(scratch, chunk_.lanes, p.value_width),
        weights_(take_chunk<T>(scratch, chunk_.lanes)),
        grads_(take_chunk<T>(scratch, chunk_.lanes)),
        grad_query_(take_rows<T>(scratch, chunk_.lanes, p.width)),
        by_key_(take_rows<T>(scratch, kChunkKeys, larger(p.width, p.value_width))) {}

  // Adds to `sums`.
  void run(const Head<T>& head, const QueryGroup& group, Segments segments,
           const KeySums<T>& sums) {
    const Index queries = group.queries.size();
    const QueryBits live = begin(head, group);
    Rows<T> so_far;
    chunk_.for_each(head, segments, [&] {
      queries_.multiply(chunk_.key.rows, chunk_.count, queries, chunk_.scores);
      grad_context_.multiply(chunk_.value.rows, chunk_.count, queries, grads_);
      for (Index first = 0; first < chunk_.count; first += kTileKeys) {
        through_softmax(head, group, {first, smaller(first + kTileKeys, chunk_.count)});
      }
      if (p_.grad_value)
        add_products(weights_, grad_context_.rows, queries, sums.values, p_.value_width);
      if (p_.grad_key) add_products(grads_, queries_.rows, queries, sums.keys, p_.width);
      if (!p_.grad_query) return;
      if (p_.code->score) chunk_.key.clear_unseen(chunk_.count, grads_, 0);
      gemm(queries, chunk_.count, grads_.transposed(),
           Right<T>::row_major(chunk_.key.rows, p_.width), grad_query_, so_far);
      so_far = grad_query_;
    });
    for (Index q = 0; p_.grad_query && q < queries; ++q) {
      if (so_far.data) multiply_all(grad_query_[q], p_.width, T(p_.scale));
      const Row to = head.of(p_.grad_query)[group.queries.begin + q];
      so_far.data&& live >> q & 1 ? store_row(to, grad_query_[q], p_.width) : clear(to, p_.width);
    }
  }

  double** const source_sums;

 private:
  static constexpr int L = kLanes<T>;

  // Gives the queries that see any key. What the others hold, or are given, reaches nothing.
  QueryBits begin(const Head<T>& head, const QueryGroup& group) {
    const Index first = group.queries.begin;
    QueryBits live = 0;
    for (Index q = 0; q < group.queries.size(); ++q) {
      live |= QueryBits{head.reserve(first + q)[1] != 0} << q;
    }
    queries_.load_from(head.query, first, live, p_.scale);
    grad_context_.load_from(head.of(p_.grad_context), first, p_.grad_context ? live : 0);
    for (Index q = 0; q < kGroupQueries; ++q) {
      bases_[q] = inverses_[q] = means_[q] = 0;
      if (!(live >> q & 1)) continue;
      const T* kept = head.reserve(first + q);
      bases_[q] = kept[0], inverses_[q] = 1 / kept[1];
      Vec<T> sum{};
      for_vectors<T>(p_.value_width, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
        sum += load(grad_context_.rows[q] + at, lanes) * load(kept + kStatistics + at, lanes);
      });
      means_[q] = total(sum);
      if (p_.grad_log_sums) {
        means_[q] -= *reinterpret_cast<T*>(head.of(p_.grad_log_sums)[0].from(first + q).data);
      }
    }
    score_.begin(group);
    return live_ = live;
  }

  // Leaves the weights in weights_, and turns grads_ from dA into the gradient of the scaled
  // products.
  void through_softmax(const Head<T>& head, const QueryGroup& group, Range tile) {
    const Index lanes = chunk_.lanes, count = tile.size();
    const Index* keys = chunk_.keys + tile.begin;
    const QueryBits* bits = chunk_.bits + tile.begin;
    T *weights = weights_[tile.begin], *grads = grads_[tile.begin];
    const T* scores = chunk_.scores[tile.begin];
    if (p_.code->score) scores = score_.forward({keys, count}, chunk_.scores[tile.begin]);
    const auto drop = [&](T* numbers) {
      for (Index at = 0; p_.dropout > 0 && at < lanes; at += L) {
        const DropoutLanes<T> dropout(head, group.queries.begin + at);
        for (Index k = 0, i = at; k < count; ++k, i += lanes) {
          store(numbers + i, load(numbers + i) * dropout.at(keys[k]));
        }
      }
    };
    drop(grads);
    for (Index at = 0; at < lanes; at += L) {
      const Bits<T> lane_bits = TileInterpreter<T>::lane_bits() << at & live_;
      const Vec<T> base = load(bases_ + at), inverse = load(inverses_ + at),
                   mean = load(means_ + at);
      for (Index k = 0, i = at; k < count; ++k, i += lanes) {
        const Vec<T> score = KeyChunk<T>::masked(load(scores + i), bits[k], lane_bits);
        // A huge score may round another way this time, on another instruction set.
        Vec<T> probability = decay(at_most(score - base, T(0))) * inverse;
        probability = score == kExcluded<T> ? Vec<T>{} : probability;
        store(weights + i, probability);
        const Vec<T> grad = probability * (load(grads + i) - mean);
        store(grads + i, probability == 0 ? Vec<T>{} : grad);
      }
    }
    if (p_.code->score) score_.backward({keys, count}, weights, grads, source_sums);
    drop(weights);
  }

  // Adds, to each key's row of `sums`, its factors times the queries' rows.
  void add_products(Rows<T> factors, Rows<T> rows, Index queries, Rows<T> sums, Index width) const {
    const Right<T> right = Right<T>::row_major(rows, width);
    if (chunk_.is_consecutive()) {
      const Rows<T> own = sums.at(chunk_.keys[0]);
      return gemm(chunk_.count, queries, factors.left(), right, own, own);
    }
    gemm(chunk_.count, queries, factors.left(), right, by_key_, {});
    for (Index k = 0; k < chunk_.count; ++k)
      add_row(sums[chunk_.keys[k]], as_row(by_key_[k]), width);
  }

  const flex::Backward& p_;
  KeyChunk<T> chunk_;
  TileInterpreter<T> score_;
  GroupRows<T> queries_, grad_context_;
  Rows<T> weights_, grads_, grad_query_, by_key_;
  T bases_[kGroupQueries], inverses_[kGroupQueries], means_[kGroupQueries];
  QueryBits live_ = 0;
};

// Each thread has its own sums for a source, unless it is a table whose every place has one writer.
// The tasks then go to the threads in a fixed way, and their sums are added in order.
template <class T>
void flex_backward(const flex::Backward& p) {
  const AttentionPlan plan = plan_attention(p, true);
  Scratch scratch;
  MaskLayout<T> layout(scratch, p, p, plan.workers);
  auto* workers = scratch.make_each<FlexBackward<T>>(plan.workers, p);
  bool has_sums = false;
  for (std::size_t i = 0; i < p.sources.size(); ++i) {
    const flex::SourceKind& kind = p.code->sources[i];
    const bool apart = kind.axis == flex::Axis::kTable && (kind.by_sequence || p.batch == 1) &&
                       (kind.by_head || p.heads == 1) && kind.by_query;
    if (!p.sources[i].gradient || apart) continue;
    has_sums = true;
    for (Index worker = 0; worker < plan.workers; ++worker) {
      workers[worker].source_sums[i] = scratch.make<double>(p.sources[i].count());
    }
  }
  with_key_sums<T>(p, plan, has_sums, [&](Index worker, Index task, const KeySums<T>& sums) {
    const Head<T> head(p, task / plan.parts);
    const Range own = share(groups_of(p), plan.parts - 1 - task % plan.parts, plan.parts);
    for (Index k = 0; k < p.keys; ++k) sums.clear(p, k);
    for (Index index = own.begin; index < own.end; ++index) {
      const QueryGroup group = group_at(p, head.index, index);
      workers[worker].run(head, group, layout.of(group, worker), sums);
    }
  });
  for (std::size_t i = 0; i < p.sources.size(); ++i) {
    for (Index n = 0; workers[0].source_sums[i] && n < p.sources[i].count(); ++n) {
      double sum = 0;
      for (Index worker = 0; worker < plan.workers; ++worker)
        sum += workers[worker].source_sums[i][n];
      reinterpret_cast<T*>(p.sources[i].gradient)[n] = sum;
    }
  }
}

}  // namespace recurra::RECURRA_ISA
