#include "recurrence/stack.h"

#include "core/scratch.h"
#include "kernels.h"
#include "recurrence/padding.h"

namespace recurra {

void run_stack(Forward problem, const Weights* weights, Index layers) {
  Layer& layer = problem.layer;
  const Index directions = layer.directions, width = directions * layer.state_size();
  // With one direction, a layer overwrites its input. With two, layers take turns at two buffers.
  Scratch scratch;
  View outputs[2] = {problem.output, problem.output};
  if (layers > 1 && directions == 2) {
    outputs[1].data =
        static_cast<char*>(scratch.bytes(layer.time.places() * width, size_of(layer.dtype)));
  }
  const Kernels& kernels = selected_kernels(layer.dtype);
  for (Index i = 0; i < layers; ++i) {
    for (Index d = 0; d < directions; ++d) layer.weights[d] = weights[i * directions + d];
    problem.output = outputs[(layers - 1 - i) % 2];
    if (layer.time.steps) kernels.recurrence_forward(problem);
    problem.input = problem.output;
    if (i + 1 < layers) problem.output = {};  // the next layer reads no padding
    pad(problem);
    layer.input_size = width;
    for (View* state : {&problem.h0, &problem.c0, &problem.hn, &problem.cn}) {
      *state = state->from(directions);
    }
  }
}

void run_backward(const Backward& problem) {
  if (problem.layer.time.steps) selected_kernels(problem.layer.dtype).recurrence_backward(problem);
  pad(problem);
}

}  // namespace recurra
