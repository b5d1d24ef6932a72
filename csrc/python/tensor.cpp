#include "python/tensor.h"

#include <algorithm>

#include "python/exchange.h"

namespace py = pybind11;

namespace recurra {
namespace {

Describe describe = nullptr;
int accepted_device = kDLCPU;
PyTypeObject *tensor_type = nullptr, *parameter_type = nullptr;
PyObject* new_empty_name = nullptr;

Tensor read(py::handle object, DLTensor& raw, bool fresh = false) {
  require(is_plain_tensor(object));
  if (describe(object.ptr(), &raw) != 0) {
    PyErr_Clear();
    throw Declined{};
  }
  require(raw.device.device_type == accepted_device && raw.data && raw.dtype.lanes == 1);
  require(raw.ndim >= 1 && raw.ndim <= kMostAxes && raw.strides);
  Tensor tensor;
  tensor.data = static_cast<char*>(raw.data) + raw.byte_offset;
  tensor.device = raw.device.device_id;
  tensor.shape.rank = raw.ndim;
  for (int axis = 0; axis < raw.ndim; ++axis) {
    require(raw.shape[axis] > 0);
    tensor.shape.sizes[axis] = raw.shape[axis];
    tensor.strides[axis] = raw.strides[axis];
  }
  require(fresh || holds_its_values(object, raw));
  return tensor;
}

}  // namespace

Index Shape::count() const {
  Index count = 1;
  for (int axis = 0; axis < rank; ++axis) count *= sizes[axis];
  return count;
}

bool Shape::operator==(const Shape& other) const {
  return rank == other.rank && std::equal(sizes, sizes + rank, other.sizes);
}

bool Tensor::contiguous() const {
  Index expected = 1;
  for (int axis = shape.rank - 1; axis >= 0; --axis) {
    if (shape[axis] != 1 && strides[axis] != expected) return false;
    expected *= shape[axis];
  }
  return true;
}

void set_tensor_types(py::handle tensor, py::handle parameter, int device_type) {
  accepted_device = device_type;
  describe = describer_of(tensor);
  new_empty_name = PyUnicode_InternFromString("new_empty");
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.inc_ref().ptr());
  parameter_type = reinterpret_cast<PyTypeObject*>(parameter.inc_ref().ptr());
}

bool is_plain_tensor(py::handle object) {
  return Py_TYPE(object.ptr()) == tensor_type || Py_TYPE(object.ptr()) == parameter_type;
}

Tensor read_floats(py::handle object, bool fresh) {
  DLTensor raw;
  Tensor tensor = read(object, raw, fresh);
  if (raw.dtype.code == kDLBfloat && raw.dtype.bits == 16) {
    tensor.dtype = Dtype::kBfloat16;
  } else {
    require(raw.dtype.code == kDLFloat &&
            (raw.dtype.bits == 16 || raw.dtype.bits == 32 || raw.dtype.bits == 64));
    tensor.dtype = raw.dtype.bits == 32   ? Dtype::kFloat32
                   : raw.dtype.bits == 64 ? Dtype::kFloat64
                                          : Dtype::kFloat16;
  }
  return tensor;
}

Tensor read_flags(py::handle object) {
  DLTensor raw;
  Tensor tensor = read(object, raw);
  require(raw.dtype.code == kDLBool && raw.dtype.bits == 8);
  tensor.dtype = Dtype::kBool;
  return tensor;
}

Tensor read_indices(py::handle object) {
  DLTensor raw;
  const Tensor tensor = read(object, raw);
  require(raw.dtype.code == kDLInt && raw.dtype.bits == 64 && tensor.contiguous());
  return tensor;
}

py::object new_empty(py::handle like, const Shape& shape) {
  py::object sizes[kMostAxes];
  PyObject* arguments[kMostAxes + 1] = {like.ptr()};
  for (int axis = 0; axis < shape.rank; ++axis) {
    sizes[axis] = py::int_(shape[axis]);
    arguments[axis + 1] = sizes[axis].ptr();
  }
  PyObject* result = PyObject_VectorcallMethod(new_empty_name, arguments, shape.rank + 1, nullptr);
  if (!result) throw py::error_already_set();
  return py::reinterpret_steal<py::object>(result);
}

}  // namespace recurra
