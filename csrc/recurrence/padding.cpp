#include "recurrence/padding.h"

#include <algorithm>
#include <cstring>
#include <numeric>

#include "core/threads.h"

namespace recurra {
namespace {

// Zeroing this much takes longer than waking a thread.
constexpr Index kBytesPerThread = 128 << 10;

void zero_padding(const Timeline& time, const View& view, Index width) {
  if (!view) return;
  const Index bytes = width * size_of(view.dtype);
  const Index wanted = (time.places() - time.tokens()) * bytes / kBytesPerThread;
  const Index parts = larger(smaller(wanted, thread_count()), 1);
  parallel(parts, [&](Range own) {
    for (Index part = own.begin; part < own.end; ++part) {
      for (Index t = part; t < time.padded_steps; t += parts) {
        for (Index b = 0; b < time.padded_batch; ++b) {
          if (t >= time.lengths[b]) std::memset(view.row(t, b).data, 0, bytes);
        }
      }
    }
  });
}

void pass_on(const Layer& layer, const View& from, const View& to, Index width) {
  const Timeline& time = layer.time;
  const Index size = size_of(layer.dtype);
  for (Index d = 0; to && d < layer.directions; ++d) {
    for (Index rank = time.batch; rank < time.padded_batch; ++rank) {
      char* row = to.row(d, time.order[rank]).data;
      std::memset(row, 0, width * size);
      for (Index i = 0; from && i < width; ++i) {
        std::memcpy(row + i * size, from.row(d, time.order[rank], i).data, size);
      }
    }
  }
}

}  // namespace

Timeline Ranking::rank(const Index* lengths, Index steps, Index batch) {
  lengths_.assign(lengths, lengths + batch);
  order_.resize(batch);
  std::iota(order_.begin(), order_.end(), 0);
  std::stable_sort(order_.begin(), order_.end(),
                   [&](Index a, Index b) { return lengths_[a] > lengths_[b]; });
  const Index longest = lengths_[order_[0]];
  offsets_.assign(longest + 1, 0);
  for (Index t = 0, active = batch; t < longest; ++t) {
    while (lengths_[order_[active - 1]] <= t) --active;
    offsets_[t + 1] = offsets_[t] + active;
  }
  const Index real = longest ? offsets_[1] : 0;
  return {longest, real, offsets_.data(), order_.data(), lengths_.data(), steps, batch};
}

void pad(const Forward& problem) {
  const Layer& layer = problem.layer;
  if (!layer.time.order) return;
  zero_padding(layer.time, problem.output, layer.directions * layer.state_size());
  pass_on(layer, problem.h0, problem.hn, layer.state_size());
  pass_on(layer, problem.c0, problem.cn, layer.hidden_size);
}

void pad(const Backward& problem) {
  const Layer& layer = problem.layer;
  if (!layer.time.order) return;
  const Index width = layer.input_size;
  const Dtype wide = compute_dtype(layer.dtype);
  const View grad_input{
      static_cast<char*>(problem.grad_input), wide, {layer.time.padded_batch * width, width, 1}};
  zero_padding(layer.time, grad_input, width);
  pass_on(layer, problem.grad_hn, problem.grad_h0, layer.state_size());
  pass_on(layer, problem.grad_cn, problem.grad_c0, layer.hidden_size);
  for (Index d = 0; layer.time.steps == 0 && d < layer.directions; ++d) {
    const Weights& grads = problem.grad_weights[d];
    const auto zero = [&](void* grad, Index count) {
      if (grad) std::memset(grad, 0, count * size_of(wide));
    };
    layer.for_weights([&](auto member, Index count) { zero(grads.*member, count); });
    for (int i = 0; i < layer.norm_count(); ++i) zero(grads.norms[i], layer.norm_size(i));
  }
}

}  // namespace recurra
