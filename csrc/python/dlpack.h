// The part of DLPack's binary interface, major version 1, that is used here.
#pragma once

#include <pybind11/pybind11.h>

#include <cstdint>
#include <stdexcept>

namespace recurra {

struct DlTensor {
  void* data;
  std::int32_t device_type, device_id;
  std::int32_t rank;
  std::uint8_t type_code, bits;
  std::uint16_t lanes;
  std::int64_t *shape, *strides;
  std::uint64_t byte_offset;
};

struct DlExchange {
  std::uint32_t major, minor;
  const DlExchange* older;
  void* unused[3];
  int (*describe)(void* object, DlTensor* out);
};

// Throws if the type lacks the C exchange interface.
inline const DlExchange* exchange_of(pybind11::handle tensor_type) {
  const pybind11::object capsule = tensor_type.attr("__dlpack_c_exchange_api__");
  auto* table =
      static_cast<const DlExchange*>(PyCapsule_GetPointer(capsule.ptr(), "dlpack_exchange_api"));
  if (!table) throw pybind11::error_already_set();
  while (table && table->major != 1) table = table->older;
  if (!table || !table->describe) throw std::runtime_error("torch does not offer DLPack 1");
  return table;
}

inline std::uintptr_t address_of(const DlTensor& raw) {
  return reinterpret_cast<std::uintptr_t>(raw.data) + raw.byte_offset;
}

inline bool holds_its_values(pybind11::handle tensor, const DlTensor& raw) {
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
