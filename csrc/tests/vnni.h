// VNNI's two instructions in scalar code, as Intel's manual defines them.
#pragma once

#include <cstdint>
#include <cstring>

namespace recurra::tests {

// Adds to each 32-bit lane the products of the A's and B's that lie in it, and wraps around.
template <class A, class B, class Vector>
Vector add_lane_products(Vector sums, Vector a, Vector b) {
  constexpr std::size_t kCount = sizeof(Vector) / sizeof(A);
  A first[kCount];
  B second[kCount];
  std::memcpy(first, &a, sizeof a);
  std::memcpy(second, &b, sizeof b);
  for (std::size_t i = 0; i < kCount; ++i) {
    sums[i * sizeof(A) / 4] += static_cast<std::uint32_t>(std::int32_t{first[i]} * second[i]);
  }
  return sums;
}

template <class Vector>
Vector dpwssd_epi32(Vector sums, Vector a, Vector b) {
  return add_lane_products<std::int16_t, std::int16_t>(sums, a, b);
}

template <class Vector>
Vector dpbusd_epi32(Vector sums, Vector a, Vector b) {
  return add_lane_products<std::uint8_t, std::int8_t>(sums, a, b);
}

}  // namespace recurra::tests
