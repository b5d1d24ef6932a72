// The mix kernels as Python calls them. Every argument is checked before a pointer is used.
#pragma once

#include <pybind11/pybind11.h>

namespace recurra {

// The layers, the results and all their gradients are (outer, rows, width); `mask` is None or
// (outer, rows). Both functions return whether the arguments could be taken.
bool mix_forward(int norm, double epsilon, const pybind11::tuple& layers, pybind11::handle weights,
                 pybind11::handle mask, pybind11::handle statistics,
                 const pybind11::tuple& results);

// `grad_weights` and any of `grad_layers` may be None.
bool mix_backward(int norm, double epsilon, const pybind11::tuple& layers, pybind11::handle weights,
                  pybind11::handle mask, pybind11::handle statistics,
                  const pybind11::tuple& incoming, const pybind11::tuple& grad_layers,
                  pybind11::handle grad_weights);

}  // namespace recurra
