// The key under which a call's launch plan is cached.
#pragma once

#include <pybind11/pybind11.h>

namespace recurra::launch {

// Names the two exact types of tensor that have a signature.
void set_signed_types(pybind11::handle tensor, pybind11::handle parameter);

// Bytes that hold all of a tuple of tensors, numbers and Nones but the tensors' addresses and
// values: each one's device, dtype, shape, strides, alignment, and whether it requires a gradient.
// None if it has anything else, or a tensor whose memory does not hold its values.
pybind11::object signature(const pybind11::tuple& values);

}  // namespace recurra::launch
