// Attention whose mask and scores are the user's functions, as bytecode.
//
//   S = score_mod(scale * query . key, b, h, i, j)    P = softmax(S) where mask_mod(b, h, i, j)
//
// Whatever depends on i alone, on j alone or on i - j has been computed beforehand, and is a
// source. The bytecode has only what depends on both, or on the score.
#pragma once

#include <string>
#include <vector>

#include "attention/problem.h"
#include "cell/problem.h"

namespace recurra::flex {

// A source's last axis. The distance axis has i - j + keys - 1. Only a table is indexed freely.
enum class Axis { kNone, kQuery, kKey, kDistance, kTable };

struct SourceKind {
  Axis axis;
  bool integer;
  // Whether a table's place tells the sequence, the head and the query.
  bool by_sequence, by_head, by_query;
};

// Each operation, and the types of its result and operands: `i` for int64 and `f` for the compute
// dtype, in which a truth value is 0 or 1. `s` is its source's type.
// clang-format off
#define RECURRA_FLEX_OPS(X)                                                                     \
  X(score, "f") X(gradient, "f") X(number, "f") X(integer, "i") X(source, "s") X(gather, "si")  \
  X(iadd, "iii") X(isub, "iii") X(imul, "iii") X(ifloor, "iii") X(itrunc, "iii") X(imin, "iii") \
  X(imax, "iii") X(iand, "iii") X(ior, "iii") X(ixor, "iii") X(ishl, "iii") X(ishr, "iii")      \
  X(ilt, "fii") X(ile, "fii") X(ieq, "fii") X(ine, "fii") X(iwhere, "ifii")                     \
  X(to_float, "fi") X(to_integer, "if") X(pointwise, "ffff")
// clang-format on

enum class Op {
#define RECURRA_NAME(name, types) name,
  RECURRA_FLEX_OPS(RECURRA_NAME)
#undef RECURRA_NAME
};

// Its operands are earlier instructions.
struct Instruction {
  Op op;
  CellOp pointwise;
  std::vector<Index> from;
  Index data;  // a source, or an integer
  double number;
  bool integer;  // the result's type
};

struct Link {
  Index value, other;
};

// The instructions before `gradient` give the result, and those from it on the gradients.
struct Function {
  std::vector<Instruction> instructions;
  Index result = 0, gradient = 0;
  std::vector<Link> checks;     // where the value is true, the other is the number of a fault
  std::vector<Link> gradients;  // the value is the gradient of the other: a score, source or gather

  explicit operator bool() const { return !instructions.empty(); }
};

struct Code {
  std::vector<SourceKind> sources;
  Function mask, score;  // either may be absent

  // These throw std::invalid_argument unless every access will be to a value of the right type.
  void append(Function& to, const std::string& op, std::vector<Index> from, Index data,
              double number) const;
  void check() const;
};

// Contiguous (sequences, heads, length), where the first two may be 1.
struct Source {
  const char* data = nullptr;  // null if all its numbers are zero
  Index sequences = 1, heads = 1, length = 0;
  char* gradient = nullptr;  // zeros, to add to

  Index count() const { return sequences * heads * length; }
  Index start(Index sequence, Index head) const {
    return ((sequences > 1 ? sequence : 0) * heads + (heads > 1 ? head : 0)) * length;
  }
};

// One of a BlockMask's lists, contiguous. Its counts and blocks are within bounds.
struct BlockList {
  const Index* counts = nullptr;  // (sequences, heads, rows)
  const Index* blocks = nullptr;  // (sequences, heads, rows, width)
  Index width = 0;
};

struct Blocks {
  Index sequences = 1, heads = 1, rows = 0;
  Index queries = 0, keys = 0;  // of a block
  BlockList partial, full;      // without the first, every query sees every key
};

struct Functions {
  const Code* code;
  std::vector<Source> sources;
  Blocks blocks;
};

// A row of the reserve has its statistics, and then the context in the compute dtype.
struct Forward : AttentionForward, Functions {
  Heads log_sums, tops;  // one row each, in the compute dtype
};

struct Backward : AttentionBackward, Functions {
  Heads grad_log_sums;
};

constexpr Index kNoFault = -1;

}  // namespace recurra::flex
