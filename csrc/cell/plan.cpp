#include "cell/problem.h"

namespace recurra {
namespace {

// Work is counted in multiply-adds. An average instruction costs about this much for each column.
constexpr Index kColumnWork = 6;
// About ten microseconds, to start a thread and to pack the weights beside it.
constexpr Index kScanWorkPerThread = 1 << 20;
// About a microsecond: a stage that is shorter would mostly wait at its barrier.
constexpr Index kWorkPerStage = 48 << 10;
// Beyond this the weights leave a core's level-2 cache, and a slice gains by reading only a part.
constexpr Index kCachedWeightBytes = 1 << 20;
// A product of fewer rows waits for its weights.
constexpr Index kLeastGroupRows = 4;
// Half of a level-1 cache.
constexpr Index kLocalBytes = 16 << 10;
// A thread packs or reads all of the other operand, which takes about as long as a few of these.
constexpr Index kLeastPartTokens = 48, kLeastPartColumns = 128;

Index between_one_and(Index value, Index most) { return larger(1, smaller(value, most)); }
Index at_most(double value, Index most) {
  return value < most ? between_one_and(value, most) : most;
}

double numbers_in(const WeightShape& w) { return double(w.groups) * w.columns * w.depth; }

// Packing a weight, or writing one, costs about as much as 16 tokens.
Index product_threads(const TokenProduct& p, Index threads) {
  return at_most(numbers_in(p.shape) * (p.tokens + 16) / kScanWorkPerThread, threads);
}

}  // namespace

ScanPlan plan_scan(const Scan& scan, Index threads) {
  const CellCode& code = *scan.code;
  double weights = 0, row_work = 0;
  for (const Instruction& own : code.instructions) {
    if (own.op >= CellOp::product) {
      weights += double(own.to.width) * code.weights[own.detail.begin].depth;
    } else {
      row_work += kColumnWork * larger(own.to.width, 32);
    }
  }
  const double step_work = weights * larger(scan.batch, 2) + row_work * scan.batch;
  threads = at_most(step_work * scan.steps / kScanWorkPerThread, threads);

  // Slices until each one's weights stay in cache. Then groups, which never wait. Then slices
  // again.
  const Index bytes = size_of(scan.dtype), stages = larger(code.stages.size(), 1);
  const Index to_fit = at_most(weights * bytes / kCachedWeightBytes + 0.99, threads);
  const Index least_rows = weights > row_work ? kLeastGroupRows : 1;
  ScanPlan plan;
  plan.groups = between_one_and(scan.batch / least_rows, threads / to_fit);
  plan.slices = at_most(step_work / plan.groups / stages / kWorkPerStage, threads / plan.groups);
  plan.groups = between_one_and(threads / plan.slices, scan.batch);
  plan.block_rows = between_one_and(kLocalBytes / bytes / larger(code.widths[kLocal], 1), 16);
  return plan;
}

Range group_rows(const Scan& scan, Index group, Index groups) {
  if (!scan.lengths) return share(scan.batch, group, groups);
  // A token past the end still has its outputs zeroed, so no sequence is free.
  const auto tokens = [&](Index row) {
    return 1 + larger(0, smaller(scan.lengths[row], scan.steps));
  };
  Index total = 0;
  for (Index row = 0; row < scan.batch; ++row) total += tokens(row);
  const Range own = share(total, group, groups);
  Range rows;
  for (Index row = 0, before = 0; row < scan.batch; before += tokens(row++)) {
    rows.begin += before < own.begin;
    rows.end += before < own.end;
  }
  return rows;
}

ProductPlan plan_projection(const TokenProduct& p, Index threads) {
  threads = product_threads(p, threads);
  const double bytes = numbers_in(p.shape) * size_of(p.dtype);
  const Index to_fit = at_most(2 * bytes / kCachedWeightBytes + 0.99, threads);
  const Index token_parts = between_one_and(p.tokens / kLeastPartTokens, threads / to_fit);
  return {token_parts, threads / token_parts};
}

ProductPlan plan_weight_gradient(const TokenProduct& p, Index threads) {
  threads = product_threads(p, threads);
  const Index columns = p.shape.groups * p.shape.columns;
  const Index by_columns = between_one_and(columns / kLeastPartColumns, threads);
  const Index token_parts = between_one_and(p.tokens / kLeastPartTokens, threads / by_columns);
  return {token_parts, threads / token_parts};
}

}  // namespace recurra
