// The attention kernels as Python calls them. Every argument is checked before a pointer is used.
#pragma once

#include <pybind11/pybind11.h>

#include "core/view.h"

namespace recurra {

// scale, causal, window (negative for none), offset, dropout_p, need_weights
using AttentionOptions = std::tuple<double, bool, Index, Index, double, bool>;

// `tensors` is (query, key, value, weight, bias, centers, mask, key_lengths, seed, offsets); all
// but the first three may be None. `context` and `reserve` are None or tensors to fill. Returns
// (context, weights), or None if an argument cannot be taken as it is.
pybind11::object attention_forward(const AttentionOptions& options, const pybind11::tuple& tensors,
                                   pybind11::handle context, pybind11::handle reserve);

// The same without a reserve, where the query, key and value lie side by side in `projected`, which
// is (B, T, 3 E) or (T, B, 3 E). The context has its heads joined: (B, T, E) or (T, B, E).
pybind11::object self_attention(const AttentionOptions& options, pybind11::handle projected,
                                Index heads, bool batch_first, bool gives_batch_first,
                                pybind11::handle mask, pybind11::handle bias);

// `incoming` has the gradients of (context, weights), and `results` the tensors to fill with those
// of the first six `tensors`; any may be None. The weight's has a row for each head, and the bias's
// has the shape of the scores, or one row for all of a head's queries. Returns whether the
// arguments could be taken.
bool attention_backward(const AttentionOptions& options, const pybind11::tuple& tensors,
                        pybind11::handle reserve, const pybind11::tuple& incoming,
                        const pybind11::tuple& results);

}  // namespace recurra
