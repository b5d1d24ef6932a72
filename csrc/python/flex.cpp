#include "python/flex.h"

#include "kernels.h"
#include "python/attention_call.h"

namespace py = pybind11;

namespace recurra {
namespace {

void read_function(const flex::Code& code, const FlexFunction& given, flex::Function& to) {
  const auto& [instructions, result, gradient, checks, gradients] = given;
  for (const auto& [name, from, data, number] : instructions)
    code.append(to, name, from, data, number);
  to.result = result, to.gradient = gradient;
  for (const auto& [value, other] : checks) to.checks.push_back({value, other});
  for (const auto& [value, other] : gradients) to.gradients.push_back({value, other});
}

// What a flex call has beyond plain attention. It owns copies of the block lists, because another
// thread may edit them while the GIL is released.
class FlexCall {
 public:
  FlexCall(const flex::Code& code, const py::tuple& blocks, const py::tuple& sources,
           const Attention& p, flex::Functions& functions)
      : p_(p) {
    require(!p.weight && !p.mask && !p.bias && !p.centers && !p.lengths && !p.offsets);
    require(blocks.size() == 6 && sources.size() == code.sources.size());
    functions.code = &code;
    for (std::size_t i = 0; i < sources.size(); ++i) {
      functions.sources.push_back(read_source(sources[i], code.sources[i]));
    }
    if (blocks[2].is_none()) return;
    flex::Blocks& to = functions.blocks;
    to.queries = blocks[0].cast<Index>(), to.keys = blocks[1].cast<Index>();
    require(to.queries > 0 && to.keys > 0 && to.queries <= kFarthest && to.keys <= kFarthest);
    const Shape shape = read_indices(blocks[2]).shape;
    require(shape.rank == 3 && broadcasts(shape) && shape[2] >= ceil_div(p.queries, to.queries));
    to.sequences = shape[0], to.heads = shape[1], to.rows = shape[2];
    const Index columns = ceil_div(p.keys, to.keys);
    to.partial = read_list(blocks[2], blocks[3], shape, columns, lists_[0]);
    if (!blocks[4].is_none()) to.full = read_list(blocks[4], blocks[5], shape, columns, lists_[1]);
  }

  char* gradient(py::handle object, const flex::Source& source) const {
    if (object.is_none()) return nullptr;
    const Tensor tensor = read_floats(object);
    require(tensor.dtype == compute_dtype(p_.dtype) && tensor.contiguous());
    require(tensor.shape.count() == source.count());
    return tensor.data;
  }

 private:
  bool broadcasts(const Shape& shape) const {
    return (shape[0] == 1 || shape[0] == p_.batch) && (shape[1] == 1 || shape[1] == p_.heads);
  }

  flex::Source read_source(py::handle object, const flex::SourceKind& kind) const {
    const Tensor tensor = kind.integer ? read_indices(object) : read_floats(object);
    const Shape& shape = tensor.shape;
    require(kind.integer || tensor.dtype == compute_dtype(p_.dtype));
    require(shape.rank == 3 && broadcasts(shape) && tensor.contiguous());
    const Index lengths[] = {1, p_.queries, p_.keys, p_.queries + p_.keys - 1, shape[2]};
    require(shape[2] == lengths[static_cast<int>(kind.axis)]);
    const Index bytes = shape.count() * (kind.integer ? sizeof(Index) : size_of(tensor.dtype));
    const bool zeros = kind.axis != flex::Axis::kTable && tensor.data[0] == 0 &&
                       std::memcmp(tensor.data, tensor.data + 1, bytes - 1) == 0;
    return {zeros ? nullptr : tensor.data, shape[0], shape[1], shape[2]};
  }

  // The copy has the counts, and then as many of each row's blocks as the longest list has.
  static flex::BlockList read_list(py::handle given_counts, py::handle given_blocks,
                                   const Shape& shape, Index columns, std::vector<Index>& copy) {
    const Tensor counts = read_indices(given_counts), blocks = read_indices(given_blocks);
    require(counts.shape == shape && blocks.shape.rank == 4);
    const Index rows = shape.count(), room = blocks.shape[3];
    require(blocks.shape == Shape{shape[0], shape[1], shape[2], room});
    copy.assign(reinterpret_cast<Index*>(counts.data),
                reinterpret_cast<Index*>(counts.data) + rows);
    const auto [least, most] = std::minmax_element(copy.begin(), copy.end());
    const Index width = *most;
    require(*least >= 0 && width <= room);
    copy.resize(rows * (1 + width));
    for (Index row = 0; row < rows; ++row) {
      for (Index i = 0; i < copy[row]; ++i) {
        const Index block = reinterpret_cast<Index*>(blocks.data)[row * room + i];
        require(block >= 0 && block < columns);
        copy[rows + row * width + i] = block;
      }
    }
    return {copy.data(), copy.data() + rows, width};
  }

  const Attention& p_;
  std::vector<Index> lists_[2];
};

}  // namespace

flex::Code read_flex_code(const std::vector<std::tuple<int, bool, bool, bool, bool>>& sources,
                          const FlexFunction& mask, const FlexFunction& score) {
  flex::Code code;
  for (const auto& [axis, integer, by_sequence, by_head, by_query] : sources) {
    if (axis < 0 || axis > static_cast<int>(flex::Axis::kTable)) {
      throw std::invalid_argument("attention's bytecode has an unknown axis");
    }
    code.sources.push_back({flex::Axis(axis), integer, by_sequence, by_head, by_query});
  }
  read_function(code, mask, code.mask);
  read_function(code, score, code.score);
  code.check();
  return code;
}

py::object flex_forward(const flex::Code& code, const AttentionOptions& options,
                        const py::tuple& tensors, const py::tuple& blocks, const py::tuple& sources,
                        const py::tuple& results, py::handle reserve) try {
  flex::Forward p;
  const AttentionCall call(options, tensors, p);
  const FlexCall own(code, blocks, sources, p, p);
  require(results.size() == 3);
  call.read_reserve(reserve, true, p.value_width);
  require(reserve.is_none() || p.kept);
  p.context = call.result(read_floats(results[0]), p.queries, p.value_width, p.dtype);
  p.log_sums = call.per_query(read_floats(results[1]));
  p.tops = call.per_query(read_floats(results[2]));
  Index fault;
  {
    const py::gil_scoped_release release;
    fault = selected_kernels().flex_forward(p);
  }
  return py::int_(fault);
} catch (const Declined&) {
  return py::none();
}

bool flex_backward(const flex::Code& code, const AttentionOptions& options,
                   const py::tuple& tensors, const py::tuple& blocks, const py::tuple& sources,
                   py::handle reserve, const py::tuple& incoming, const py::tuple& results) try {
  flex::Backward p;
  const AttentionCall call(options, tensors, p);
  const FlexCall own(code, blocks, sources, p, p);
  require(incoming.size() == 2 && results.size() == 3 + sources.size());
  call.read_reserve(reserve, false, p.value_width);
  require(p.kept > 0);
  p.grad_context = call.incoming(incoming[0], p.value_width);
  if (!incoming[1].is_none()) p.grad_log_sums = call.per_query(read_floats(incoming[1]));
  call.read_main_gradients(results, p);
  for (std::size_t i = 0; i < sources.size(); ++i) {
    p.sources[i].gradient = own.gradient(results[3 + i], p.sources[i]);
  }
  const py::gil_scoped_release release;
  selected_kernels().flex_backward(p);
  return true;
} catch (const Declined&) {
  return false;
}

}  // namespace recurra
