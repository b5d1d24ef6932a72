#include "python/attention.h"

#include <algorithm>

#include "kernels.h"
#include "python/allocate.h"
#include "python/attention_call.h"

namespace py = pybind11;

namespace recurra {
namespace {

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
  call.read_reserve(reserve, true, p.band());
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
  call.read_reserve(reserve, false, p.band());
  const Dtype wide = compute_dtype(p.dtype);
  p.grad_context = call.incoming(incoming[0], p.value_width);
  p.grad_weights = call.incoming(incoming[1], p.keys);
  call.read_main_gradients(results, p);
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
