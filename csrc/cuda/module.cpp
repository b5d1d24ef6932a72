// recurra.native._cuda. Every argument is checked before a pointer is used.
//
// `description` is a tuple with the fields of a Spec, of one layer. A call that cannot be taken as
// it is gives None or false, and launches nothing.
#include "cuda/job.h"
#include "python/fields.h"

namespace py = pybind11;

namespace recurra::gpu {
namespace {

// A grid's second axis is limited to this.
constexpr Index kMostSequences = 65535;

class Call {
 public:
  Call(py::handle description, Dtype dtype, int device) : device_(device) {
    const Description given = read_description(description);
    const Layer& layer = given.layer;
    require(layer.cell == CellKind::kLstm || layer.cell == CellKind::kGru);
    require(given.layers == 1 && !given.batch_first && dtype != Dtype::kFloat64);
    require(!layer.proj_size && !layer.has_norm() && layer.options.zoneout == 0);
    job.cell = layer.cell, job.dtype = dtype, job.options = layer.options;
    job.input_size = layer.input_size, job.hidden = layer.hidden_size;
    job.directions = layer.directions;
    single_step = given.single_step;
    bias_ = given.bias;
  }

  void set_sizes(Index steps, Index batch, Index tokens) {
    require(steps > 0 && steps < kMostSteps && batch > 0 && batch <= kMostSequences);
    require(tokens > 0 && tokens <= steps * batch && (steps == 1 || !single_step));
    job.steps = steps, job.batch = batch, job.tokens = tokens;
  }

  Tensor floats(py::handle object, Dtype dtype, bool fresh = false) const {
    const Tensor tensor = read_floats(object, fresh);
    require(tensor.dtype == dtype && tensor.device == device_ && tensor.contiguous());
    return tensor;
  }

  void* shaped(py::handle object, const Shape& shape, bool fresh = false) const {
    const Tensor tensor = floats(object, job.dtype, fresh);
    require(tensor.shape == shape);
    return tensor.data;
  }

  // These give null for None.
  void* state(py::handle object, bool fresh = false) const {
    return object.is_none() ? nullptr : shaped(object, state_shape(), fresh);
  }
  void* per_token(py::handle object, Index width, Dtype dtype) const {
    if (object.is_none()) return nullptr;
    return counted(floats(object, dtype), job.directions * job.tokens * width);
  }
  const Index* indices(py::handle object, Index count) const {
    return object.is_none() ? nullptr : static_cast<Index*>(counted(read_indices(object), count));
  }

  void read_shared(py::handle weights, py::handle reset, py::handle reserve) {
    const Index gates = shape_of(job.cell).gates * Index{job.hidden};
    Fields given(weights, job.directions * (2 + 2 * bias_));
    for (int d = 0; d < job.directions; ++d) {
      auto& w = job.weights[d];
      w.ih = shaped(given.object(), {gates, job.input_size});
      w.hh = shaped(given.object(), {gates, job.hidden});
      if (bias_) w.bias_ih = shaped(given.object(), {gates});
      if (bias_) w.bias_hh = shaped(given.object(), {gates});
    }
    if (!reset.is_none()) {
      job.reset = static_cast<bool*>(counted(read_flags(reset), Index{job.steps} * job.batch));
    }
    const Index kept = (shape_of(job.cell).saved + 1) * Index{job.hidden};
    job.reserve = static_cast<float*>(per_token(reserve, kept, Dtype::kFloat32));
  }

  Shape state_shape() const {
    return single_step ? Shape{job.batch, job.hidden}
                       : Shape{job.directions, job.batch, job.hidden};
  }

  void run(Kernel kernel, std::uintptr_t stream) const {
    const py::gil_scoped_release release;  // a launch waits if the queue is full
    launch(kernel, job, {device_, stream});
  }

  Job job;
  bool single_step;

 private:
  void* counted(const Tensor& tensor, Index count) const {
    require(tensor.device == device_ && tensor.contiguous() && tensor.shape.count() == count);
    return tensor.data;
  }

  int device_;
  bool bias_;
};

// Gives (None, h, c).
py::object step(py::handle description, py::handle input, py::handle h0, py::handle c0,
                py::handle weights, py::handle reset, py::handle reserve,
                std::uintptr_t stream) try {
  const Tensor x = read_floats(input);
  Call call(description, x.dtype, x.device);
  Job& job = call.job;
  require(call.single_step && x.shape == Shape{x.shape[0], job.input_size});
  require(x.strides[1] == 1 || job.input_size == 1);
  call.set_sizes(1, x.shape[0], x.shape[0]);
  call.read_shared(weights, reset, reserve);
  job.input = x.data, job.input_stride = x.strides[0];
  job.h_in = call.state(h0), job.c_in = call.state(c0);
  const py::object h = new_empty(input, call.state_shape());
  const py::object c = shape_of(job.cell).has_c ? new_empty(input, call.state_shape()) : py::none();
  job.h_out = call.state(h, true), job.c_out = call.state(c, true);
  call.run(Kernel::kCellForward, stream);
  return py::make_tuple(py::none(), h, c);
} catch (const Declined&) {
  return py::none();
}

// A cluster's pass, or a step's backward pass. `buffers` is that of recurra/native/cuda.py, whose
// offsets are trusted.
bool walk(py::handle description, bool backward, Index steps, Index batch, Index tokens,
          py::handle weights, py::handle buffers, std::uintptr_t stream) try {
  Fields given(buffers, 12);
  const py::handle x_gates = given.object();
  const Tensor like = read_floats(x_gates);
  Call call(description, like.dtype, like.device);
  Job& job = call.job;
  call.set_sizes(steps, batch, tokens);
  const Index gates = shape_of(job.cell).gates * Index{job.hidden};
  job.x_gates = call.per_token(x_gates, gates, job.dtype);
  job.h_gates = call.per_token(given.object(), gates, job.dtype);
  job.output = call.per_token(given.object(), job.hidden, job.dtype);
  job.entered = call.per_token(given.object(), job.hidden, job.dtype);
  job.h_in = call.state(given.object()), job.c_in = call.state(given.object());
  job.h_out = call.state(given.object()), job.c_out = call.state(given.object());
  job.lengths = call.indices(given.object(), batch);
  job.offsets = call.indices(given.object(), steps);
  const py::handle reset = given.object();
  call.read_shared(weights, reset, given.object());
  require(job.offsets ? job.lengths != nullptr : tokens == steps * batch);
  require(backward ? job.reserve != nullptr : !call.single_step);
  call.run(call.single_step ? Kernel::kCellBackward
           : backward       ? Kernel::kClusterBackward
                            : Kernel::kClusterForward,
           stream);
  return true;
} catch (const Declined&) {
  return false;
}

// Whether both passes can run on the device, with numbers of this many bytes.
bool covers(py::handle description, int itemsize, int device) try {
  Call call(description,
            itemsize == 8   ? Dtype::kFloat64
            : itemsize == 4 ? Dtype::kFloat32
                            : Dtype::kBfloat16,
            device);
  call.set_sizes(1, 1, 1);
  if (call.single_step) return fits(Kernel::kCellForward, call.job, device);
  return fits(Kernel::kClusterForward, call.job, device) &&
         fits(Kernel::kClusterBackward, call.job, device);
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
  module.attr("device_type") = gpu::kDeviceType == kDlCpu ? "cpu" : "cuda";
}
