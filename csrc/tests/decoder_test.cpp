// The decoder's loops against scalar ones. The sums that follow the loops are not theirs.
#include "tests/recurrence_formula.h"

namespace recurra::tests {
namespace {

struct Case {
  CellKind cell;
  bool feeds, additive;
  Index layers, hidden, heads, value_width, steps, batch;
  CellNorm norm = CellNorm::kNone;
};

constexpr Index kKeys = 5;

class Problem {
 public:
  explicit Problem(const Case& c) : c_(c) {
    Layer cell;
    cell.cell = c.cell, cell.hidden_size = H, cell.options.norm = c.norm;
    const Index G = cell.gate_size();
    for (Index i = 0; i < L; ++i) {
      cell.input_size = i || c.feeds ? H : V;
      cells_.push_back(cell);
      for (Index count : {G * cell.input_size, G * H, G, G, Index{0}}) {
        weights_.push_back(f_.random(count, 1.0 / 16));
      }
      for (int n = 0; n < 4; ++n) {
        weights_.push_back(f_.random((n < cell.norm_count()) * cell.norm_size(n), 0.5));
      }
    }
    for (Index b = 0; b < B; ++b) lengths_.push_back((b + 3) % (kKeys + 1));
    for (Index count : {B * kKeys * A, B * kKeys * V, c.additive * A, c.additive * A * H,
                        c.feeds * H * (V + H), (L - 1) * T * B * H}) {
      fixed_.push_back(f_.random(count, 0.25));
    }
    f_.define({f_.random(T * B * G, 1), f_.random(L * B * H, 1),
               f_.random(shape_of(c.cell).has_c * L * B * H, 1), f_.random(c.feeds * B * H, 1)},
              [this](const Tensors& a) { return scalar(a); });
  }

  void check(Dtype given, const std::string& name) {
    const Dtype dtype = compute_dtype(given);
    const Index size = size_of(dtype), G = cells_[0].gate_size(), F = cells_[0].input_size;
    Buffers in = f_.filled(f_.arguments, dtype), incoming = f_.filled(f_.incoming, dtype);
    Buffers weights = f_.filled(weights_, dtype), fixed = f_.filled(fixed_, dtype), held;
    held.reserve(16);
    const auto room = [&](Index count) { return held.emplace_back(count, dtype).data(); };
    std::vector<Layer> cells = cells_;
    for (Index i = 0; i < L; ++i) {
      const auto w = [&](int n) { return weights[kWeightsPerDirection * i + n].data(); };
      cells[i].dtype = dtype;
      cells[i].weights[0] = {w(0), w(1), w(2), w(3), w(4), {w(5), w(6), w(7), w(8)}};
    }
    Attention a;
    a.dtype = dtype, a.batch = B, a.heads = c_.heads, a.queries = 1, a.keys = kKeys;
    a.width = D, a.value_width = c_.value_width, a.lengths = lengths_.data();
    a.key = {fixed[0].data(), dtype, {kKeys * A, D, A, 1}};
    a.value = {fixed[1].data(), dtype, {kKeys * V, a.value_width, V, 1}};
    a.weight = {fixed[2].data(), dtype, {0, D, 0, 1}};
    char *h = room(L * (T + 1) * B * H), *fed = room((T + c_.feeds) * B * F);
    const Decoder shared{T,
                         B,
                         L,
                         cells.data(),
                         a,
                         fixed[3].data(),
                         fixed[4].data(),
                         fixed[5].data(),
                         h,
                         fed,
                         room(c_.additive * T * B * A),
                         room(c_.feeds * T * B * (V + H)),
                         room(T * B * c_.heads * (kStatistics + kKeys)),
                         room(L * T * B * cells[0].reserve_size())};
    const Index state = B * H * size;
    for (Index i = 0; i < L; ++i)
      std::memcpy(h + i * (T + 1) * state, in[1].data() + i * state, state);
    if (c_.feeds) std::memcpy(fed, in[3].data(), state);
    Buffers out = f_.unwritten(f_.expected, dtype);
    out[2] = in[2];
    selected_kernels().decoder_forward({shared, in[0].data(), out[2].data(), out[1].data()});
    std::memcpy(out[0].data(), (c_.feeds ? fed : h + (L - 1) * (T + 1) * state) + state, T * state);

    Buffers grads = {Buffer(T * B * G, dtype), Buffer(Numbers(L * B * H), dtype), incoming[2],
                     Buffer(c_.feeds * B * H, dtype)};
    char* dx = room(L * T * B * G);
    selected_kernels().decoder_backward(
        {shared, incoming[0].data(), incoming[1].data(), grads[1].data(), grads[2].data(), dx,
         c_.cell == CellKind::kGru ? room(L * T * B * G) : dx,
         room(L * (6 + cells[0].norm_count()) * H), room(T * B * A), room(T * B * V),
         room(c_.feeds * T * B * H), grads[3].data()});
    std::memcpy(grads[0].data(), dx, T * B * G * size);
    f_.judge(out, grads, dtype, name);
  }

 private:
  Numbers attend(Index b, const Numbers& h, double* alignments) const {
    const Numbers query = c_.additive ? affine(fixed_[3], {}, h.data(), H) : h;
    Numbers context(V);
    for (Index head = 0; head < c_.heads; ++head, alignments += kKeys) {
      double total = 0;
      for (Index k = 0; k < lengths_[b]; ++k) {
        double score = 0;
        for (Index d = head * D; d < (head + 1) * D; ++d) {
          const double key = fixed_[0][(b * kKeys + k) * A + d];
          score += c_.additive ? fixed_[2][d] * std::tanh(query[d] + key) : query[d] * key;
        }
        total += alignments[k] = std::exp(score);
      }
      for (Index k = 0; k < lengths_[b]; ++k) {
        alignments[k] /= total;
        for (Index v = head * c_.value_width; v < (head + 1) * c_.value_width; ++v) {
          context[v] += alignments[k] * fixed_[1][(b * kKeys + k) * V + v];
        }
      }
    }
    return context;
  }

  // From (gates, h0, c0, feed0), gives (outputs, alignments, c_n).
  Tensors scalar(const Tensors& a) const {
    Tensors results{Numbers(T * B * H), Numbers(T * B * c_.heads * kKeys), a[2]};
    Tensors w = weights_;
    for (Index b = 0; b < B; ++b) {
      const auto row = [&](const Numbers& all, Index i) {
        return Numbers(&all[i * H], &all[i * H] + H);
      };
      Tensors h;
      for (Index i = 0; i < L; ++i) h.push_back(row(a[1], i * B + b));
      Numbers x = c_.feeds ? row(a[3], b) : Numbers();
      for (Index t = 0; t < T; ++t) {
        double* alignments = &results[1][(t * B + b) * c_.heads * kKeys];
        if (!c_.feeds) x = attend(b, h.back(), alignments);
        for (std::size_t g = 0; g < w[2].size(); ++g) {
          w[2][g] = weights_[2][g] + a[0][(t * B + b) * w[2].size() + g];
        }
        for (Index i = 0; i < L; ++i) {
          for (Index u = 0; i && u < H; ++u) x[u] *= fixed_[5][(((i - 1) * T + t) * B + b) * H + u];
          double* c = a[2].empty() ? nullptr : &results[2][(i * B + b) * H];
          const Numbers next = scalar_cell(cells_[i], &w[kWeightsPerDirection * i], x.data(),
                                           h[i].data(), h[i].data(), c);
          if (c) std::copy_n(&next[H], H, c);
          x = h[i] = row(next, 0);
        }
        if (c_.feeds) {
          Numbers joined = attend(b, x, alignments);
          joined.insert(joined.end(), x.begin(), x.end());
          x = affine(fixed_[4], {}, joined.data(), V + H);
          for (double& unit : x) unit = std::tanh(unit);
        }
        std::copy(x.begin(), x.end(), &results[0][(t * B + b) * H]);
      }
    }
    return results;
  }

  const Case c_;
  const Index T = c_.steps, B = c_.batch, L = c_.layers, H = c_.hidden;
  const Index D = c_.additive ? 19 : H, A = c_.heads * D, V = c_.heads * c_.value_width;
  Formula f_;
  std::vector<Layer> cells_;
  std::vector<Index> lengths_;
  Tensors weights_;
  Tensors fixed_;  // keys, values, the weights of the score, query and output, and dropout's mask
};

}  // namespace

void test_decoder() {
  const Case cases[] = {
      {CellKind::kLstm, false, false, 1, 1, 1, 1, 1, 1},
      {CellKind::kLstm, false, true, 2, 67, 2, 9, 5, 7},
      {CellKind::kGru, true, false, 2, 131, 1, 35, 3, 3},
      {CellKind::kLstm, true, true, 1, 49, 3, 5, 2, 101, CellNorm::kJoint},
  };
  check_everywhere<Problem>("decoder", cases);
}

}  // namespace recurra::tests
