// Reading a register's 64 bits as one of PTX's types, and back.
#pragma once

#include <bit>

#include "program.h"

namespace standin {

inline int bytes_of(Type type) {
  constexpr int kBytes[] = {1, 1, 2, 4, 8, 1, 2, 4, 8, 4, 8, 2, 2, 4, 4, 4};
  return kBytes[static_cast<int>(type)];
}

inline bool is_signed(Type type) { return type >= Type::s8_ && type <= Type::s64_; }
inline bool is_float(Type type) { return type >= Type::f32_; }
inline bool is_pair(Type type) { return type >= Type::f16x2_; }
inline Type half_of(Type pair) { return pair == Type::f16x2_ ? Type::f16_ : Type::bf16_; }

inline u64 low_bits(int count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

// Any type's bits, as an integer. It has no branches, so that loops over lanes are vectorised.
struct Integer {
  int bits;
  u64 mask, sign_bit;

  explicit Integer(Type type)
      : bits(type == Type::pred_ ? 1 : 8 * bytes_of(type)),
        mask(low_bits(bits)),
        sign_bit(is_signed(type) ? u64{1} << (bits - 1) : 0) {}

  // With its sign or with zeros, as the type says.
  u64 extend(u64 value) const { return ((value & mask) ^ sign_bit) - sign_bit; }
  bool less(u64 a, u64 b) const { return ((a & mask) ^ sign_bit) < ((b & mask) ^ sign_bit); }
};

inline float as_float(u64 bits) { return std::bit_cast<float>(static_cast<u32>(bits)); }
inline u64 bits_of(float value) { return std::bit_cast<u32>(value); }

constexpr u32 kTf32Bits = 0xffffe000;

inline double decode(u64 bits, Type type) {
  switch (type) {
    case Type::f64_:
      return std::bit_cast<double>(bits);
    case Type::f16_:
      return static_cast<float>(std::bit_cast<_Float16>(static_cast<u16>(bits)));
    case Type::bf16_:
      return as_float(bits << 16);
    case Type::tf32_:
      return as_float(bits & kTf32Bits);  // tensor cores truncate what was not rounded
    default:
      return as_float(bits);
  }
}

// Rounds to nearest, with ties to even; for TF32, whose only conversion is cvt.rna, away from zero.
inline u64 encode(double value, Type type) {
  const float single = static_cast<float>(value);
  const u64 bits = bits_of(single);
  switch (type) {
    case Type::f64_:
      return std::bit_cast<u64>(value);
    case Type::f16_:
      return std::bit_cast<u16>(static_cast<_Float16>(single));
    case Type::bf16_:
      return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    case Type::tf32_:
      return value != value ? 0x7fffe000 : (bits + 0x1000) & kTf32Bits;
    default:
      return bits;
  }
}

}  // namespace standin
