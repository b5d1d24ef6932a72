// A recurrent module's whole call in inference, which Python would spend longer on describing than
// the kernel does on a small step.
#pragma once

#include <pybind11/pybind11.h>

namespace recurra {

// `conditions` are pairs of a function and the results at which a call may be taken. `names` are
// those of a module's table of parameters, and of a layer's list of weights and its list of their
// names.
void set_module_rules(const pybind11::tuple& conditions, const pybind11::tuple& names);

// What `module.forward(input, hx)` returns, for one of torch's layers or cells, one of recurra's
// without options, or a frozen one. None if the call needs anything but the kernel.
//
// `known` is None, or the notes of aten.h. Then only a call that has one runs, and is counted in
// the note's second item, a list of the calls and their seconds.
pybind11::object module_forward(int cell, bool single_step, pybind11::handle module,
                                pybind11::handle input, pybind11::handle hx,
                                pybind11::handle known);

}  // namespace recurra
