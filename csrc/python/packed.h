// Frozen matrices as Python holds them.
#pragma once

#include <pybind11/pybind11.h>

#include "packed/matrix.h"

namespace recurra {

// Adds the class PackedMatrix(values, scales), whose arguments are NumPy arrays.
void define_packed_matrix(pybind11::module_& module);

// Null for any other object.
const PackedMatrix* as_packed(pybind11::handle object);

}  // namespace recurra
