#include "attention/plan.h"

#include "core/threads.h"

namespace recurra {
namespace {

// Work is counted in multiply-adds. A tanh takes about this many, and so does a multiply-add that
// waits for a cache, as those of a single query do.
constexpr double kSlowOperation = 8;
// What the softmax adds to each score, which is most of the work of a narrow head.
constexpr double kSoftmax = 16;
// About eight microseconds, several times what it costs to start a thread.
constexpr double kOperationsPerThread = 384 << 10;
// Each part of a head loads the keys for itself, which takes as long as a few queries.
constexpr Index kLeastQueries = 16;
// Each part also has its own copies of the keys, the values and their gradients.
constexpr double kBytesOfCopies = 1 << 30;

}  // namespace

Index attention_workers(const Attention& p, bool backward) {
  const Index heads = p.batch * p.heads;
  const bool single = p.queries == 1;
  const double pair = p.width * (p.weight ? kSlowOperation : 1) + p.value_width + kSoftmax;
  const double work = pair * heads * p.queries * p.band() * (single ? kSlowOperation / 2 : 1);
  const double worth = work * (backward ? 2 : 1) / kOperationsPerThread;
  const Index threads = worth < 2 ? 1 : thread_count();
  return worth < threads ? larger(static_cast<Index>(worth), 1) : threads;
}

AttentionPlan plan_attention(const Attention& p, bool backward) {
  const Index heads = p.batch * p.heads;
  AttentionPlan plan;
  plan.workers = attention_workers(p, backward);
  if (p.queries == 1) {
    if (!backward) plan.parts = larger(plan.workers / heads, 1);
  } else if (heads < 4 * plan.workers && heads % plan.workers != 0) {
    const double copies = 3.0 * heads * p.keys * (p.width + p.value_width) * sizeof(float);
    plan.parts = smaller(ceil_div(2 * plan.workers, heads), p.queries / kLeastQueries);
    plan.parts = larger(smaller(plan.parts, static_cast<Index>(kBytesOfCopies / copies)), 1);
  }
  plan.tasks = heads * plan.parts;
  plan.workers = smaller(plan.workers, plan.tasks);
  return plan;
}

}  // namespace recurra
