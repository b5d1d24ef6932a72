// A recurrent layer as scalar loops, one sequence at a time.
#pragma once

#include <algorithm>

#include "tests/formula.h"

namespace recurra::tests {

// After input, h0 and c0, each direction has ih, hh, bias_ih, bias_hh, hr and the four of its
// norms.
constexpr int kWeightsPerDirection = 9;

inline Numbers affine(const Numbers& weight, const Numbers& bias, const double* x, Index width) {
  Numbers y(weight.size() / width);
  for (std::size_t i = 0; i < y.size(); ++i) {
    y[i] = bias.empty() ? 0 : bias[i];
    const double* row = &weight[i * width];
    for (Index k = 0; k < width; ++k) y[i] += row[k] * x[k];
  }
  return y;
}

// Over each run of `width` numbers. `w` is the gain and the bias.
inline void normalise(Numbers& x, Index width, const Numbers* w, double eps) {
  for (std::size_t first = 0; first < x.size(); first += width) {
    double mean = 0, variance = 0;
    for (Index k = 0; k < width; ++k) mean += x[first + k] / width;
    for (Index k = 0; k < width; ++k) variance += std::pow(x[first + k] - mean, 2) / width;
    for (std::size_t k = first; k < first + width; ++k) {
      x[k] = (x[k] - mean) / std::sqrt(variance + eps) * w[0][k] + w[1][k];
    }
  }
}

// Gives the new h followed by the new c. `entering` is what W_hh multiplies.
inline Numbers scalar_cell(const Layer& layer, const Numbers* w, const double* input,
                           const double* entering, const double* h, const double* old_c) {
  const Index H = layer.hidden_size;
  const Options& options = layer.options;
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  const Numbers x = affine(w[0], w[2], input, layer.input_size);
  const Numbers r = affine(w[1], w[3], entering, layer.state_size());
  Numbers sum = x, next(H), c(H);
  for (std::size_t k = 0; k < sum.size(); ++k) sum[k] += r[k];
  if (layer.cell != CellKind::kLstm) {
    for (Index u = 0; u < H; ++u) {
      next[u] = layer.cell == CellKind::kRnnTanh ? std::tanh(sum[u]) : std::fmax(sum[u], 0);
      if (layer.cell != CellKind::kGru) continue;
      const double n = std::tanh(x[2 * H + u] + sigmoid(sum[u]) * r[2 * H + u]);
      next[u] = (1 - sigmoid(sum[H + u])) * n + sigmoid(sum[H + u]) * h[u];
    }
    return next;
  }
  const bool joint = options.norm == CellNorm::kJoint;
  if (layer.has_norm()) normalise(sum, joint ? 4 * H : H, w + 5, options.eps);
  for (Index u = 0; u < H; ++u) {
    c[u] = sigmoid(sum[H + u]) * old_c[u] + sigmoid(sum[u]) * std::tanh(sum[2 * H + u]);
  }
  if (joint) normalise(c, H, w + 7, options.eps);
  for (Index u = 0; u < H; ++u) {
    c[u] = std::clamp(c[u], -options.cell_clip, options.cell_clip);
    next[u] = sigmoid(sum[3 * H + u]) * (options.output_tanh ? std::tanh(c[u]) : c[u]);
  }
  if (layer.proj_size) next = affine(w[4], {}, next.data(), H);
  for (double& unit : next) unit = std::clamp(unit, -options.proj_clip, options.proj_clip);
  next.insert(next.end(), c.begin(), c.end());
  return next;
}

// Gives output, h_n and c_n. `batch` counts the empty sequences too; `dropout` may be empty.
inline Tensors scalar_layer(const Layer& layer, Index batch, const Numbers& dropout,
                            const Tensors& a) {
  const Index H = layer.hidden_size, P = layer.state_size(), D = layer.directions;
  const Timeline& time = layer.time;
  const Masks& masks = layer.masks;
  Tensors results{Numbers(time.places() * D * P), a[1], a[2]};
  for (Index i = 0; i < D * time.batch; ++i) {
    const Index d = i / time.batch, rank = i % time.batch, b = time.sequence(rank);
    Index length = 0;
    while (length < time.steps && rank < time.active(length)) ++length;
    double* h = &results[1][(d * batch + b) * P];
    double* c = a[2].empty() ? nullptr : &results[2][(d * batch + b) * H];
    for (Index step = 0; step < length; ++step) {
      const Index t = d ? length - 1 - step : step, token = time.place(t, rank);
      if (masks.reset && t + d < length && *masks.reset.row(t + d, b).data) {
        std::fill_n(h, P, 0);
        if (c) std::fill_n(c, H, 0);
      }
      Numbers entering(h, h + P);
      for (Index u = 0; u < P && !dropout.empty(); ++u) {
        entering[u] *= dropout[(d * batch + b) * P + u];
      }
      const Numbers next = scalar_cell(layer, &a[3 + kWeightsPerDirection * d],
                                       &a[0][token * layer.input_size], entering.data(), h, c);
      for (Index u = 0; u < layer.zoned_size(); ++u) {
        const double kept = masks.zoneout
                                ? masks.zoneout.data[(token * D + d) * layer.zoned_size() + u]
                                : layer.options.zoneout;
        double& unit = u < P ? h[u] : c[u - P];
        unit = kept * unit + (1 - kept) * next[u];
      }
      std::copy_n(h, P, &results[0][(token * D + d) * P]);
    }
  }
  return results;
}

}  // namespace recurra::tests
