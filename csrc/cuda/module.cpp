// recurra._core._cuda. Every argument is checked before a pointer is used.
//
// `config` is a tuple with the fields of an RNNConfig. A call that cannot be taken as it is gives
// None or false, and launches nothing.
#include <vector>

#include "cuda/job.h"
#include "python/fields.h"

namespace py = pybind11;

namespace recurra::gpu {
namespace {

// The kernels count sequences in 32 bits.
constexpr Index kMostSequences = 1 << 30;

class Call {
 public:
  Call(const RNNConfig& given, Dtype dtype, int device) : device_(device), bias_(given.bias) {
    const Layer& layer = given.layer;
    require(layer.cell == CellKind::kLstm || layer.cell == CellKind::kGru);
    require(dtype != Dtype::kFloat64);
    require(!layer.proj_size && !layer.has_norm() && layer.options.zoneout == 0);
    job.cell = layer.cell, job.dtype = dtype, job.options = layer.options;
    job.input_size = layer.input_size, job.hidden = layer.hidden_size;
    job.directions = layer.directions;
  }

  void set_sizes(Index steps, Index batch, Index tokens) {
    require(steps > 0 && steps < kMostSteps && batch > 0 && batch <= kMostSequences);
    require(tokens > 0 && tokens <= steps * batch);
    job.steps = steps, job.batch = batch, job.tokens = tokens;
  }

  Tensor floats(py::handle object, Dtype dtype, bool fresh = false) const {
    const Tensor tensor = read_floats(object, fresh);
    require(tensor.dtype == dtype && tensor.device == device_ && tensor.contiguous());
    return tensor;
  }

  char* shaped(py::handle object, const Shape& shape, bool fresh = false) const {
    const Tensor tensor = floats(object, job.dtype, fresh);
    require(tensor.shape == shape);
    return tensor.data;
  }

  const bool* flags(py::handle object, const Shape& shape) const {
    const Tensor tensor = read_flags(object);
    require(tensor.shape == shape);
    return static_cast<bool*>(counted(tensor, shape.count()));
  }

  // These give null for None.
  char* state(py::handle object, const Shape& shape, bool fresh = false) const {
    return object.is_none() ? nullptr : shaped(object, shape, fresh);
  }
  void* per_token(py::handle object, Index width, Dtype dtype) const {
    if (object.is_none()) return nullptr;
    return counted(floats(object, dtype), job.directions * job.tokens * width);
  }
  const Index* indices(py::handle object, Index count) const {
    return object.is_none() ? nullptr : static_cast<Index*>(counted(read_indices(object), count));
  }

  int weights_per_layer() const { return job.directions * (2 + 2 * bias_); }

  // Takes the next layer's.
  void read_weights(Fields& given) {
    const Index gates = shape_of(job.cell).gates * Index{job.hidden};
    for (int d = 0; d < job.directions; ++d) {
      auto& w = job.weights[d];
      w.ih = shaped(given.object(), {gates, job.input_size});
      w.hh = shaped(given.object(), {gates, job.hidden});
      if (bias_) w.bias_ih = shaped(given.object(), {gates});
      if (bias_) w.bias_hh = shaped(given.object(), {gates});
    }
  }

  void read_reserve(py::handle reserve) {
    const Index kept = (shape_of(job.cell).saved + 1) * Index{job.hidden};
    job.reserve = static_cast<float*>(per_token(reserve, kept, Dtype::kFloat32));
  }

  Job job;

 private:
  void* counted(const Tensor& tensor, Index count) const {
    require(tensor.device == device_ && tensor.contiguous() && tensor.shape.count() == count);
    return tensor.data;
  }

  int device_;
  bool bias_;
};

Strategy strategy_at(int index) {
  require(index >= 0 && index <= static_cast<int>(Strategy::kCluster));
  return static_cast<Strategy>(index);
}

void run(Kernel kernel, const std::vector<Job>& jobs, Queue queue) {
  const py::gil_scoped_release release;  // a launch waits if the queue is full
  for (const Job& job : jobs) launch(kernel, job, queue);
}

// The axes of an input of one step, and of its results: those of a cell, (B), or of a layer, (1, B)
// or (B, 1), before the width. An unbatched call has no B.
class Layout {
 public:
  Layout(const RNNConfig& given, const Tensor& x) : is_cell_(given.single_step), input_(x.shape) {
    const int leading = x.shape.rank - 1, batch_axis = is_cell_ || given.batch_first ? 0 : 1;
    batched_ = leading == (is_cell_ ? 1 : 2);
    require(batched_ || leading == (is_cell_ ? 0 : 1));
    if (batched_) batch = x.shape[batch_axis], stride = x.strides[batch_axis];
    require(x.shape == per_token(given.layer.input_size));
    require(x.shape.count() == batch * given.layer.input_size);
    require(x.strides[leading] == 1 || given.layer.input_size == 1);
  }

  Shape flags() const {
    Shape shape = input_;
    --shape.rank;
    return shape;
  }

  Shape per_token(Index width) const {
    Shape shape = input_;
    shape.sizes[shape.rank - 1] = width;
    return shape;
  }

  Shape state(Index stacked, Index width) const {
    if (is_cell_) return per_token(width);
    return batched_ ? Shape{stacked, batch, width} : Shape{stacked, width};
  }

  Index batch = 1, stride = 0;  // the stride is that of the input's sequences

 private:
  bool is_cell_, batched_;
  Shape input_;
};

// One step of a cell or of a whole stack of layers, with a launch for each layer. Gives
// (output, h_n, c_n), which share no memory; a cell has no output. Only one layer has a `reserve`.
py::object step(py::handle config, py::handle input, py::handle h0, py::handle c0,
                py::handle weights, py::handle reset, py::handle reserve,
                std::uintptr_t stream) try {
  const Tensor x = read_floats(input);
  const RNNConfig given = read_config(config);
  const Layout layout(given, x);
  Call call(given, x.dtype, x.device);
  Job& job = call.job;
  call.set_sizes(1, layout.batch, layout.batch);
  require(reserve.is_none() || given.layers == 1);
  call.read_reserve(reserve);
  Fields own(weights, given.layers * call.weights_per_layer());
  if (!reset.is_none()) job.reset = call.flags(reset, layout.flags());
  job.input = x.data, job.input_stride = layout.stride;

  const Shape state = layout.state(given.layers * job.directions, job.hidden);
  const bool has_c = shape_of(job.cell).has_c;
  require(has_c || c0.is_none());
  const py::object h = new_empty(input, state), c = has_c ? new_empty(input, state) : py::none();
  const char *h_in = call.state(h0, state), *c_in = call.state(c0, state);
  char *h_out = call.state(h, state, true), *c_out = call.state(c, state, true);

  const Index width = Index{job.directions} * job.hidden;
  const Index layer_bytes = layout.batch * width * size_of(job.dtype);
  std::vector<Job> jobs;
  std::vector<py::object> outputs;
  for (Index layer = 0; layer < given.layers; ++layer) {
    const auto part = [&](auto* all) { return all ? all + layer * layer_bytes : nullptr; };
    call.read_weights(own);
    job.h_in = part(h_in), job.c_in = part(c_in), job.h_out = part(h_out), job.c_out = part(c_out);
    // With one direction, a layer's h is the next one's input as it lies.
    if (layer + 1 < given.layers ? job.directions > 1 : !given.single_step) {
      outputs.push_back(new_empty(input, layout.per_token(width)));
      job.output = call.shaped(outputs.back(), layout.per_token(width), true);
    }
    jobs.push_back(job);
    job.input = job.output ? job.output : job.h_out;
    job.input_stride = job.input_size = width;
  }
  run({Strategy::kCell, false}, jobs, {x.device, stream});
  return py::make_tuple(given.single_step ? py::none() : outputs.back(), h, c);
} catch (const Declined&) {
  return py::none();
}

// For one time-major layer, a pass through time or the cell kernel's backward pass. `buffers` is
// that of _recurrence/cuda.py, whose offsets are trusted.
bool walk(py::handle config, int strategy, bool backward, Index steps, Index batch, Index tokens,
          py::handle weights, py::handle buffers, std::uintptr_t stream) try {
  const Kernel kernel{strategy_at(strategy), backward};
  const bool cell = kernel.strategy == Strategy::kCell;
  Fields given(buffers, 12);
  const py::handle x_gates = given.object();
  const Tensor like = read_floats(x_gates);
  const RNNConfig layer = read_config(config);
  require(layer.layers == 1 && !layer.batch_first && (cell || !layer.single_step));
  Call call(layer, like.dtype, like.device);
  Job& job = call.job;
  call.set_sizes(steps, batch, tokens);
  const Index gates = shape_of(job.cell).gates * Index{job.hidden};
  job.x_gates = call.per_token(x_gates, gates, job.dtype);
  job.h_gates = call.per_token(given.object(), gates, job.dtype);
  job.output = call.per_token(given.object(), job.hidden, job.dtype);
  job.entered = call.per_token(given.object(), job.hidden, job.dtype);
  const Shape state =
      layer.single_step ? Shape{batch, job.hidden} : Shape{job.directions, batch, job.hidden};
  job.h_in = call.state(given.object(), state), job.c_in = call.state(given.object(), state);
  job.h_out = call.state(given.object(), state), job.c_out = call.state(given.object(), state);
  job.lengths = call.indices(given.object(), batch);
  job.offsets = call.indices(given.object(), steps);
  const py::handle reset = given.object();
  if (!reset.is_none()) {
    job.reset = call.flags(reset, layer.single_step ? Shape{batch} : Shape{steps, batch});
  }
  call.read_reserve(given.object());
  Fields own(weights, call.weights_per_layer());
  call.read_weights(own);
  require(job.offsets ? job.lengths != nullptr : tokens == steps * batch);
  require(!backward || (job.reserve && job.h_gates));
  require(!cell || (backward && steps == 1 && !job.lengths));
  py::object exchange;  // torch's allocator reuses it only on this stream, after the kernel
  if (const Index words = exchange_words(kernel, job, like.device)) {
    const Shape shape{words * 4 / size_of(job.dtype)};
    exchange = new_empty(x_gates, shape);
    job.exchange = reinterpret_cast<std::uint32_t*>(call.shaped(exchange, shape, true));
  }
  run(kernel, {job}, {like.device, stream});
  return true;
} catch (const Declined&) {
  return false;
}

// Whether both passes can run on the device, with numbers of this many bytes.
bool covers(py::handle config, int strategy, int itemsize, int device) try {
  const RNNConfig given = read_config(config);
  Call call(given,
            itemsize == 8   ? Dtype::kFloat64
            : itemsize == 4 ? Dtype::kFloat32
                            : Dtype::kBfloat16,
            device);
  call.set_sizes(1, 1, 1);
  return fits({strategy_at(strategy), false}, call.job, device) &&
         fits({strategy_at(strategy), true}, call.job, device);
} catch (const Declined&) {
  return false;
}

}  // namespace
}  // namespace recurra::gpu

PYBIND11_MODULE(_cuda, module) {
  using namespace recurra;
  module.def("connect", [](py::handle tensor, py::handle parameter) {
    set_tensor_types(tensor, parameter, gpu::kDeviceType);
  });
  module.def("step", gpu::step);
  module.def("walk", gpu::walk);
  module.def("covers", gpu::covers);
  module.attr("device_type") = gpu::kDeviceType == kDLCPU ? "cpu" : "cuda";
}
