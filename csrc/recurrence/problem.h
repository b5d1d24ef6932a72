// What the recurrent kernels are asked to do. T steps, B sequences, D directions, N real tokens;
// widths I of the input, H of the cell and P of h, which is H unless there is a projection.
#pragma once

#include <limits>

#include "core/view.h"

namespace recurra {

class PackedMatrix;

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

// Which sequences run at each step. Sequences are ranked, the longest first, and real tokens are
// numbered by step, then by rank. Empty sequences have no rank.
struct Timeline {
  Index steps = 0, batch = 0;
  const Index* offsets = nullptr;  // ragged batches: T + 1 token numbers; step sizes never grow
  // For padded batches with lengths: the sequence of each rank followed by the empty ones, each
  // sequence's length, and the tensors' own T and B.
  const Index* order = nullptr;
  const Index* lengths = nullptr;
  Index padded_steps = 0, padded_batch = 0;

  Index first_token(Index t) const { return offsets ? offsets[t] : t * batch; }
  Index active(Index t) const { return offsets ? offsets[t + 1] - offsets[t] : batch; }
  Index tokens() const { return first_token(steps); }
  Index sequence(Index rank) const { return order ? order[rank] : rank; }
  // The outer index of step t in a sequence's View. A packed View has equal first two strides.
  Index position(Index t) const { return offsets && !order ? offsets[t] : t; }
  // A token's row in a contiguous tensor, and the number of those rows.
  Index place(Index t, Index rank) const {
    return order ? t * padded_batch + order[rank] : first_token(t) + rank;
  }
  Index places() const { return order ? padded_steps * padded_batch : tokens(); }
};

enum class CellNorm { kNone, kPerGate, kJoint };

// What torch's cells lack. All but zoneout are the LSTM's.
struct Options {
  static constexpr double kNoClip = std::numeric_limits<double>::infinity();

  double cell_clip = kNoClip, proj_clip = kNoClip;
  bool clips_projection = false;
  CellNorm norm = CellNorm::kNone;
  double eps = 1e-5;
  bool output_tanh = true;
  double zoneout = 0;  // the share of the old state that stays, where there is no mask
};

struct Masks {
  View reset;    // (T, B), of flags; its first index is a time in a packed batch too
  View dropout;  // (D, B, P), in the compute dtype; it multiplies h for W_hh
  View zoneout;  // (T, B, D * zoned_size), of flags, with contiguous rows
};

// One direction's tensors, contiguous and in torch's layout. Null stands for absent.
//
// In a frozen layer the matrices are `PackedMatrix`es. Their rows come in blocks of 16 units, and
// within a block gate by gate.
struct Weights {
  void* ih = nullptr;       // (gates * H, I)
  void* hh = nullptr;       // (gates * H, P)
  void* bias_ih = nullptr;  // (gates * H)
  void* bias_hh = nullptr;  // (gates * H)
  void* hr = nullptr;       // (P, H)
  // The gain and bias of the gates' norm (4 * H), and of that of c (H).
  void* norms[4] = {};
};

struct Layer {
  CellKind cell = CellKind::kLstm;
  Dtype dtype = Dtype::kFloat32;
  Index input_size = 0, hidden_size = 0, proj_size = 0, directions = 1;
  Timeline time;
  Weights weights[2];
  Options options;
  Masks masks;
  bool frozen = false;

  Index state_size() const { return proj_size ? proj_size : hidden_size; }
  Index gate_size() const { return shape_of(cell).gates * hidden_size; }
  Index zoned_size() const { return state_size() + shape_of(cell).has_c * hidden_size; }
  bool has_norm() const { return options.norm != CellNorm::kNone; }
  int norm_count() const { return 2 * static_cast<int>(options.norm); }
  Index norm_size(int index) const { return index < 2 ? gate_size() : hidden_size; }

  // Calls f(member of Weights, its number of elements) for torch's weights.
  template <class F>
  void for_weights(F&& f) const {
    f(&Weights::ih, gate_size() * input_size);
    f(&Weights::hh, gate_size() * state_size());
    f(&Weights::bias_ih, gate_size());
    f(&Weights::bias_hh, gate_size());
    f(&Weights::hr, proj_size * hidden_size);
  }

  // A token's row of the reserve: the cell's saved values; the h that entered the step; the h that
  // was clipped, if it is; and with a norm the normalised gates and the statistics.
  static constexpr Index kStatistics = 16;
  Index saved_size() const { return shape_of(cell).saved * hidden_size; }
  Index norm_offset() const { return saved_size() + (1 + options.clips_projection) * state_size(); }
  Index reserve_size() const { return norm_offset() + has_norm() * (gate_size() + kStatistics); }

  // A token's factors of the weights' gradients: the gradient of W_ih x, and for a GRU that of
  // W_hh h; then x, and h.
  Index gate_terms() const { return (cell == CellKind::kGru ? 2 : 1) * gate_size(); }
  Index terms_size() const { return gate_terms() + input_size + state_size(); }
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
  void* grad_input = nullptr;  // (places, I)
  Weights grad_weights[2];
  // (N, terms_size), for a caller that sums the weights' gradients over many calls. It needs one
  // direction, and no projection or dropout.
  void* terms = nullptr;
};

}  // namespace recurra
