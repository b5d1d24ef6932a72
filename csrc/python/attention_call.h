// Reading the arguments that all attention kernels have.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "attention/problem.h"
#include "core/scratch.h"
#include "python/attention.h"
#include "python/tensor.h"

namespace recurra {

constexpr Index kFarthest = Index{1} << 40;  // keeps positions far from overflow

struct AttentionOperands {
  Tensor query, key, value;
};

inline AttentionOperands read_operands(const pybind11::tuple& tensors) {
  require(tensors.size() == 10);
  return {read_floats(tensors[0]), read_floats(tensors[1]), read_floats(tensors[2])};
}

// The sizes of a call, worked out from its query and value, and readers that hold every other
// tensor to them.
class AttentionCall {
 public:
  AttentionCall(const AttentionOptions& options, const pybind11::tuple& tensors, Attention& problem)
      : AttentionCall(options, read_operands(tensors), tensors, problem) {}

  // The first three of `tensors` are not read.
  AttentionCall(const AttentionOptions& options, const AttentionOperands& operands,
                const pybind11::tuple& tensors, Attention& problem)
      : p_(problem) {
    require(tensors.size() == 10);
    const auto at = [&](int index) -> pybind11::handle {
      return PyTuple_GET_ITEM(tensors.ptr(), index);
    };
    Attention& p = problem;
    std::tie(p.scale, p.causal, p.window, p.offset, p.dropout, need_weights) = options;
    require(std::isfinite(p.scale) && p.window <= kFarthest && p.offset >= 0 &&
            p.offset <= kFarthest);
    require(p.dropout >= 0 && p.dropout <= 1);

    const auto& [query, key, value] = operands;
    const int rank = query.shape.rank;
    require((rank == 3 || rank == 4) && value.shape.rank == rank);
    has_heads_ = rank == 4;
    p.dtype = query.dtype;
    p.batch = query.shape[0];
    p.heads = has_heads_ ? query.shape[1] : 1;
    p.queries = query.shape[rank - 2];
    p.width = query.shape[rank - 1];
    p.keys = value.shape[rank - 2];
    p.value_width = value.shape[rank - 1];
    p.query = exactly(query, p.queries, p.width, p.dtype);
    const Index key_heads = has_heads_ ? value.shape[1] : 1;
    require(p.heads % key_heads == 0);
    p.value = exactly(value, p.keys, p.value_width, p.dtype, p.heads / key_heads);
    p.key = exactly(key, p.keys, p.width, p.dtype, p.value.group);

    if (!at(3).is_none()) p.weight = per_head(read_floats(at(3)), p.dtype);
    if (!at(4).is_none()) {
      p.bias = broadcast(read_floats(at(4)));
      require(p.bias.dtype == p.dtype || p.bias.dtype == compute_dtype(p.dtype));
    }
    if (!at(5).is_none()) p.centers = per_query(read_floats(at(5)));
    if (!at(6).is_none()) p.mask = broadcast(read_flags(at(6)));
    if (!at(7).is_none()) p.lengths = per_sequence(at(7), 0, p.keys, lengths_);
    if (!at(9).is_none()) p.offsets = per_sequence(at(9), -kFarthest, kFarthest, offsets_);
    require(!p.centers || p.window > 0);
    if (p.dropout > 0) {
      const Tensor seed = read_indices(at(8));
      require(seed.shape == Shape{2});
      for (int i : {0, 1}) p.seed[i] = reinterpret_cast<const Index*>(seed.data)[i];
    }
  }

  AttentionCall(const AttentionCall&) = delete;

  Shape shape(Index rows, Index columns, Index group = 1) const {
    return has_heads_ ? Shape{p_.batch, p_.heads / group, rows, columns}
                      : Shape{p_.batch, rows, columns};
  }

  Heads incoming(pybind11::handle object, Index columns) const {
    return object.is_none() ? Heads{} : exactly(read_floats(object), p_.queries, columns, p_.dtype);
  }

  Heads result(pybind11::handle object, Index rows, Index columns, Dtype dtype,
               Index group = 1) const {
    return object.is_none() ? Heads{} : result(read_floats(object), rows, columns, dtype, group);
  }

  Heads result(const Tensor& tensor, Index rows, Index columns, Dtype dtype,
               Index group = 1) const {
    const Heads heads = exactly(tensor, rows, columns, dtype, group);
    require(columns == 1 || heads.strides[3] == 1);
    expect_first_write(tensor.data, tensor.shape.count() * size_of(dtype));
    return heads;
  }

  // The first three of `results` are to be filled with those of the query, key and value.
  void read_main_gradients(const pybind11::tuple& results, AttentionBackward& p) const {
    p.grad_query = result(results[0], p.queries, p.width, p.dtype);
    p.grad_key = result(results[1], p.keys, p.width, p.dtype, p.group());
    p.grad_value = result(results[2], p.keys, p.value_width, p.dtype, p.group());
  }

  // After its statistics, a row has `kept` numbers or none.
  void read_reserve(pybind11::handle object, bool written, Index kept) const {
    if (object.is_none()) return;
    const Tensor tensor = read_floats(object);
    p_.kept = tensor.shape[tensor.shape.rank - 1] - kStatistics;
    require(tensor.contiguous() && (p_.kept == 0 || p_.kept == kept));
    const Dtype dtype = compute_dtype(p_.dtype);
    p_.reserve = exactly(tensor, p_.queries, kStatistics + p_.kept, dtype).data;
    if (written) expect_first_write(tensor.data, tensor.shape.count() * size_of(dtype));
  }

  // (width) or (heads, width)
  Heads per_head(const Tensor& t, Dtype dtype) const {
    require(t.dtype == dtype);
    if (t.shape == Shape{p_.width}) return {t.data, dtype, {0, 0, 0, t.strides[0]}};
    require(t.shape == Shape{p_.heads, p_.width});
    return {t.data, dtype, {0, t.strides[0], 0, t.strides[1]}};
  }

  // (batch, [heads,] queries)
  Heads per_query(const Tensor& t) const {
    require(t.dtype == compute_dtype(p_.dtype));
    require(t.shape ==
            (has_heads_ ? Shape{p_.batch, p_.heads, p_.queries} : Shape{p_.batch, p_.queries}));
    return {t.data,
            t.dtype,
            {t.strides[0], has_heads_ ? t.strides[1] : 0, 0, t.strides[1 + has_heads_]}};
  }

  bool need_weights;

 private:
  Heads view(const Tensor& t, const Index* s) const {
    const int row = 1 + has_heads_;
    return {t.data, t.dtype, {s[0], has_heads_ ? s[1] : 0, s[row], s[row + 1]}};
  }

  Heads exactly(const Tensor& tensor, Index rows, Index columns, Dtype dtype,
                Index group = 1) const {
    require(tensor.dtype == dtype && tensor.shape == shape(rows, columns, group));
    Heads heads = view(tensor, tensor.strides);
    heads.group = group;
    return heads;
  }

  // To the shape of the scores.
  Heads broadcast(const Tensor& tensor) const {
    const Shape full = shape(p_.queries, p_.keys);
    const int missing = full.rank - tensor.shape.rank;
    require(missing >= 0);
    Index strides[4] = {0, 0, 0, 0};
    for (int axis = 0; axis < tensor.shape.rank; ++axis) {
      if (tensor.shape[axis] == 1) continue;
      require(tensor.shape[axis] == full[missing + axis]);
      strides[missing + axis] = tensor.strides[axis];
    }
    return view(tensor, strides);
  }

  // They are copied, because another thread may edit them while the GIL is released.
  const Index* per_sequence(pybind11::handle object, Index least, Index most,
                            std::vector<Index>& copy) {
    const Tensor tensor = read_indices(object);
    require(tensor.shape == Shape{p_.batch});
    const auto* given = reinterpret_cast<const Index*>(tensor.data);
    copy.assign(given, given + p_.batch);
    for (Index number : copy) require(number >= least && number <= most);
    return copy.data();
  }

  Attention& p_;
  bool has_heads_;
  std::vector<Index> lengths_, offsets_;
};

}  // namespace recurra
