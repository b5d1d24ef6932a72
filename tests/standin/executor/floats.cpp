// Floating-point arithmetic, and comparisons and conversions of any type. An instruction that a
// card only approximates is computed to the last place.
#include <algorithm>
#include <cfenv>
#include <cfloat>
#include <cmath>

#include "instructions.h"
#include "numbers.h"

namespace standin {
namespace {

// Meanwhile the CPU rounds as the instruction asks.
class Rounding {
 public:
  explicit Rounding(const Step& step)
      : mode_(step.has(Modifier::rm_)   ? FE_DOWNWARD
              : step.has(Modifier::rp_) ? FE_UPWARD
              : step.has(Modifier::rz_) ? FE_TOWARDZERO
                                        : FE_TONEAREST) {
    if (mode_ != FE_TONEAREST) std::fesetround(mode_);
  }
  ~Rounding() {
    if (mode_ != FE_TONEAREST) std::fesetround(FE_TONEAREST);
  }

 private:
  int mode_;
};

float flushed(float value) {
  return std::fabs(value) < FLT_MIN ? std::copysign(0.f, value) : value;
}

// Sets the result to function(a, b, c), which takes floats or doubles.
template <class Function>
void ternary(const Step& step, Function function) {
  const Type type = step.instruction.type;
  const int last = step.operands() - 1;
  const u64 *a = step[1], *b = step[std::min(2, last)], *c = step[std::min(3, last)];
  if (type == Type::f32_ && !step.has(Modifier::ftz_)) {
    return step.assign(
        [=](int i) { return bits_of(function(as_float(a[i]), as_float(b[i]), as_float(c[i]))); });
  }
  const Type scalar = is_pair(type) ? half_of(type) : type;
  const auto part = [=](int i, int shift) {
    if (type == Type::f32_) {
      const auto read = [&](const u64* values) { return flushed(as_float(values[i])); };
      return bits_of(flushed(function(read(a), read(b), read(c))));
    }
    const auto read = [&](const u64* values) { return decode(values[i] >> shift, scalar); };
    return encode(function(read(a), read(b), read(c)), scalar) << shift;
  };
  u64* result = step[0];
  for_lanes(step.lanes, [&](int i) { result[i] = part(i, 0) | (is_pair(type) ? part(i, 16) : 0); });
}

Ordering ordering(double a, double b) {
  return a < b ? kLess : a == b ? kEqual : a > b ? kGreater : kUnordered;
}

double to_whole_number(const Step& step, double value) {
  if (step.has(Modifier::rmi_)) return std::floor(value);
  if (step.has(Modifier::rpi_)) return std::ceil(value);
  if (step.has(Modifier::rzi_)) return std::trunc(value);
  return step.has(Modifier::rni_) ? std::nearbyint(value) : value;
}

// NaN gives zero, and whatever is out of range the nearest limit.
u64 saturated(double value, const Integer& type) {
  if (std::isnan(value)) return 0;
  const double limit = std::ldexp(1.0, type.bits - (type.sign_bit != 0));
  if (value >= limit) return type.mask ^ type.sign_bit;
  if (value <= (type.sign_bit ? -limit : 0)) return type.extend(type.sign_bit);
  return type.sign_bit ? static_cast<i64>(value) : static_cast<u64>(value);
}

}  // namespace

void float_arithmetic(const Step& step) {
  const Rounding rounding(step);
  const bool keeps_nan = step.has(Modifier::NaN_);
  switch (step.instruction.op) {
    case Op::add_:
      return ternary(step, [](auto a, auto b, auto) { return a + b; });
    case Op::sub_:
      return ternary(step, [](auto a, auto b, auto) { return a - b; });
    case Op::mul_:
      return ternary(step, [](auto a, auto b, auto) { return a * b; });
    case Op::mad_:
      return ternary(step, [](auto a, auto b, auto c) { return std::fma(a, b, c); });
    case Op::div_:
      return ternary(step, [](auto a, auto b, auto) { return a / b; });
    case Op::min_:
      return ternary(step, [=](auto a, auto b, auto) {
        return keeps_nan && std::isunordered(a, b) ? a + b : std::fmin(a, b);
      });
    case Op::max_:
      return ternary(step, [=](auto a, auto b, auto) {
        return keeps_nan && std::isunordered(a, b) ? a + b : std::fmax(a, b);
      });
    case Op::neg_:
      return ternary(step, [](auto a, auto, auto) { return -a; });
    case Op::abs_:
      return ternary(step, [](auto a, auto, auto) { return std::fabs(a); });
    case Op::ex2_:
      return ternary(step, [](auto a, auto, auto) { return std::exp2(a); });
    case Op::lg2_:
      return ternary(step, [](auto a, auto, auto) { return std::log2(a); });
    case Op::sin_:
      return ternary(step, [](auto a, auto, auto) { return std::sin(a); });
    case Op::cos_:
      return ternary(step, [](auto a, auto, auto) { return std::cos(a); });
    case Op::rcp_:
      return ternary(step, [](auto a, auto, auto) { return 1 / a; });
    case Op::sqrt_:
      return ternary(step, [](auto a, auto, auto) { return std::sqrt(a); });
    case Op::rsqrt_:
      return ternary(step, [](auto a, auto, auto) { return 1 / std::sqrt(a); });
    case Op::copysign_:
      return ternary(step, [](auto sign, auto size, auto) { return std::copysign(size, sign); });
    default:
      step.fail("an instruction that the stand-in lacks for floats");
  }
}

// setp p, a, b; for pairs of halves, setp p|q, a, b
void compare(const Step& step) {
  const Type type = step.instruction.type;
  const int wanted = step.instruction.immediate;
  const u64 *a = step[step.operands() - 2], *b = step[step.operands() - 1];
  if (!is_float(type)) {
    const Integer integer(type);
    return step.assign([=](int i) {
      const bool less = integer.less(a[i], b[i]), greater = integer.less(b[i], a[i]);
      return u64{(wanted & (less ? kLess : greater ? kGreater : kEqual)) != 0};
    });
  }
  const Type scalar = is_pair(type) ? half_of(type) : type;
  for (int half = 0; half <= is_pair(type); ++half) {
    for_lanes(step.lanes, [&](int i) {
      const double x = decode(a[i] >> 16 * half, scalar), y = decode(b[i] >> 16 * half, scalar);
      step[half][i] = (wanted & ordering(x, y)) != 0;
    });
  }
}

void convert(const Step& step) {
  const Type to = step.instruction.type, from = step.instruction.source_type;
  const Integer source(from), target(to);
  const u64* a = step[1];
  if (!is_float(from) && !is_float(to)) {
    return step.assign([=](int i) { return target.extend(source.extend(a[i])); });
  }
  const Rounding rounding(step);
  u64* result = step[0];
  for_lanes(step.lanes, [&](int i) {
    const u64 whole = source.extend(a[i]);
    double value = is_float(from)    ? to_whole_number(step, decode(a[i], from))
                   : source.sign_bit ? static_cast<double>(static_cast<i64>(whole))
                                     : static_cast<double>(whole);
    if (is_pair(to)) {
      result[i] = encode(value, half_of(to)) << 16 | encode(as_float(step[2][i]), half_of(to));
    } else if (is_float(to)) {
      if (step.has(Modifier::sat_)) value = value > 0 ? std::min(value, 1.0) : 0;
      result[i] = encode(value, to);
    } else {
      result[i] = saturated(value, target);
    }
  });
}

}  // namespace standin
