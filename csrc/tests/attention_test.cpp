// The attention kernels against scalar loops.
#include "tests/formula.h"

namespace recurra::tests {
namespace {

enum Option { kAdditive = 1, kCausal = 2, kMasked = 4, kCentres = 8, kKept = 16, kDropout = 32 };

struct Case {
  Index batch, heads, queries, keys, width, value_width;
  int options = 0;
  Index window = -1;
  double size = 1;  // of the queries and keys
};

std::uint32_t scramble(std::uint32_t x) {
  x = (x ^ x >> 16) * 0x85ebca6bu;
  x = (x ^ x >> 13) * 0xc2b2ae35u;
  return x ^ x >> 16;
}

// The arguments are the query, key, value, weight, bias and the centres' fractions.
class Problem {
 public:
  explicit Problem(const Case& c) : c_(c) {
    const Index N = c.batch * c.heads, rows = N * c.queries;
    for (Index b = 0; b < c.batch; ++b)
      lengths_.push_back(c.keys - (has(kMasked) ? b * c.keys / 2 : 0));
    for (double x : f_.random(has(kMasked) * rows * c.keys, 1)) mask_.push_back(x > -0.6);
    for (double x : f_.random(rows, 1))
      wholes_.push_back(std::floor((x + 1) * 0.6 * c.keys) + 1.0 / 512);
    f_.define({f_.random(rows * c.width, c.size), f_.random(N * c.keys * c.width, c.size),
               f_.random(N * c.keys * c.value_width, 1),
               f_.random(has(kAdditive) * c.heads * c.width, 0.25),
               f_.random(has(kMasked) * rows * c.keys, 1), f_.random(has(kCentres) * rows, 1)},
              [this](const Tensors& a) { return formula(a); });
  }

  void check(Dtype dtype, const std::string& name) {
    const Case& c = c_;
    const Dtype wide = compute_dtype(dtype);
    Buffers in = f_.filled(f_.arguments, dtype), incoming = f_.filled(f_.incoming, dtype);
    Buffers out = f_.unwritten(f_.expected, dtype), grads = f_.unwritten(f_.arguments, dtype, 3);
    Numbers centres = f_.arguments[5];
    for (std::size_t i = 0; i < centres.size(); ++i) centres[i] += wholes_[i];
    in[5] = Buffer(centres, wide);
    const auto heads = [&](Buffer& buffer, Index rows, Index columns, bool batch = true) {
      const Index each = rows * columns;
      return Heads{buffer.data(), buffer.dtype(), {batch * c.heads * each, each, columns, 1}};
    };
    Attention p{dtype,
                c.batch,
                c.heads,
                c.queries,
                c.keys,
                c.width,
                c.value_width,
                heads(in[0], c.queries, c.width),
                heads(in[1], c.keys, c.width),
                heads(in[2], c.keys, c.value_width),
                heads(in[3], 1, c.width, false),
                heads(in[4], c.queries, c.keys),
                heads(in[4], c.queries, c.keys),
                heads(in[5], 1, c.queries),
                lengths_.data(),
                scale(),
                has(kCausal),
                c.window};
    p.mask.data = mask_.empty() ? nullptr : mask_.data();
    p.mask.dtype = Dtype::kBool;
    p.dropout = has(kDropout) * 0.25;
    p.kept = has(kKept) * p.band();
    Buffer reserve(c.batch * c.heads * c.queries * (kStatistics + p.kept), wide);
    p.reserve = reserve.data();
    selected_kernels().attention_forward(
        {p, heads(out[0], c.queries, c.value_width), heads(out[1], c.queries, c.keys)});
    selected_kernels().attention_backward({p,
                                           heads(incoming[0], c.queries, c.value_width),
                                           heads(incoming[1], c.queries, c.keys),
                                           heads(grads[0], c.queries, c.width),
                                           heads(grads[1], c.keys, c.width),
                                           heads(grads[2], c.keys, c.value_width),
                                           heads(grads[3], 1, c.width, false),
                                           heads(grads[4], c.queries, c.keys),
                                           heads(grads[5], 1, c.queries),
                                           {}});
    f_.judge(out, grads, dtype, name);
  }

 private:
  bool has(Option option) const { return c_.options & option; }
  double scale() const { return has(kAdditive) ? 1 : 0.25; }

  Tensors formula(const Tensors& a) const {
    const Index Q = c_.queries, K = c_.keys, D = c_.width, V = c_.value_width;
    const Index rows = c_.batch * c_.heads * Q;
    Tensors results{Numbers(rows * V), Numbers(rows * K)};
    for (Index row = 0; row < rows; ++row) {
      const Index n = row / Q, q = row % Q;
      const double centre = has(kCentres) ? wholes_[row] + a[5][row] : q;
      double *weights = &results[1][row * K], sum = 0;
      for (Index k = 0; k < lengths_[n / c_.heads]; ++k) {
        if ((has(kCausal) && k > q) || (has(kMasked) && !mask_[row * K + k])) continue;
        if (c_.window >= 0 && std::fabs(k - centre) > c_.window) continue;
        double score = has(kMasked) ? a[4][row * K + k] : 0;
        for (Index d = 0; d < D; ++d) {
          const double x = a[0][row * D + d], y = a[1][(n * K + k) * D + d];
          score += has(kAdditive) ? a[3][n % c_.heads * D + d] * std::tanh(x + y) : scale() * x * y;
        }
        sum += weights[k] = std::exp(score);
      }
      for (Index k = 0; sum > 0 && k < K; ++k) {
        weights[k] /= sum;
        if (has(kCentres)) weights[k] *= std::exp(-2 * std::pow((k - centre) / c_.window, 2));
        const auto draw =
            scramble(scramble(scramble(scramble(n) + q) + k) + scramble(scramble(q) + n));
        if (has(kDropout)) weights[k] *= (draw >> 30 != 0) / 0.75;
        for (Index d = 0; d < V; ++d)
          results[0][row * V + d] += weights[k] * a[2][(n * K + k) * V + d];
      }
    }
    return results;
  }

  Case c_;
  Formula f_;
  std::vector<Index> lengths_;
  std::vector<char> mask_;
  Numbers wholes_;
};

}  // namespace

void test_attention() {
  const Case cases[] = {
      {1, 1, 1, 1, 1, 1},
      {3, 2, 1, 70, 33, 17, kAdditive | kMasked | kDropout},
      {2, 1, 1, 37, 16, 5, kCentres | kKept, 9},
      {1, 1, 1, 1300, 65, 129, kAdditive | kKept},  // one query in slices
      {3, 1, 7, 19, 17, 33, kMasked | kDropout | kCausal},
      {1, 1, 131, 131, 33, 65, kCausal | kKept},  // a head in parts
      {1, 1, 67, 131, 35, 3, kAdditive, -1, 4},   // strips, and each form of tanh
      {3, 1, 65, 70, 5, 16, kAdditive | kMasked | kKept, 3, 0.5},
      {1, 2, 9, 5, 300, 2, kAdditive | kCausal, -1, 64},
      {3, 7, 5, 9, 3, 17, kMasked | kCausal},  // short heads, and a task that is not full
      {2, 4, 32, 32, 64, 1, kKept},
      {1, 2, 40, 90, 7, 9, kCentres | kKept, 4},  // blocks that end early
      {3, 1, 23, 60, 3, 1, kAdditive | kCentres | kMasked | kDropout, 6, 2},
  };
  check_everywhere<Problem>("attention", cases);
}

}  // namespace recurra::tests
