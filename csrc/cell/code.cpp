#include <stdexcept>

#include "cell/problem.h"

namespace recurra {
namespace {

struct Signature {
  const char* name;
  int operands;
};

constexpr Signature kSignatures[] = {
#define RECURRA_SIGNATURE(name, operands) {#name, operands},
    RECURRA_CELL_OPS(RECURRA_SIGNATURE)
#undef RECURRA_SIGNATURE
};

// Keeps products of two sizes far from overflow.
constexpr Index kWidestBuffer = Index{1} << 30;

void demand(bool condition, const char* what) {
  if (!condition) throw std::invalid_argument(std::string("the cell's bytecode has ") + what);
}

bool is_size(Index size) { return size > 0 && size <= kWidestBuffer; }

template <class Items>
bool is_within(Range range, const Items& items) {
  return range.begin >= 0 && range.begin < range.end && range.end <= Index(items.size());
}

void check_operand(const CellCode& code, const Operand& operand, bool in_product) {
  demand(operand.buffer >= 0 && operand.buffer < Index(code.widths.size()), "an unknown buffer");
  demand(is_size(operand.width) && operand.column >= 0 &&
             operand.column <= code.widths[operand.buffer] - operand.width,
         "an operand outside its buffer");
  demand(!in_product || operand.buffer != kLocal, "a local value in a product");
}

void check_runs(const CellCode& code, const Instruction& take) {
  demand(is_within(take.detail, code.runs), "unknown runs");
  Index taken = 0;
  const Index width = take.from[0].width;
  for (Index i = take.detail.begin; i < take.detail.end; ++i) {
    const Run& run = code.runs[i];
    demand(is_size(run.count) && run.first >= 0 && run.first < width && run.step > -width &&
               run.step <= width,
           "a run outside its operand");
    const Index last = run.first + (run.count - 1) * run.step;
    demand(last >= 0 && last < width, "a run outside its operand");
    taken += run.count;
  }
  demand(taken == take.to.width, "runs of another width than their result");
}

void check_instruction(const CellCode& code, const Instruction& own) {
  const bool product = own.op >= CellOp::product;
  demand(own.operands == kSignatures[static_cast<int>(own.op)].operands, "a missing operand");
  check_operand(code, own.to, product);
  demand(own.to.buffer != kConstants &&
             (own.to.buffer < kOwnBuffers || own.to.buffer >= kOwnBuffers + code.streams),
         "a write to an input");
  for (int i = 0; i < own.operands; ++i) check_operand(code, own.from[i], product);
  if (product) {
    demand(is_within(own.detail, code.weights), "an unknown weight");
    const WeightShape& w = code.weights[own.detail.begin];
    demand(own.to.width == w.groups * w.columns && own.from[0].width == w.groups * w.depth &&
               (own.operands == 1 || own.from[1].width == own.to.width),
           "a product of unequal sizes");
  } else if (own.op == CellOp::take) {
    check_runs(code, own);
  } else if (own.op == CellOp::sum) {
    demand(own.from[0].width % own.to.width == 0, "a sum of unequal groups");
  } else {
    for (int i = 0; i < own.operands; ++i) {
      demand(own.from[i].width == 1 || own.from[i].width == own.to.width, "unequal widths");
    }
  }
}

}  // namespace

int operands_of(CellOp op) { return kSignatures[static_cast<int>(op)].operands; }

CellOp cell_op(const std::string& name) {
  for (const Signature& own : kSignatures) {
    if (name == own.name) return static_cast<CellOp>(&own - kSignatures);
  }
  throw std::invalid_argument("the cell's bytecode has an unknown operation, " + name);
}

void CellCode::check() const {
  demand(streams >= 0 && states >= 0 && streams <= Index(widths.size()) &&
             states <= Index(widths.size()) - streams - kOwnBuffers,
         "too few buffers");
  for (Index width : widths) demand(width == 0 || is_size(width), "a buffer of no possible width");
  demand(widths[kConstants] == Index(constants.size()), "missing constants");
  for (const WeightShape& w : weights) {
    demand(is_size(w.groups) && is_size(w.columns) && is_size(w.depth), "an impossible weight");
  }
  for (const Instruction& own : instructions) check_instruction(*this, own);
  for (Range stage : stages) {
    demand(is_within(stage, instructions), "a stage outside its instructions");
    for (Index i = stage.begin; i < stage.end; ++i) {
      demand(has_products({i, i + 1}) == has_products(stage), "a stage of two kinds");
    }
  }
}

}  // namespace recurra
