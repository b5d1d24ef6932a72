// The recurrent kernels against scalar loops.
#include "recurrence/padding.h"
#include "recurrence/stack.h"
#include "tests/recurrence_formula.h"

namespace recurra::tests {
namespace {

struct Case {
  CellKind cell;
  Index input, hidden, proj, directions;
  std::vector<Index> sizes;  // of each step; or, if `padded`, the sequences' lengths
  bool bias = true;
  Options options{};
  bool masked = false, padded = false;
};

class Problem {
 public:
  explicit Problem(const Case& c) : batch_(c.padded ? c.sizes.size() : c.sizes[0]) {
    for (Index size : c.sizes) offsets_.push_back(offsets_.back() + size);
    const bool packed = !c.padded && c.sizes.front() != c.sizes.back();
    const Index steps =
        c.padded ? *std::max_element(c.sizes.begin(), c.sizes.end()) + 1 : c.sizes.size();
    const Timeline time = c.padded ? ranking_.rank(c.sizes.data(), steps, batch_)
                                   : Timeline{steps, batch_, packed ? offsets_.data() : nullptr};
    rows_ = packed ? 1 : batch_;
    layer_ = {c.cell, Dtype::kFloat64, c.input, c.hidden, c.proj, c.directions, time,
              {},     c.options,       {}};
    const Index states = c.directions * batch_, gates = layer_.gate_size();
    const Index P = layer_.state_size(), zoned = c.directions * layer_.zoned_size();
    Tensors arguments = {f_.random(time.places() * c.input, 1), f_.random(states * P, 1),
                         f_.random(shape_of(c.cell).has_c * states * c.hidden, 1)};
    for (Index d = 0; d < c.directions; ++d) {
      for (Index count :
           {gates * c.input, gates * P, gates * c.bias, gates * c.bias, c.proj * c.hidden}) {
        arguments.push_back(f_.random(count, 1.0 / 16));
      }
      for (int n = 0; n < 4; ++n) {
        arguments.push_back(f_.random((n < layer_.norm_count()) * layer_.norm_size(n), 0.5));
      }
    }
    if (c.masked) {
      dropout_ = f_.random(states * P, 1);
      layer_.masks.reset = flags(reset_, steps * batch_, batch_, 1);
      layer_.masks.zoneout = flags(zoneout_, time.places() * zoned, rows_ * zoned, zoned);
    }
    f_.define(arguments,
              [this](const Tensors& a) { return scalar_layer(layer_, batch_, dropout_, a); });
  }

  void check(Dtype dtype, const std::string& name) {
    const Index H = layer_.hidden_size, P = layer_.state_size(), B = batch_;
    const Index I = layer_.input_size, width = layer_.directions * P;
    Buffers in = f_.filled(f_.arguments, dtype), incoming = f_.filled(f_.incoming, dtype);
    Buffers out = f_.unwritten(f_.expected, dtype), grads = f_.unwritten(f_.arguments, dtype, 3);
    grads[0] = Buffer(f_.arguments[0].size(), compute_dtype(dtype));
    const auto weights = [](Buffers& all, Index d) {
      const auto w = [&](int i) { return all[3 + kWeightsPerDirection * d + i].data(); };
      return Weights{w(0), w(1), w(2), w(3), w(4), {w(5), w(6), w(7), w(8)}};
    };
    Layer layer = layer_;
    layer.dtype = dtype;
    Buffer dropout(dropout_, compute_dtype(dtype));
    layer.masks.dropout = dropout.view(B * P, P);
    Weights grad_weights[2];
    for (Index d = 0; d < layer.directions; ++d) {
      layer.weights[d] = weights(in, d);
      grad_weights[d] = weights(grads, d);
    }
    Buffer reserve(layer.directions * layer.time.tokens() * layer.reserve_size(),
                   compute_dtype(dtype));
    const View input = in[0].view(rows_ * I, I);
    run_stack({layer, input, in[1].view(B * P, P), in[2].view(B * H, H),
               out[0].view(rows_ * width, width), out[1].view(B * P, P), out[2].view(B * H, H),
               reserve.data()},
              layer.weights, 1);
    run_backward({layer,
                  input,
                  reserve.data(),
                  incoming[0].view(rows_ * width, width),
                  incoming[1].view(B * P, P),
                  incoming[2].view(B * H, H),
                  grads[1].view(B * P, P),
                  grads[2].view(B * H, H),
                  grads[0].data(),
                  {grad_weights[0], grad_weights[1]}});
    f_.judge(out, grads, dtype, name);
  }

 private:
  View flags(std::vector<char>& into, Index count, Index outer_stride, Index stride) {
    for (double number : f_.random(count, 1)) into.push_back(number > 0.5);
    into.shrink_to_fit();
    return {into.data(), Dtype::kBool, {outer_stride, stride, 1}};
  }

  Formula f_;
  Index batch_, rows_ = 0;
  std::vector<Index> offsets_{0};
  Ranking ranking_;
  Numbers dropout_;
  std::vector<char> reset_, zoneout_;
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
  constexpr double kNone = Options::kNoClip;
  const Options zoned{kNone, kNone, false, CellNorm::kNone, 0, true, 0.25};
  const Options per_gate{0.7, kNone, false, CellNorm::kPerGate, 1e-2, false, 0.25};
  const Options joint{0.7, 0.1, true, CellNorm::kJoint, 1e-2, true, 0.25};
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
      {CellKind::kLstm, 9, 131, 0, 1, {3, 0, 12, 5}, true, per_gate, true, true},
      {CellKind::kLstm, 5, 150, 19, 2, falling(7, 5), true, joint, true},
      {CellKind::kLstm, 3, 17, 0, 1, Sizes(9, 50), false, per_gate},
      {CellKind::kGru, 4, 145, 0, 2, {0, 9, 1, 9, 4}, true, zoned, true, true},
  };
  check_everywhere<Problem>("recurrence", cases);
}

}  // namespace recurra::tests
