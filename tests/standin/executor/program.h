// A kernel's PTX, as ptx.py has decoded it. That file asks for the three lists of names below, so
// that the two sides number them alike.
#pragma once

#include <cstdint>

// clang-format off
#define STANDIN_OPS(X)                                                                         \
  X(mov) X(pack) X(unpack) X(selp) X(setp) X(cvt)                                              \
  X(add) X(sub) X(mul) X(mad) X(div) X(rem) X(min) X(max) X(neg) X(abs)                        \
  X(and) X(or) X(xor) X(not) X(shl) X(shr) X(shf) X(bfe) X(bfi) X(prmt) X(clz) X(popc)         \
  X(ex2) X(lg2) X(rcp) X(sqrt) X(rsqrt) X(sin) X(cos) X(copysign)                              \
  X(ld_param) X(ld) X(st) X(atom) X(cp_async) X(cp_commit) X(cp_wait) X(proxy_fence)           \
  X(bra) X(ret)                                                                                \
  X(ldmatrix) X(stmatrix) X(mma) X(wgmma) X(shfl) X(redux) X(warp_sync) X(bar)

#define STANDIN_TYPES(X)                                                                       \
  X(pred) X(u8) X(u16) X(u32) X(u64) X(s8) X(s16) X(s32) X(s64)                                \
  X(f32) X(f64) X(f16) X(bf16) X(tf32) X(f16x2) X(bf16x2)

#define STANDIN_MODIFIERS(X)                                                                   \
  X(hi) X(wide) X(NaN) X(ftz) X(sat) X(rm) X(rp) X(rz) X(rmi) X(rpi) X(rzi) X(rni)             \
  X(l) X(clamp) X(shared) X(acquire) X(release) X(acq_rel) X(relaxed) X(volatile) X(trans)     \
  X(bfly) X(idx) X(up) X(down) X(min) X(max) X(add) X(and) X(or) X(xor) X(a_in_registers)
// clang-format on

namespace standin {

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using i64 = std::int64_t;

// An enumerator is its name in PTX and an underscore, since some of the names are keywords.
#define STANDIN_ENUMERATOR(name) name##_,
enum class Op { STANDIN_OPS(STANDIN_ENUMERATOR) };
enum class Type { STANDIN_TYPES(STANDIN_ENUMERATOR) };
enum class Modifier { STANDIN_MODIFIERS(STANDIN_ENUMERATOR) };
#undef STANDIN_ENUMERATOR

// Whether all of a warp's lanes must reach it before any goes on.
inline bool is_collective(Op op) { return op >= Op::ldmatrix_; }

// The ways in which two numbers can compare. A setp holds the set for which it is true.
enum Ordering { kLess = 1, kEqual = 2, kGreater = 4, kUnordered = 8 };

struct Instruction {
  Op op;
  Type type, source_type;
  int line;   // in the PTX
  int guard;  // the predicate's register, or -1
  int guard_negated;
  int first_operand, operand_count;
  // setp: orderings; bra: target; cp_wait: groups left; mma: m; wgmma: n.
  int immediate;
  int depth;  // mma: k
  u64 modifiers;
  i64 offset, source_offset;  // of the first and second address

  bool has(Modifier modifier) const { return modifiers >> static_cast<int>(modifier) & 1; }
};

// The first registers hold these.
enum SpecialRegister { kThreadId, kLaneId, kBlockId, kGridSize = kBlockId + 3 };

struct Program {
  const Instruction* instructions;
  const int* operands;   // a register, or the complement of a constant's index
  const u64* constants;  // each once for every lane
  int instruction_count, register_count;
};

}  // namespace standin
