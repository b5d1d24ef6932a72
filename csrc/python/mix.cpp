#include "python/mix.h"

#include <vector>

#include "core/scratch.h"
#include "kernels.h"
#include "python/tensor.h"

namespace py = pybind11;

namespace recurra {
namespace {

// The sizes of a call, worked out from its first layer and its weights, and readers that hold every
// other tensor to them.
class MixCall {
 public:
  MixCall(int norm, double epsilon, const py::tuple& layers, py::handle weights, py::handle mask,
          py::handle statistics, Mix& p)
      : p_(p) {
    require(norm >= 0 && norm <= static_cast<int>(Norm::kToken) && !layers.empty());
    p.norm = static_cast<Norm>(norm);
    p.epsilon = epsilon;
    shape_ = read_floats(layers[0]).shape;
    const Tensor matrix = read_floats(weights);
    require(shape_.rank == 3 && matrix.shape.rank == 2);
    p.outer = shape_[0];
    p.rows = shape_[1];
    p.width = shape_[2];
    p.dtype = compute_dtype(matrix.dtype);
    p.sources = matrix.shape[0];
    p.outputs = matrix.shape[1];
    p.weights = sums(weights, matrix.shape);
    layers_ = views(layers, p.sources, false, false);
    p.layers = layers_.data();
    if (!mask.is_none()) {
      const Tensor flags = read_flags(mask);
      require(flags.shape == Shape{p.outer, p.rows});
      p.mask = {flags.data, flags.dtype, {flags.strides[0], flags.strides[1], 0}};
    }
    const Index groups = p.norm == Norm::kToken ? p.tokens() : 1;
    p.statistics = sums(statistics, {p.sources, groups, 2});
    require(p.statistics || p.norm != Norm::kBatch);
  }

  MixCall(const MixCall&) = delete;

  std::vector<View> views(const py::tuple& objects, Index count, bool written, bool optional) {
    require(static_cast<Index>(objects.size()) == count);
    std::vector<View> all(count);
    for (Index i = 0; i < count; ++i) {
      if (optional && objects[i].is_none()) continue;
      const Tensor t = read_floats(objects[i]);
      require(t.shape == shape_ && compute_dtype(t.dtype) == p_.dtype);
      require(t.contiguous() || !written);
      contiguous_ &= t.contiguous();
      if (written) expect_first_write(t.data, shape_.count() * size_of(t.dtype));
      all[i] = {t.data, t.dtype, {t.strides[0], t.strides[1], t.contiguous() ? 1 : t.strides[2]}};
    }
    return all;
  }

  // A contiguous tensor in the compute dtype, or null for None.
  void* sums(py::handle object, const Shape& shape) const {
    if (object.is_none()) return nullptr;
    const Tensor tensor = read_floats(object);
    require(tensor.dtype == p_.dtype && tensor.shape == shape && tensor.contiguous());
    return tensor.data;
  }

  // Once every tensor is read. Where tokens do not matter, one long one makes for whole pieces.
  void join_tokens() const {
    if (!contiguous_ || p_.mask || p_.norm == Norm::kToken) return;
    p_.width = shape_.count();
    p_.outer = p_.rows = 1;
  }

 private:
  Mix& p_;
  Shape shape_;
  bool contiguous_ = true;
  std::vector<View> layers_;
};

}  // namespace

bool mix_forward(int norm, double epsilon, const py::tuple& layers, py::handle weights,
                 py::handle mask, py::handle statistics, const py::tuple& results) try {
  MixForward p;
  MixCall call(norm, epsilon, layers, weights, mask, statistics, p);
  const std::vector<View> written = call.views(results, p.outputs, true, false);
  p.results = written.data();
  call.join_tokens();
  const py::gil_scoped_release release;
  selected_kernels().mix_forward(p);
  return true;
} catch (const Declined&) {
  return false;
}

bool mix_backward(int norm, double epsilon, const py::tuple& layers, py::handle weights,
                  py::handle mask, py::handle statistics, const py::tuple& incoming,
                  const py::tuple& grad_layers, py::handle grad_weights) try {
  MixBackward p;
  MixCall call(norm, epsilon, layers, weights, mask, statistics, p);
  require(p.statistics || p.norm == Norm::kNone);
  const std::vector<View> given = call.views(incoming, p.outputs, false, false);
  const std::vector<View> written = call.views(grad_layers, p.sources, true, true);
  p.incoming = given.data();
  p.grad_layers = written.data();
  p.grad_weights = call.sums(grad_weights, {p.sources, p.outputs});
  call.join_tokens();
  const py::gil_scoped_release release;
  selected_kernels().mix_backward(p);
  return true;
} catch (const Declined&) {
  return false;
}

}  // namespace recurra
