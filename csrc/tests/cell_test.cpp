// A cell's time loop against scalar loops. Its step has each kind of instruction and buffer:
//
//     p = blocks(h) + x;   h' = tanh(reversed(p) / 2 - sum of each block of p);   output h'
#include <algorithm>

#include "tests/formula.h"

namespace recurra::tests {
namespace {

struct Case {
  Index steps, batch, groups, size;
  bool ragged = false, reverse = false, transposed = false;
};

class Problem {
 public:
  explicit Problem(const Case& c) : c_(c), width_(c.groups * c.size) {
    for (Index row = 0; row < c.batch; ++row) {
      lengths_.push_back(c.ragged ? (row * 5 + 2) % (c.steps + 1) : c.steps);
    }
    x_ = f_.random(c.steps * c.batch * width_, 0.25);
    h_ = f_.random(c.batch * width_, 1);
    w_ = f_.random(width_ * c.size, 1.0 / 64);
    assemble();
    formula();
  }

  void check(Dtype given, const std::string& name) {
    const Dtype dtype = compute_dtype(given);
    Buffer x(x_, dtype), h(h_, dtype), w(w_, dtype), output(x_.size(), dtype);
    const View buffers[] = {x.view(c_.batch * width_, width_), h.view(0, width_),
                            output.view(c_.batch * width_, width_)};
    WeightSource weight{w.view(c_.size * c_.size, c_.size)};
    if (c_.transposed) std::swap(weight.view.strides[1], weight.view.strides[2]);
    selected_kernels().scan({&code_, dtype, c_.steps, c_.batch, c_.reverse, buffers, &weight,
                             c_.ragged ? lengths_.data() : nullptr});
    const double allowed = dtype == Dtype::kFloat64 ? 1e-11 : 1e-3;
    bool right = true;
    for (std::size_t i = 0; i < x_.size(); ++i) right &= std::abs(output[i] - output_[i]) < allowed;
    for (std::size_t i = 0; i < h_.size(); ++i) right &= std::abs(h[i] - last_[i]) < allowed;
    expect(right, name);
  }

 private:
  void assemble() {
    const Index W = width_, G = c_.groups;
    const Operand x{kOwnBuffers, 0, W}, h{kOwnBuffers + 1, 0, W}, output{kOwnBuffers + 2, 0, W};
    const Operand p{kWorkspace, 0, W}, a{kLocal, 0, W}, b{kLocal, W, W}, sums{kLocal, 2 * W, G};
    code_ = {{1, 2 * W + G, W, W, W, W}, 1, 1, {0.5}, {{W - 1, W, W > 1 ? -1 : 0}}, {}, {}, {}};
    for (Index group = 0; group < G; ++group) code_.runs.push_back({group, c_.size, 0});
    code_.weights = {{G, c_.size, c_.size}};
    code_.instructions = {
        {CellOp::product_plus, p, 2, {h, x}, {0, 1}},
        {CellOp::take, a, 1, {p}, {0, 1}},
        {CellOp::sum, sums, 1, {p}, {}},
        {CellOp::take, b, 1, {sums}, {1, 1 + G}},
        {CellOp::mul, a, 2, {a, {kConstants, 0, 1}}, {}},
        {CellOp::sub, a, 2, {a, b}, {}},
        {CellOp::tanh, output, 1, {a}, {}},
        {CellOp::copy, h, 1, {output}, {}},
    };
    code_.stages = {{0, 1}, {1, 8}};
    code_.check();
  }

  void formula() {
    const Index S = c_.size;
    output_.assign(x_.size(), 0);
    last_ = h_;
    for (Index row = 0; row < c_.batch; ++row) {
      double* h = &last_[row * width_];
      for (Index step = 0; step < lengths_[row]; ++step) {
        const Index at = ((c_.reverse ? lengths_[row] - 1 - step : step) * c_.batch + row) * width_;
        Numbers p(&x_[at], &x_[at] + width_), sums(c_.groups);
        for (Index i = 0; i < width_; ++i) {
          const Index first = i / S * S, n = i % S;
          for (Index k = 0; k < S; ++k) {
            p[i] += h[first + k] * w_[first * S + (c_.transposed ? k * S + n : n * S + k)];
          }
          sums[i / S] += p[i];
        }
        for (Index i = 0; i < width_; ++i) {
          output_[at + i] = h[i] = std::tanh(p[width_ - 1 - i] / 2 - sums[i / S]);
        }
      }
    }
  }

  Case c_;
  Index width_;
  Formula f_;
  CellCode code_;
  std::vector<Index> lengths_;
  Numbers x_, h_, w_, output_, last_;
};

}  // namespace

void test_cell() {
  const Case cases[] = {
      {1, 1, 1, 1},
      {3, 19, 3, 17, true, true},
      {4, 2, 1, 531, false, false, true},  // slices
      {3, 6, 2, 371, true},                // slices, and rows with gaps
      {5, 150, 2, 35, true, false, true},  // groups, and blocks of rows
  };
  check_everywhere<Problem>("cell", cases);
}

}  // namespace recurra::tests
