// The mix kernels against scalar loops.
#include "tests/formula.h"

namespace recurra::tests {
namespace {

struct Case {
  Index sources, outputs, tokens, width;
  Norm norm = Norm::kNone;
  bool masked = false;
};

constexpr double kEpsilon = 1e-5;

// The arguments are the layers, then the weights.
class Problem {
 public:
  explicit Problem(const Case& c) : c_(c) {
    for (Index token = 0; token < c.tokens; ++token) mask_.push_back(!c.masked || token % 3 != 1);
    Tensors arguments;
    for (Index i = 0; i < c.sources; ++i) arguments.push_back(f_.random(c.tokens * c.width, 1));
    arguments.push_back(f_.random(c.sources * c.outputs, 0.5));
    f_.define(arguments, [this](const Tensors& a) { return formula(a); });
  }

  void check(Dtype dtype, const std::string& name) {
    const Dtype wide = compute_dtype(dtype);
    Buffers in = f_.filled(f_.arguments, dtype), incoming = f_.filled(f_.incoming, dtype);
    Buffers out = f_.unwritten(f_.expected, dtype),
            grads = f_.unwritten(f_.arguments, dtype, c_.sources);
    for (Index i : {Index{0}, c_.sources}) in[i] = Buffer(f_.arguments[i], wide);
    const auto views = [&](Buffers& buffers) {
      std::vector<View> all;
      for (Buffer& buffer : buffers) all.push_back(buffer.view(0, c_.width));
      return all;
    };
    const auto layers = views(in), results = views(out), given = views(incoming),
               found = views(grads);
    const View mask{c_.masked ? mask_.data() : nullptr, Dtype::kBool, {0, 1, 0}};
    Buffer statistics(
        c_.sources * (c_.norm == Norm::kToken ? c_.tokens : c_.norm == Norm::kBatch) * 2, wide);
    const Mix p{wide,       1,          c_.tokens,     c_.width,
                c_.sources, c_.outputs, layers.data(), in.back().data(),
                mask,       c_.norm,    kEpsilon,      statistics.data()};
    selected_kernels().mix_forward({p, results.data()});
    selected_kernels().mix_backward({p, given.data(), found.data(), grads.back().data()});
    f_.judge(out, grads, dtype, name);
  }

 private:
  void normalise(Numbers& x, Range tokens) const {
    const Index W = c_.width;
    double count = 0, sum = 0, squares = 0;
    for (Index n = tokens.begin * W; n < tokens.end * W; ++n) {
      if (c_.norm == Norm::kBatch && !mask_[n / W]) continue;
      count += 1;
      sum += x[n];
      squares += x[n] * x[n];
    }
    const double mean = sum / count,
                 deviation = std::sqrt(squares / count - mean * mean + kEpsilon);
    for (Index n = tokens.begin * W; n < tokens.end * W; ++n) x[n] = (x[n] - mean) / deviation;
  }

  Tensors formula(const Tensors& a) const {
    Tensors results(c_.outputs, Numbers(a[0].size()));
    for (Index i = 0; i < c_.sources; ++i) {
      Numbers x = a[i];
      if (c_.norm == Norm::kBatch) normalise(x, {0, c_.tokens});
      for (Index t = 0; c_.norm == Norm::kToken && t < c_.tokens; ++t) normalise(x, {t, t + 1});
      for (Index j = 0; j < c_.outputs; ++j) {
        for (std::size_t n = 0; n < x.size(); ++n)
          results[j][n] += a.back()[i * c_.outputs + j] * x[n];
      }
    }
    return results;
  }

  Case c_;
  Formula f_;
  std::vector<char> mask_;
};

}  // namespace

void test_mix() {
  const Case cases[] = {
      {1, 1, 1, 1},
      {19, 11, 5, 49, Norm::kNone, true},
      {3, 2, 1, 41'003},  // a token in several tasks
      {9, 1, 7, 2'100, Norm::kToken, true},
      {2, 9, 4, 4'099, Norm::kBatch, true},
      {4, 3, 5, 17, Norm::kToken},
  };
  check_everywhere<Problem>("mix", cases);
}

}  // namespace recurra::tests
