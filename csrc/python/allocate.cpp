#include "python/allocate.h"

#include "python/fields.h"

namespace py = pybind11;

namespace recurra {
namespace {

// A handle of torch's C interface points to a tensor, and its functions give zero for success.
struct Allocators {
  py::handle in_python;  // takes a shape and a dtype
  Index least_kept = 0;  // bytes
  py::handle is_deterministic;
  py::handle dtypes[4];
  std::int32_t codes[4] = {};
  std::int32_t (*empty_strided)(Index rank, const Index* sizes, const Index* strides,
                                std::int32_t dtype, std::int32_t device_type, std::int32_t device,
                                void** handle) = nullptr;
  std::int32_t (*release)(void* handle) = nullptr;
  PyObject* (*wrap)(void* handle) = nullptr;
} allocators;

// A third of the time of `new_empty`, which parses arguments and passes the dispatcher twice.
PyObject* new_small_tensor(Dtype dtype, const Shape& shape) {
  constexpr std::int32_t kCpu = 0;
  Index strides[kMostAxes], stride = 1;
  for (int axis = shape.rank; axis-- > 0; stride *= shape[axis]) strides[axis] = stride;
  void* handle = nullptr;
  const std::int32_t code = allocators.codes[static_cast<int>(dtype)];
  if (allocators.empty_strided(shape.rank, shape.sizes, strides, code, kCpu, 0, &handle) != 0) {
    return nullptr;
  }
  PyObject* tensor = allocators.wrap(handle);
  allocators.release(handle);
  if (!tensor) throw py::error_already_set();
  return tensor;
}

}  // namespace

void set_allocators(py::handle given) {
  Fields fields(given.inc_ref(), 8);  // it is never released, and keeps the handles valid
  allocators.in_python = fields.object();
  allocators.least_kept = fields.integer();
  allocators.is_deterministic = fields.object();
  Fields dtypes(fields.object(), 4), codes(fields.object(), 4);
  for (int i = 0; i < 4; ++i) {
    allocators.dtypes[i] = dtypes.object();
    allocators.codes[i] = codes.integer();
  }
  const auto read_address = [&](auto& function) {
    function = reinterpret_cast<std::decay_t<decltype(function)>>(fields.integer());
  };
  read_address(allocators.empty_strided);
  read_address(allocators.release);
  read_address(allocators.wrap);
}

py::object new_tensor(Dtype dtype, const Shape& shape) {
  double bytes = size_of(dtype);  // an expanded input may ask for more than an integer holds
  for (int axis = 0; axis < shape.rank; ++axis) bytes *= shape[axis];
  // In deterministic mode torch fills a new tensor, which its C interface does not.
  if (allocators.wrap && bytes < allocators.least_kept &&
      allocators.is_deterministic().ptr() == Py_False) {
    if (PyObject* tensor = new_small_tensor(dtype, shape)) {
      return py::reinterpret_steal<py::object>(tensor);
    }
  }
  py::tuple sizes(shape.rank);
  for (int axis = 0; axis < shape.rank; ++axis) sizes[axis] = shape[axis];
  return allocators.in_python(sizes, allocators.dtypes[static_cast<int>(dtype)]);
}

}  // namespace recurra
