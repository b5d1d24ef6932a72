#include <cmath>
#include <deque>

#include "kernels.h"
#include "tests/buffer.h"
#include "tests/harness.h"

namespace recurra::tests {
namespace {

struct Shape {
  Index heads, group, queries, keys, width, block;
  // Of the places along the keys, in a table with a number for each pair. With 0, the table has
  // five numbers, and some places lie outside it, which then read its first.
  Index step;
};

Numbers waves(Index count, int seed) {
  Numbers numbers(count);
  for (Index i = 0; i < count; ++i) numbers[i] = std::round(16 * std::sin(1.7 * i + seed)) / 16;
  return numbers;
}

// The mask is by_key[j] <= by_query[i]. The score gains by_distance[i - j] + table[row[i] +
// column[j]].
flex::Code code_of() {
  using flex::Axis;
  flex::Code code;
  for (const Axis axis : {Axis::kQuery, Axis::kKey, Axis::kDistance, Axis::kTable}) {
    code.sources.push_back({axis, false, false, false, false});
  }
  for (const Axis axis : {Axis::kQuery, Axis::kKey}) {
    code.sources.push_back({axis, true, false, false, false});
  }
  code.append(code.mask, "source", {}, 1, 0);
  code.append(code.mask, "source", {}, 0, 0);
  code.append(code.mask, "le", {0, 1}, 0, 0);
  code.mask.result = 2, code.mask.gradient = 3;
  code.append(code.score, "score", {}, 0, 0);
  code.append(code.score, "source", {}, 2, 0);
  code.append(code.score, "source", {}, 4, 0);
  code.append(code.score, "source", {}, 5, 0);
  code.append(code.score, "iadd", {2, 3}, 0, 0);
  code.append(code.score, "gather", {4}, 3, 0);
  code.append(code.score, "add", {0, 1}, 0, 0);
  code.append(code.score, "add", {6, 5}, 0, 0);
  code.append(code.score, "gradient", {}, 0, 0);
  code.score.result = 7, code.score.gradient = 8;
  code.score.gradients = {{8, 0}, {8, 1}, {8, 5}};
  code.check();
  return code;
}

void check(const Shape& s, Dtype dtype, const std::string& name) {
  const flex::Code code = code_of();
  const Dtype wide = compute_dtype(dtype);
  const Index Q = s.queries, K = s.keys, D = s.width, shared = s.heads / s.group;
  std::deque<Buffer> buffers;
  const auto heads = [&](Buffer buffer, Index rows, Index columns, Index group = 1) {
    Buffer& own = buffers.emplace_back(std::move(buffer));
    return Heads{own.data(), own.dtype(), {0, rows * columns, columns, 1}, group};
  };
  const Numbers query = waves(s.heads * Q * D, 1), key = waves(shared * K * D, 2);
  const Numbers by_query = waves(Q, 3), by_key = waves(K, 4), by_distance = waves(Q + K - 1, 5);
  const Index length = s.step ? Q * K : 5;
  const Numbers table = waves(length, 6);
  std::vector<Index> row_of(Q), column_of(K);
  for (Index i = 0; i < Q; ++i) row_of[i] = s.step ? i * K : 0;
  for (Index j = 0; j < K; ++j) column_of[j] = s.step > 0 ? j : s.step ? K - 1 - j : j % 9 - 2;

  flex::Forward p;
  p.dtype = dtype, p.batch = 1, p.heads = s.heads, p.queries = Q, p.keys = K;
  p.width = p.value_width = p.kept = D, p.scale = 0.25, p.code = &code;
  p.query = heads({query, dtype}, Q, D);
  p.key = p.value = heads({key, dtype}, K, D, s.group);
  p.reserve = heads({s.heads * Q * (kStatistics + D), wide}, 1, 1).data;
  p.context = heads({s.heads * Q * D, dtype}, Q, D);
  p.tops = heads({s.heads * Q, wide}, 1, Q);
  p.log_sums = heads({s.heads * Q, wide}, 1, Q);
  const Buffer& log_sums = buffers.back();
  for (const Numbers* own : {&by_query, &by_key, &by_distance, &table}) {
    p.sources.push_back({heads({*own, wide}, 1, 1).data, 1, 1, Index(own->size())});
  }
  p.sources.push_back({reinterpret_cast<char*>(row_of.data()), 1, 1, Q});
  p.sources.push_back({reinterpret_cast<char*>(column_of.data()), 1, 1, K});
  const Index rows = ceil_div(Q, s.block), columns = ceil_div(K, s.block);
  std::vector<Index> counts(rows, columns), blocks(rows * columns);
  for (Index i = 0; i < rows * columns; ++i) blocks[i] = columns - 1 - i % columns;
  p.blocks = {1, 1, rows, s.block, s.block, {counts.data(), blocks.data(), columns}, {}};
  expect(selected_kernels().flex_forward(p) == flex::kNoFault, name + ": no fault");

  // With a gradient of one for each log-sum-exp, a score's gradient is its probability.
  flex::Backward back;
  static_cast<Attention&>(back) = p;
  static_cast<flex::Functions&>(back) = p;
  back.grad_log_sums = heads({Numbers(s.heads * Q, 1), wide}, 1, Q);
  back.grad_context = heads({Numbers(s.heads * Q * D, 0), dtype}, Q, D);
  back.grad_query = heads({s.heads * Q * D, dtype}, Q, D);
  back.grad_key = heads({shared * K * D, dtype}, K, D, s.group);
  back.grad_value = heads({shared * K * D, dtype}, K, D, s.group);
  back.sources[3].gradient = heads({Numbers(length), wide}, 1, 1).data;
  const Buffer& grad_table = buffers.back();
  back.sources[2].gradient = heads({Numbers(Q + K - 1), wide}, 1, 1).data;
  selected_kernels().flex_backward(back);

  bool right = true;
  Numbers of_distance(Q + K - 1), of_table(length), terms(K);
  for (Index row = 0; row < s.heads * Q; ++row) {
    const Index i = row % Q;
    const auto place = [&](Index j) { return row_of[i] + column_of[j]; };
    const auto inside = [&](Index j) { return place(j) >= 0 && place(j) < length; };
    double sum = 0;
    for (Index j = 0; j < K; ++j) {
      double score = by_distance[i - j + K - 1] + table[inside(j) ? place(j) : 0];
      for (Index d = 0; d < D; ++d) {
        score += query[row * D + d] * key[(row / Q / s.group * K + j) * D + d] / 4;
      }
      sum += terms[j] = by_key[j] <= by_query[i] ? std::exp(score) : 0;
    }
    right &= sum == 0 ? log_sums[row] == -INFINITY : std::abs(log_sums[row] - std::log(sum)) < 1e-4;
    for (Index j = 0; sum && j < K; ++j) {
      of_distance[i - j + K - 1] += terms[j] / sum;
      if (inside(j)) of_table[place(j)] += terms[j] / sum;
    }
  }
  for (Index i = 0; i < length; ++i) right &= std::abs(grad_table[i] - of_table[i]) < 1e-4;
  for (Index i = 0; i < Q + K - 1; ++i)
    right &= std::abs(buffers.back()[i] - of_distance[i]) < 1e-4;
  expect(right, name);
}

}  // namespace

void test_flex() {
  const Shape shapes[] = {{1, 1, 1, 1, 1, 1, 0},
                          {2, 2, 70, 101, 16, 24, 1},
                          {2, 1, 5, 230, 17, 128, 0},
                          {2, 1, 35, 80, 3, 128, -1}};
  const Dtype dtypes[] = {Dtype::kFloat64, Dtype::kFloat32, Dtype::kBfloat16, Dtype::kFloat64};
  for (const std::string& name : instruction_sets()) {
    select_instruction_set(name);
    for (int i = 0; i < 4; ++i) {
      use_pool(i == 1 ? Schedule::kStaggered : Schedule::kBackwards, 3);
      check(shapes[i], dtypes[i], "flex " + std::to_string(i) + " on " + name);
    }
  }
}

}  // namespace recurra::tests
