// New CPU tensors for a kernel's results.
#pragma once

#include "python/tensor.h"

namespace recurra {

// `fields` are those of `Allocators` in recurra/_core/memory.py.
void set_allocators(pybind11::handle fields);

// An ordinary contiguous tensor, uninitialised.
pybind11::object new_tensor(Dtype dtype, const Shape& shape);

}  // namespace recurra
