// Compiled once for each instruction set, into the namespace that RECURRA_ISA names.
#include "kernels.h"

#include "attention/run.h"
#include "cell/loop.h"
#include "cell/products.h"
#include "decoder/backward.h"
#include "decoder/forward.h"
#include "flex/backward.h"
#include "flex/forward.h"
#include "mix/backward.h"
#include "mix/forward.h"
#include "recurrence/backward.h"
#include "recurrence/cells.h"
#include "recurrence/forward.h"

namespace recurra::RECURRA_ISA {
namespace {

// A build with kPairs is given recurrence in bfloat16 alone (see dispatch.cpp).
template <template <class> class Loop, class Problem>
void run(const Problem& problem) {
  using Widest = std::conditional_t<kPairs, float, double>;
  if (problem.layer.dtype == Dtype::kFloat64) return Loop<Widest>(problem).run();
  Loop<float>(problem).run();
}

template <template <class> class Loop, class Problem>
void decode(const Problem& problem) {
  if (problem.cells[0].dtype == Dtype::kFloat64) return Loop<double>(problem).run();
  Loop<float>(problem).run();
}

template <template <class> class Loop, class Problem>
void run_cell(const Problem& problem) {
  if (problem.dtype == Dtype::kFloat64) return Loop<double>(problem).run();
  Loop<float>(problem).run();
}

template <auto Single, auto Double, class Problem>
auto by_dtype(const Problem& problem) {
  return problem.dtype == Dtype::kFloat64 ? Double(problem) : Single(problem);
}

constexpr Kernels table() {
  Kernels all{};
  all.recurrence_forward = run<ForwardLoop, Forward>;
  all.recurrence_backward = run<BackwardLoop, Backward>;
#ifndef RECURRA_PAIRS
  all.attention_forward = by_dtype<attention_forward<float>, attention_forward<double>>;
  all.attention_backward = by_dtype<attention_backward<float>, attention_backward<double>>;
  all.flex_forward = by_dtype<flex_forward<float>, flex_forward<double>>;
  all.flex_backward = by_dtype<flex_backward<float>, flex_backward<double>>;
  all.decoder_forward = decode<DecoderForwardLoop>;
  all.decoder_backward = decode<DecoderBackwardLoop>;
  all.mix_forward = by_dtype<mix_forward<float>, mix_forward<double>>;
  all.mix_backward = by_dtype<mix_backward<float>, mix_backward<double>>;
  all.scan = run_cell<ScanLoop, Scan>;
  all.project = by_dtype<project<float>, project<double>>;
  all.weight_gradient = run_cell<WeightGradient, TokenProduct>;
#endif
  return all;
}

}  // namespace

extern const Kernels kernels;
const Kernels kernels = table();

}  // namespace recurra::RECURRA_ISA
