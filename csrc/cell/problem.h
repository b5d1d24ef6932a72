// The bytecode of one step of a cell, and a time loop over it.
//
// Every value is a run of columns in a buffer that has a row for each sequence. A step is a list of
// stages. A stage is either products, which need whole rows, or instructions that keep to one row.
#pragma once

#include <string>
#include <vector>

#include "core/view.h"
#include "packed/matrix.h"

namespace recurra {

// Each operation and the number of its operands. Those before `sum` are pointwise.
// clang-format off
#define RECURRA_CELL_OPS(X)                                                                   \
  X(copy, 1) X(neg, 1) X(abs, 1) X(floor, 1) X(round, 1) X(sqrt, 1) X(exp, 1) X(expm1, 1)     \
  X(log, 1) X(log1p, 1) X(erf, 1) X(sin, 1) X(cos, 1) X(sigmoid, 1) X(tanh, 1)                \
  X(add, 2) X(sub, 2) X(mul, 2) X(div, 2) X(pow, 2) X(maximum, 2) X(minimum, 2)               \
  X(lt, 2) X(le, 2) X(eq, 2) X(ne, 2) X(sigmoid_slope, 2) X(tanh_slope, 2) X(where, 3)        \
  X(sum, 1) X(take, 1) X(product, 1) X(product_plus, 2)
// clang-format on

enum class CellOp {
#define RECURRA_NAME(name, operands) name,
  RECURRA_CELL_OPS(RECURRA_NAME)
#undef RECURRA_NAME
};

// Throws std::invalid_argument for an unknown name.
CellOp cell_op(const std::string& name);
int operands_of(CellOp op);

// The buffers that the loop owns. The caller's follow: its streams, its states and its outputs.
enum : Index {
  kConstants,  // one row for all sequences
  kLocal,      // a block of rows, which lasts for one stage
  kWorkspace,  // lasts for one step
  kOwnBuffers
};

// Pointwise, an operand of width 1 is broadcast.
struct Operand {
  Index buffer = 0, column = 0, width = 0;
};

// `count` columns of a `take`, which come from `first`, `first + step` and so on.
struct Run {
  Index first, count, step;
};

struct Instruction {
  CellOp op;
  Operand to;
  int operands = 0;
  Operand from[3];
  Range detail;  // a product's one weight, or the runs of a `take`
};

// `groups` matrices side by side, each of which makes `columns` results from `depth` operands.
struct WeightShape {
  Index groups, columns, depth;
};

// A weight's numbers: a tensor of (group, column, depth) or, beside float32, a frozen matrix.
struct WeightSource {
  View view;
  const PackedMatrix* frozen = nullptr;
};

struct CellCode {
  std::vector<Index> widths;  // of every buffer
  Index streams = 0, states = 0;
  std::vector<double> constants;
  std::vector<Run> runs;
  std::vector<WeightShape> weights;
  std::vector<Instruction> instructions;
  std::vector<Range> stages;

  bool has_products(Range stage) const { return instructions[stage.begin].op >= CellOp::product; }

  // Throws std::invalid_argument unless every access stays inside a buffer that allows it.
  void check() const;
};

struct Scan {
  const CellCode* code;
  Dtype dtype;  // of every tensor: float32 or float64
  Index steps, batch;
  bool reverse;
  const View* buffers;  // the caller's, as (step, sequence, column) with a last stride of 1
  const WeightSource* weights;
  // Or null. Past a sequence's end its states are kept, and its outputs are zero.
  const Index* lengths;
};

// Each group of sequences has a team; teams share only the packed weights. A team's slices divide
// the columns of a product, and the rows of any other stage.
struct ScanPlan {
  Index groups, slices;
  Index block_rows;  // of the local buffer
};

ScanPlan plan_scan(const Scan& scan, Index threads);

// The sequences of a group. Each group has about the same number of tokens.
Range group_rows(const Scan& scan, Index group, Index groups);

// A product outside the time loop. x, y and the addend are (1, token, column), with a last stride
// of 1. For a weight's gradient, the weight is contiguous and any addend is the weight itself.
struct TokenProduct {
  Dtype dtype;
  WeightShape shape;
  Index tokens;
  View x, y;
  WeightSource weight;
  View addend;
};

// A thread takes one part of each kind. No part of the tokens is empty.
struct ProductPlan {
  Index token_parts, column_parts;
};

ProductPlan plan_projection(const TokenProduct& product, Index threads);
ProductPlan plan_weight_gradient(const TokenProduct& product, Index threads);

}  // namespace recurra
