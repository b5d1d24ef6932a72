// Non-owning descriptions of memory, and index arithmetic.
#pragma once

#include <cstdint>

namespace recurra {

using Index = std::int64_t;

enum class Dtype { kFloat32, kFloat64, kFloat16, kBfloat16, kBool };

constexpr Index size_of(Dtype dtype) {
  return dtype == Dtype::kFloat64   ? 8
         : dtype == Dtype::kFloat32 ? 4
         : dtype == Dtype::kBool    ? 1
                                    : 2;
}

// The type of state and sums.
constexpr Dtype compute_dtype(Dtype dtype) {
  return dtype == Dtype::kFloat64 ? dtype : Dtype::kFloat32;
}

constexpr Index ceil_div(Index a, Index b) { return (a + b - 1) / b; }
constexpr Index round_up(Index a, Index b) { return ceil_div(a, b) * b; }
constexpr Index smaller(Index a, Index b) { return a < b ? a : b; }
constexpr Index larger(Index a, Index b) { return a > b ? a : b; }

struct Range {
  Index begin = 0, end = 0;
  constexpr Index size() const { return end - begin; }
};

// Part `part` of [0, total) cut into `parts` nearly equal pieces, at multiples of `grain`.
constexpr Range share(Index total, Index part, Index parts, Index grain = 1) {
  if (parts == 1) return {0, total};
  const Index grains = ceil_div(total, grain);
  return {smaller(total, grains * part / parts * grain),
          smaller(total, grains * (part + 1) / parts * grain)};
}

// A strided run of numbers. Pass it by reference: copying it through the stack makes each call
// wait for the cache misses of the one before.
struct Row {
  char* data;
  Dtype dtype;
  Index stride;  // in elements

  Row from(Index column) const { return {data + column * stride * size_of(dtype), dtype, stride}; }
};

// A strided (outer, row, column) array. Null data stands for an absent tensor.
struct View {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  Index strides[3] = {0, 0, 0};  // in elements

  explicit operator bool() const { return data != nullptr; }

  Row row(Index outer, Index index, Index column = 0) const {
    const Index offset = outer * strides[0] + index * strides[1] + column * strides[2];
    return {data + offset * size_of(dtype), dtype, strides[2]};
  }

  View from(Index outer) const {
    View rest = *this;
    if (data) rest.data = row(outer, 0).data;
    return rest;
  }
};

}  // namespace recurra
