// D = A B + C on tensor cores, for the 16 rows (or 8) that one warp holds. Each instruction sums in
// double precision and rounds once; a card keeps fewer bits.
//
// In every fragment, lane l has row l / 4 and the (l % 4)th group of columns. A register holds two
// halves, or one wider number.
#include <cstring>

#include "instructions.h"
#include "memory.h"
#include "numbers.h"

namespace standin {
namespace {

constexpr int kRows = 16, kMostDepth = 16, kMostColumns = 256, kTileColumns = 8;

struct Factors {
  double a[kRows][kMostDepth], b[kMostDepth][kMostColumns];
};

// Calls put(outer, k, value) for a fragment in the operands from `first`, whose other axis is
// `tiles` times 8 long. Gives the position of the next operand.
template <class Put>
int read_fragment(const Step& step, int first, int tiles, int depth, Put put) {
  const Type type = step.instruction.source_type;
  const int packed = bytes_of(type) == 2 ? 2 : 1, registers = tiles * depth / (4 * packed);
  for (int r = 0; r < registers; ++r) {
    const u64* values = step[first + r];
    for (int lane = 0; lane < kLanes; ++lane) {
      const int outer = r % tiles * 8 + lane / 4, k = (r / tiles * 4 + lane % 4) * packed;
      for (int i = 0; i < packed; ++i) put(outer, k + i, decode(values[lane] >> 16 * i, type));
    }
  }
  return first + registers;
}

// D is the first operands, and C those from `addend`, unless that is negative.
void accumulate(const Step& step, const Factors& factors, int rows, int columns, int depth,
                int addend) {
  const Type type = step.instruction.type;
  int position = 0;
  for (int left = 0; left < columns; left += kTileColumns) {
    for (int top = 0; top < rows; top += 8) {
      double sums[8][kTileColumns] = {};
      for (int k = 0; k < depth; ++k) {
        for (int row = 0; row < 8; ++row) {
          const double a = factors.a[top + row][k];
          for (int j = 0; j < kTileColumns; ++j) sums[row][j] += a * factors.b[k][left + j];
        }
      }
      for (int odd = 0; odd < 2; ++odd, ++position) {
        const u64* c = addend < 0 ? nullptr : step[addend + position];
        u64* d = step[position];
        for (int lane = 0; lane < kLanes; ++lane) {
          const double sum = sums[lane / 4][lane % 4 * 2 + odd];
          d[lane] = encode(c ? sum + decode(c[lane], type) : sum, type);
        }
      }
    }
  }
}

// Where wgmma finds a matrix in shared memory. It is made of rows of 16 to 128 bytes, in groups of
// eight, whose 16-byte chunks are swizzled.
class Descriptor {
 public:
  explicit Descriptor(u64 bits)
      : start_(field(bits, 0)),
        leading_(field(bits, 16)),
        stride_(field(bits, 32)),
        row_bytes_(bits >> 62 ? 256 >> (bits >> 62) : 16) {}

  // Of an element of `size` bytes. Rows run along k; if transposed, along the outer axis.
  u32 address(int outer, int k, int size, bool transposed) const {
    const u32 row = transposed ? k : outer, byte = (transposed ? outer : k) * size;
    const bool swapped = transposed && row_bytes_ == 16;
    const u32 next_group = swapped ? leading_ : stride_, next_block = swapped ? stride_ : leading_;
    const u32 plain = start_ + row / 8 * next_group + row % 8 * row_bytes_ +
                      byte / row_bytes_ * next_block + byte % row_bytes_;
    return plain ^ (plain >> 7 & (row_bytes_ / 16 - 1)) << 4;
  }

 private:
  static u32 field(u64 bits, int position) { return (bits >> position & 0x3fff) << 4; }

  u32 start_, leading_, stride_, row_bytes_;
};

// Calls put(outer - first, k, value) for `count` rows of A or columns of B, from `first`.
template <class Put>
void read_described(const Step& step, Descriptor matrix, bool transposed, int first, int count,
                    int depth, Put put) {
  const Type type = step.instruction.source_type;
  const int size = bytes_of(type), chunk = 16 / size;
  for (int outer = 0; outer < count; outer += transposed ? chunk : 1) {
    for (int k = 0; k < depth; k += transposed ? 1 : chunk) {
      const u32 address = matrix.address(first + outer, k, size, transposed);
      char data[16 + sizeof(u32)] = {};
      std::memcpy(data, read_shared_async(step, address, 16), 16);
      for (int i = 0; i < chunk; ++i) {
        u32 bits;
        std::memcpy(&bits, data + i * size, sizeof bits);
        put(transposed ? outer + i : outer, transposed ? k : k + i, decode(bits, type));
      }
    }
  }
}

}  // namespace

// mma {d}, {a}, {b}, {c}
void mma(const Step& step) {
  const int rows = step.instruction.immediate, depth = step.instruction.depth;
  Factors factors;
  int next = rows * kTileColumns / kLanes;
  next = read_fragment(step, next, rows / 8, depth,
                       [&](int row, int k, double value) { factors.a[row][k] = value; });
  next = read_fragment(step, next, 1, depth,
                       [&](int column, int k, double value) { factors.b[k][column] = value; });
  accumulate(step, factors, rows, kTileColumns, depth, next);
  ++step.launch.counters->mma;
}

// wgmma {d}, {a} or descriptor, descriptor, adds d, sign of a, sign of b[, a is transposed][, b
// is]. Four warps share its 64 rows. Here it is done at once, so a missing wait goes unseen.
void wgmma(const Step& step) {
  const int columns = step.instruction.immediate, depth = step.instruction.depth;
  const bool may_transpose = bytes_of(step.instruction.source_type) == 2;
  const int last = step.operands() - 1;
  Factors factors;
  const auto put_a = [&](int row, int k, double value) { factors.a[row][k] = value; };
  const auto put_b = [&](int column, int k, double value) { factors.b[k][column] = value; };
  int next = kRows * columns / kLanes;
  if (step.has(Modifier::a_in_registers_)) {
    next = read_fragment(step, next, kRows / 8, depth, put_a);
  } else {
    const bool transposed = may_transpose && *step[last - 1];
    const int first_row = step.warp_id % 4 * kRows;
    read_described(step, Descriptor(*step[next++]), transposed, first_row, kRows, depth, put_a);
  }
  const bool transposed = may_transpose && *step[last];
  read_described(step, Descriptor(*step[next]), transposed, 0, columns, depth, put_b);
  if (*step[next + 2] != 1 || *step[next + 3] != 1) step.fail("the stand-in negates no factor");
  accumulate(step, factors, kRows, columns, depth, *step[next + 1] & 1 ? 0 : -1);
  step.launch.counters->mma += columns / kTileColumns;
}

}  // namespace standin
