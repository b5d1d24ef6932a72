// A cell on a run of one sequence's units.
//
// State is read and written in whole vectors. The reserve and the gates' gradients are not, and
// their blocks lie `hidden` apart. `ahead` is the distance to the reserve row to prefetch.
#pragma once

#include "recurrence/cells.h"
#include "simd/convert.h"

namespace recurra::RECURRA_ISA {

// Without options, the loop is compiled without their tests.
template <class Cell, class T, class F>
RECURRA_INLINE void with_variant(Variant<T> variant, F&& f) {
  if (shape_of(Cell::kKind).has_c && (variant.clips || !variant.output_tanh)) return f(variant);
  f(Variant<T>(Options{}));
}

template <class T>
struct StateRun {
  const T *old_h, *old_c;
  T *new_h, *new_c;
};

// `x` and `r` have `units` numbers for each gate. `saved` may be null.
template <class Cell, class T>
RECURRA_INLINE void apply_cell(Variant<T> given, Index hidden, Index units, const T* x, const T* r,
                               StateRun<T> state, T* saved, Index ahead) {
  constexpr CellShape kShape = shape_of(Cell::kKind);
  with_variant<Cell>(given, [=](Variant<T> variant) RECURRA_INLINE_LAMBDA {
    for (Index at = 0; at < units; at += kLanes<T>) {
      Step<Vec<T>, Cell::kKind> s;
      RECURRA_UNROLL
      for (int gate = 0; gate < kShape.gates; ++gate) {
        s.x[gate] = load(x + gate * units + at);
        s.r[gate] = load(r + gate * units + at);
      }
      if constexpr (Cell::kReadsH) s.h = load(state.old_h + at);
      if constexpr (kShape.has_c) s.c = load(state.old_c + at);
      Cell::forward(s, variant);
      store(state.new_h + at, s.h);
      if constexpr (kShape.has_c) store(state.new_c + at, s.c);
      if (!saved) continue;
      RECURRA_UNROLL
      for (int i = 0; i < kShape.saved; ++i) {
        prefetch<Soon::kWrite>(saved, ahead + i * hidden + at);
        store(saved + i * hidden + at, s.saved[i], units - at);
      }
    }
  });
}

// For a norm: x + r, with the gates `hidden` apart.
template <class T>
void sum_gates(Index hidden, Index units, const T* x, const T* r, T* sums) {
  for (int gate = 0; gate < 4; ++gate, x += units, r += units, sums += hidden) {
    for_vectors<T>(units, [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      store(sums + at, load(x + at) + load(r + at), lanes);
    });
  }
}

// `new_h`, unless it is null, receives the cell's own h.
template <class T>
struct GradientRun {
  T *dh, *dc, *dx, *dr, *new_h;
};

template <class Cell, class T>
RECURRA_INLINE void retreat_cell(Variant<T> variant, Index hidden, Index units, const T* saved,
                                 GradientRun<T> run, Index ahead) {
  constexpr CellShape kShape = shape_of(Cell::kKind);
  for_vectors<T>(units, [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
    StepGradient<Vec<T>, Cell::kKind> s;
    RECURRA_UNROLL
    for (int i = 0; i < kShape.saved; ++i) s.saved[i] = load(saved + i * hidden + at, lanes);
    RECURRA_UNROLL
    for (int i = 0; i <= kShape.saved; ++i) prefetch(saved, ahead + i * hidden + at);
    s.h = Cell::kReadsH ? load(saved + kShape.saved * hidden + at, lanes) : Vec<T>{};
    s.dh = load(run.dh + at);
    if constexpr (kShape.has_c) s.dc = load(run.dc + at);
    Cell::backward(s, variant);
    RECURRA_UNROLL
    for (int gate = 0; gate < kShape.gates; ++gate) {
      store(run.dx + gate * hidden + at, s.dx[gate], lanes);
      if constexpr (!Cell::kSumsGates) store(run.dr + gate * hidden + at, s.dr[gate], lanes);
    }
    if constexpr (Cell::kReadsH) store(run.dh + at, s.dh);
    if constexpr (kShape.has_c) store(run.dc + at, s.dc);
    if (run.new_h) store(run.new_h + at, s.h);
  });
}

}  // namespace recurra::RECURRA_ISA
