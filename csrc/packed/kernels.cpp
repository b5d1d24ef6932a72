// Compiled once for each instruction set, into the namespace that RECURRA_ISA names.
#include "packed/quantize.h"
#include "packed/tiles.h"

namespace recurra::RECURRA_ISA {

extern const PackedKernels packed_kernels;
const PackedKernels packed_kernels{quantize, multiply};

}  // namespace recurra::RECURRA_ISA
