// The LSTM with layer norm, on one whole sequence's step:
//
//   gates = norm(x + r) * gain + bias, over each gate or over all four;   if joint, c likewise
//
// The reserve's statistics are the gates' inverse deviations (4), then the mean and that of c.
#pragma once

#include <cmath>

#include "recurrence/cells.h"
#include "simd/convert.h"
#include "simd/operands.h"

namespace recurra::RECURRA_ISA {

// One slice's copy of the norms' weights, and in the backward pass its sums of their gradients.
template <class T>
class NormedLstm {
 public:
  NormedLstm() = default;

  NormedLstm(Scratch& scratch, const Layer& layer, Index direction, bool backward)
      : layer_(&layer),
        direction_(direction),
        hidden_(layer.hidden_size),
        joint_(layer.options.norm == CellNorm::kJoint),
        weights_(take_rows<T>(scratch, 4, layer.gate_size())) {
    if (!backward) return;
    spare_ = take_rows<T>(scratch, 1, hidden_).data;
    recent_ = take_rows<T>(scratch, 4, layer.gate_size());
    sums_ = take_rows<T>(scratch, 4, layer.gate_size());
  }

  void prepare() const {
    for (int i = 0; layer_ && i < layer_->norm_count(); ++i) {
      const Row row{static_cast<char*>(layer_->weights[direction_].norms[i]), layer_->dtype, 1};
      load_row(weights_[i], row, layer_->norm_size(i));
      if (!sums_.data) continue;
      zero_row(recent_[i], layer_->norm_size(i));
      zero_row(sums_[i], layer_->norm_size(i));
    }
  }

  // `gates` has x + r, gate by gate, and is overwritten. `saved` is the token's reserve, or null.
  void forward(T* gates, const T* old_c, T* new_c, T* h, T* saved) const {
    const Index H = hidden_;
    const Variant<T> variant(layer_->options);
    T* const normalised = saved ? saved + layer_->norm_offset() : nullptr;
    Moments of[4];
    for (int gate = 0; gate < 4; ++gate) {
      of[gate] = !joint_ ? moments(gates + gate * H, H) : gate ? of[0] : moments(gates, 4 * H);
      if (saved) normalised[4 * H + gate] = of[gate].scale;
    }
    for_vectors<T>(H, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      Step<Vec<T>, CellKind::kLstm> s;
      RECURRA_UNROLL
      for (int gate = 0; gate < 4; ++gate) {
        const Index column = gate * H + at;
        const Vec<T> x = of[gate](load(gates + column, lanes));
        if (saved) store(normalised + column, x, lanes);
        s.x[gate] = x * load(weights_[0] + column, lanes);
        s.r[gate] = load(weights_[1] + column, lanes);
      }
      s.c = load(old_c + at);
      Lstm::remember(s);
      RECURRA_UNROLL
      for (int i = 0; i < 5; ++i) {
        if (saved) store(saved + i * H + at, s.saved[i], lanes);
      }
      if (!joint_) Lstm::show(s, variant);
      store(h + at, joint_ ? s.saved[3] : s.h);
      store(new_c + at, s.c);
    });
    if (!joint_) return;

    const Moments of_c = moments(new_c, H);
    if (saved) normalised[4 * H + 4] = of_c.mean, normalised[4 * H + 5] = of_c.scale;
    for (Index at = 0; at < H; at += kLanes<T>) {
      Step<Vec<T>, CellKind::kLstm> s;
      s.saved[3] = load(h + at);
      s.c = of_c(load(new_c + at)) * load(weights_[2] + at) + load(weights_[3] + at);
      Lstm::show(s, variant);
      store(h + at, s.h);
      store(new_c + at, s.c);
    }
  }

  // Turns `dc` into the old c's gradient, and fills `dx` and, unless it is null, the cell's `h`.
  void backward(const T* saved, const T* dh, T* dc, T* dx, T* h) const {
    const Index H = hidden_;
    const Variant<T> variant(layer_->options);
    const T *normalised = saved + layer_->norm_offset(), *statistics = normalised + 4 * H;
    const auto at_units = [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      StepGradient<Vec<T>, CellKind::kLstm> s;
      RECURRA_UNROLL
      for (int i = 0; i < 5; ++i) s.saved[i] = load(saved + i * H + at, lanes);
      s.dh = load(dh + at);
      s.dc = load(dc + at);
      return s;
    };
    if (joint_) {
      const Moments of_c{statistics[4], statistics[5]};
      for_vectors<T>(H, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
        auto s = at_units(at, lanes);
        const Vec<T> x = of_c(Lstm::remembered(s.saved));
        Lstm::show_backward(s, x * load(weights_[2] + at) + load(weights_[3] + at), variant);
        store(spare_ + at, x);
        store(dc + at, s.dc);
        store(dx + 3 * H + at, s.dx[3], lanes);
        if (h) store(h + at, s.h);
      });
      through_norm(dc, spare_, of_c.scale, 2, 0, H);
    }
    for_vectors<T>(H, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      auto s = at_units(at, lanes);
      if (!joint_) {
        Lstm::show_backward(s, Lstm::remembered(s.saved), variant);
        store(dx + 3 * H + at, s.dx[3], lanes);
        if (h) store(h + at, s.h);
      }
      Lstm::remember_backward(s);
      RECURRA_UNROLL
      for (int gate = 0; gate < 3; ++gate) store(dx + gate * H + at, s.dx[gate], lanes);
      store(dc + at, s.dc);
    });
    const Index size = joint_ ? 4 * H : H;
    for (Index at = 0; at < 4 * H; at += size) {
      through_norm(dx + at, normalised + at, statistics[at / size], 0, at, size);
    }
  }

  // After each chunk, so that no sum in one register's precision has more terms than a chunk.
  void close_sums() const {
    for (int i = 0; layer_ && i < layer_->norm_count(); ++i) {
      add_row(sums_[i], as_row(recent_[i]), layer_->norm_size(i));
      zero_row(recent_[i], layer_->norm_size(i));
    }
  }

  const T* sums(int index) const { return sums_[index]; }

 private:
  struct Moments {
    T mean, scale;

    RECURRA_INLINE Vec<T> operator()(Vec<T> x) const { return (x - mean) * scale; }
  };

  // The sum of term(offset, lanes) along `count` numbers, in four chains to hide an add's latency.
  template <class F>
  static RECURRA_INLINE T sum(Index count, F&& term) {
    Vec<T> sums[4] = {};
    Index at = 0;
    for (; at + 4 * kLanes<T> <= count; at += 4 * kLanes<T>) {
      RECURRA_UNROLL
      for (int i = 0; i < 4; ++i) sums[i] += term(at + i * kLanes<T>, kLanes<T>);
    }
    for (; at < count; at += kLanes<T>) {
      const Index lanes = smaller(count - at, kLanes<T>);
      sums[0] += lane_numbers<T>() < T(lanes) ? term(at, lanes) : Vec<T>{};
    }
    return total((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }

  Moments moments(const T* x, Index count) const {
    const auto number = [=](Index at, Index lanes)
                            RECURRA_INLINE_LAMBDA { return load(x + at, lanes); };
    const T mean = sum(count, number) / count;
    const T squares = sum(count, [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      const Vec<T> centred = number(at, lanes) - mean;
      return centred * centred;
    });
    return {mean, 1 / std::sqrt(squares / count + T(layer_->options.eps))};
  }

  // Takes a gradient back through the gain and bias that begin at (`weight`, `column`), and through
  // the norm before them.
  void through_norm(T* gradient, const T* normalised, T scale, int weight, Index column,
                    Index count) const {
    const T* gain = weights_[weight] + column;
    T *d_gain = recent_[weight] + column, *d_bias = recent_[weight + 1] + column;
    const T mean = sum(count,
                       [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
                         const Vec<T> d = load(gradient + at, lanes),
                                      scaled = d * load(gain + at, lanes);
                         store(d_gain + at,
                               load(d_gain + at, lanes) + d * load(normalised + at, lanes), lanes);
                         store(d_bias + at, load(d_bias + at, lanes) + d, lanes);
                         store(gradient + at, scaled, lanes);
                         return scaled;
                       }) /
                   count;
    const T along = sum(count,
                        [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
                          return load(gradient + at, lanes) * load(normalised + at, lanes);
                        }) /
                    count;
    for_vectors<T>(count, [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      const Vec<T> centred = load(gradient + at, lanes) - mean;
      store(gradient + at, scale * (centred - load(normalised + at, lanes) * along), lanes);
    });
  }

  const Layer* layer_ = nullptr;
  Index direction_ = 0, hidden_ = 0;
  bool joint_ = false;
  Rows<T> weights_, recent_, sums_;  // a row for each of Weights::norms
  T* spare_ = nullptr;
};

}  // namespace recurra::RECURRA_ISA
