// Compiled once for each instruction set, into the namespace that RECURRA_ISA names.
#include "kernels.h"

#include "recurrence/backward.h"
#include "recurrence/cells.h"
#include "recurrence/forward.h"

namespace recurra::RECURRA_ISA {
namespace {

// A build with kPairs is given bfloat16 alone (see dispatch.cpp).
template <template <class, class> class Loop, class Problem>
void run(const Problem& problem) {
  with_cell(problem.layer.cell, [&](auto cell) {
    using Widest = std::conditional_t<kPairs, float, double>;
    if (problem.layer.dtype == Dtype::kFloat64) {
      Loop<decltype(cell), Widest>(problem).run();
    } else {
      Loop<decltype(cell), float>(problem).run();
    }
  });
}

}  // namespace

extern const Kernels kernels;
const Kernels kernels = {run<ForwardLoop, Forward>, run<BackwardLoop, Backward>};

}  // namespace recurra::RECURRA_ISA
