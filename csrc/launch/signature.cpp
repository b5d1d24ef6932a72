#include "launch/signature.h"

#include <string>

#include "python/exchange.h"

namespace py = pybind11;

namespace recurra::launch {
namespace {

Describe describe_signed = nullptr;
PyTypeObject *signed_tensor = nullptr, *signed_parameter = nullptr;
PyObject* requires_grad_name = nullptr;

template <class T>
void append(std::string& key, const T* values, std::size_t count = 1) {
  key.append(reinterpret_cast<const char*>(values), count * sizeof(T));
}

bool add_tensor(std::string& key, py::handle tensor) {
  DLTensor raw;
  if (describe_signed(tensor.ptr(), &raw) != 0) {
    PyErr_Clear();
    return false;
  }
  if (!raw.data || (raw.ndim && !raw.strides) || !holds_its_values(tensor, raw)) return false;
  const std::int32_t facts[] = {raw.device.device_type,
                                raw.device.device_id,
                                raw.ndim,
                                raw.dtype.code,
                                raw.dtype.bits,
                                address_of(raw) % 16 == 0,
                                tensor.attr(py::handle(requires_grad_name)).ptr() == Py_True};
  key += 't';
  append(key, facts, std::size(facts));
  if (raw.ndim) append(key, raw.shape, raw.ndim), append(key, raw.strides, raw.ndim);
  return true;
}

bool add(std::string& key, PyObject* value) {
  if (value == Py_None || PyBool_Check(value)) {
    key += value == Py_None ? 'n' : value == Py_True ? '+' : '-';
    return true;
  }
  if (PyLong_CheckExact(value)) {
    int overflow = 0;
    const long long number = PyLong_AsLongLongAndOverflow(value, &overflow);
    key += 'i';
    append(key, &number);
    return !overflow;
  }
  if (PyFloat_CheckExact(value)) {
    const double number = PyFloat_AS_DOUBLE(value);
    key += 'f';
    append(key, &number);
    return true;
  }
  return (Py_TYPE(value) == signed_tensor || Py_TYPE(value) == signed_parameter) &&
         add_tensor(key, value);
}

}  // namespace

void set_signed_types(py::handle tensor, py::handle parameter) {
  describe_signed = describer_of(tensor);
  requires_grad_name = PyUnicode_InternFromString("requires_grad");
  signed_tensor = reinterpret_cast<PyTypeObject*>(tensor.inc_ref().ptr());
  signed_parameter = reinterpret_cast<PyTypeObject*>(parameter.inc_ref().ptr());
}

py::object signature(const py::tuple& values) {
  std::string key;
  key.reserve(512);
  for (const py::handle value : values) {
    if (!add(key, value.ptr())) return py::none();
  }
  return py::bytes(key);
}

}  // namespace recurra::launch
