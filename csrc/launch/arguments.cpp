#include "launch/arguments.h"

#include <algorithm>
#include <cstring>

#include "python/exchange.h"

namespace py = pybind11;

namespace recurra::launch {
namespace {

Describe describe = nullptr;
PyTypeObject *tensor_type = nullptr, *pointer_type = nullptr;

Index read_integer(py::handle object) {
  const Index value = PyLong_AsLongLong(object.ptr());
  if (value == -1 && PyErr_Occurred()) throw py::error_already_set();
  return value;
}

bool is_narrow(Index value) { return value >= INT32_MIN && value <= INT32_MAX; }

void require_a_value_for_each_step(const Steps& steps, Index size) {
  if (!steps.index_into(size)) throw py::index_error("an argument has no value for some step");
}

}  // namespace

void set_types(py::handle tensor, py::handle pointer) {
  describe = describer_of(tensor);
  tensor_type = reinterpret_cast<PyTypeObject*>(tensor.inc_ref().ptr());
  pointer_type = reinterpret_cast<PyTypeObject*>(pointer.inc_ref().ptr());
}

bool Steps::index_into(Index size) const {
  const Index last = (*this)[count - 1];
  return smaller(first, last) >= 0 && larger(first, last) < size;
}

Steps read_range(py::handle range) {
  return {read_integer(range.attr("start")), read_integer(range.attr("step")),
          static_cast<Index>(py::len(range))};
}

void Words::add(py::handle argument) {
  PyObject* object = argument.ptr();
  if (object == Py_None) {
    key += 'n';
    values.push_back(0);
  } else if (PyBool_Check(object)) {
    key += 'b';
    values.push_back(object == Py_True);
  } else if (PyLong_Check(object)) {
    add_integer(read_integer(argument));
  } else if (Py_TYPE(object) == pointer_type) {
    py::handle tensor = PyTuple_GET_ITEM(object, 0);
    if (PyLong_Check(tensor.ptr())) tensor = PyTuple_GetItem(slots_.ptr(), read_integer(tensor));
    if (!tensor) throw py::error_already_set();
    if (tensor.is_none()) return add(tensor);
    add_tensor(tensor, PyTuple_GET_ITEM(object, 1) == Py_True,
               PyTuple_GET_ITEM(object, 2) == Py_True);
  } else if (PyTuple_Check(object)) {
    key += '(';
    for (Py_ssize_t i = 0; i < PyTuple_GET_SIZE(object); ++i) add(PyTuple_GET_ITEM(object, i));
    key += ')';
  } else if (PyFloat_Check(object)) {
    const double number = PyFloat_AS_DOUBLE(object);
    key += 'f';
    std::memcpy(&values.emplace_back(), &number, sizeof number);
  } else if (PyRange_Check(object)) {
    const Steps range = read_range(argument);
    require_a_value_for_each_step(steps_, range.count);
    const Index last = range[range.count - 1];
    add_varying({values.size(), range.first, range.stride, {}}, smaller(range.first, last),
                larger(range.first, last));
  } else if (PyList_Check(object)) {
    std::vector<Index> table(PyList_GET_SIZE(object));
    require_a_value_for_each_step(steps_, table.size());
    for (std::size_t i = 0; i < table.size(); ++i) {
      table[i] = read_integer(PyList_GET_ITEM(object, i));
    }
    const auto [least, most] = std::minmax_element(table.begin(), table.end());
    const Index low = *least, high = *most;
    add_varying({values.size(), 0, 0, std::move(table)}, low, high);
  } else {
    add_tensor(argument, false, true);
  }
}

void Words::add_integer(Index value) {
  key += value == 1 ? '1' : value % 16 == 0 ? '6' : 'i';
  if (!is_narrow(value)) key += 'w';
  values.push_back(value);
}

void Words::add_varying(Varying varying, Index least, Index most) {
  key += is_narrow(least) && is_narrow(most) ? "i" : "iw";
  varying_.push_back(std::move(varying));
  values.push_back(0);
}

void Words::add_tensor(py::handle tensor, bool stepped, bool may_align) {
  if (!PyObject_TypeCheck(tensor.ptr(), tensor_type)) {
    throw py::type_error(std::string("a kernel cannot take ") + Py_TYPE(tensor.ptr())->tp_name);
  }
  DLTensor raw;
  if (describe(tensor.ptr(), &raw) != 0) throw py::error_already_set();
  const Index address = address_of(raw);
  if (!device_type_) device_type_ = raw.device.device_type, device_ = raw.device.device_id;
  if (raw.device.device_type != device_type_ || raw.device.device_id != device_) {
    throw py::value_error("a kernel's tensors must all be on one device");
  }
  Index stride = 0;
  if (stepped) {
    require_a_value_for_each_step(steps_, raw.ndim ? raw.shape[0] : 0);
    stride = raw.shape[0] > 1 ? raw.strides[0] * (raw.dtype.bits / 8) : 0;
    varying_.push_back({values.size(), address, stride, {}});
  }
  key += may_align && (address | stride) % 16 == 0 ? 'A' : 'U';
  key += static_cast<char>(raw.dtype.code);
  key += static_cast<char>(raw.dtype.bits);
  values.push_back(address);
}

void Words::go_to(Index step) {
  for (const Varying& each : varying_) {
    values[each.word] = each.table.empty() ? each.first + step * each.stride : each.table[step];
  }
}

}  // namespace recurra::launch
