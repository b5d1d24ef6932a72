// The recurrent kernels against scalar loops.
#include "tests/formula.h"

namespace recurra::tests {
namespace {

// input, h0, c0, then each direction's ih, hh, bias_ih, bias_hh and hr.
using Arguments = Tensors;
// output, h_n, c_n
using Results = Tensors;

Numbers affine(const Numbers& weight, const Numbers& bias, const double* x, Index width) {
  Numbers y(weight.size() / width);
  for (std::size_t i = 0; i < y.size(); ++i) {
    y[i] = bias.empty() ? 0 : bias[i];
    const double* row = &weight[i * width];
    for (Index k = 0; k < width; ++k) y[i] += row[k] * x[k];
  }
  return y;
}

Results scalar_forward(const Layer& layer, const Arguments& a) {
  const Index H = layer.hidden_size, P = layer.state_size(), D = layer.directions;
  const Timeline& time = layer.time;
  const auto sigmoid = [](double x) { return 1 / (1 + std::exp(-x)); };
  Results results{Numbers(time.tokens() * D * P), a[1], a[2]};
  for (Index d = 0; d < D; ++d) {
    const Numbers* w = &a[3 + 5 * d];
    for (Index step = 0; step < time.steps; ++step) {
      const Index t = d ? time.steps - 1 - step : step;
      for (Index b = 0; b < time.active(t); ++b) {
        const Index token = time.first_token(t) + b, sequence = d * time.batch + b;
        double* h = &results[1][sequence * P];
        const Numbers x = affine(w[0], w[2], &a[0][token * layer.input_size], layer.input_size);
        const Numbers r = affine(w[1], w[3], h, P);
        Numbers next(H);
        for (Index u = 0; u < H; ++u) {
          const auto sum = [&](Index gate) { return x[gate * H + u] + r[gate * H + u]; };
          if (layer.cell == CellKind::kLstm) {
            double& c = results[2][sequence * H + u];
            c = sigmoid(sum(1)) * c + sigmoid(sum(0)) * std::tanh(sum(2));
            next[u] = sigmoid(sum(3)) * std::tanh(c);
          } else if (layer.cell == CellKind::kGru) {
            const double n = std::tanh(x[2 * H + u] + sigmoid(sum(0)) * r[2 * H + u]);
            next[u] = (1 - sigmoid(sum(1))) * n + sigmoid(sum(1)) * h[u];
          } else {
            next[u] = layer.cell == CellKind::kRnnTanh ? std::tanh(sum(0)) : std::fmax(sum(0), 0);
          }
        }
        if (layer.proj_size) next = affine(w[4], {}, next.data(), H);
        for (Index u = 0; u < P; ++u) h[u] = results[0][(token * D + d) * P + u] = next[u];
      }
    }
  }
  return results;
}

struct Case {
  CellKind cell;
  Index input, hidden, proj, directions;
  std::vector<Index> sizes;  // of each step
  bool bias = true;
};

class Problem {
 public:
  explicit Problem(const Case& c) {
    for (Index size : c.sizes) offsets_.push_back(offsets_.back() + size);
    const bool packed = c.sizes.front() != c.sizes.back();
    const Timeline time{Index(c.sizes.size()), c.sizes[0], packed ? offsets_.data() : nullptr};
    layer_ = {c.cell, Dtype::kFloat64, c.input, c.hidden, c.proj, c.directions, time, {}, {}, {}};
    const Index states = c.directions * time.batch, gates = layer_.gate_size();
    const Index P = layer_.state_size();
    Arguments arguments = {f_.random(time.tokens() * c.input, 1), f_.random(states * P, 1),
                           f_.random(shape_of(c.cell).has_c * states * c.hidden, 1)};
    for (Index d = 0; d < c.directions; ++d) {
      for (Index count :
           {gates * c.input, gates * P, gates * c.bias, gates * c.bias, c.proj * c.hidden}) {
        arguments.push_back(f_.random(count, 1.0 / 16));
      }
    }
    f_.define(arguments, [this](const Tensors& a) { return scalar_forward(layer_, a); });
  }

  void check(Dtype dtype, const std::string& name) {
    const Index H = layer_.hidden_size, P = layer_.state_size(), B = layer_.time.batch;
    const Index rows = layer_.time.offsets ? 1 : B, I = layer_.input_size;
    const Index width = layer_.directions * P;
    Buffers in = f_.filled(f_.arguments, dtype), incoming = f_.filled(f_.incoming, dtype);
    Buffers out = f_.unwritten(f_.expected, dtype), grads = f_.unwritten(f_.arguments, dtype, 3);
    grads[0] = Buffer(f_.arguments[0].size(), compute_dtype(dtype));
    const auto weights = [](Buffer* w) {
      return Weights{w[0].data(), w[1].data(), w[2].data(), w[3].data(), w[4].data()};
    };
    Layer layer = layer_;
    layer.dtype = dtype;
    Weights grad_weights[2];
    for (Index d = 0; d < layer.directions; ++d) {
      layer.weights[d] = weights(&in[3 + 5 * d]);
      grad_weights[d] = weights(&grads[3 + 5 * d]);
    }
    Buffer reserve(layer.directions * layer.time.tokens() * layer.reserve_size(),
                   compute_dtype(dtype));
    const View input = in[0].view(rows * I, I);
    selected_kernels(dtype).recurrence_forward(
        {layer, input, in[1].view(B * P, P), in[2].view(B * H, H), out[0].view(rows * width, width),
         out[1].view(B * P, P), out[2].view(B * H, H), reserve.data()});
    selected_kernels(dtype).recurrence_backward({layer,
                                                 input,
                                                 reserve.data(),
                                                 incoming[0].view(rows * width, width),
                                                 incoming[1].view(B * P, P),
                                                 incoming[2].view(B * H, H),
                                                 grads[1].view(B * P, P),
                                                 grads[2].view(B * H, H),
                                                 grads[0].data(),
                                                 {grad_weights[0], grad_weights[1]}});

    f_.judge(out, grads, dtype, name);
  }

 private:
  Formula f_;
  std::vector<Index> offsets_{0};
  Layer layer_;
};

std::vector<Index> falling(Index batch, Index steps) {
  std::vector<Index> sizes;
  for (Index t = 0; t < steps; ++t) sizes.push_back(batch - t * batch / steps);
  return sizes;
}

}  // namespace

void test_recurrence() {
  using Sizes = std::vector<Index>;
  const Case cases[] = {
      {CellKind::kLstm, 1, 1, 0, 1, {1}},
      {CellKind::kLstm, 128, 160, 0, 1, {3}},             // in place, in slices
      {CellKind::kLstm, 3, 131, 0, 2, Sizes(35, 1)},      // packed weights, in slices
      {CellKind::kLstm, 5, 20, 0, 1, Sizes(7, 101)},      // groups and chunks
      {CellKind::kLstm, 17, 150, 9, 2, falling(13, 5)},   // slices with no part of the projection
      {CellKind::kLstm, 70, 81, 33, 1, falling(4, 80)},   // slices and chunks
      {CellKind::kGru, 7, 33, 0, 2, falling(31, 29)},     // ragged groups
      {CellKind::kGru, 523, 65, 0, 1, {2, 2, 1}, false},  // more than one block of depth
      {CellKind::kRnnTanh, 33, 257, 0, 2, Sizes(17, 2)},
      {CellKind::kRnnRelu, 2, 15, 0, 1, falling(5, 5), false},
  };
  check_everywhere<Problem>("recurrence", cases);
}

}  // namespace recurra::tests
