#include "python/modules.h"

#include <chrono>

#include "python/aten.h"
#include "python/fields.h"
#include "python/recurrence.h"

namespace py = pybind11;

// A string that is made once.
#define RECURRA_KEY(text)                                    \
  [] {                                                       \
    static PyObject* key = PyUnicode_InternFromString(text); \
    return key;                                              \
  }()

namespace recurra {
namespace {

// From this many sequences on, Python's time matters little, and torch's own op may be faster.
constexpr Index kManySequences = 16;

py::handle conditions, parameters_key, weights_key, names_key;

bool conditions_hold() {
  for (Index i = 0; i < PyTuple_GET_SIZE(conditions.ptr()); ++i) {
    Fields pair(PyTuple_GET_ITEM(conditions.ptr(), i), 2);
    const auto found = py::reinterpret_steal<py::object>(PyObject_CallNoArgs(pair.object().ptr()));
    const int holds = found ? PySequence_Contains(pair.object().ptr(), found.ptr()) : -1;
    if (holds < 0) throw py::error_already_set();
    if (!holds) return false;
  }
  return true;
}

// It raises no exception for the usual reasons to decline, because one costs as much as a step.
class ModuleCall {
 public:
  explicit ModuleCall(py::handle module)
      : own_(py::reinterpret_steal<py::object>(PyObject_GenericGetDict(module.ptr(), nullptr))) {
    if (!own_) throw py::error_already_set();
  }

  bool read(CellKind cell, bool single_step) {
    parameters_ = get(parameters_key.ptr());
    if (get(RECURRA_KEY("_has_options")) || !parameters_ || !PyDict_Check(parameters_)) {
      return false;
    }
    Layer& layer = config.layer;
    layer.cell = cell;
    layer.input_size = size(RECURRA_KEY("input_size"));
    layer.hidden_size = size(RECURRA_KEY("hidden_size"));
    config.single_step = single_step;
    config.layers = 1;
    if (layer.input_size < 1 || layer.hidden_size < 1) return false;
    if (!single_step && !read_layer()) return false;
    PyObject* packed = get(RECURRA_KEY("_frozen_packed"));
    frozen = packed != nullptr;
    if (!(frozen        ? read_frozen(packed)
          : single_step ? read_cell_weights()
                        : read_layer_weights())) {
      return false;
    }
    if (single_step) config.bias = weights.size() > 2;
    return true;
  }

  RNNConfig config{};
  py::list weights;
  bool frozen = false;

 private:
  PyObject* get(PyObject* key) const { return PyDict_GetItem(own_.ptr(), key); }

  // Negative unless it is a plain integer of a sensible size.
  Index size(PyObject* key) const {
    PyObject* value = get(key);
    int overflow = 0;
    const bool plain = value && PyLong_CheckExact(value);
    const Index found = plain ? PyLong_AsLongLongAndOverflow(value, &overflow) : -1;
    return found < kWidest ? found : -1;
  }

  bool read_flag(PyObject* key, bool& flag) const {
    PyObject* value = get(key);
    flag = value == Py_True;
    return flag || value == Py_False;
  }

  bool read_layer() {
    Layer& layer = config.layer;
    layer.proj_size = size(RECURRA_KEY("proj_size"));
    config.layers = size(RECURRA_KEY("num_layers"));
    bool both = false, training = false;
    const bool valid = read_flag(RECURRA_KEY("bias"), config.bias) &&
                       read_flag(RECURRA_KEY("batch_first"), config.batch_first) &&
                       read_flag(RECURRA_KEY("bidirectional"), both) &&
                       read_flag(RECURRA_KEY("training"), training);
    layer.directions = 1 + both;
    PyObject* dropout = get(RECURRA_KEY("dropout"));
    const double share = dropout && PyFloat_CheckExact(dropout) ? PyFloat_AS_DOUBLE(dropout) : -1;
    return valid && config.layers >= 1 && share >= 0 && share <= (training ? 0 : 1) &&
           (layer.proj_size == 0 || (layer.proj_size > 0 && layer.cell == CellKind::kLstm));
  }

  bool add(PyObject* weight) {
    if (weight && weight != Py_None) weights.append(py::handle(weight));
    return weight && weight != Py_None;
  }

  bool read_cell_weights() {
    const auto own = [&](PyObject* key) { return PyDict_GetItem(parameters_, key); };
    PyObject *first = own(RECURRA_KEY("bias_ih")), *second = own(RECURRA_KEY("bias_hh"));
    return add(own(RECURRA_KEY("weight_ih"))) && add(own(RECURRA_KEY("weight_hh"))) &&
           ((first == Py_None && second == Py_None) || (add(first) && add(second)));
  }

  // A weight that has been replaced, or is computed, is Python's to find.
  bool read_layer_weights() {
    PyObject *listed = get(weights_key.ptr()), *names = get(names_key.ptr());
    if (!listed || !names || !PyList_Check(listed) || !PyList_Check(names)) return false;
    if (PyList_GET_SIZE(listed) != PyList_GET_SIZE(names)) return false;
    for (Index i = 0; i < PyList_GET_SIZE(listed); ++i) {
      PyObject* weight = PyList_GET_ITEM(listed, i);
      if (weight != PyDict_GetItem(parameters_, PyList_GET_ITEM(names, i)) || !add(weight)) {
        return false;
      }
    }
    return true;
  }

  // Each item is a packed matrix, or the name of a parameter.
  bool read_frozen(PyObject* listed) {
    require(PyList_Check(listed));
    for (Index i = 0; i < PyList_GET_SIZE(listed); ++i) {
      PyObject* item = PyList_GET_ITEM(listed, i);
      if (!add(PyUnicode_Check(item) ? PyDict_GetItem(parameters_, item) : item)) return false;
    }
    return true;
  }

  py::object own_;
  PyObject* parameters_ = nullptr;
};

void count_call(py::handle note, std::chrono::steady_clock::time_point start) {
  const std::chrono::duration<double> time = std::chrono::steady_clock::now() - start;
  const auto entry = py::reinterpret_borrow<py::tuple>(note)[1].cast<py::list>();
  entry[0] = entry[0].cast<Index>() + 1;
  entry[1] = entry[1].cast<double>() + time.count();
}

}  // namespace

void set_module_rules(const py::tuple& given, const py::tuple& names) {
  conditions = given.inc_ref();
  Fields fields(names.inc_ref(), 3);
  for (py::handle* key : {&parameters_key, &weights_key, &names_key}) *key = fields.object();
}

py::object module_forward(int cell, bool single_step, py::handle module, py::handle input,
                          py::handle hx, py::handle known) try {
  const bool is_cell = cell >= 0 && cell <= static_cast<int>(CellKind::kRnnRelu);
  if (!is_cell || !is_plain_tensor(input) || !conditions_hold()) return py::none();
  if (py::getattr(input, RECURRA_KEY("is_cpu")).ptr() != Py_True) return py::none();
  ModuleCall call(module);
  if (!call.read(static_cast<CellKind>(cell), single_step)) return py::none();
  const bool has_c = shape_of(call.config.layer.cell).has_c;
  py::handle h = hx, c = Py_None;
  if (has_c && !hx.is_none()) {
    if (!PyTuple_Check(hx.ptr()) || PyTuple_GET_SIZE(hx.ptr()) != 2) return py::none();
    h = PyTuple_GET_ITEM(hx.ptr(), 0), c = PyTuple_GET_ITEM(hx.ptr(), 1);
    if (h.is_none() || c.is_none()) return py::none();
  }

  const Tensor sizes = read_floats(input, true);
  const bool batched = sizes.shape.rank == (single_step ? 2 : 3);
  py::object note;
  std::chrono::steady_clock::time_point start;
  if (!known.is_none()) {
    if (!batched) return py::none();
    note = py::reinterpret_borrow<py::object>(
        PyDict_GetItem(known.ptr(), note_key(call.config, sizes, false).ptr()));
    if (!note || py::reinterpret_borrow<py::tuple>(note)[0].is_none()) return py::none();
    start = std::chrono::steady_clock::now();
  } else if (batched && !call.frozen &&
             sizes.shape[!single_step && !call.config.batch_first] >= kManySequences) {
    return py::none();
  }
  const py::tuple done = run_recurrence(call.config, input, h, c, call.weights, Py_None, Py_None);
  if (note) count_call(note, start);
  const py::object state = has_c ? py::make_tuple(done[1], done[2]) : py::object(done[1]);
  return single_step ? state : py::make_tuple(done[0], state);
} catch (const Declined&) {
  return py::none();
}

}  // namespace recurra
