// A frozen weight: packed once, in a layout that every instruction set reads.
//
// A word is 32 bits of one output channel: one float, two int16 or four int8, which are neighbours
// along the depth. A line has a word of each of 16 channels, and a panel all the lines of those.
#pragma once

#include <cstdint>
#include <cstdlib>
#include <memory>
#include <vector>

#include "core/view.h"

namespace recurra {

// Its value is the count of numbers in a word.
enum class Precision { kFloat32 = 1, kInt16 = 2, kInt8 = 4 };

using Word = std::uint32_t;
constexpr Index kLineWords = 16;

// The integer products are exact, because of these limits. recurra/_core/packing.py keeps to them.
//
// int16: both operands' norms are at most this, so by Cauchy and Schwarz their product fits int32.
constexpr double kInt16Norm = 46340;
// int8: the two weights of a 16-bit lane, and their sum, are at most this in magnitude. So their
// products with unsigned bytes add up without saturating in vpmaddubsw.
constexpr int kInt8PairSum = 128;
// Either: 255 * 127 times this fits int32.
constexpr Index kMostIntegerDepth = 1 << 16;

// `groups` matrices, each of which makes `columns` results from `depth` operands.
class PackedMatrix {
 public:
  // `values` are (groups, columns, depth). `scales` are (groups, columns), or null for floats.
  // Throws std::invalid_argument if integers break the limits above.
  PackedMatrix(Precision precision, Index groups, Index columns, Index depth, const void* values,
               const float* scales);

  // The inverse of packing.
  void unpack(void* values) const;

  const Precision precision;
  const Index groups, columns, depth;
  const Index lines;   // of a panel
  const Index padded;  // a group's columns, in whole panels

  Index bytes() const { return groups * padded * lines * sizeof(Word); }

  // These three begin at `column`; a panel at a multiple of kLineWords. Padding is zero.
  const Word* panel(Index group, Index column) const {
    return words_.get() + (group * padded + column) * lines;
  }
  const float* scales(Index group, Index column) const { return &scales_[group * padded + column]; }
  // Of each channel's int8 weights, to take the operand's zero point out.
  const Word* sums(Index group, Index column) const { return &sums_[group * padded + column]; }

 private:
  struct Free {
    void operator()(Word* words) const { std::free(words); }
  };

  template <class F>
  void for_words(F&& f) const;

  std::unique_ptr<Word, Free> words_;
  std::vector<float> scales_;
  std::vector<Word> sums_;
};

}  // namespace recurra
