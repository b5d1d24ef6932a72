#include "packed/matrix.h"

#include <cstring>
#include <new>
#include <stdexcept>

#include "core/scratch.h"

namespace recurra {
namespace {

void check_int16(const std::int16_t* row, Index depth) {
  double squares = 0;
  for (Index k = 0; k < depth; ++k) squares += double(row[k]) * row[k];
  if (squares > kInt16Norm * kInt16Norm) {
    throw std::invalid_argument("a row of int16 weights has a norm above 46340");
  }
}

// Gives the row's sum.
Word check_int8(const std::int8_t* row, Index depth) {
  Word sum = 0;
  for (Index k = 0; k < depth; k += 2) {
    const int pair = row[k] + (k + 1 < depth ? row[k + 1] : 0);
    if (std::abs(pair) > kInt8PairSum) {
      throw std::invalid_argument("a pair of int8 weights adds up to more than 128 in magnitude");
    }
    sum += pair;
  }
  return sum;
}

Word* new_words(Index bytes) {
  // A matrix that fills a huge page begins at one, so that all of it can lie on them.
  const Index alignment = bytes < kHugePage ? 64 : kHugePage;
  void* memory = std::aligned_alloc(alignment, round_up(bytes, alignment));
  if (!memory) throw std::bad_alloc();
  expect_first_write(memory, bytes);
  return static_cast<Word*>(std::memset(memory, 0, bytes));
}

}  // namespace

// Calls f(packed word, offset of its numbers in the plain matrix, their size), both in bytes.
template <class F>
void PackedMatrix::for_words(F&& f) const {
  const Index row_bytes = depth * sizeof(Word) / static_cast<Index>(precision);
  for (Index row = 0; row < groups * columns; ++row) {
    const Index column = row % columns, lane = column % kLineWords;
    Word* word = const_cast<Word*>(panel(row / columns, column - lane)) + lane;
    Index at = 0;
    for (; at + 4 <= row_bytes; at += 4, word += kLineWords) f(word, row * row_bytes + at, 4);
    if (at < row_bytes) f(word, row * row_bytes + at, row_bytes - at);
  }
}

PackedMatrix::PackedMatrix(Precision precision, Index groups, Index columns, Index depth,
                           const void* values, const float* scales)
    : precision(precision),
      groups(groups),
      columns(columns),
      depth(depth),
      lines(ceil_div(depth, static_cast<Index>(precision))),
      padded(round_up(columns, kLineWords)),
      words_(new_words(bytes())) {
  for_words([&](Word* word, Index offset, Index size) {
    std::memcpy(word, static_cast<const char*>(values) + offset, size);
  });
  if (precision == Precision::kFloat32) return;
  if (depth > kMostIntegerDepth) {
    throw std::invalid_argument("a row of integer weights is longer than 65536");
  }
  scales_.resize(groups * padded);
  if (precision == Precision::kInt8) sums_.resize(groups * padded);
  for (Index row = 0; row < groups * columns; ++row) {
    const Index place = row / columns * padded + row % columns;
    scales_[place] = scales[row];
    if (precision == Precision::kInt16) {
      check_int16(static_cast<const std::int16_t*>(values) + row * depth, depth);
    } else {
      sums_[place] = check_int8(static_cast<const std::int8_t*>(values) + row * depth, depth);
    }
  }
}

void PackedMatrix::unpack(void* values) const {
  for_words([&](const Word* word, Index offset, Index size) {
    std::memcpy(static_cast<char*>(values) + offset, word, size);
  });
}

}  // namespace recurra
