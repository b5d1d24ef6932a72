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

// The layout of a run's gates: block by block of units, and within a block gate by gate.
struct Blocks {
  Index units, block;  // a block is a power of two, and of whole vectors

  // The offset of gate 0 of the unit `at`, and the distance to its next gate.
  RECURRA_INLINE std::pair<Index, Index> find(Index at, Index gates) const {
    const Index first = at & -block;
    return {first * gates + at - first, smaller(block, units - first)};
  }
};

// `saved` may be null.
template <class Cell, class T>
RECURRA_INLINE void apply_cell(Variant<T> given, Index hidden, Blocks run, const T* x, const T* r,
                               StateRun<T> state, T* saved, Index ahead) {
  constexpr CellShape kShape = shape_of(Cell::kKind);
  using Lanes = Step<Vec<T>, Cell::kKind>;
  for (Index at = 0; at < run.units; at += kLanes<T>) {
    const auto [first, apart] = run.find(at, kShape.gates);
    Lanes s;
    RECURRA_UNROLL
    for (int gate = 0; gate < kShape.gates; ++gate) {
      s.x[gate] = load(x + first + gate * apart);
      s.r[gate] = load(r + first + gate * apart);
    }
    if constexpr (Cell::kReadsH) s.h = load(state.old_h + at);
    if constexpr (kShape.has_c) {
      s.c = load(state.old_c + at);
      Cell::remember(s);
      store(state.new_c + at, s.c);
      s.h = s.saved[3];  // the output gate waits in the place of h
    } else {
      Cell::forward(s, given);
    }
    store(state.new_h + at, s.h);
    if (!saved) continue;
    RECURRA_UNROLL
    for (int i = 0; i < kShape.saved; ++i) {
      prefetch<Soon::kWrite>(saved, ahead + i * hidden + at);
      store(saved + i * hidden + at, s.saved[i], run.units - at);
    }
  }
  // In a loop of its own, because one chain through both halves outlasts a core's lookahead.
  if constexpr (kShape.has_c) {
    with_variant<Cell>(given, [=](Variant<T> variant) RECURRA_INLINE_LAMBDA {
      for (Index at = 0; at < run.units; at += kLanes<T>) {
        Lanes s;
        s.c = load(state.new_c + at), s.saved[3] = load(state.new_h + at);
        Cell::show(s, variant);
        store(state.new_h + at, s.h);
        if (variant.clips) store(state.new_c + at, s.c);
      }
    });
  }
}

// For a norm: x + r, with the gates `hidden` apart.
template <class T>
void sum_gates(Index hidden, Blocks run, const T* x, const T* r, T* sums) {
  for_vectors<T>(run.units, [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
    const auto [first, apart] = run.find(at, 4);
    for (Index gate = 0, from = first; gate < 4; ++gate, from += apart) {
      store(sums + gate * hidden + at, load(x + from) + load(r + from), lanes);
    }
  });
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
