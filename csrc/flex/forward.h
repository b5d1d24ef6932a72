// The forward pass of one group of queries, with a running softmax over its chunks of keys.
#pragma once

#include "attention/plan.h"
#include "flex/chunk.h"

namespace recurra::RECURRA_ISA {

template <class T>
class FlexForward {
 public:
  FlexForward(Scratch& scratch, const flex::Forward& p)
      : p_(p),
        chunk_(scratch, p),
        score_(scratch, p, p, p.code->score),
        queries_(scratch, chunk_.lanes, p.width),
        context_(take_rows<T>(scratch, chunk_.lanes, p.value_width)) {}

  void run(const Head<T>& head, const QueryGroup& group, Segments segments,
           std::atomic<Index>& fault) {
    const Index queries = group.queries.size();
    std::fill_n(tops_, kGroupQueries, kExcluded<T>);
    std::fill_n(sums_, kGroupQueries, T(0));
    queries_.load_from(head.query, group.queries.begin, group.all(), p_.scale);
    score_.begin(group);
    Rows<T> so_far;
    chunk_.for_each(head, segments, [&] {
      queries_.multiply(chunk_.key.rows, chunk_.count, queries, chunk_.scores);
      std::copy_n(tops_, kGroupQueries, earlier_tops_);
      p_.code->score ? modify(fault) : mask(chunk_.scores.data, {0, chunk_.count});
      for (Index at = 0; at < queries; at += L) weigh(head, group.queries.begin, at);
      for (Index q = 0; so_far.data && q < queries; ++q) {
        multiply_all(context_[q], p_.value_width, shrinks_[q]);
      }
      gemm(queries, chunk_.count, chunk_.scores.transposed(),
           Right<T>::row_major(chunk_.value.rows, p_.value_width), context_, so_far);
      so_far = context_;
    });
    for (Index q = 0; q < queries; ++q) finish(head, group.queries.begin + q, q);
  }

 private:
  static constexpr int L = kLanes<T>;

  void modify(std::atomic<Index>& fault) {
    for (Index first = 0; first < chunk_.count; first += kTileKeys) {
      const Index count = smaller(kTileKeys, chunk_.count - first);
      const T* results = score_.forward({chunk_.keys + first, count}, chunk_.scores[first]);
      note_fault(fault, score_.fault(chunk_.bits + first, count));
      mask(results, {first, first + count});
    }
    chunk_.value.clear_unseen(chunk_.count, chunk_.scores, kExcluded<T>);
  }

  // Sets the scores of some of the chunk's keys, and raises each query's largest.
  void mask(const T* from, Range keys) {
    const Index lanes = chunk_.lanes;
    const QueryBits* bits = chunk_.bits + keys.begin;
    T* to = chunk_.scores[keys.begin];
    for (Index at = 0; at < lanes; at += L) {
      const Bits<T> lane_bits = TileInterpreter<T>::lane_bits() << at;
      Vec<T> top = load(tops_ + at), other = top;  // two chains hide the latency of a maximum
      for (Index k = 0, i = at; k < keys.size(); ++k, i += lanes) {
        const Vec<T> score = KeyChunk<T>::masked(load(from + i), bits[k], lane_bits);
        store(to + i, score);
        top = std::exchange(other, score > top ? score : top);
      }
      store(tops_ + at, other > top ? other : top);
    }
  }

  // Turns the scores of a vector of queries into weights, relative to their largest so far.
  void weigh(const Head<T>& head, Index first_query, Index at) {
    const Index count = chunk_.count, lanes = chunk_.lanes;
    T* column = chunk_.scores.data + at;
    const Vec<T> top = load(tops_ + at), base = top == kExcluded<T> ? Vec<T>{} : top;
    const Vec<T> shrink = decay(load(earlier_tops_ + at) - base);
    Vec<T> sum{};
    for (Index k = 0; k < count; ++k) {
      const Vec<T> weight = decay(load(column + k * lanes) - base);
      store(column + k * lanes, weight);
      sum += weight;
    }
    store(sums_ + at, load(sums_ + at) * shrink + sum);
    store(shrinks_ + at, shrink);
    if (p_.dropout == 0) return;
    const DropoutLanes<T> dropout(head, first_query + at);
    for (Index k = 0; k < count; ++k) {
      store(column + k * lanes, load(column + k * lanes) * dropout.at(chunk_.keys[k]));
    }
  }

  void finish(const Head<T>& head, Index query, Index q) const {
    const Index width = p_.value_width;
    const T top = tops_[q], sum = sums_[q];
    sum == 0 ? zero_row(context_[q], width) : multiply_all(context_[q], width, 1 / sum);
    store_row(head.of(p_.context)[query], context_[q], width);
    const auto number = [&](const Heads& tensor) -> T& {
      return *reinterpret_cast<T*>(head.of(tensor)[0].from(query).data);
    };
    number(p_.log_sums) = top + std::log(sum);
    number(p_.tops) = sum == sum ? top : sum;
    if (!p_.reserve) return;
    T* kept = head.reserve(query);
    kept[0] = top, kept[1] = sum;
    std::copy_n(context_[q], width, kept + kStatistics);
  }

  const flex::Forward& p_;
  KeyChunk<T> chunk_;
  TileInterpreter<T> score_;
  GroupRows<T> queries_;
  Rows<T> context_;
  T tops_[kGroupQueries], earlier_tops_[kGroupQueries];
  T sums_[kGroupQueries], shrinks_[kGroupQueries];
};

// Gives the number of a fault, or kNoFault.
template <class T>
Index flex_forward(const flex::Forward& p) {
  // Neighbouring groups see many of the same keys, which a thread then finds in its cache.
  constexpr Index kTaskGroups = 8;
  const Index groups = groups_of(p), parts = ceil_div(groups, kTaskGroups);
  const Index tasks = p.batch * p.heads * parts;
  const Index count = smaller(attention_workers(p, false), tasks);
  Scratch scratch;
  MaskLayout<T> layout(scratch, p, p, count);
  auto* workers = scratch.make_each<FlexForward<T>>(count, p);
  take_tasks(tasks, count, [&](Index worker, Index task) {
    const Head<T> head(p, task / parts);
    const Range own = share(groups, parts - 1 - task % parts, parts);
    for (Index index = own.begin; index < own.end; ++index) {
      const QueryGroup group = group_at(p, head.index, index);
      workers[worker].run(head, group, layout.of(group, worker), layout.fault);
    }
  });
  return layout.fault;
}

}  // namespace recurra::RECURRA_ISA
