// Python tensors as pointers, shapes and strides, without any torch header.
//
// torch implements DLPack's C exchange interface, which describes a tensor in a few nanoseconds.
// Asking the same of its Python attributes would double the time of a small single step.
#pragma once

#include <dlpack/dlpack.h>
#include <pybind11/pybind11.h>

#include <initializer_list>

#include "core/view.h"

namespace recurra {

// Thrown for an argument that the kernels cannot take as it is. Python finds out why.
struct Declined {};

inline void require(bool condition) {
  if (!condition) throw Declined{};
}

constexpr int kMostAxes = 4;

struct Shape {
  int rank = 0;
  Index sizes[kMostAxes] = {};

  Shape() = default;
  Shape(std::initializer_list<Index> list) {
    for (Index size : list) sizes[rank++] = size;
  }
  Index operator[](int axis) const { return sizes[axis]; }
  Index count() const;
  bool operator==(const Shape& other) const;
};

// A plain strided tensor of at most kMostAxes that is not empty.
struct Tensor {
  char* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  int device = 0;
  Shape shape;
  Index strides[kMostAxes] = {};

  bool contiguous() const;
};

// Names the two exact types, and DLPack's device type, that are accepted. Throws if they lack the
// exchange interface.
void set_tensor_types(pybind11::handle tensor, pybind11::handle parameter,
                      int device_type = kDLCPU);

// A subclass may give its memory another meaning, or have none.
bool is_plain_tensor(pybind11::handle object);

// These throw Declined for anything else. A `fresh` tensor comes straight from an allocator, or is
// read only for its sizes.
Tensor read_floats(pybind11::handle object, bool fresh = false);
Tensor read_flags(pybind11::handle object);
Tensor read_indices(pybind11::handle object);  // contiguous int64; `dtype` means nothing

// like.new_empty(*shape)
pybind11::object new_empty(pybind11::handle like, const Shape& shape);

}  // namespace recurra
