// Instructions on integers, predicates and untyped bits.
#include <algorithm>

#include "instructions.h"
#include "numbers.h"

namespace standin {
namespace {

// Sets the result to function(a, b), on operands that are extended to 64 bits.
template <class Function>
void binary(const Step& step, Function function) {
  const Integer type(step.instruction.type);
  const u64 *a = step[1], *b = step[std::min(2, step.operands() - 1)];
  step.assign([=](int i) { return function(type.extend(a[i]), type.extend(b[i])) & type.mask; });
}

// mul and mad, which keep the product's low half, its high half, or both.
void multiply(const Step& step) {
  static constexpr u64 kZeros[kLanes] = {};
  const Integer type(step.instruction.type);
  const u64 *a = step[1], *b = step[2], *c = step.operands() > 3 ? step[3] : kZeros;
  if (step.has(Modifier::hi_)) {
    const auto widened = [=](u64 value) -> unsigned __int128 {
      if (type.sign_bit) return static_cast<i64>(type.extend(value));
      return type.extend(value);
    };
    return step.assign([=](int i) {
      return (static_cast<u64>(widened(a[i]) * widened(b[i]) >> type.bits) + c[i]) & type.mask;
    });
  }
  const u64 mask = step.has(Modifier::wide_) ? low_bits(2 * type.bits) : type.mask;
  step.assign([=](int i) { return (type.extend(a[i]) * type.extend(b[i]) + c[i]) & mask; });
}

// A card does not trap on a zero divisor, or on overflow.
u64 quotient(u64 a, u64 b, bool is_signed) {
  if (b == 0) return ~u64{0};
  if (!is_signed) return a / b;
  return b == ~u64{0} ? -a : static_cast<i64>(a) / static_cast<i64>(b);
}

// shf: 32 bits of the pair (high, low), shifted.
u64 funnel_shift(const Step& step, u32 low, u32 high, u32 amount) {
  const u64 pair = u64{high} << 32 | low;
  const u32 shift = step.has(Modifier::clamp_) ? std::min(amount, 32u) : amount % 32;
  return static_cast<u32>(step.has(Modifier::l_) ? pair << shift >> 32 : pair >> shift);
}

u64 extract_field(const Integer& type, u64 value, u8 position, u8 length) {
  if (length == 0) return 0;
  const u64 extended = type.extend(value);
  const int shift = std::min<int>(position, 63);
  const u64 shifted = type.sign_bit ? static_cast<i64>(extended) >> shift : extended >> shift;
  const u64 sign = type.sign_bit ? u64{1} << (std::min<int>(length, 64) - 1) : 0;
  return (((shifted & low_bits(length)) ^ sign) - sign) & type.mask;
}

u64 insert_field(u64 field, u64 into, u8 position, u8 length) {
  if (position >= 64) return into;
  const u64 mask = low_bits(length) << position;
  return (into & ~mask) | (field << position & mask);
}

// prmt: each digit of the selector names one of eight bytes; plus 8, that byte's sign.
u64 permute(u32 low, u32 high, u32 selector) {
  const u64 bytes = u64{high} << 32 | low;
  u64 result = 0;
  for (int i = 0; i < 4; ++i) {
    const u32 digit = selector >> 4 * i & 15;
    const u64 byte = bytes >> 8 * (digit & 7) & 255;
    result |= (digit & 8 ? (byte >> 7) * 255 : byte) << 8 * i;
  }
  return result;
}

}  // namespace

void integer_arithmetic(const Step& step) {
  const Integer type(step.instruction.type);
  const bool is_signed = type.sign_bit;
  const int last = step.operands() - 1;
  const u64 *a = step[1], *b = step[std::min(2, last)], *c = step[std::min(3, last)];
  switch (step.instruction.op) {
    case Op::mov_:
      return step.assign([=](int i) { return a[i] & type.mask; });
    case Op::selp_:
      return step.assign([=](int i) { return (b[i] ^ ((a[i] ^ b[i]) & -(c[i] & 1))) & type.mask; });
    case Op::add_:
      return binary(step, [](u64 x, u64 y) { return x + y; });
    case Op::sub_:
      return binary(step, [](u64 x, u64 y) { return x - y; });
    case Op::mul_:
    case Op::mad_:
      return multiply(step);
    case Op::div_:
      return binary(step, [=](u64 x, u64 y) { return quotient(x, y, is_signed); });
    case Op::rem_:
      return binary(step, [=](u64 x, u64 y) { return x - quotient(x, y, is_signed) * y; });
    case Op::min_:
      return binary(step, [=](u64 x, u64 y) { return type.less(x, y) ? x : y; });
    case Op::max_:
      return binary(step, [=](u64 x, u64 y) { return type.less(x, y) ? y : x; });
    case Op::neg_:
      return binary(step, [](u64 x, u64) { return -x; });
    case Op::abs_:
      return binary(step, [=](u64 x, u64) { return type.less(x, 0) ? -x : x; });
    case Op::and_:
      return binary(step, [](u64 x, u64 y) { return x & y; });
    case Op::or_:
      return binary(step, [](u64 x, u64 y) { return x | y; });
    case Op::xor_:
      return binary(step, [](u64 x, u64 y) { return x ^ y; });
    case Op::not_:
      return binary(step, [](u64 x, u64) { return ~x; });
    case Op::shl_:
      return step.assign([=](int i) { return u32(b[i]) < 64 ? a[i] << u32(b[i]) & type.mask : 0; });
    case Op::shr_:
      return step.assign([=](int i) -> u64 {
        const u64 value = type.extend(a[i]);
        const u32 shift = b[i];
        if (is_signed) return static_cast<i64>(value) >> std::min(shift, 63u) & type.mask;
        return shift < 64 ? value >> shift : 0;
      });
    case Op::shf_:
      return step.assign([&](int i) { return funnel_shift(step, a[i], b[i], c[i]); });
    case Op::bfe_:
      return step.assign([=](int i) { return extract_field(type, a[i], b[i], c[i]); });
    case Op::bfi_:
      return step.assign(
          [&](int i) { return insert_field(a[i], b[i], c[i], step[4][i]) & type.mask; });
    case Op::prmt_:
      return step.assign([=](int i) { return permute(a[i], b[i], c[i]); });
    case Op::clz_:
      return binary(step, [=](u64 x, u64) { return std::countl_zero(x) - (64 - type.bits); });
    case Op::popc_:
      return binary(step, [](u64 x, u64) { return std::popcount(x); });
    default:
      step.fail("an instruction that the stand-in lacks for integers");
  }
}

// mov whole, {a, b, ...}
void pack(const Step& step) {
  const int parts = step.operands() - 1, bits = 8 * bytes_of(step.instruction.type) / parts;
  u64 whole[kLanes] = {};
  for (int part = 0; part < parts; ++part) {
    const u64* values = step[1 + part];
    for (int i = 0; i < kLanes; ++i) whole[i] |= (values[i] & low_bits(bits)) << bits * part;
  }
  step.assign([&](int i) { return whole[i]; });
}

// mov {a, b, ...}, whole
void unpack(const Step& step) {
  const int parts = step.operands() - 1, bits = 8 * bytes_of(step.instruction.type) / parts;
  const u64* whole = step[parts];
  for (int part = 0; part < parts; ++part) {
    u64* values = step[part];
    for_lanes(step.lanes, [&](int i) { values[i] = whole[i] >> bits * part & low_bits(bits); });
  }
}

}  // namespace standin
