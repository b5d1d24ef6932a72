// From one query's scores to its weights, and from their gradient to that of the scores.
#pragma once

#include <algorithm>

#include "attention/head.h"
#include "core/scratch.h"
#include "simd/activations.h"

namespace recurra::RECURRA_ISA {

// The hash behind dropout; reference/attention.py describes it.
template <class U>
RECURRA_INLINE U scramble(U x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// A row of scores begins at the first of its `keys`, which are those of Head::attended. Each method
// may write up to a vector past the last.
template <class T>
class Softmax {
 public:
  Softmax(Scratch& scratch, const Attention& p) : spare_(scratch.take<T>(p.band() + 2 * L)) {}

  T* spare() const { return spare_; }

  // Turns the scores into the weights A, which it also writes, as it does the reserve.
  void forward(const Head<T>& head, const AttentionForward& p, Index q, Range keys, T* row) const {
    const Index count = keys.size();
    const T top = add_offsets(head, q, keys, row);
    if (p.reserve) {
      T* kept = head.reserve(q) + kStatistics;
      std::fill_n(kept, p.kept, kExcluded<T>);
      if (p.kept && count) std::copy_n(row, count, kept + (keys.begin - head.window(q).begin));
    }
    const T sum = normalise(row, count, top);
    if (p.reserve) {
      head.reserve(q)[0] = top;
      head.reserve(q)[1] = sum;
    }
    if (load_factors(head, q, keys)) {
      for (Index at = 0; at < count; at += L) store(row + at, load(row + at) * load(spare_ + at));
    }
    if (p.weights) store_within(head.of(p.weights)[q], p.keys, keys, row);
  }

  // Takes the scores in `row`, unless they were kept, and in `grads` what the context adds to the
  // gradient of A. Leaves A in `row`, and in `grads` the gradient of the unscaled scores. Writes
  // the gradients of the bias and the centre, and adds to the sums for all keys in `key_bias`.
  void backward(const Head<T>& head, const AttentionBackward& p, Index q, Range keys, T* row,
                T* grads, double* key_bias = nullptr) const {
    const Index count = keys.size();
    if (!p.kept) {
      normalise(row, count, add_offsets(head, q, keys, row));
    } else if (count) {
      const T* kept = head.reserve(q) + kStatistics + (keys.begin - head.window(q).begin);
      load_row(row, as_row(kept), count);
      store(row + count, splat(kExcluded<T>));
      normalise(row, count, head.reserve(q)[0]);
    }
    if (p.grad_weights) add_row(grads, head.of(p.grad_weights)[q].from(keys.begin), count);
    store(grads + count, Vec<T>{});

    const bool weighted = load_factors(head, q, keys);
    Vec<T> sum{}, moment{};
    for (Index at = 0; at < count; at += L) {
      const Vec<T> probability = load(row + at);
      Vec<T> grad = weighted ? load(grads + at) * load(spare_ + at) : load(grads + at);
      grad = probability == 0 ? Vec<T>{} : grad;  // what an excluded key gave may be NaN
      store(grads + at, grad);
      sum += probability * grad;
      if (p.grad_centers) moment += probability * grad * distances(head, q, keys.begin + at);
    }
    if (p.grad_centers) {
      const T slope = T(4) / (T(p.window) * T(p.window));
      *reinterpret_cast<T*>(head.of(p.grad_centers)[0].from(q).data) = total(moment) * slope;
    }
    const T mean = total(sum);
    for (Index at = 0; at < count; at += L) {
      const Vec<T> probability = load(row + at);
      store(grads + at, probability * (load(grads + at) - mean));
      if (weighted) store(row + at, probability * load(spare_ + at));
    }
    if (p.grad_bias) store_within(head.of(p.grad_bias)[q], p.keys, keys, grads);
    for (Index at = 0; key_bias && at < count; ++at) key_bias[keys.begin + at] += grads[at];
    const T scale = p.scale;
    for (Index at = 0; scale != 1 && at < count; at += L)
      store(grads + at, load(grads + at) * scale);
  }

 private:
  static constexpr int L = kLanes<T>;

  // Scales the scores, adds the bias and applies the mask. Gives the largest.
  T add_offsets(const Head<T>& head, Index q, Range keys, T* row) const {
    const Index count = keys.size();
    const T scale = head.problem.scale;
    const bool offset = head.mask || head.bias;
    if (offset) head.load_offsets(q, keys, spare_);
    Vec<T> top = splat(kExcluded<T>);
    for_vectors<T>(count, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      Vec<T> score = load(row + at) * scale;
      if (offset) {
        const Vec<T> more = load(spare_ + at);
        score = more == kExcluded<T> ? more : score + more;
      }
      if (lanes < L) score = lane_numbers<T>() < T(lanes) ? score : splat(kExcluded<T>);
      store(row + at, score);
      top = score > top ? score : top;
    });
    return greatest(top);
  }

  // Gives the sum of the exponentials.
  static T normalise(T* row, Index count, T top) {
    Vec<T> sums{};
    for (Index at = 0; at < count; at += L) {
      const Vec<T> e = decay(load(row + at) - top);
      store(row + at, e);
      sums += e;
    }
    const T sum = total(sums), inverse = 1 / sum;
    for (Index at = 0; at < count; at += L) store(row + at, load(row + at) * inverse);
    return sum;
  }

  static Vec<T> distances(const Head<T>& head, Index q, Index key) {
    return lane_numbers<T>() + T(key) - head.center(q);
  }

  // Puts what multiplies the softmax into the spare row, if anything does.
  bool load_factors(const Head<T>& head, Index q, Range keys) const {
    const Attention& p = head.problem;
    if (!head.centers && p.dropout == 0) return false;
    using Words = typename VectorOf<std::uint32_t, L>::type;
    const auto word = [](Index value) { return static_cast<std::uint32_t>(value); };
    const std::uint32_t a = scramble(scramble(p.seed[0] + word(head.index)) + word(q));
    const std::uint32_t b = scramble(scramble(p.seed[1] + word(q)) + word(head.index));
    const T dropped = std::floor(p.dropout * (1 << 24));
    const T gain = p.dropout < 1 ? 1 / (1 - p.dropout) : 0;
    const T rate = head.centers ? T(-2) / (T(p.window) * T(p.window)) : 0;
    const Words lanes = __builtin_convertvector(lane_numbers<T>(), Words);
    for (Index at = 0; at < keys.size(); at += L) {
      Vec<T> factor = splat(gain);
      if (p.dropout > 0) {
        const Words draw = scramble(scramble(lanes + (a + word(keys.begin + at))) + b) >> 8;
        const auto level = bit_cast<typename VectorOf<int, L>::type>(draw);
        factor = __builtin_convertvector(level, Vec<T>) < dropped ? Vec<T>{} : factor;
      }
      if (head.centers) {
        const Vec<T> distance = distances(head, q, keys.begin + at);
        factor *= decay(distance * distance * rate);
      }
      store(spare_ + at, factor);
    }
    return true;
  }

  T* spare_;
};

}  // namespace recurra::RECURRA_ISA
