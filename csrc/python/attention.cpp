#include "python/attention.h"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/scratch.h"
#include "kernels.h"
#include "python/allocate.h"
#include "python/tensor.h"

namespace py = pybind11;

namespace recurra {
namespace {

constexpr Index kMost = Index{1} << 40;  // keeps positions far from overflow

struct Operands {
  Tensor query, key, value;
};

Operands read_operands(const py::tuple& tensors) {
  require(tensors.size() == 10);
  return {read_floats(tensors[0]), read_floats(tensors[1]), read_floats(tensors[2])};
}

// One of the `count` parts of (B, T, count * heads * D) or (T, B, ...), as (B, heads, T, D).
Tensor split_heads(Tensor joined, Index part, Index count, Index heads, bool batch_first) {
  require(joined.shape.rank == 3 && heads > 0 && heads <= joined.shape[2] / count);
  require(joined.shape[2] % (count * heads) == 0);
  const Index width = joined.shape[2] / (count * heads), step = joined.strides[2];
  Tensor split = joined;
  split.data += part * heads * width * step * size_of(joined.dtype);
  split.shape = {joined.shape[!batch_first], heads, joined.shape[batch_first], width};
  const Index strides[] = {joined.strides[!batch_first], width * step, joined.strides[batch_first],
                           step};
  std::copy_n(strides, 4, split.strides);
  return split;
}

// The sizes of a call, worked out from its query and value, and readers that hold every other
// tensor to them.
class AttentionCall {
 public:
  AttentionCall(const AttentionOptions& options, const py::tuple& tensors, Attention& problem)
      : AttentionCall(options, read_operands(tensors), tensors, problem) {}

  // The first three of `tensors` are not read.
  AttentionCall(const AttentionOptions& options, const Operands& operands, const py::tuple& tensors,
                Attention& problem)
      : p_(problem) {
    require(tensors.size() == 10);
    const auto at = [&](int index) -> py::handle { return PyTuple_GET_ITEM(tensors.ptr(), index); };
    Attention& p = problem;
    std::tie(p.scale, p.causal, p.window, p.offset, p.dropout, need_weights) = options;
    require(std::isfinite(p.scale) && p.window <= kMost && p.offset >= 0 && p.offset <= kMost);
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
    if (!at(9).is_none()) p.offsets = per_sequence(at(9), -kMost, kMost, offsets_);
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

  Heads incoming(py::handle object, Index columns) const {
    return object.is_none() ? Heads{} : exactly(read_floats(object), p_.queries, columns, p_.dtype);
  }

  Heads result(py::handle object, Index rows, Index columns, Dtype dtype, Index group = 1) const {
    return object.is_none() ? Heads{} : result(read_floats(object), rows, columns, dtype, group);
  }

  Heads result(const Tensor& tensor, Index rows, Index columns, Dtype dtype,
               Index group = 1) const {
    const Heads heads = exactly(tensor, rows, columns, dtype, group);
    require(columns == 1 || heads.strides[3] == 1);
    expect_first_write(tensor.data, tensor.shape.count() * size_of(dtype));
    return heads;
  }

  void read_reserve(py::handle object, bool written) const {
    if (object.is_none()) return;
    const Tensor tensor = read_floats(object);
    p_.kept = tensor.shape[tensor.shape.rank - 1] - kStatistics;
    require(tensor.contiguous() && (p_.kept == 0 || p_.kept == p_.band()));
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
  const Index* per_sequence(py::handle object, Index least, Index most, std::vector<Index>& copy) {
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

// `p.context` is set. Gives (context, weights).
py::object run_forward(const AttentionCall& call, AttentionForward& p, const py::object& context) {
  const py::object weights =
      call.need_weights ? new_tensor(p.dtype, call.shape(p.queries, p.keys)) : py::none();
  p.weights = call.result(weights, p.queries, p.keys, p.dtype);
  {
    const py::gil_scoped_release release;
    selected_kernels().attention_forward(p);
  }
  return py::make_tuple(context, weights);
}

}  // namespace

py::object attention_forward(const AttentionOptions& options, const py::tuple& tensors,
                             py::handle given_context, py::handle reserve) try {
  AttentionForward p;
  const AttentionCall call(options, tensors, p);
  call.read_reserve(reserve, true);
  const py::object context = given_context.is_none()
                                 ? new_tensor(p.dtype, call.shape(p.queries, p.value_width))
                                 : py::reinterpret_borrow<py::object>(given_context);
  p.context = call.result(context, p.queries, p.value_width, p.dtype);
  return run_forward(call, p, context);
} catch (const Declined&) {
  return py::none();
}

py::object self_attention(const AttentionOptions& options, py::handle projected, Index heads,
                          bool batch_first, bool gives_batch_first, py::handle mask,
                          py::handle bias) try {
  const Tensor joined = read_floats(projected);
  const auto part = [&](Index i) { return split_heads(joined, i, 3, heads, batch_first); };
  const py::none no;
  AttentionForward p;
  const AttentionCall call(options, {part(0), part(1), part(2)},
                           py::make_tuple(no, no, no, no, bias, no, mask, no, no, no), p);
  const Index width = p.heads * p.width;
  const py::object context =
      new_tensor(p.dtype, gives_batch_first ? Shape{p.batch, p.queries, width}
                                            : Shape{p.queries, p.batch, width});
  const Tensor split = split_heads(read_floats(context), 0, 1, heads, gives_batch_first);
  p.context = call.result(split, p.queries, p.width, p.dtype);
  return run_forward(call, p, context);
} catch (const Declined&) {
  return py::none();
}

bool attention_backward(const AttentionOptions& options, const py::tuple& tensors,
                        py::handle reserve, const py::tuple& incoming,
                        const py::tuple& results) try {
  AttentionBackward p;
  const AttentionCall call(options, tensors, p);
  require(incoming.size() == 2 && results.size() == 6);
  call.read_reserve(reserve, false);
  const Dtype wide = compute_dtype(p.dtype);
  p.grad_context = call.incoming(incoming[0], p.value_width);
  p.grad_weights = call.incoming(incoming[1], p.keys);
  p.grad_query = call.result(results[0], p.queries, p.width, p.dtype);
  p.grad_key = call.result(results[1], p.keys, p.width, p.dtype, p.group());
  p.grad_value = call.result(results[2], p.keys, p.value_width, p.dtype, p.group());
  if (!results[3].is_none()) {
    const Tensor tensor = read_floats(results[3]);
    require(p.weight && tensor.shape.rank == 2 && tensor.contiguous());
    p.grad_weight = call.per_head(tensor, wide);
  }
  if (!results[4].is_none()) {
    const Shape given = read_floats(results[4]).shape;
    const bool by_key = p.queries > 1 && given == call.shape(1, p.keys);
    (by_key ? p.grad_key_bias : p.grad_bias) =
        call.result(results[4], by_key ? 1 : p.queries, p.keys, wide);
  }
  if (!results[5].is_none()) {
    require(bool(p.centers));
    p.grad_centers = call.per_query(read_floats(results[5]));
  }
  const py::gil_scoped_release release;
  selected_kernels().attention_backward(p);
  return true;
} catch (const Declined&) {
  return false;
}

}  // namespace recurra
