// Attention's two passes: working memory for each thread, and the tasks that they take in turn.
//
// What a task computes does not depend on its thread, and sums across tasks are taken in order.
#pragma once

#include "attention/blocked.h"
#include "attention/plan.h"
#include "attention/short.h"
#include "attention/single.h"

namespace recurra::RECURRA_ISA {

inline bool is_single_query(const Attention& p) {
  const bool keys = p.key.strides[3] == 1 || p.width == 1;
  return p.queries == 1 && keys && (p.value.strides[3] == 1 || p.value_width == 1);
}

// The last queries come first, because under causality they take longest.
inline Range queries_of(const Attention& p, const AttentionPlan& plan, Index task) {
  return share(p.queries, plan.parts - 1 - task % plan.parts, plan.parts);
}

template <class Score, class T>
void blocked_forward(const AttentionForward& p, const AttentionPlan& plan) {
  Scratch scratch;
  auto* workers = scratch.make_each<BlockedForward<Score, T>>(plan.workers, p);
  take_tasks(plan.tasks, plan.workers, [&](Index worker, Index task) {
    const Range queries = queries_of(p, plan, task);
    if (queries.size()) workers[worker].run({p, task / plan.parts}, queries);
  });
}

template <class T, class F>
void for_short_heads(const Attention& p, const AttentionPlan& plan, F&& run) {
  const Index tasks = ceil_div(p.batch * p.heads, kLanes<T>), count = smaller(plan.workers, tasks);
  Scratch scratch;
  auto* workers = scratch.make_each<ShortHeads<T>>(count, p);
  take_tasks(tasks, count, [&](Index worker, Index task) { run(workers[worker], task); });
}

template <class T>
void attention_forward(const AttentionForward& p) {
  const AttentionPlan plan = plan_attention(p, false);
  if (p.is_short()) {
    return for_short_heads<T>(p, plan, [&](auto& heads, Index task) { heads.forward(p, task); });
  }
  if (!is_single_query(p)) {
    return (p.weight ? blocked_forward<AdditiveScore<T>, T>
                     : blocked_forward<DotScore<T>, T>)(p, plan);
  }
  Scratch scratch;
  auto* workers = scratch.make_each<SingleQuery<T>>(plan.workers, p);
  if (plan.parts == 1) {
    return take_tasks(plan.tasks, plan.workers, [&](Index worker, Index task) {
      Member alone(nullptr, 1, {0, 1});
      workers[worker].forward({p, task}, p, alone, 1);
    });
  }
  SliceProgress* progress = scratch.make<SliceProgress>(plan.tasks);
  run_teams(p.batch * p.heads, plan.parts, plan.workers, progress, [&](Index head, Member& member) {
    workers[head].forward({p, head}, p, member, plan.parts);
  });
}

// Calls run(worker, task, sums) for each task, which sets those sums, and then writes their totals.
// With `fixed`, a task's worker does not depend on timing.
template <class T, class F>
void with_key_sums(const AttentionBackward& p, const AttentionPlan& plan, bool fixed, F&& run) {
  Scratch scratch;
  const Index terms = plan.parts * p.group();  // of a key's gradient
  const bool whole = terms == 1;
  auto* sums = scratch.make_each<KeySums<T>>(whole ? plan.workers : plan.tasks, p);
  const auto take = [&](Index worker, Index task) {
    const KeySums<T>& own = sums[whole ? worker : task];
    run(worker, task, own);
    if (!whole) return;
    KeySums<T>::store(p, {p, task}, {0, p.keys}, &own, 1);
    KeySums<T>::store_bias(p, {p, task}, {0, p.keys}, &own, 1);
  };
  take_tasks(fixed ? plan.workers : plan.tasks, plan.workers, [&](Index worker, Index first) {
    const Index step = fixed ? plan.workers : plan.tasks;
    for (Index task = first; task < plan.tasks; task += step) take(fixed ? first : worker, task);
  });
  if (whole) return;
  take_tasks(plan.tasks, plan.workers, [&](Index, Index task) {
    const Index head = task / plan.parts, first = task - task % terms;
    KeySums<T>::store(p, {p, head}, share(p.keys, task % terms, terms), sums + first, terms);
    const Range keys = share(p.keys, task % plan.parts, plan.parts);
    KeySums<T>::store_bias(p, {p, head}, keys, sums + head * plan.parts, plan.parts);
  });
}

template <class Score, class T>
void blocked_backward(const AttentionBackward& p, const AttentionPlan& plan, Rows<T> grad_weight) {
  Scratch scratch;
  auto* workers = scratch.make_each<BlockedBackward<Score, T>>(plan.workers, p);
  with_key_sums<T>(p, plan, false, [&](Index worker, Index task, const KeySums<T>& sums) {
    workers[worker].run({p, task / plan.parts}, queries_of(p, plan, task), sums,
                        grad_weight.at(task).data);
  });
}

// Each task has a row of its own, and they are added in pairs to keep a large batch accurate.
template <class T>
void store_grad_weight(const AttentionBackward& p, Index parts, Rows<T> rows) {
  const Index terms = p.batch * parts;
  for (Index head = 0; head < p.heads; ++head) {
    const auto term = [&](Index i) {
      return rows[(i / parts * p.heads + head) * parts + i % parts];
    };
    for (Index gap = 1; gap < terms; gap *= 2) {
      for (Index i = 0; i + gap < terms; i += 2 * gap)
        add_row(term(i), as_row(term(i + gap)), p.width);
    }
    store_row(p.grad_weight.at(0, head)[0], term(0), p.width);
  }
}

template <class T>
void attention_backward(const AttentionBackward& p) {
  const AttentionPlan plan = plan_attention(p, true);
  if (p.is_short()) {
    return for_short_heads<T>(p, plan, [&](auto& heads, Index task) { heads.backward(p, task); });
  }
  Scratch scratch;
  Rows<T> grad_weight;
  if (p.weight) {
    grad_weight = take_rows<T>(scratch, plan.tasks, p.width);
    zero_row(grad_weight.data, plan.tasks * grad_weight.stride);
  }
  if (is_single_query(p) && p.group() == 1) {
    auto* workers = scratch.make_each<SingleQuery<T>>(plan.workers, p);
    take_tasks(plan.tasks, plan.workers, [&](Index worker, Index task) {
      workers[worker].backward({p, task}, p, grad_weight.at(task).data);
    });
  } else if (p.weight) {
    blocked_backward<AdditiveScore<T>>(p, plan, grad_weight);
  } else {
    blocked_backward<DotScore<T>>(p, plan, grad_weight);
  }
  if (p.grad_weight) store_grad_weight(p, plan.parts, grad_weight);
}

}  // namespace recurra::RECURRA_ISA
