#include "recurrence/plan.h"

#include <cstdlib>

namespace recurra {
namespace {

Index env(const char* n, Index d) { const char* v = getenv(n); return v ? atol(v) : d; }

// Work is counted in multiply-adds. With one row, a product waits for the level-2 cache and takes
// as long as this many rows would.
constexpr Index kLeastRows = 2;
// Starting a thread on a call costs about two microseconds; this is about four.
const Index kWorkPerThread = env("T_WPT", 256 << 10);
// Slices meet in a few hundred nanoseconds; this is about a microsecond.
const Index kWorkPerStep = env("T_WPS", 64 << 10);
// Recurrent weights of this size stay in a core's level-2 cache beside the other buffers.
const Index kCachedBytes = env("T_CB", 512 << 10);
// With fewer rows, a group would wait for its weights where slices would each read only a part.
constexpr Index kRowsPerGroup = 4;
// Packing the weights costs about as much as reading them in place for this many tokens.
const Index kTokensToPack = env("T_PACK", 32);
// Enough for a chunk's products to hide the streaming of their weights from memory.
const Index kChunkTokens = env("T_CHUNK", 192);

Index clamp(Index value, Index most) { return larger(1, smaller(value, most)); }

}  // namespace

Plan make_plan(const Layer& layer, Pass pass, Index threads) {
  const Timeline& time = layer.time;
  const Index tokens = time.tokens(), rows = ceil_div(tokens, time.steps);
  const Index recurrent =
      layer.gate_size() * layer.state_size() + layer.proj_size * layer.hidden_size;
  const Index weights = recurrent + layer.gate_size() * layer.input_size;

  const double work = double(weights) * larger(rows, kLeastRows) * time.steps * layer.directions *
                      (pass == Pass::kBackward ? 2 : 1);
  if (work < double(threads) * kWorkPerThread) threads = clamp(work / kWorkPerThread, threads);
  const Index per_direction = larger(threads / layer.directions, 1);

  Plan plan;
  plan.pack = tokens >= kTokensToPack;
  const auto useful_slices = [&](Index group_rows) {
    const double step = double(weights) * larger(group_rows, kLeastRows) / kWorkPerStep;
    const Index most = smaller(per_direction, ceil_div(layer.hidden_size, kUnitGrain));
    return step < most ? clamp(step, most) : most;
  };
  // Slices first, until each one's weights stay in cache. Then groups, which never wait for each
  // other but have their own copies of the weights, and of the gradients. Then slices again.
  const Index bytes = recurrent * size_of(compute_dtype(layer.dtype));
  const Index to_fit = clamp(ceil_div(bytes, kCachedBytes), useful_slices(rows));
  const Index worth_a_copy = larger(tokens / kChunkTokens, 1);
  plan.groups = clamp(smaller(rows / kRowsPerGroup, worth_a_copy), per_direction / to_fit);
  plan.slices = clamp(per_direction / plan.groups, useful_slices(ceil_div(rows, plan.groups)));
  plan.groups = clamp(per_direction / plan.slices, time.batch);
  plan.threads = smaller(threads, layer.directions * plan.groups * plan.slices);

  const Index group_rows = ceil_div(time.batch, plan.groups);
  plan.chunk_tokens = smaller(larger(kChunkTokens, group_rows), group_rows * time.steps);
  return plan;
}

}  // namespace recurra
