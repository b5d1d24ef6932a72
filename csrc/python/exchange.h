// Reading a tensor through DLPack's C exchange interface.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>

namespace recurra {

using Describe = DLPackDLTensorFromPyObjectNoSync;

// Throws if the type lacks the interface.
inline Describe describer_of(pybind11::handle tensor_type) {
  const pybind11::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  auto* header = static_cast<const DLPackExchangeAPIHeader*>(
      PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!header) throw pybind11::error_already_set();
  while (header && header->version.major != DLPACK_MAJOR_VERSION) header = header->prev_api;
  const auto* table = reinterpret_cast<const DLPackExchangeAPI*>(header);
  if (!table || !table->dltensor_from_py_object_no_sync) {
    throw std::runtime_error("torch does not offer DLPack 1");
  }
  return table->dltensor_from_py_object_no_sync;
}

inline std::uintptr_t address_of(const DLTensor& raw) {
  return reinterpret_cast<std::uintptr_t>(raw.data) + raw.byte_offset;
}

inline bool holds_its_values(pybind11::handle tensor, const DLTensor& raw) {
  static PyObject* const is_neg = PyUnicode_InternFromString("is_neg");
  static PyObject* const storage = PyUnicode_InternFromString("untyped_storage");
  static PyObject* const nbytes = PyUnicode_InternFromString("nbytes");
  const auto call = [](pybind11::handle object, PyObject* method) {
    PyObject* result = PyObject_CallMethodNoArgs(object.ptr(), method);
    if (!result) throw pybind11::error_already_set();
    return pybind11::reinterpret_steal<pybind11::object>(result);
  };
  // DLPack does not show torch's lazy negation, which the imaginary part of a conjugate has.
  if (call(tensor, is_neg).ptr() != Py_False) return false;
  // Nor that a storage was freed, as sharding does; a view's address is then just its offset.
  constexpr std::uint64_t kLargestOffset = std::uint64_t{1} << 40;
  return address_of(raw) >= kLargestOffset ||
         call(call(tensor, storage), nbytes).cast<std::int64_t>() > 0;
}

}  // namespace recurra
