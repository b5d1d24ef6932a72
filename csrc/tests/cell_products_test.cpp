// The products around a cell's time loop against scalar loops. Every sum is exact in float32.
#include "tests/formula.h"

namespace recurra::tests {
namespace {

enum class Addend { kNone, kOneRow, kOwn, kResult };

struct Case {
  Index tokens;
  WeightShape shape;
  Addend addend;
  bool transposed = false;
};

class Problem {
 public:
  explicit Problem(const Case& c)
      : c_(c), inputs_(c.shape.groups * c.shape.depth), outputs_(c.shape.groups * c.shape.columns) {
    Formula f;
    x_ = f.random(c.tokens * inputs_, 1);
    y_ = f.random(c.tokens * outputs_, 1);
    w_ = f.random(outputs_ * c.shape.depth, 1);
    formula();
  }

  void check(Dtype given, const std::string& name) const {
    const Dtype dtype = compute_dtype(given);
    expect(equal(projection(dtype), projection_), name + ": projection");
    expect(equal(gradient(dtype), gradient_), name + ": weight gradient");
  }

 private:
  static bool equal(const Buffer& found, const Numbers& expected) {
    bool same = true;
    for (std::size_t i = 0; i < expected.size(); ++i) same &= found[i] == expected[i];
    return same;
  }

  TokenProduct product(Buffer& x, Buffer& y, Buffer& w) const {
    const View weight = w.view(c_.shape.columns * c_.shape.depth, c_.shape.depth);
    return {x.dtype(), c_.shape, c_.tokens, x.view(0, inputs_), y.view(0, outputs_), {weight}, {}};
  }

  Buffer projection(Dtype dtype) const {
    Buffer x(x_, dtype), w(w_, dtype), addend(y_, dtype);
    Buffer y = c_.addend == Addend::kResult ? addend : Buffer(y_.size(), dtype);
    TokenProduct p = product(x, y, w);
    if (c_.transposed) p.weight.view.strides[1] = 1, p.weight.view.strides[2] = c_.shape.columns;
    const View addends[] = {{}, addend.view(0, 0), addend.view(0, outputs_), p.y};
    p.addend = addends[static_cast<int>(c_.addend)];
    selected_kernels().project(p);
    return y;
  }

  Buffer gradient(Dtype dtype) const {
    Buffer x(x_, dtype), y(y_, dtype);
    Buffer w = c_.addend == Addend::kNone ? Buffer(w_.size(), dtype) : Buffer(w_, dtype);
    TokenProduct p = product(x, y, w);
    if (c_.addend != Addend::kNone) p.addend = p.weight.view;
    selected_kernels().weight_gradient(p);
    return w;
  }

  void formula() {
    const Index N = c_.shape.columns, K = c_.shape.depth;
    const bool adds = c_.addend != Addend::kNone;
    gradient_ = adds ? w_ : Numbers(w_.size());
    for (Index token = 0; token < c_.tokens; ++token) {
      for (Index i = 0; i < outputs_; ++i) {
        const Index group = i / N, n = i % N;
        double sum = adds ? y_[(c_.addend == Addend::kOneRow ? 0 : token) * outputs_ + i] : 0;
        for (Index k = 0; k < K; ++k) {
          const double x = x_[token * inputs_ + group * K + k];
          sum += x * w_[group * N * K + (c_.transposed ? k * N + n : n * K + k)];
          gradient_[i * K + k] += y_[token * outputs_ + i] * x;
        }
        projection_.push_back(sum);
      }
    }
  }

  Case c_;
  Index inputs_, outputs_;
  Numbers x_, y_, w_, projection_, gradient_;
};

}  // namespace

void test_cell_products() {
  const Case cases[] = {
      {1, {1, 1, 1}, Addend::kNone},
      {7, {3, 5, 17}, Addend::kOwn, true},
      {9, {1, 531, 499}, Addend::kOneRow},         // parts of the columns
      {811, {1, 67, 101}, Addend::kResult, true},  // parts of the tokens, each in blocks
      {401, {3, 89, 61}, Addend::kNone},           // both, and a part that ends within a group
  };
  check_everywhere<Problem>("cell products", cases);
}

}  // namespace recurra::tests
