#include "python/cell.h"

#include <pybind11/stl.h>

#include <array>

#include "core/scratch.h"
#include "kernels.h"
#include "python/packed.h"
#include "python/tensor.h"

namespace py = pybind11;

namespace recurra {
namespace {

View view_of(const Tensor& t, Dtype dtype) {
  require(t.dtype == dtype && t.shape.rank == 3);
  View view{t.data, dtype, {}};
  for (int axis = 0; axis < 3; ++axis) view.strides[axis] = t.shape[axis] > 1 ? t.strides[axis] : 0;
  return view;
}

Index count_tokens(const Tensor& t) {
  require(t.shape.rank == 2 || (t.shape.rank == 3 && t.contiguous()));
  return t.shape[0] * (t.shape.rank == 3 ? t.shape[1] : 1);
}

View token_view(const Tensor& t, Dtype dtype, Index tokens, Index width) {
  const int last = t.shape.rank - 1;
  require(count_tokens(t) == tokens && t.dtype == dtype && t.shape[last] == width);
  require(width == 1 || t.strides[last] == 1);
  return {t.data, dtype, {0, tokens == 1 ? 0 : last == 2 ? width : t.strides[0], 1}};
}

std::pair<WeightShape, WeightSource> read_weight(py::handle object, Dtype dtype) {
  if (const PackedMatrix* frozen = as_packed(object)) {
    require(dtype == Dtype::kFloat32);
    return {{frozen->groups, frozen->columns, frozen->depth}, {{}, frozen}};
  }
  const Tensor t = read_floats(object);
  const View view = view_of(t, dtype);
  return {{t.shape[0], t.shape[1], t.shape[2]}, {view}};
}

TokenProduct read_product(const Tensor& x, const Tensor& y, py::handle weight) {
  const Dtype dtype = compute_dtype(x.dtype);
  const auto [w, matrix] = read_weight(weight, dtype);
  const Index tokens = count_tokens(x);
  return {dtype,
          w,
          tokens,
          token_view(x, dtype, tokens, w.groups * w.depth),
          token_view(y, dtype, tokens, w.groups * w.columns),
          matrix,
          {}};
}

}  // namespace

CellCode read_cell_code(const py::tuple& fields) {
  using Pair = std::array<Index, 2>;
  using Triple = std::array<Index, 3>;
  using Line = std::tuple<std::string, Triple, std::vector<Triple>, Pair>;
  const auto operand = [](const Triple& t) { return Operand{t[0], t[1], t[2]}; };
  CellCode code;
  code.widths = fields[0].cast<std::vector<Index>>();
  code.streams = fields[1].cast<Index>();
  code.states = fields[2].cast<Index>();
  code.constants = fields[3].cast<std::vector<double>>();
  for (auto t : fields[4].cast<std::vector<Triple>>()) code.runs.push_back({t[0], t[1], t[2]});
  for (auto t : fields[5].cast<std::vector<Triple>>()) code.weights.push_back({t[0], t[1], t[2]});
  for (const auto& stage : fields[6].cast<std::vector<std::vector<Line>>>()) {
    const Index first = code.instructions.size();
    code.stages.push_back({first, first + Index(stage.size())});
    for (const auto& [name, to, from, detail] : stage) {
      Instruction own{cell_op(name), operand(to), int(from.size()), {}, {detail[0], detail[1]}};
      for (Index i = 0; i < smaller(from.size(), 3); ++i) own.from[i] = operand(from[i]);
      code.instructions.push_back(own);
    }
  }
  code.check();
  return code;
}

bool scan(const CellCode& code, Index steps, Index batch, bool reverse, const py::tuple& buffers,
          const py::tuple& weights, py::handle lengths) try {
  require(steps > 0 && batch > 0 && !buffers.empty());
  require(buffers.size() + kOwnBuffers == code.widths.size() &&
          weights.size() == code.weights.size());
  const Dtype dtype = compute_dtype(read_floats(buffers[0]).dtype);
  std::vector<View> views;
  for (Index i = 0; i < Index(buffers.size()); ++i) {
    const Tensor t = read_floats(buffers[i]);
    const Index width = code.widths[kOwnBuffers + i];
    views.push_back(view_of(t, dtype));
    if (i < code.streams) {
      require((t.shape[0] == 1 || t.shape[0] == steps) && (t.shape[1] == 1 || t.shape[1] == batch));
      require(t.shape[2] == width && (width == 1 || t.strides[2] == 1));
    } else {
      require(t.shape == Shape{i < code.streams + code.states ? 1 : steps, batch, width});
      require(t.contiguous());
      expect_first_write(t.data, t.shape.count() * size_of(dtype));
    }
  }
  std::vector<WeightSource> sources;
  for (std::size_t i = 0; i < weights.size(); ++i) {
    const auto [shape, source] = read_weight(weights[i], dtype);
    const WeightShape& wanted = code.weights[i];
    require(shape.groups == wanted.groups && shape.columns == wanted.columns &&
            shape.depth == wanted.depth);
    sources.push_back(source);
  }
  Scan p{&code, dtype, steps, batch, reverse, views.data(), sources.data(), nullptr};
  if (!lengths.is_none()) {
    const Tensor t = read_indices(lengths);
    require(t.shape == Shape{batch});
    p.lengths = reinterpret_cast<const Index*>(t.data);
  }
  const py::gil_scoped_release release;
  selected_kernels().scan(p);
  return true;
} catch (const Declined&) {
  return false;
}

bool project(py::handle x, py::handle weight, py::handle addend, py::handle y) try {
  const Tensor result = read_floats(y);
  require(result.contiguous());
  TokenProduct p = read_product(read_floats(x), result, weight);
  if (!addend.is_none()) {
    const Tensor t = read_floats(addend);
    const Index tokens = count_tokens(t) == 1 ? 1 : p.tokens;
    p.addend = token_view(t, p.dtype, tokens, p.shape.groups * p.shape.columns);
  }
  expect_first_write(result.data, result.shape.count() * size_of(p.dtype));
  const py::gil_scoped_release release;
  selected_kernels().project(p);
  return true;
} catch (const Declined&) {
  return false;
}

bool weight_gradient(py::handle grad, py::handle x, py::handle total, bool adds) try {
  const Tensor result = read_floats(total);
  require(result.contiguous());
  TokenProduct p = read_product(read_floats(x), read_floats(grad), total);
  if (adds) p.addend = p.weight.view;
  const py::gil_scoped_release release;
  selected_kernels().weight_gradient(p);
  return true;
} catch (const Declined&) {
  return false;
}

}  // namespace recurra
