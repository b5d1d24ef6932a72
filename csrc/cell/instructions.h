// The instructions that keep to one row, each over a block of rows.
//
// Each rounds its result, as torch's op does. A fused multiply-add would let a threshold fall
// differently than in the loop.
#pragma once

#include "cell/problem.h"
#include "simd/functions.h"
#include "simd/operands.h"

namespace recurra::RECURRA_ISA {

// An instruction with the addresses of its first row.
template <class T>
class RowInstruction {
 public:
  RowInstruction(const Instruction& own, Index rows) : own_(own), rows_(rows) {}

  Rows<T> to, from[3];

  void run(const Run* runs) const {
    using V = Vec<T>;
    constexpr T kOne = 1;
#define RECURRA_CASE(name, operands, ...)          \
  case CellOp::name:                               \
    return map<operands, unrolling(CellOp::name)>( \
        [](const V* x) RECURRA_INLINE_LAMBDA -> V { return __VA_ARGS__; })
    switch (own_.op) {
      RECURRA_CASE(copy, 1, x[0]);
      RECURRA_CASE(neg, 1, -x[0]);
      RECURRA_CASE(abs, 1, abs(x[0]));
      RECURRA_CASE(floor, 1, floor(x[0]));
      RECURRA_CASE(round, 1, round(x[0]));
      RECURRA_CASE(sqrt, 1, sqrt(x[0]));
      RECURRA_CASE(exp, 1, exp(x[0]));
      RECURRA_CASE(expm1, 1, expm1(x[0]));
      RECURRA_CASE(log, 1, log(x[0]));
      RECURRA_CASE(log1p, 1, log1p(x[0]));
      RECURRA_CASE(erf, 1, erf(x[0]));
      RECURRA_CASE(sin, 1, sine<0>(x[0]));
      RECURRA_CASE(cos, 1, sine<1>(x[0]));
      RECURRA_CASE(sigmoid, 1, sigmoid(x[0]));
      RECURRA_CASE(tanh, 1, tanh(x[0]));
      RECURRA_CASE(add, 2, x[0] + x[1]);
      RECURRA_CASE(sub, 2, x[0] - x[1]);
      RECURRA_CASE(mul, 2, x[0] * x[1]);
      RECURRA_CASE(div, 2, x[0] / x[1]);
      RECURRA_CASE(pow, 2, pow(x[0], x[1]));
      RECURRA_CASE(maximum, 2, ((x[0] > x[1]) | (x[0] != x[0])) ? x[0] : x[1]);
      RECURRA_CASE(minimum, 2, ((x[0] < x[1]) | (x[0] != x[0])) ? x[0] : x[1]);
      RECURRA_CASE(lt, 2, x[0] < x[1] ? splat(T(1)) : V{});
      RECURRA_CASE(le, 2, x[0] <= x[1] ? splat(T(1)) : V{});
      RECURRA_CASE(eq, 2, x[0] == x[1] ? splat(T(1)) : V{});
      RECURRA_CASE(ne, 2, x[0] != x[1] ? splat(T(1)) : V{});
      RECURRA_CASE(sigmoid_slope, 2, x[0] * (x[1] * (kOne - x[1])));
      RECURRA_CASE(tanh_slope, 2, x[0] * (kOne - x[1] * x[1]));
      RECURRA_CASE(where, 3, x[0] != T(0) ? x[1] : x[2]);
      case CellOp::sum:
        return sum();
      case CellOp::take:
        return take(runs);
      case CellOp::product:
      case CellOp::product_plus:
        return;
    }
#undef RECURRA_CASE
  }

 private:
  static constexpr Index L = kLanes<T>;

  // The loop's own work counts only beside an operation of a few cycles.
  static constexpr int unrolling(CellOp op) {
    return (op >= CellOp::sqrt && op <= CellOp::tanh) || op == CellOp::pow ? 1 : 4;
  }

  // A broadcast operand is a few vectors that are read again and again.
  template <int N, int Unroll, class F>
  __attribute__((noinline)) void map(F f) const {
    const Index width = own_.to.width;
    alignas(64) T repeated[N][Unroll * L];
    for (Index row = 0; row < rows_; ++row) {
      const T* at[N];
      Index moves[N];
      RECURRA_UNROLL
      for (int i = 0; i < N; ++i) {
        at[i] = from[i][row];
        moves[i] = own_.from[i].width == 1 ? 0 : -1;
        if (moves[i]) continue;
        RECURRA_UNROLL
        for (int j = 0; j < Unroll; ++j) store(repeated[i] + j * L, splat(*at[i]));
        at[i] = repeated[i];
      }
      Vec<T> x[N];
      T* result = to[row];
      Index column = 0;
      for (; column + Unroll * L <= width; column += Unroll * L) {
        RECURRA_UNROLL
        for (int j = 0; j < Unroll; ++j) {
          RECURRA_UNROLL
          for (int i = 0; i < N; ++i) x[i] = load(at[i] + (column & moves[i]) + j * L);
          store(result + column + j * L, f(x));
        }
      }
      for (; column < width; column += L) {
        RECURRA_UNROLL
        for (int i = 0; i < N; ++i) x[i] = load(at[i] + (column & moves[i]), width - column);
        store(result + column, f(x), width - column);
      }
    }
  }

  // Four sums hide the latency of an addition, and shorten the chains of rounding.
  void sum() const {
    const Index groups = own_.to.width, size = own_.from[0].width / groups;
    for (Index row = 0; row < rows_; ++row) {
      for (Index group = 0; group < groups; ++group) {
        const T* x = from[0][row] + group * size;
        Vec<T> sums[4] = {};
        Index at = 0;
        for (; at + 4 * L <= size; at += 4 * L) {
          RECURRA_UNROLL
          for (int i = 0; i < 4; ++i) sums[i] += load(x + at + i * L);
        }
        for (; at < size; at += L) sums[0] += load(x + at, size - at);
        to[row][group] = total((sums[0] + sums[1]) + (sums[2] + sums[3]));
      }
    }
  }

  void take(const Run* runs) const {
    for (Index row = 0; row < rows_; ++row) {
      T* result = to[row];
      for (Index i = own_.detail.begin; i < own_.detail.end; result += runs[i++].count) {
        const Index count = runs[i].count, step = runs[i].step;
        const T* x = from[0][row] + runs[i].first;
        if (count >= L && (step == 0 || step == 1)) {
          for_vectors<T>(count, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
            store(result + at, step ? load(x + at, lanes) : splat(*x), lanes);
          });
        } else {
          for (Index at = 0; at < count; ++at) result[at] = x[at * step];
        }
      }
    }
  }

  const Instruction& own_;
  const Index rows_;
};

}  // namespace recurra::RECURRA_ISA
