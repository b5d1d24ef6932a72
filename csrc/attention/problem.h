// An attention call, as the kernels take it.
//
//   S = score(query, key) + bias     P = softmax(S) over the keys that a query attends to
//   A = P * gaussian * dropout       context = A value
#pragma once

#include "core/view.h"

namespace recurra {

// A strided matrix. Null data stands for an absent tensor.
struct Plane {
  Row first{};
  Index stride = 0;  // in elements

  explicit operator bool() const { return first.data != nullptr; }
  Row operator[](Index row) const {
    return {first.data + row * stride * size_of(first.dtype), first.dtype, first.stride};
  }
};

// A strided (batch, head, row, column) array. An axis that is broadcast has stride zero.
struct Heads {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  Index strides[4] = {0, 0, 0, 0};  // in elements
  Index group = 1;                  // how many consecutive query heads share one of these

  explicit operator bool() const { return data != nullptr; }
  Plane at(Index batch, Index head) const {
    if (!data) return {};
    const Index offset = batch * strides[0] + (group == 1 ? head : head / group) * strides[1];
    return {{data + offset * size_of(dtype), dtype, strides[3]}, strides[2]};
  }
};

// A reserve row begins with its largest score and the sum of the exponentials.
constexpr Index kStatistics = 2;

// The bounds of short.h, beyond which a head fills a GEMM's tiles.
constexpr Index kShortLength = 32, kShortWidth = 64, kFewestShortHeads = 8;

struct Attention {
  Dtype dtype = Dtype::kFloat32;
  Index batch = 0, heads = 0, queries = 0, keys = 0, width = 0, value_width = 0;
  Heads query, key, value;
  Heads weight;                    // one row; its presence selects the additive score
  Heads mask, bias;                // (queries, keys)
  Heads centers;                   // one row of `queries` numbers, in the compute dtype
  const Index* lengths = nullptr;  // for each sequence, at most `keys`
  double scale = 1;
  bool causal = false;
  Index window = -1;               // negative for none
  Index offset = 0;                // the position of the first query
  const Index* offsets = nullptr;  // what each sequence adds to that
  double dropout = 0;
  std::uint32_t seed[2] = {0, 0};
  // Contiguous in the compute dtype, or null: for each query its statistics, then `kept` scores
  // from the first key of its window on. `kept` is 0 or band().
  void* reserve = nullptr;
  Index kept = 0;

  Index group() const { return key.group; }
  Index band() const { return window < 0 ? keys : smaller(keys, 2 * window + 1); }
  // Both passes must agree on this, whatever their instruction sets and threads.
  bool is_short() const {
    const bool plain = !weight && window < 0 && dropout == 0 && queries > 1 && group() == 1;
    return plain && larger(queries, keys) <= kShortLength &&
           larger(width, value_width) <= kShortWidth && batch * heads >= kFewestShortHeads;
  }
};

// The rows of every result are contiguous, and all of a result is written.
struct AttentionForward : Attention {
  Heads context, weights;
};

// Any of these may be absent.
struct AttentionBackward : Attention {
  Heads grad_context, grad_weights;
  Heads grad_query, grad_key, grad_value;
  Heads grad_weight, grad_bias, grad_centers;  // in the compute dtype; grad_weight has no batch
  Heads grad_key_bias;  // in place of grad_bias, its sum over several queries: one row
};

}  // namespace recurra
