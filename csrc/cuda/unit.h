// What the kernels read and write for one unit of one token.
#pragma once

#include "cuda/mma_tiling.h"
#include "cuda/scalar.h"
#include "recurrence/cells.h"

namespace recurra::gpu {

struct Arguments {
  Job job;
  Variant<float> variant;
  Division division;
  mma::Tiling tiling;
};

// `slot` is the token's row in a tensor that is (D, N, ...).
template <class Cell, class S>
struct Unit {
  static constexpr int kGates = shape_of(Cell::kKind).gates, kSaved = shape_of(Cell::kKind).saved;
  static constexpr bool kHasC = shape_of(Cell::kKind).has_c;
  using Forward = Step<float, Cell::kKind>;
  using Backward = StepGradient<float, Cell::kKind>;

  static RECURRA_INLINE float* reserve(const Job& job, Index slot, int unit) {
    return job.reserve + slot * (kSaved + 1) * job.hidden + unit;
  }

  static RECURRA_INLINE void save(const Job& job, Index slot, int unit, const Forward& s,
                                  float old_h) {
    if (!job.reserve) return;
    float* to = reserve(job, slot, unit);
    RECURRA_UNROLL
    for (int i = 0; i < kSaved; ++i) to[i * job.hidden] = s.saved[i];
    to[kSaved * job.hidden] = old_h;
  }

  static RECURRA_INLINE void recall(const Job& job, Index slot, int unit, Backward& s) {
    const float* from = reserve(job, slot, unit);
    RECURRA_UNROLL
    for (int i = 0; i < kSaved; ++i) s.saved[i] = from[i * job.hidden];
    s.h = from[kSaved * job.hidden];
  }

  static RECURRA_INLINE void store_gates(const Job& job, Index slot, int unit, const Backward& s,
                                         float old_h) {
    RECURRA_UNROLL
    for (int gate = 0; gate < kGates; ++gate) {
      const Index at = (slot * kGates + gate) * job.hidden + unit;
      write<S>(job.x_gates, at, s.dx[gate]);
      if constexpr (!Cell::kSumsGates) write<S>(job.h_gates, at, s.dr[gate]);
    }
    write<S>(job.entered, slot * job.hidden + unit, old_h);
  }
};

}  // namespace recurra::gpu
