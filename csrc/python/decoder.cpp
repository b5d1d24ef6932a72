#include "python/decoder.h"

#include <vector>

#include "kernels.h"
#include "python/fields.h"

namespace py = pybind11;

namespace recurra {
namespace {

// Fills in what the two passes share, and holds every other tensor to those sizes.
class DecoderCall {
 public:
  DecoderCall(Decoder& p, int kind, py::handle options, py::handle inputs, const py::tuple& weights,
              py::handle tape) {
    Fields given(inputs, 12);
    const Tensor first = read_floats(given.object());
    dtype_ = first.dtype;
    require(dtype_ == compute_dtype(dtype_) && first.shape.rank == 3 && first.contiguous());
    require(kind == int(CellKind::kLstm) || kind == int(CellKind::kGru));
    Layer cell;
    cell.cell = static_cast<CellKind>(kind);
    cell.dtype = dtype_;
    const Index H = cell.hidden_size = first.shape[2] / shape_of(cell.cell).gates;
    require(cell.gate_size() == first.shape[2] && weights.size() > 0);
    read_options(options, cell);
    require(cell.options.zoneout == 0);
    gates = first.data;
    const Index T = p.steps = first.shape[0], B = p.batch = first.shape[1];
    const Index L = p.layers = weights.size();

    Attention& a = p.attention;
    const Tensor keys = read_floats(given.object()), values = read_floats(given.object());
    a.dtype = dtype_;
    a.batch = B, a.heads = keys.shape[1], a.queries = 1, a.keys = keys.shape[2];
    a.width = keys.shape[3], a.value_width = values.shape[3];
    a.key = memory(keys, a);
    a.value = memory(values, a);
    a.weight = {optional(given.object(), {a.heads, a.width}), dtype_, {0, a.width, 0, 1}};
    const Index A = p.query_size(), V = p.context_size();
    p.query_weight = optional(given.object(), {A, H});
    require(p.query_weight || A == H);
    p.output_weight = optional(given.object(), {H, V + H});
    for (int state = 0; state < 3; ++state) given.object();  // they come by way of the tape
    read_padding(given, a);
    p.dropout = optional(given.object(), {L - 1, T, B, H});

    for (const py::handle own : weights) {
      cell.input_size = cells_.empty() && !p.feeds() ? V : H;
      cells_.push_back(cell);
      read_weights(own, cells_.back());
    }
    p.cells = cells_.data();

    Fields parts(tape, 6);
    p.h = dense(parts.object(), {L, T + 1, B, H});
    p.fed = dense(parts.object(), {T + p.feeds(), B, p.feeds() ? H : V});
    p.queries = dense_if(p.query_weight, parts.object(), {T, B, A});
    p.joined = dense_if(p.feeds(), parts.object(), {T, B, V + H});
    p.scores = optional(parts.object(), {T, B, a.heads, kStatistics + a.keys});
    p.saved = dense_if(p.scores, parts.object(), {L, T, B, cell.reserve_size()});
  }

  char* dense(py::handle object, const Shape& shape) const {
    const Tensor tensor = read_floats(object);
    require(tensor.dtype == dtype_ && tensor.shape == shape && tensor.contiguous());
    return tensor.data;
  }
  char* dense_if(bool present, py::handle object, const Shape& shape) const {
    return present ? dense(object, shape) : nullptr;
  }
  char* optional(py::handle object, const Shape& shape) const {
    return dense_if(!object.is_none(), object, shape);
  }

  void* gates;

 private:
  Heads memory(const Tensor& tensor, const Attention& a) const {
    const Index* s = tensor.strides;
    require(tensor.dtype == dtype_ &&
            tensor.shape == Shape{a.batch, a.heads, a.keys, tensor.shape[3]});
    require(s[3] == 1 || tensor.shape[3] == 1);
    return {tensor.data, dtype_, {s[0], s[1], s[2], 1}};
  }

  static void read_padding(Fields& given, Attention& a) {
    if (const py::handle lengths = given.object(); !lengths.is_none()) {
      const Tensor tensor = read_indices(lengths);
      require(tensor.shape == Shape{a.batch});
      a.lengths = reinterpret_cast<const Index*>(tensor.data);
      for (Index i = 0; i < a.batch; ++i) require(a.lengths[i] >= 0 && a.lengths[i] <= a.keys);
    }
    if (const py::handle mask = given.object(); !mask.is_none()) {
      const Tensor tensor = read_flags(mask);
      require(tensor.shape == Shape{a.batch, a.keys});
      a.mask = {tensor.data, tensor.dtype, {tensor.strides[0], 0, 0, tensor.strides[1]}};
    }
  }

  void read_weights(py::handle own, Layer& cell) const {
    Fields given(own, 4 + cell.norm_count());
    Weights& w = cell.weights[0];
    w.ih = dense(given.object(), {cell.gate_size(), cell.input_size});
    w.hh = dense(given.object(), {cell.gate_size(), cell.hidden_size});
    w.bias_ih = dense(given.object(), {cell.gate_size()});
    w.bias_hh = dense(given.object(), {cell.gate_size()});
    for (int i = 0; i < cell.norm_count(); ++i)
      w.norms[i] = dense(given.object(), {cell.norm_size(i)});
  }

  Dtype dtype_;
  std::vector<Layer> cells_;
};

Shape per_key(const Decoder& p) { return {p.steps, p.batch, p.attention.heads, p.attention.keys}; }

}  // namespace

bool decoder_forward(int cell, py::handle options, py::handle inputs, const py::tuple& weights,
                     py::handle tape, py::handle results) try {
  DecoderForward p;
  const DecoderCall call(p, cell, options, inputs, weights, tape);
  Fields own(results, 2);
  p.gates = call.gates;
  p.alignments = call.dense(own.object(), per_key(p));
  p.c =
      call.dense_if(shape_of(p.cells[0].cell).has_c, own.object(), {p.layers, p.batch, p.hidden()});
  const py::gil_scoped_release release;
  selected_kernels().decoder_forward(p);
  return true;
} catch (const Declined&) {
  return false;
}

bool decoder_backward(int cell, py::handle options, py::handle inputs, const py::tuple& weights,
                      py::handle tape, py::handle incoming, py::handle slopes) try {
  DecoderBackward p;
  const DecoderCall call(p, cell, options, inputs, weights, tape);
  require(p.saved);
  const Layer& first = p.cells[0];
  const Index T = p.steps, B = p.batch, L = p.layers, H = p.hidden();
  Fields given(incoming, 2), own(slopes, 9);
  p.grad_outputs = call.optional(given.object(), {T, B, H});
  p.grad_alignments = call.optional(given.object(), per_key(p));
  p.dh = call.dense(own.object(), {L, B, H});
  p.dc = call.dense_if(shape_of(first.cell).has_c, own.object(), {L, B, H});
  p.d_feed = call.dense_if(p.feeds(), own.object(), {B, H});
  p.dx = call.dense(own.object(), {L, T, B, first.gate_size()});
  p.dr = call.dense(own.object(), {L, T, B, first.gate_size()});
  p.d_norms = call.dense_if(first.has_norm(), own.object(), {L, (6 + first.norm_count()) * H});
  p.d_queries = call.dense(own.object(), {T, B, p.query_size()});
  p.d_contexts = call.dense(own.object(), {T, B, p.context_size()});
  p.d_outputs = call.dense_if(p.feeds(), own.object(), {T, B, H});
  const py::gil_scoped_release release;
  selected_kernels().decoder_backward(p);
  return true;
} catch (const Declined&) {
  return false;
}

}  // namespace recurra
