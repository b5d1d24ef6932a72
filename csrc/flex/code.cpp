#include <algorithm>
#include <stdexcept>

#include "flex/problem.h"

namespace recurra::flex {
namespace {

struct Signature {
  std::string name, types;
};

void demand(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("attention's bytecode has ") + what);
}

template <class Items>
bool is_in(Index index, const Items& items) {
  return index >= 0 && index < Index(items.size());
}

void check_function(const Function& f) {
  const auto is_float = [&](Index value, Index end) {
    return value >= 0 && value < end && !f.instructions[value].integer;
  };
  const Index count = f.instructions.size();
  demand(f.gradient <= count && (!f || is_float(f.result, f.gradient)), "no result");
  for (const Link& check : f.checks) {
    demand(is_float(check.value, f.gradient) && check.other >= 0, "an invalid check");
  }
  for (const Link& link : f.gradients) {
    demand(is_float(link.value, count) && is_float(link.other, f.gradient), "an invalid gradient");
    const Op op = f.instructions[link.other].op;
    demand(op == Op::score || op == Op::source || op == Op::gather, "a gradient of no input");
  }
}

}  // namespace

void Code::append(Function& to, const std::string& name, std::vector<Index> from, Index data,
                  double number) const {
  static const std::vector<Signature> kSignatures = {
#define RECURRA_SIGNATURE(name, types) {#name, types},
      RECURRA_FLEX_OPS(RECURRA_SIGNATURE)
#undef RECURRA_SIGNATURE
  };
  const auto found = std::find_if(kSignatures.begin(), kSignatures.end() - 1,
                                  [&](const Signature& own) { return own.name == name; });
  Instruction own{Op(found - kSignatures.begin()), CellOp::copy, from, data, number, false};
  std::string types = found->types;
  if (own.op == Op::pointwise) {
    own.pointwise = cell_op(name);
    demand(own.pointwise < CellOp::sum, "an operation that is not pointwise");
    types.resize(1 + operands_of(own.pointwise));
  }
  if (types[0] == 's') {
    demand(is_in(data, sources), "an unknown source");
    demand((sources[data].axis == Axis::kTable) == (own.op == Op::gather), "a misread source");
    types[0] = sources[data].integer ? 'i' : 'f';
  }
  demand(from.size() + 1 == types.size(), "a wrong number of operands");
  for (std::size_t i = 0; i < from.size(); ++i) {
    demand(is_in(from[i], to.instructions), "an unknown operand");
    demand(to.instructions[from[i]].integer == (types[i + 1] == 'i'), "an operand of a wrong type");
  }
  own.integer = types[0] == 'i';
  to.instructions.push_back(own);
}

void Code::check() const {
  check_function(mask);
  check_function(score);
}

}  // namespace recurra::flex
