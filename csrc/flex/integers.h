// The bytecode's integer instructions. They wrap on overflow, and no operand can make them trap.
#pragma once

#include "flex/problem.h"
#include "simd/vector.h"

namespace recurra::RECURRA_ISA {

// A count is a multiple of this, so the compiler vectorises without a remainder.
constexpr Index kIntegerRun = 32;

template <class To, class A, class B, class F>
__attribute__((noinline)) void map_integers(To* __restrict to, const A* __restrict a,
                                            const B* __restrict b, Index count, F f) {
  for (Index first = 0; first < count; first += kIntegerRun) {
    for (Index i = 0; i < kIntegerRun; ++i) to[first + i] = f(a[first + i], b[first + i]);
  }
}

inline Index truncated_quotient(Index a, Index b) {
  if (a >= 0 && a < b) return 0;  // as for an index that is taken modulo its axis
  return b == 0 ? 0 : b == -1 ? Index(0 - std::uint64_t(a)) : a / b;
}

inline Index floored_quotient(Index a, Index b) {
  const Index quotient = truncated_quotient(a, b);
  return quotient - ((a ^ b) < 0 && b != 0 && b != -1 && quotient * b != a);
}

template <class T>
void run_on_integers(flex::Op op, void* to, void* const* from, Index count) {
  using flex::Op;
  using Wrapping = std::uint64_t;
  const auto integers = [&](int i) { return static_cast<const Index*>(from[i]); };
  const T* floats = static_cast<const T*>(from[0]);
  Index* result = static_cast<Index*>(to);
#define RECURRA_CASE(name, To, Operand, ...)                                   \
  case Op::name:                                                               \
    return map_integers(static_cast<To*>(to), integers(0), integers(1), count, \
                        [](Operand a, Operand b) -> To { return __VA_ARGS__; })
  switch (op) {
    RECURRA_CASE(iadd, Index, Wrapping, a + b);
    RECURRA_CASE(isub, Index, Wrapping, a - b);
    RECURRA_CASE(imul, Index, Wrapping, a * b);
    RECURRA_CASE(ifloor, Index, Index, floored_quotient(a, b));
    RECURRA_CASE(itrunc, Index, Index, truncated_quotient(a, b));
    RECURRA_CASE(imin, Index, Index, a < b ? a : b);
    RECURRA_CASE(imax, Index, Index, a > b ? a : b);
    RECURRA_CASE(iand, Index, Index, a & b);
    RECURRA_CASE(ior, Index, Index, a | b);
    RECURRA_CASE(ixor, Index, Index, a ^ b);
    RECURRA_CASE(ishl, Index, Wrapping, b < 64 ? a << b : 0);
    RECURRA_CASE(ishr, Index, Index, a >> (Wrapping(b) < 63 ? b : 63));
    RECURRA_CASE(ilt, T, Index, a < b ? 1 : 0);
    RECURRA_CASE(ile, T, Index, a <= b ? 1 : 0);
    RECURRA_CASE(ieq, T, Index, a == b ? 1 : 0);
    RECURRA_CASE(ine, T, Index, a != b ? 1 : 0);
    case Op::iwhere:
      for (Index i = 0; i < count; ++i) result[i] = integers(floats[i] != 0 ? 1 : 2)[i];
      return;
    case Op::to_float:
      for (Index i = 0; i < count; ++i) static_cast<T*>(to)[i] = integers(0)[i];
      return;
    case Op::to_integer:
      for (Index i = 0; i < count; ++i) {
        result[i] = floats[i] >= T(-0x1p63) && floats[i] < T(0x1p63) ? Index(floats[i]) : INT64_MIN;
      }
      return;
    default:
      return;
  }
#undef RECURRA_CASE
}

}  // namespace recurra::RECURRA_ISA
