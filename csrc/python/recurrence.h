// The recurrent kernels as Python calls them. Every argument is checked before a pointer is used.
#pragma once

#include <pybind11/pybind11.h>

#include "core/view.h"

namespace recurra {

// `config` is a tuple with the fields of an RNNConfig (see _recurrence/config.py).

// Returns (output, h_n, c_n), or None if an argument cannot be taken as it is. `reserve` is None or
// a tensor to fill for the backward pass of a single layer. `masks` is None, or
// (batch_sizes, lengths, reset, dropout_mask, zoneout_mask); the last two need a single layer.
// If `reserve` is True it makes one, and returns ((output, h_n, c_n), reserve). Without a reserve,
// the matrices in `weights` may be frozen ones.
pybind11::object recurrence_forward(pybind11::handle config, pybind11::handle input,
                                    pybind11::handle h0, pybind11::handle c0,
                                    const pybind11::list& weights, pybind11::handle masks,
                                    pybind11::handle reserve);

// The same, for C++. It throws Declined.
struct RNNConfig;
pybind11::tuple run_recurrence(const RNNConfig& config, pybind11::handle input, pybind11::handle h0,
                               pybind11::handle c0, const pybind11::list& weights,
                               pybind11::handle masks, pybind11::handle reserve);

// From the gradients of (output, h_n, c_n) in `incoming`, any of which may be None, returns those
// of (input, h0, c0, *weights) that `needs` flags; or None, as above. Unless `terms` is None, its
// rows from `first_term` on receive those of `Backward::terms`.
pybind11::object recurrence_backward(pybind11::handle config, pybind11::handle input,
                                     const pybind11::list& weights, pybind11::handle masks,
                                     pybind11::handle reserve, const pybind11::list& incoming,
                                     const pybind11::list& needs, pybind11::handle terms,
                                     Index first_term);

}  // namespace recurra
