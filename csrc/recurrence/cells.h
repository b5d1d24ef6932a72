// The cells: what one unit does in one step, and its derivative. V holds a unit in each lane.
#pragma once

#include "recurrence/problem.h"

// The CUDA kernels bring their own activations, on a V that is one float.
#ifndef RECURRA_SCALAR
#include "simd/activations.h"
#endif

namespace recurra::RECURRA_ISA {

template <class V, CellKind Kind>
struct Step {
  V x[shape_of(Kind).gates];      // in: W_ih x + b_ih
  V r[shape_of(Kind).gates];      // in: W_hh h + b_hh
  V h, c;                         // in: the old state; out: the new
  V saved[shape_of(Kind).saved];  // out
};

template <class V, CellKind Kind>
struct StepGradient {
  V saved[shape_of(Kind).saved];  // in
  V h;                            // in: the old h; out: the new, if the cell can be projected
  V dh, dc;                       // in: of the new state; out: of the old, but for W_hh's part
  V dx[shape_of(Kind).gates];     // out: of Step::x
  V dr[shape_of(Kind).gates];     // out: of Step::r, unless the cell only adds it to x
};

// The options that act inside a cell.
template <class T>
struct Variant {
  explicit Variant(const Options& options)
      : clip(options.cell_clip),
        clips(options.cell_clip != Options::kNoClip),
        output_tanh(options.output_tanh) {}

  T clip;
  bool clips, output_tanh;
};

// The derivative of a clamp to plus or minus `limit`.
template <class V>
RECURRA_INLINE V unless_clipped(V x, Lane<V> limit, V gradient) {
  return (x > limit) | (x < -limit) ? V{} : gradient;
}

// kReadsH: the cell uses the old h itself. kSumsGates: it uses only x + r.
struct Lstm {
  static constexpr CellKind kKind = CellKind::kLstm;
  static constexpr bool kReadsH = false, kSumsGates = true;

  // The cell comes in two halves, because a norm may stand between them.

  // c' = f c + i g
  template <class V>
  static RECURRA_INLINE void remember(Step<V, kKind>& s) {
    s.saved[0] = sigmoid(s.x[0] + s.r[0]);
    s.saved[1] = sigmoid(s.x[1] + s.r[1]);
    s.saved[2] = tanh(s.x[2] + s.r[2]);
    s.saved[3] = sigmoid(s.x[3] + s.r[3]);
    s.saved[4] = s.c;
    s.c = remembered(s.saved);
  }

  template <class V>
  static RECURRA_INLINE V remembered(const V* saved) {
    return saved[1] * saved[4] + saved[0] * saved[2];
  }

  // Leaves the output gate's gradient alone.
  template <class V>
  static RECURRA_INLINE void remember_backward(StepGradient<V, kKind>& s) {
    const V i = s.saved[0], f = s.saved[1], g = s.saved[2], c = s.saved[4], dc = s.dc;
    s.dx[0] = dc * g * (i * (1 - i));
    s.dx[1] = dc * (c * (f * (1 - f)));
    s.dx[2] = dc * i * (1 - g * g);
    s.dc = dc * f;
  }

  // c' = clip(c');  h' = o tanh(c'), or o c'
  template <class V>
  static RECURRA_INLINE void show(Step<V, kKind>& s, Variant<Lane<V>> variant) {
    if (variant.clips) s.c = clamp(s.c, -variant.clip, variant.clip);
    s.h = s.saved[3] * (variant.output_tanh ? tanh(s.c) : s.c);
  }

  // `c` is what show() was given.
  template <class V>
  static RECURRA_INLINE void show_backward(StepGradient<V, kKind>& s, V c,
                                           Variant<Lane<V>> variant) {
    const V o = s.saved[3];
    V shown = variant.clips ? clamp(c, -variant.clip, variant.clip) : c;
    if (variant.output_tanh) {
      shown = tanh(shown);
      s.dc += s.dh * o * (1 - shown * shown);
    } else {
      s.dc += s.dh * o;
    }
    if (variant.clips) s.dc = unless_clipped(c, variant.clip, s.dc);
    s.dx[3] = s.dh * shown * (o * (1 - o));
    s.h = o * shown;
  }

  template <class V>
  static RECURRA_INLINE void forward(Step<V, kKind>& s, Variant<Lane<V>> variant) {
    remember(s);
    show(s, variant);
  }

  template <class V>
  static RECURRA_INLINE void backward(StepGradient<V, kKind>& s, Variant<Lane<V>> variant) {
    show_backward(s, remembered(s.saved), variant);
    remember_backward(s);
  }
};

struct Gru {
  static constexpr CellKind kKind = CellKind::kGru;
  static constexpr bool kReadsH = true, kSumsGates = false;

  // n = tanh(x_n + reset r_n);  h' = n + z (h - n)
  template <class V>
  static RECURRA_INLINE void forward(Step<V, kKind>& s, Variant<Lane<V>>) {
    const V reset = s.saved[0] = sigmoid(s.x[0] + s.r[0]);
    const V z = s.saved[1] = sigmoid(s.x[1] + s.r[1]);
    const V n = s.saved[2] = tanh(s.x[2] + reset * s.r[2]);
    s.saved[3] = s.r[2];
    s.h = n + z * (s.h - n);
  }

  template <class V>
  static RECURRA_INLINE void backward(StepGradient<V, kKind>& s, Variant<Lane<V>>) {
    const V reset = s.saved[0], z = s.saved[1], n = s.saved[2], r_n = s.saved[3];
    const V dn = s.dh * (1 - z) * (1 - n * n);
    s.dx[0] = s.dr[0] = dn * (r_n * (reset * (1 - reset)));
    s.dx[1] = s.dr[1] = s.dh * ((s.h - n) * (z * (1 - z)));
    s.dx[2] = dn;
    s.dr[2] = dn * reset;
    s.dh = s.dh * z;
  }
};

template <CellKind Kind>
struct Rnn {
  static constexpr CellKind kKind = Kind;
  static constexpr bool kReadsH = false, kSumsGates = true;

  // h' = tanh(x + r) or relu(x + r)
  template <class V>
  static RECURRA_INLINE void forward(Step<V, kKind>& s, Variant<Lane<V>>) {
    const V sum = s.x[0] + s.r[0];
    s.h = s.saved[0] = Kind == CellKind::kRnnTanh ? tanh(sum) : where_positive(sum, sum);
  }

  template <class V>
  static RECURRA_INLINE void backward(StepGradient<V, kKind>& s, Variant<Lane<V>>) {
    const V h = s.saved[0];
    s.dx[0] = Kind == CellKind::kRnnTanh ? s.dh * (1 - h * h) : where_positive(h, s.dh);
  }
};

template <class F>
void with_cell(CellKind kind, F&& f) {
  switch (kind) {
    case CellKind::kLstm:
      return f(Lstm{});
    case CellKind::kGru:
      return f(Gru{});
    case CellKind::kRnnTanh:
      return f(Rnn<CellKind::kRnnTanh>{});
    case CellKind::kRnnRelu:
      return f(Rnn<CellKind::kRnnRelu>{});
  }
}

}  // namespace recurra::RECURRA_ISA
