// Several layers in one call, for inference.
#pragma once

#include "recurrence/problem.h"

namespace recurra {

// Runs `layers` layers, of which `problem` describes the first. `weights` has an entry for each
// layer and direction, and so has the outer axis of the states.
void run_stack(Forward problem, const Weights* weights, Index layers);

// One layer's backward pass.
void run_backward(const Backward& problem);

}  // namespace recurra
