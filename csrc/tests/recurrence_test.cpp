// The recurrent kernels against scalar loops in double. Gradients are checked by differences.
#include <array>
#include <cmath>
#include <cstring>
#include <random>
#include <vector>

#include "kernels.h"
#include "tests/harness.h"

namespace recurra::tests {
namespace {

using Numbers = std::vector<double>;

// Memory of exactly a tensor's size, so that a sanitizer sees its ends.
class Buffer {
 public:
  Buffer(Index count, Dtype dtype) : dtype_(dtype), bytes_(count * size_of(dtype), '\xff') {}

  // The numbers must be exact in the dtype.
  Buffer(const Numbers& numbers, Dtype dtype) : Buffer(numbers.size(), dtype) {
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      const float single = numbers[i];
      std::uint32_t bits;
      std::memcpy(&bits, &single, 4);
      std::uint16_t half = bits >> 16;
      if (dtype == Dtype::kFloat16 && single != 0) {
        half = (half & 0x8000) | ((bits & 0x7fffffff) - (112u << 23)) >> 13;
      }
      const void* from[] = {&single, &numbers[i], &half, &half};
      std::memcpy(&bytes_[i * size_of(dtype)], from[static_cast<int>(dtype)], size_of(dtype));
    }
  }

  double operator[](Index i) const {
    const auto read = [&](auto value) {
      std::memcpy(&value, &bytes_[i * sizeof value], sizeof value);
      return value;
    };
    if (dtype_ == Dtype::kFloat64) return read(0.0);
    if (dtype_ == Dtype::kFloat32) return read(0.0f);
    const int bits = read(std::uint16_t{}), places = dtype_ == Dtype::kFloat16 ? 10 : 7;
    const int exponent = (bits & 0x7fff) >> places, bias = (1 << (14 - places)) - 1;
    const int digits = (bits & ((1 << places) - 1)) | (exponent ? 1 << places : 0);
    return std::ldexp(bits >> 15 ? -digits : digits, larger(exponent, 1) - bias - places);
  }

  char* data() { return bytes_.empty() ? nullptr : bytes_.data(); }
  View view(Index outer_stride, Index width) { return {data(), dtype_, {outer_stride, width, 1}}; }

 private:
  Dtype dtype_;
  std::vector<char> bytes_;
};

// input, h0, c0, then each direction's ih, hh, bias_ih, bias_hh and hr.
using Arguments = std::vector<Numbers>;
// output, h_n, c_n
using Results = std::array<Numbers, 3>;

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
    layer_ = {c.cell, Dtype::kFloat64, c.input, c.hidden, c.proj, c.directions, time, {}};
    const Index states = c.directions * time.batch, gates = layer_.gate_size();
    const Index P = layer_.state_size();
    arguments_ = {random(time.tokens() * c.input, 1), random(states * P, 1),
                  random(shape_of(c.cell).has_c * states * c.hidden, 1)};
    for (Index d = 0; d < c.directions; ++d) {
      for (Index count :
           {gates * c.input, gates * P, gates * c.bias, gates * c.bias, c.proj * c.hidden}) {
        arguments_.push_back(random(count, 1.0 / 16));
      }
    }
    expected_ = scalar_forward(layer_, arguments_);
    for (int i = 0; i < 3; ++i) incoming_[i] = random(expected_[i].size(), 1);
    for (const Numbers& argument : arguments_) direction_.push_back(random(argument.size(), 1));
    slope_ = (loss_at(1e-8) - loss_at(-1e-8)) / 2e-8;
  }

  void check(Dtype dtype, const std::string& name) {
    const Index H = layer_.hidden_size, P = layer_.state_size(), B = layer_.time.batch;
    const Index rows = layer_.time.offsets ? 1 : B, I = layer_.input_size;
    const Index width = layer_.directions * P;
    std::vector<Buffer> in, out, incoming, grads;
    for (std::size_t i = 0; i < arguments_.size(); ++i) {
      in.emplace_back(arguments_[i], dtype);
      grads.emplace_back(arguments_[i].size(), i == 1 || i == 2 ? dtype : compute_dtype(dtype));
    }
    for (int i = 0; i < 3; ++i) {
      out.emplace_back(expected_[i].size(), dtype);
      incoming.emplace_back(incoming_[i], dtype);
    }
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

    const double tolerance = std::array{1e-5, 1e-12, 1e-3, 8e-3}[static_cast<int>(dtype)];
    bool close = true;
    for (int i = 0; i < 3; ++i) {
      for (std::size_t j = 0; j < expected_[i].size(); ++j) {
        const double truth = expected_[i][j];
        close &= std::fabs(out[i][j] - truth) <= tolerance * (1 + std::fabs(truth));
      }
    }
    expect(close, name + ": results");
    double slope = 0, squares = 0;
    for (std::size_t i = 0; i < grads.size(); ++i) {
      for (std::size_t j = 0; j < direction_[i].size(); ++j) {
        slope += grads[i][j] * direction_[i][j];
        squares += grads[i][j] * grads[i][j];
      }
    }
    const double allowed = std::fmax(tolerance, 1e-6) * std::sqrt(squares);
    expect(std::isfinite(slope) && std::fabs(slope - slope_) <= allowed, name + ": gradients");
  }

 private:
  // Seven significant bits, which every dtype holds.
  Numbers random(Index count, double scale) {
    Numbers numbers(count);
    for (double& number : numbers) number = (int(engine_() % 255) - 127) / 128.0 * scale;
    return numbers;
  }

  double loss_at(double distance) const {
    Arguments moved = arguments_;
    for (std::size_t i = 0; i < moved.size(); ++i) {
      for (std::size_t j = 0; j < moved[i].size(); ++j) moved[i][j] += distance * direction_[i][j];
    }
    const Results results = scalar_forward(layer_, moved);
    double loss = 0;
    for (int i = 0; i < 3; ++i) {
      for (std::size_t j = 0; j < results[i].size(); ++j) {
        loss += (results[i][j] - expected_[i][j]) * incoming_[i][j];
      }
    }
    return loss;
  }

  std::mt19937 engine_{1};
  std::vector<Index> offsets_{0};
  Layer layer_;
  Arguments arguments_, direction_;
  Results expected_, incoming_;
  double slope_;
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
  const std::pair<Schedule, Index> pools[] = {{Schedule::kOneCall, 1},
                                              {Schedule::kConcurrent, 2},
                                              {Schedule::kStaggered, 6},
                                              {Schedule::kBackwards, 4},
                                              {Schedule::kOneCall, 3}};
  int run = 0;
  for (const Case& c : cases) {
    Problem problem(c);
    for (const std::string& set : instruction_sets()) {
      select_instruction_set(set);
      for (int dtype = 0; dtype < 4; ++dtype) {
        const auto [schedule, threads] = pools[run++ % 5];
        use_pool(schedule, threads);
        problem.check(static_cast<Dtype>(dtype), "case " + std::to_string(&c - cases) + ", " + set +
                                                     ", dtype " + std::to_string(dtype) + ", " +
                                                     std::to_string(threads) + " threads");
      }
    }
  }
}

}  // namespace recurra::tests
