// The decoder's loops as Python calls them. Every argument is checked before a pointer is used.
//
// The tuples are those of _decoder/config.py: `inputs` is an Inputs, `weights` has a tuple
// for each layer, and `tape` is a Tape. Both return whether the arguments could be taken.
#pragma once

#include <pybind11/pybind11.h>

namespace recurra {

// `results` is (alignments, c).
bool decoder_forward(int cell, pybind11::handle options, pybind11::handle inputs,
                     const pybind11::tuple& weights, pybind11::handle tape,
                     pybind11::handle results);

// `incoming` has the gradients of (outputs, alignments), and `slopes` is a DecoderGradients.
bool decoder_backward(int cell, pybind11::handle options, pybind11::handle inputs,
                      const pybind11::tuple& weights, pybind11::handle tape,
                      pybind11::handle incoming, pybind11::handle slopes);

}  // namespace recurra
