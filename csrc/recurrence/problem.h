// What the recurrent kernels are asked to do. T steps, B sequences, D directions, N real tokens;
// widths I of the input, H of the cell and P of h, which is H unless there is a projection.
#pragma once

#include "core/view.h"

namespace recurra {

enum class CellKind { kLstm, kGru, kRnnTanh, kRnnRelu };

struct CellShape {
  int gates;
  int saved;  // values of each unit that the backward pass needs
  bool has_c;
};

constexpr CellShape shape_of(CellKind kind) {
  return kind == CellKind::kLstm  ? CellShape{4, 5, true}
         : kind == CellKind::kGru ? CellShape{3, 4, false}
                                  : CellShape{1, 1, false};
}

// Which sequences run at each step. Tokens are numbered by step, then by sequence.
struct Timeline {
  Index steps = 0, batch = 0;
  const Index* offsets = nullptr;  // packed batches: T + 1 token numbers; step sizes never grow

  Index first_token(Index t) const { return offsets ? offsets[t] : t * batch; }
  Index active(Index t) const { return offsets ? offsets[t + 1] - offsets[t] : batch; }
  Index tokens() const { return first_token(steps); }
  // The outer index of step t in a sequence's View. A packed View has equal first two strides.
  Index position(Index t) const { return offsets ? offsets[t] : t; }
};

// One direction's tensors, contiguous and in torch's layout. Null stands for absent.
struct Weights {
  void* ih = nullptr;       // (gates * H, I)
  void* hh = nullptr;       // (gates * H, P)
  void* bias_ih = nullptr;  // (gates * H)
  void* bias_hh = nullptr;  // (gates * H)
  void* hr = nullptr;       // (P, H)
};

struct Layer {
  CellKind cell = CellKind::kLstm;
  Dtype dtype = Dtype::kFloat32;
  Index input_size = 0, hidden_size = 0, proj_size = 0, directions = 1;
  Timeline time;
  Weights weights[2];

  Index state_size() const { return proj_size ? proj_size : hidden_size; }
  Index gate_size() const { return shape_of(cell).gates * hidden_size; }
  // A token's row of the reserve: the cell's saved values, then the h that entered the step.
  Index saved_size() const { return shape_of(cell).saved * hidden_size; }
  Index reserve_size() const { return saved_size() + state_size(); }
};

// Views that are written have contiguous rows. Absent inputs are zero; absent results are skipped.
struct Forward {
  Layer layer;
  View input;               // (T, B, I)
  View h0, c0;              // (D, B, P) and (D, B, H)
  View output;              // (T, B, D * P); with one direction, it may be the input
  View hn, cn;              // as h0 and c0
  void* reserve = nullptr;  // (D, N, reserve_size), in the compute dtype; null saves nothing
};

struct Backward {
  Layer layer;
  View input;
  const void* reserve = nullptr;
  View grad_output, grad_hn, grad_cn;
  View grad_h0, grad_c0;
  // These are contiguous and in the compute dtype, because they are sums.
  void* grad_input = nullptr;  // (N, I)
  Weights grad_weights[2];
};

}  // namespace recurra
