// The attention decoder's loops, as the kernels take them. _decoder/config.py has the
// equations and the shapes. All numbers have the compute dtype, and all but the keys and values are
// contiguous.
#pragma once

#include "attention/problem.h"
#include "recurrence/problem.h"

namespace recurra {

struct Decoder {
  Index steps = 0, batch = 0, layers = 0;
  const Layer* cells = nullptr;  // the first one's input is what is fed to it
  Attention attention;           // of one step, but for its query and its reserve
  void* query_weight = nullptr;
  void* output_weight = nullptr;  // its presence selects input feeding
  void* dropout = nullptr;
  // The tape. Without `saved` and `scores`, nothing is kept for a backward pass.
  void *h = nullptr, *fed = nullptr, *queries = nullptr, *joined = nullptr;
  void *scores = nullptr, *saved = nullptr;

  bool feeds() const { return output_weight != nullptr; }
  Index hidden() const { return cells[0].hidden_size; }
  Index query_size() const { return attention.heads * attention.width; }
  Index context_size() const { return attention.heads * attention.value_width; }
  Index joined_size() const { return context_size() + hidden(); }
};

// The first slots of h, and with input feeding of `fed`, are given.
struct DecoderForward : Decoder {
  void* gates = nullptr;
  void* c = nullptr;  // the first state, and then the last
  void* alignments = nullptr;
};

struct DecoderBackward : Decoder {
  void *grad_outputs = nullptr, *grad_alignments = nullptr;  // either may be absent
  void *dh = nullptr, *dc = nullptr;                         // of the last state, then the first
  void *dx = nullptr, *dr = nullptr, *d_norms = nullptr;
  void *d_queries = nullptr, *d_contexts = nullptr, *d_outputs = nullptr, *d_feed = nullptr;
};

}  // namespace recurra
