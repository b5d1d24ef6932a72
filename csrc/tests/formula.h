// Judging a kernel by a scalar formula in double. Gradients are checked by differences.
#pragma once

#include <array>
#include <functional>
#include <random>

#include "kernels.h"
#include "tests/buffer.h"
#include "tests/harness.h"

namespace recurra::tests {

using Tensors = std::vector<Numbers>;
using Buffers = std::vector<Buffer>;

class Formula {
 public:
  using Function = std::function<Tensors(const Tensors&)>;

  // Seven significant bits, which every dtype holds.
  Numbers random(Index count, double scale) {
    Numbers numbers(count);
    for (double& number : numbers) number = (int(engine_() % 255) - 127) / 128.0 * scale;
    return numbers;
  }

  void define(const Tensors& at, const Function& function) {
    arguments = at;
    expected = function(at);
    for (const Numbers& result : expected) incoming.push_back(random(result.size(), 1));
    for (const Numbers& argument : at) direction_.push_back(random(argument.size(), 1));
    slope_ = (loss_at(1e-8, function) - loss_at(-1e-8, function)) / 2e-8;
  }

  static Buffers filled(const Tensors& tensors, Dtype dtype) {
    Buffers buffers;
    for (const Numbers& numbers : tensors) buffers.emplace_back(numbers, dtype);
    return buffers;
  }

  // Those from `first_wide` on have the compute dtype.
  static Buffers unwritten(const Tensors& tensors, Dtype dtype, std::size_t first_wide = -1) {
    Buffers buffers;
    for (const Numbers& numbers : tensors) {
      buffers.emplace_back(numbers.size(),
                           buffers.size() < first_wide ? dtype : compute_dtype(dtype));
    }
    return buffers;
  }

  void judge(const Buffers& results, const Buffers& grads, Dtype dtype,
             const std::string& name) const {
    const double tolerance = std::array{1e-5, 1e-12, 1e-3, 8e-3}[static_cast<int>(dtype)];
    bool close = true;
    for (std::size_t i = 0; i < expected.size(); ++i) {
      for (std::size_t j = 0; j < expected[i].size(); ++j) {
        const double truth = expected[i][j];
        close &= std::fabs(results[i][j] - truth) <= tolerance * (1 + std::fabs(truth));
      }
    }
    expect(close, name + ": results");
    double slope = 0, squares = 0;
    for (std::size_t i = 0; i < grads.size(); ++i) {
      for (std::size_t j = 0; j < direction_[i].size(); ++j) {
        slope += grads[i][j] * direction_[i][j];
        squares += grads[i][j] * grads[i][j];
      }
    }
    const double allowed = std::fmax(tolerance, 1e-6) * std::sqrt(squares);
    expect(std::isfinite(slope) && std::fabs(slope - slope_) <= allowed, name + ": gradients");
  }

  Tensors arguments, expected, incoming;

 private:
  double loss_at(double distance, const Function& function) const {
    Tensors moved = arguments;
    for (std::size_t i = 0; i < moved.size(); ++i) {
      for (std::size_t j = 0; j < moved[i].size(); ++j) moved[i][j] += distance * direction_[i][j];
    }
    const Tensors results = function(moved);
    double loss = 0;
    for (std::size_t i = 0; i < results.size(); ++i) {
      for (std::size_t j = 0; j < results[i].size(); ++j) {
        loss += (results[i][j] - expected[i][j]) * incoming[i][j];
      }
    }
    return loss;
  }

  std::mt19937 engine_{1};
  Tensors direction_;
  double slope_ = 0;
};

// Calls Problem(case).check(dtype, name) on every instruction set and dtype, under pools in turn.
template <class Problem, class Case, std::size_t N>
void check_everywhere(const std::string& family, const Case (&cases)[N]) {
  const std::pair<Schedule, Index> pools[] = {{Schedule::kOneCall, 1},
                                              {Schedule::kConcurrent, 2},
                                              {Schedule::kStaggered, 6},
                                              {Schedule::kBackwards, 4},
                                              {Schedule::kOneCall, 3}};
  int run = 0;
  for (const Case& c : cases) {
    Problem problem(c);
    for (const std::string& set : instruction_sets()) {
      if (set.find("vnni") != set.npos) continue;  // it differs only in packed products
      select_instruction_set(set);
      for (int dtype = 0; dtype < 4; ++dtype) {
        const auto [schedule, threads] = pools[run++ % 5];
        use_pool(schedule, threads);
        problem.check(static_cast<Dtype>(dtype),
                      family + " case " + std::to_string(&c - cases) + ", " + set + ", dtype " +
                          std::to_string(dtype) + ", " + std::to_string(threads) + " threads");
      }
    }
  }
}

}  // namespace recurra::tests
