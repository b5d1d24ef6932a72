// Tensors for the tests.
#pragma once

#include <cmath>
#include <cstring>
#include <vector>

#include "core/view.h"

namespace recurra::tests {

using Numbers = std::vector<double>;

// Memory of exactly a tensor's size, so that a sanitizer sees its ends.
class Buffer {
 public:
  Buffer(Index count, Dtype dtype) : dtype_(dtype), bytes_(count * size_of(dtype), '\xff') {}

  // The numbers must be exact in the dtype.
  Buffer(const Numbers& numbers, Dtype dtype) : Buffer(numbers.size(), dtype) {
    for (std::size_t i = 0; i < numbers.size(); ++i) {
      const float single = numbers[i];
      std::uint32_t bits;
      std::memcpy(&bits, &single, 4);
      std::uint16_t half = bits >> 16;
      if (dtype == Dtype::kFloat16 && single != 0) {
        half = (half & 0x8000) | ((bits & 0x7fffffff) - (112u << 23)) >> 13;
      }
      const void* from[] = {&single, &numbers[i], &half, &half};
      std::memcpy(&bytes_[i * size_of(dtype)], from[static_cast<int>(dtype)], size_of(dtype));
    }
  }

  double operator[](Index i) const {
    const auto read = [&](auto value) {
      std::memcpy(&value, &bytes_[i * sizeof value], sizeof value);
      return value;
    };
    if (dtype_ == Dtype::kFloat64) return read(0.0);
    if (dtype_ == Dtype::kFloat32) return read(0.0f);
    const int bits = read(std::uint16_t{}), places = dtype_ == Dtype::kFloat16 ? 10 : 7;
    const int exponent = (bits & 0x7fff) >> places, bias = (1 << (14 - places)) - 1;
    const int digits = (bits & ((1 << places) - 1)) | (exponent ? 1 << places : 0);
    return std::ldexp(bits >> 15 ? -digits : digits, larger(exponent, 1) - bias - places);
  }

  char* data() { return bytes_.empty() ? nullptr : bytes_.data(); }
  Dtype dtype() const { return dtype_; }
  View view(Index outer_stride, Index width) { return {data(), dtype_, {outer_stride, width, 1}}; }

 private:
  Dtype dtype_;
  std::vector<char> bytes_;
};

}  // namespace recurra::tests
