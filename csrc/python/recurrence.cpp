#include "python/recurrence.h"

#include <vector>

#include "core/scratch.h"
#include "python/allocate.h"
#include "python/fields.h"
#include "python/packed.h"
#include "recurrence/padding.h"
#include "recurrence/stack.h"

namespace py = pybind11;

namespace recurra {
namespace {

// Whether a tensor has an outer axis (steps or directions) and a batch axis before its last.
struct Axes {
  bool outer, batch;

  Shape shape(Index outer_size, Index batch_size, Index width) const {
    if (outer && batch) return {outer_size, batch_size, width};
    if (outer || batch) return {outer ? outer_size : batch_size, width};
    return {width};
  }

  View view(const Tensor& tensor) const {
    const Index* s = tensor.strides;
    return {tensor.data, tensor.dtype, {outer ? s[0] : 0, batch ? s[outer] : 0, s[outer + batch]}};
  }
};

// The sizes of a call, worked out from its config and input, and readers that hold every
// other tensor to them.
class RecurrenceCall {
 public:
  RecurrenceCall(const RNNConfig& given, py::handle input_object, py::handle masks) {
    const bool single_step = given.single_step;
    layer = given.layer, layers = given.layers, bias_ = given.bias;
    require(masks.is_none() || (PyTuple_Check(masks.ptr()) && PyTuple_GET_SIZE(masks.ptr()) == 5));
    const auto mask = [&](int index) {
      return masks.is_none() ? masks : py::handle(PyTuple_GET_ITEM(masks.ptr(), index));
    };
    const py::handle batch_sizes = mask(0);
    require(!single_step || batch_sizes.is_none());

    Tensor x = read_floats(input_object);
    layer.dtype = x.dtype;
    const int rank = x.shape.rank;
    require(x.shape[rank - 1] == layer.input_size);
    if (!batch_sizes.is_none()) {
      require(rank == 2);
      axes_ = {true, true};
      read_batch_sizes(batch_sizes, x.shape[0]);
    } else {
      axes_ = {!single_step, rank == (single_step ? 2 : 3)};
      require(rank == 1 + axes_.outer + axes_.batch);
      transposed = given.batch_first && rank == 3;
      if (transposed) {
        std::swap(x.shape.sizes[0], x.shape.sizes[1]);
        std::swap(x.strides[0], x.strides[1]);
      }
      layer.time.steps = axes_.outer ? x.shape[0] : 1;
      layer.time.batch = axes_.batch ? x.shape[rank - 2] : 1;
    }
    steps_ = layer.time.steps;
    batch_ = layer.time.batch;
    packed_ = !batch_sizes.is_none();
    input = sequence_view(x);
    if (!mask(1).is_none()) read_lengths(mask(1));
    if (!mask(2).is_none()) read_reset(mask(2));
    if (!mask(3).is_none()) read_dropout(mask(3));
    if (!mask(4).is_none()) read_zoneout(mask(4));
  }

  RecurrenceCall(const RecurrenceCall&) = delete;

  Shape sequence_shape(Index width) const {
    return packed_ ? Shape{layer.time.tokens(), width} : axes_.shape(steps_, batch_, width);
  }
  Shape output_shape() const { return sequence_shape(layer.directions * layer.state_size()); }
  Shape state_shape(Index width) const {
    return axes_.shape(layers * layer.directions, batch_, width);
  }

  View output(py::handle object, bool written) const {
    return object.is_none() ? View{} : sequence_view(expect(object, output_shape(), written));
  }

  View state(py::handle object, Index width, bool written) const {
    return object.is_none() ? View{} : axes_.view(expect(object, state_shape(width), written));
  }

  // A contiguous tensor in the compute dtype, or null for None.
  void* sums(py::handle object, const Shape& shape, bool written) const {
    if (object.is_none()) return nullptr;
    const Tensor tensor = read_floats(object);
    require(tensor.dtype == compute_dtype(layer.dtype) && tensor.shape == shape);
    require(tensor.contiguous());
    if (written) expect_first_write(tensor.data, shape.count() * size_of(tensor.dtype));
    return tensor.data;
  }

  void* reserve(py::handle object, bool written) const {
    require(object.is_none() || layers == 1);
    return sums(object, reserve_shape(), written);
  }

  // The rows of a matrix of terms, from `first` on.
  void* terms(py::handle object, Index first) const {
    require(layer.directions == 1 && !layer.proj_size && !layer.masks.dropout &&
            !layer.time.offsets);
    const Tensor tensor = read_floats(object, true);
    require(tensor.shape.rank == 2 && first >= 0 && layer.time.tokens() <= tensor.shape[0] - first);
    auto* data = static_cast<char*>(sums(object, {tensor.shape[0], layer.terms_size()}, false));
    return data + first * layer.terms_size() * size_of(tensor.dtype);
  }

  // For a backward pass, which takes one layer of a time-major batch.
  py::object new_reserve() const {
    require(layers == 1 && axes_.batch && !transposed);
    return new_tensor(compute_dtype(layer.dtype), reserve_shape());
  }

  // The matrices are all frozen, or none is.
  std::vector<Weights> weights(const py::list& list, bool frozen = false) const {
    return read_weights(list, 0, [&](py::handle object, const Shape& shape) -> void* {
      if (frozen && shape.rank == 2) {
        const PackedMatrix* matrix = as_packed(object);
        require(matrix && matrix->groups == 1 && Shape{matrix->columns, matrix->depth} == shape);
        return const_cast<PackedMatrix*>(matrix);
      }
      const Tensor tensor = expect(object, shape, false);
      require(tensor.contiguous());
      return tensor.data;
    });
  }

  // Takes torch's flat list, from index `at` on, through read(object, expected shape).
  template <class F>
  std::vector<Weights> read_weights(const py::list& list, Index at, F&& read) const {
    const Index count = layers * layer.directions;
    const Index each = 2 + 2 * bias_ + (layer.proj_size > 0);
    require(static_cast<Index>(list.size()) == at + count * (each + layer.norm_count()));
    const auto next = [&](const Shape& shape) { return read(py::object(list[at++]), shape); };
    const Index gates = layer.gate_size(), state = layer.state_size();
    std::vector<Weights> all(count);
    for (Index i = 0; i < count; ++i) {
      all[i].ih = next({gates, i < layer.directions ? layer.input_size : layer.directions * state});
      all[i].hh = next({gates, state});
      if (bias_) all[i].bias_ih = next({gates});
      if (bias_) all[i].bias_hh = next({gates});
      if (layer.proj_size) all[i].hr = next({state, layer.hidden_size});
    }
    for (Weights& weights : all) {
      for (int i = 0; i < layer.norm_count(); ++i) weights.norms[i] = next({layer.norm_size(i)});
    }
    return all;
  }

  bool has_output() const { return axes_.outer; }

  Layer layer;
  Index layers;
  View input;
  bool transposed = false;  // the input is batch-first

 private:
  Shape reserve_shape() const {
    return {layer.directions, layer.time.places(), layer.reserve_size()};
  }

  Tensor expect(py::handle object, const Shape& shape, bool written) const {
    const Tensor tensor = read_floats(object, written);
    require(tensor.dtype == layer.dtype && tensor.shape == shape);
    if (written) {
      require(tensor.contiguous());
      expect_first_write(tensor.data, shape.count() * size_of(tensor.dtype));
    }
    return tensor;
  }

  View sequence_view(const Tensor& tensor) const {
    if (!packed_) return axes_.view(tensor);
    return {tensor.data, tensor.dtype, {tensor.strides[0], tensor.strides[0], tensor.strides[1]}};
  }

  void read_batch_sizes(py::handle object, Index tokens) {
    const Tensor tensor = read_indices(object);
    require(tensor.shape.rank == 1);
    const auto* sizes = reinterpret_cast<const Index*>(tensor.data);
    const Index steps = tensor.shape[0];
    offsets_.assign(steps + 1, 0);
    for (Index t = 0, previous = tokens; t < steps; ++t) {
      const Index size = sizes[t];
      require(size > 0 && size <= previous && size <= tokens - offsets_[t]);
      offsets_[t + 1] = offsets_[t] + size;
      previous = size;
    }
    require(offsets_[steps] == tokens);
    layer.time = {steps, offsets_[1], offsets_.data()};
  }

  void read_lengths(py::handle object) {
    const Tensor tensor = read_indices(object);
    require(!packed_ && axes_.outer && axes_.batch && tensor.shape == Shape{batch_});
    const auto* lengths = reinterpret_cast<const Index*>(tensor.data);
    for (Index i = 0; i < batch_; ++i) require(lengths[i] >= 0 && lengths[i] <= steps_);
    layer.time = ranking_.rank(lengths, steps_, batch_);
  }

  void read_reset(py::handle object) {
    const Tensor tensor = read_flags(object);
    const Index* s = tensor.strides;
    if (transposed) {
      require(tensor.shape == Shape{batch_, steps_});
      layer.masks.reset = {tensor.data, tensor.dtype, {s[1], s[0], 0}};
      return;
    }
    Shape expected = axes_.shape(steps_, batch_, 1);
    expected.sizes[--expected.rank] = 0;
    require(tensor.shape == expected);
    layer.masks.reset = axes_.view(tensor);
  }

  void read_dropout(py::handle object) {
    const Tensor tensor = read_floats(object);
    require(layers == 1 && tensor.dtype == compute_dtype(layer.dtype));
    require(tensor.shape == state_shape(layer.state_size()));
    layer.masks.dropout = axes_.view(tensor);
  }

  void read_zoneout(py::handle object) {
    const Tensor tensor = read_flags(object);
    require(layers == 1 && !transposed && layer.options.zoneout > 0 && tensor.contiguous());
    require(tensor.shape == sequence_shape(layer.directions * layer.zoned_size()));
    layer.masks.zoneout = sequence_view(tensor);
  }

  Axes axes_;
  bool bias_, packed_;
  Index steps_, batch_;  // with the padding
  std::vector<Index> offsets_;
  Ranking ranking_;
};

}  // namespace

py::tuple run_recurrence(const RNNConfig& config, py::handle input, py::handle h0, py::handle c0,
                         const py::list& weights, py::handle masks, py::handle given_reserve) {
  const RecurrenceCall call(config, input, masks);
  const Index hidden = call.layer.hidden_size, state = call.layer.state_size();
  const bool has_c = shape_of(call.layer.cell).has_c;
  const py::tuple alive(weights);  // another thread may edit the list while the GIL is released
  const Dtype dtype = call.layer.dtype;
  const bool frozen = !alive.empty() && as_packed(alive[0]);
  require(!frozen || (dtype == Dtype::kFloat32 && given_reserve.is_none()));
  const std::vector<Weights> stack = call.weights(weights, frozen);
  Forward problem;
  problem.layer = call.layer;
  problem.layer.frozen = frozen;
  problem.input = call.input;
  problem.h0 = call.state(h0, state, false);
  problem.c0 = call.state(c0, hidden, false);
  const bool makes_reserve = given_reserve.ptr() == Py_True;
  const py::object reserve =
      makes_reserve ? call.new_reserve() : py::reinterpret_borrow<py::object>(given_reserve);
  problem.reserve = call.reserve(reserve, true);

  py::object output = call.has_output() ? new_tensor(dtype, call.output_shape()) : py::none();
  const py::object hn = new_tensor(dtype, call.state_shape(state));
  const py::object cn = has_c ? new_tensor(dtype, call.state_shape(hidden)) : py::none();
  problem.output = call.output(output, true);
  problem.hn = call.state(hn, state, true);
  problem.cn = call.state(cn, hidden, true);
  {
    const py::gil_scoped_release release;
    run_stack(problem, stack.data(), call.layers);
  }
  if (call.transposed) output = output.attr("transpose_")(0, 1);
  if (makes_reserve) return py::make_tuple(py::make_tuple(output, hn, cn), reserve);
  return py::make_tuple(output, hn, cn);
}

py::object recurrence_forward(py::handle config, py::handle input, py::handle h0, py::handle c0,
                              const py::list& weights, py::handle masks, py::handle reserve) try {
  return run_recurrence(read_config(config), input, h0, c0, weights, masks, reserve);
} catch (const Declined&) {
  return py::none();
}

py::object recurrence_backward(py::handle config, py::handle input, const py::list& weights,
                               py::handle masks, py::handle reserve, const py::list& incoming,
                               const py::list& needs, py::handle terms, Index first_term) try {
  const RecurrenceCall call(read_config(config), input, masks);
  require(!reserve.is_none() && !call.transposed && incoming.size() == 3);
  const Index hidden = call.layer.hidden_size, state = call.layer.state_size();
  Backward problem;
  problem.layer = call.layer;
  problem.input = call.input;
  problem.reserve = call.reserve(reserve, false);
  problem.grad_output = call.output(incoming[0], false);
  problem.grad_hn = call.state(incoming[1], state, false);
  problem.grad_cn = call.state(incoming[2], hidden, false);
  const std::vector<Weights> values = call.weights(weights);
  require(needs.size() == 3 + weights.size());

  if (!terms.is_none()) problem.terms = call.terms(terms, first_term);

  // The sums over directions and tokens are taken in the compute dtype.
  const Dtype dtype = call.layer.dtype;
  py::list results;
  const auto add_result = [&](py::handle needed, Dtype own, const Shape& shape) {
    const py::object result = needed.cast<bool>() ? new_tensor(own, shape) : py::none();
    results.append(result);
    return result;
  };
  const auto add_sums = [&](py::handle needed, const Shape& shape) {
    return call.sums(add_result(needed, compute_dtype(dtype), shape), shape, true);
  };
  problem.grad_input = add_sums(needs[0], call.sequence_shape(call.layer.input_size));
  problem.grad_h0 = call.state(add_result(needs[1], dtype, call.state_shape(state)), state, true);
  problem.grad_c0 = call.state(add_result(needs[2], dtype, call.state_shape(hidden)), hidden, true);
  const std::vector<Weights> grads = call.read_weights(needs, 3, add_sums);
  for (Index d = 0; d < call.layer.directions; ++d) {
    problem.layer.weights[d] = values[d];
    problem.grad_weights[d] = grads[d];
  }
  {
    const py::gil_scoped_release release;
    run_backward(problem);
  }
  return results;
} catch (const Declined&) {
  return py::none();
}

}  // namespace recurra
