// Instructions that move data between the lanes of a warp.
#include <algorithm>
#include <cstring>

#include "instructions.h"
#include "memory.h"
#include "numbers.h"

namespace standin {
namespace {

using Values = std::array<u64, kLanes>;

// A copy, since the result may go to the same register.
Values copy_of(const u64* operand) {
  Values values;
  std::copy_n(operand, kLanes, values.begin());
  return values;
}

// ldmatrix and stmatrix move 8 by 8 matrices of halves. Lane 8m + r has the address of row r of
// matrix m, and a lane's register m has two neighbours in row lane / 4.
constexpr int kSide = 8, kRowBytes = 16;
using Matrix = u16[kSide][kSide];

u16& element(const Step& step, Matrix& matrix, int lane, int half) {
  const int row = lane / 4, column = lane % 4 * 2 + half;
  return step.has(Modifier::trans_) ? matrix[column][row] : matrix[row][column];
}

}  // namespace

// shfl result, value, b, c. The low byte of c limits the source lane, and the next has the mask of
// the lane bits that name a segment.
void shuffle(const Step& step) {
  const Values values = copy_of(step[1]);
  const u64 *b = step[2], *c = step[3];
  step.assign([&](int lane) {
    const int given = b[lane] % kLanes, segment_mask = (c[lane] >> 8) % kLanes;
    const int segment = lane & segment_mask, limit = segment | (c[lane] % kLanes & ~segment_mask);
    const int source = step.has(Modifier::bfly_)  ? lane ^ given
                       : step.has(Modifier::idx_) ? segment | (given & ~segment_mask)
                       : step.has(Modifier::up_)  ? lane - given
                                                  : lane + given;
    const bool valid = step.has(Modifier::up_) ? source >= limit : source <= limit;
    return static_cast<u32>(values[valid ? source : lane]);
  });
}

// redux result, value, members
void reduce(const Step& step) {
  const Integer type(step.instruction.type);
  const Values values = copy_of(step[1]);
  const auto combine = [&](u64 a, u64 b) {
    if (step.has(Modifier::min_)) return type.less(a, b) ? a : b;
    if (step.has(Modifier::max_)) return type.less(a, b) ? b : a;
    if (step.has(Modifier::add_)) return a + b;
    return step.has(Modifier::and_) ? a & b : step.has(Modifier::or_) ? a | b : a ^ b;
  };
  step.assign([&](int lane) {
    u64 result = values[lane];
    const u32 others = step[2][lane] & ~(1u << lane);
    for_lanes(others, [&](int other) { result = combine(result, values[other]); });
    return result & type.mask;
  });
}

void load_matrices(const Step& step) {
  const int count = step.operands() - 1;
  const Values addresses = copy_of(step[count]);
  count_shared(step, addresses.data(), low_bits(kSide * count), kRowBytes);
  for (int m = 0; m < count; ++m) {
    Matrix matrix;
    for (int row = 0; row < kSide; ++row) {
      const u32 address = addresses[kSide * m + row] + step.instruction.offset;
      std::memcpy(matrix[row], read_shared(step, address, kRowBytes), kRowBytes);
    }
    u64* result = step[m];
    for (int lane = 0; lane < kLanes; ++lane) {
      result[lane] = element(step, matrix, lane, 0) | u32{element(step, matrix, lane, 1)} << 16;
    }
  }
}

void store_matrices(const Step& step) {
  const int count = step.operands() - 1;
  const u64* addresses = step[0];
  count_shared(step, addresses, low_bits(kSide * count), kRowBytes);
  for (int m = 0; m < count; ++m) {
    Matrix matrix;
    const u64* values = step[1 + m];
    for (int lane = 0; lane < kLanes; ++lane) {
      element(step, matrix, lane, 0) = values[lane];
      element(step, matrix, lane, 1) = values[lane] >> 16;
    }
    for (int row = 0; row < kSide; ++row) {
      const u32 address = addresses[kSide * m + row] + step.instruction.offset;
      write_shared(step, address, kRowBytes, matrix[row]);
    }
  }
}

}  // namespace standin
