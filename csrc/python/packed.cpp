#include "python/packed.h"

#include <pybind11/numpy.h>
#include <pybind11/stl.h>

#include <optional>

namespace py = pybind11;

namespace recurra {
namespace {

template <class T>
using Dense = py::array_t<T, py::array::c_style>;

PyTypeObject* packed_type = nullptr;

template <class T>
std::unique_ptr<PackedMatrix> pack(const Dense<T>& values,
                                   const std::optional<Dense<float>>& scales) {
  if (values.ndim() != 3 || values.size() == 0) {
    throw std::invalid_argument("values must have the shape (groups, columns, depth)");
  }
  const Index groups = values.shape(0), columns = values.shape(1), depth = values.shape(2);
  if (std::is_integral_v<T> && !(scales && scales->size() == groups * columns)) {
    throw std::invalid_argument("scales must have a number for each row of values");
  }
  return std::make_unique<PackedMatrix>(static_cast<Precision>(sizeof(Word) / sizeof(T)), groups,
                                        columns, depth, values.data(),
                                        scales ? scales->data() : nullptr);
}

py::array unpack(const PackedMatrix& matrix) {
  const char* dtype = matrix.precision == Precision::kFloat32 ? "float32"
                      : matrix.precision == Precision::kInt16 ? "int16"
                                                              : "int8";
  py::array values(py::dtype(dtype), {matrix.groups, matrix.columns, matrix.depth});
  matrix.unpack(values.mutable_data());
  return values;
}

}  // namespace

void define_packed_matrix(py::module_& module) {
  const py::arg values = py::arg("values").noconvert(), scales("scales");
  py::class_<PackedMatrix> type(module, "PackedMatrix", py::module_local(), py::is_final());
  type.def(py::init(&pack<float>), values, scales)
      .def(py::init(&pack<std::int16_t>), values, scales)
      .def(py::init(&pack<std::int8_t>), values, scales)
      .def_readonly("columns", &PackedMatrix::columns)
      .def("unpack", unpack)
      .def_property_readonly("nbytes", &PackedMatrix::bytes);
  packed_type = reinterpret_cast<PyTypeObject*>(type.ptr());
}

const PackedMatrix* as_packed(py::handle object) {
  return Py_TYPE(object.ptr()) == packed_type ? object.cast<const PackedMatrix*>() : nullptr;
}

}  // namespace recurra
