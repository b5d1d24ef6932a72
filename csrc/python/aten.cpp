#include "python/aten.h"

#include "python/fields.h"
#include "python/recurrence.h"

namespace py = pybind11;

namespace recurra {
namespace {

bool strict_flag(py::handle object) {
  require(PyBool_Check(object.ptr()));
  return object.ptr() == Py_True;
}

bool is_sequence(py::handle object) {
  return PyTuple_CheckExact(object.ptr()) || PyList_CheckExact(object.ptr());
}

bool wants_gradient(py::handle tensor) {
  static PyObject* const name = PyUnicode_InternFromString("requires_grad");
  return py::getattr(tensor, name).ptr() != Py_False;
}

// The arguments of one of torch's ops. The sizes in `config` are still to be filled in.
struct AtenCall {
  RNNConfig config{};
  py::object input, h, c = py::none();
  py::list weights;

  AtenCall(CellKind cell, bool single_step, py::handle arguments) {
    Fields fields(arguments, single_step ? 6 : 9);
    config.layer.cell = cell;
    config.single_step = single_step;
    input = py::reinterpret_borrow<py::object>(fields.object());
    h = py::reinterpret_borrow<py::object>(fields.object());
    if (shape_of(cell).has_c && is_sequence(h) && PySequence_Fast_GET_SIZE(h.ptr()) == 2) {
      c = py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(h.ptr(), 1));
      h = py::reinterpret_borrow<py::object>(PySequence_Fast_GET_ITEM(h.ptr(), 0));
    }
    single_step ? read_cell(fields) : read_layer(fields);
  }

 private:
  void read_cell(Fields& fields) {
    for (int i = 0; i < 2; ++i) weights.append(fields.object());
    const py::handle biases[] = {fields.object(), fields.object()};
    config.bias = !biases[0].is_none() || !biases[1].is_none();
    for (int i = 0; config.bias && i < 2; ++i) weights.append(biases[i]);
    config.layers = config.layer.directions = 1;
  }

  void read_layer(Fields& fields) {
    const py::handle given = fields.object();
    require(is_sequence(given));
    weights = py::list(py::reinterpret_borrow<py::object>(given));
    config.bias = strict_flag(fields.object());
    const py::handle layers = fields.object(), share = fields.object();
    require(PyLong_CheckExact(layers.ptr()));
    require(PyFloat_CheckExact(share.ptr()) || PyLong_CheckExact(share.ptr()));
    config.layers = PyLong_AsLongLong(layers.ptr());
    const double dropout = PyErr_Occurred() ? -1 : PyFloat_AsDouble(share.ptr());
    PyErr_Clear();  // a number that is too large has become -1
    const bool train = strict_flag(fields.object());
    require(config.layers >= 1 && config.layers < kWidest && dropout >= 0 && dropout <= 1);
    require(!train || dropout == 0 || config.layers == 1);
    config.layer.directions = 1 + strict_flag(fields.object());
    config.batch_first = strict_flag(fields.object());
  }
};

}  // namespace

py::bytes note_key(const RNNConfig& config, const Tensor& input, bool grad) {
  const Layer& layer = config.layer;
  const Index sizes[] = {static_cast<Index>(layer.cell),
                         config.single_step + 2 * config.bias + 4 * config.batch_first + 8 * grad,
                         static_cast<Index>(input.dtype),
                         config.layers,
                         layer.state_size(),
                         layer.hidden_size,
                         input.shape[0],
                         input.shape[1],
                         layer.directions,
                         layer.input_size};
  return {reinterpret_cast<const char*>(sizes), sizeof sizes};
}

py::object aten_forward(int cell, bool single_step, const py::tuple& arguments, bool grad,
                        const py::dict& known) try {
  require(cell >= 0 && cell <= static_cast<int>(CellKind::kRnnRelu));
  AtenCall call(static_cast<CellKind>(cell), single_step, arguments);
  // A small step cannot afford an exception, so the usual reasons to decline raise none.
  const bool has_c = shape_of(call.config.layer.cell).has_c;
  bool train = false, has_frozen = false;
  for (const py::handle tensor : {call.input, call.h, has_c ? call.c : call.h}) {
    if (!is_plain_tensor(tensor)) return py::none();
    train = train || (grad && wants_gradient(tensor));
  }
  for (const py::handle tensor : call.weights) {
    if (!is_plain_tensor(tensor)) return py::none();
    if (grad) (wants_gradient(tensor) ? train : has_frozen) = true;
  }
  if (train && (has_frozen || call.config.layers > 1 || call.config.batch_first)) return py::none();

  const int last = single_step ? 1 : 2;
  const auto sizes_of = [&](py::handle object) {
    const Tensor tensor = read_floats(object, true);
    require(tensor.shape.rank == last + 1 && tensor.shape[last] < kWidest);
    return tensor;
  };
  Layer& layer = call.config.layer;
  const Tensor input = sizes_of(call.input);
  if (train && !input.contiguous()) return py::none();
  const Index state = sizes_of(call.h).shape[last];
  layer.input_size = input.shape[last];
  layer.hidden_size = has_c ? sizes_of(call.c).shape[last] : state;
  layer.proj_size = state == layer.hidden_size ? 0 : state;
  require(!single_step || !layer.proj_size);

  const RNNConfig& config = call.config;
  const py::bytes key = note_key(config, input, grad);
  PyObject* const found = PyDict_GetItem(known.ptr(), key.ptr());
  if (!found) return py::make_tuple(key, py::none(), py::none());
  const auto note = py::reinterpret_borrow<py::tuple>(found);
  require(PyTuple_Check(found) && note.size() > 0);
  if (note[0].is_none()) return py::make_tuple(note, py::none(), py::none());

  const py::tuple done = run_recurrence(config, call.input, call.h, call.c, call.weights,
                                        py::none(), train ? Py_True : Py_None);
  if (!train) return py::make_tuple(note, done, py::none());
  const py::tuple first = py::make_tuple(call.input, call.h, call.c);
  return py::make_tuple(note, done, first + py::tuple(call.weights));
} catch (const Declined&) {
  return py::none();
}

}  // namespace recurra
