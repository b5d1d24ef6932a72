#include "recurrence/plan.h"

#include "packed/matrix.h"

namespace recurra {
namespace {

// Work is counted in multiply-adds. With one row, a product waits for the level-2 cache and takes
// as long as this many rows would.
constexpr Index kLeastRows = 2;
// A few microseconds. Starting a thread costs about one, and far more if it has gone to
// sleep.
constexpr Index kWorkPerThread = 128 << 10;
// About a microsecond. Slices meet in 60 nanoseconds if they share a cache, else in a few hundred.
constexpr Index kWorkPerStep = 48 << 10;
// Weights of this size come from a core's level-2 cache, or most of them do.
constexpr Index kCachedBytes = 1 << 20;
// Weights beyond this size come from memory, or from a level-3 cache that they crowd.
constexpr Index kLargeBytes = 8 << 20;
// With fewer rows, a group would wait for its weights where slices would each read only a part.
constexpr Index kRowsPerGroup = 4;
// Packing costs as much as reading the weights in place for this many tokens: small, and large.
constexpr Index kTokensToPack[] = {32, 128};
// Enough for a chunk's products to hide the streaming of their weights: small, and large.
constexpr Index kChunkTokens[] = {192, 384};

Index clamp(Index value, Index most) { return larger(1, smaller(value, most)); }

// Narrow numbers take less time, and less room in the caches.
Index as_floats(const Layer& layer, const void* matrix, Index count) {
  if (!layer.frozen || !matrix) return count;
  return ceil_div(count, static_cast<Index>(static_cast<const PackedMatrix*>(matrix)->precision));
}

}  // namespace

Plan make_plan(const Layer& layer, Pass pass, Index threads) {
  const Timeline& time = layer.time;
  const Index tokens = time.tokens(), rows = ceil_div(tokens, time.steps);
  const Weights& w = layer.weights[0];
  const Index recurrent = as_floats(layer, w.hh, layer.gate_size() * layer.state_size()) +
                          as_floats(layer, w.hr, layer.proj_size * layer.hidden_size);
  const Index weights = recurrent + as_floats(layer, w.ih, layer.gate_size() * layer.input_size);

  const double work = double(weights) * larger(rows, kLeastRows) * time.steps * layer.directions *
                      (pass == Pass::kBackward ? 2 : 1);
  if (work < double(threads) * kWorkPerThread) threads = clamp(work / kWorkPerThread, threads);
  const Index per_direction = larger(threads / layer.directions, 1);

  Plan plan;
  const Index number_bytes = size_of(compute_dtype(layer.dtype));
  const bool large = weights * number_bytes >= kLargeBytes;
  // The backward pass reads weights along their rows, where packing gains less.
  plan.pack = tokens >= kTokensToPack[large || pass == Pass::kBackward];
  const auto useful_slices = [&](Index group_rows) {
    const double step = double(weights) * larger(group_rows, kLeastRows) / kWorkPerStep;
    const Index most = smaller(per_direction, ceil_div(layer.hidden_size, kUnitGrain));
    return step < most ? clamp(step, most) : most;
  };
  // Slices first, until each one's weights stay in cache. Then groups, which never wait for each
  // other but have their own copies of the weights, and of the gradients. Then slices again.
  const Index to_fit = clamp(ceil_div(recurrent * number_bytes, kCachedBytes), useful_slices(rows));
  const Index worth_a_copy = larger(tokens / kChunkTokens[large], 1);
  plan.groups = clamp(smaller(rows / kRowsPerGroup, worth_a_copy), per_direction / to_fit);
  plan.slices = clamp(per_direction / plan.groups, useful_slices(ceil_div(rows, plan.groups)));
  plan.groups = clamp(per_direction / plan.slices, time.batch);
  plan.threads = smaller(threads, layer.directions * plan.groups * plan.slices);

  const Index group_rows = ceil_div(time.batch, plan.groups);
  // A single sequence spends its time in the steps, and a longer chunk would only take memory.
  plan.chunk_tokens =
      smaller(larger(kChunkTokens[large && rows > 1], group_rows), group_rows * time.steps);
  return plan;
}

}  // namespace recurra
