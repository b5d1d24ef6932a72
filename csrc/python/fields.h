// Reading the tuples that describe a call.
#pragma once

#include <optional>

#include "python/tensor.h"
#include "recurrence/problem.h"

namespace recurra {

// The fields of a tuple, in turn. pybind11's own conversion would add a tenth to a small step.
class Fields {
 public:
  Fields(pybind11::handle tuple, Index count) : tuple_(tuple.ptr()) {
    require(PyTuple_Check(tuple_) && PyTuple_GET_SIZE(tuple_) == count);
  }

  pybind11::handle object() { return PyTuple_GET_ITEM(tuple_, next_++); }
  Index integer() { return checked(PyLong_AsLongLong(object().ptr())); }
  bool flag() { return checked(PyObject_IsTrue(object().ptr())); }
  double number() { return checked(PyFloat_AsDouble(object().ptr())); }
  std::optional<double> number_or_none() {
    const pybind11::handle given = object();
    return given.is_none() ? std::nullopt : std::optional(checked(PyFloat_AsDouble(given.ptr())));
  }

 private:
  template <class T>
  static T checked(T value) {
    if (value != -1 || !PyErr_Occurred()) return value;
    PyErr_Clear();
    throw Declined{};
  }

  PyObject* tuple_;
  Index next_ = 0;
};

// The layer's cell and sizes are known.
inline void read_options(pybind11::handle options, Layer& layer) {
  Fields fields(options, 6);
  const auto cell_clip = fields.number_or_none(), proj_clip = fields.number_or_none();
  const Index norm = fields.integer();
  const double eps = fields.number();
  const bool output_tanh = fields.flag();
  const double zoneout = fields.number();
  require(norm >= 0 && norm <= static_cast<int>(CellNorm::kJoint));
  require(layer.cell == CellKind::kLstm || (!cell_clip && !norm && output_tanh));
  require(!proj_clip || layer.proj_size);
  layer.options = {cell_clip.value_or(Options::kNoClip),
                   proj_clip.value_or(Options::kNoClip),
                   proj_clip.has_value(),
                   static_cast<CellNorm>(norm),
                   eps,
                   output_tanh,
                   zoneout};
}

// Keeps products of widths far from overflow.
constexpr Index kWidest = Index{1} << 28;

// As in recurra/_recurrence/config.py. Its layer has no dtype, timeline or tensors yet.
struct RNNConfig {
  Layer layer;
  Index layers;
  bool bias, batch_first, single_step;
};

inline RNNConfig read_config(pybind11::handle tuple) {
  Fields fields(tuple, 10);
  RNNConfig d;
  Layer& layer = d.layer;
  const Index cell = fields.integer();
  require(cell >= 0 && cell <= static_cast<int>(CellKind::kRnnRelu));
  layer.cell = static_cast<CellKind>(cell);
  for (Index* size : {&layer.input_size, &layer.hidden_size, &layer.proj_size, &d.layers}) {
    *size = fields.integer();
    require(*size >= (size != &layer.proj_size) && *size < kWidest);
  }
  d.bias = fields.flag();
  layer.directions = fields.flag() ? 2 : 1;
  d.batch_first = fields.flag();
  d.single_step = fields.flag();
  require(layer.proj_size == 0 || layer.cell == CellKind::kLstm);
  require(!d.single_step || (d.layers == 1 && layer.directions == 1));
  read_options(fields.object(), layer);
  return d;
}

}  // namespace recurra
