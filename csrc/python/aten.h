// The recurrent kernels, called with the arguments of torch's own ops.
#pragma once

#include <pybind11/pybind11.h>

namespace recurra {

// `arguments` are those of aten::lstm_cell if `single_step`, or else of aten::lstm.input; or of
// their kin, by `cell`. `grad` is whether gradients are enabled.
//
// It makes a key of bytes, which differs between any two shapes of call. `known` has a note for
// each: a tuple whose first item is None if the call is not to be run. It returns
//
//   None                      for a call with dropout, or that cannot be taken as it is
//   (key, None, None)         if there is no note
//   (note, None, None)        if the note declines
//   (note, results, None)     with the results of recurrence_forward
//   (note, results, tensors)  with a reserve and (input, h0, c0, *weights), if one needs a gradient
//
// It trains only one time-major layer, with contiguous input and no frozen weight.
pybind11::object aten_forward(int cell, bool single_step, const pybind11::tuple& arguments,
                              bool grad, const pybind11::dict& known);

// That key, for a batched input.
struct RNNConfig;
struct Tensor;
pybind11::bytes note_key(const RNNConfig& config, const Tensor& input, bool grad);

}  // namespace recurra
