// A warp's part of W_hh, which stays in registers, and its products on the tensor cores.
//
// With g = lane / 4 and t = lane % 4, a lane has the t-th 16 bytes of a slab's units 2g and 2g + 1,
// and reads those of sequence g from the operand. The instruction numbers the depth otherwise, but
// in the same way for both. The lane gets the sums of those units and of sequences 2t and 2t + 1.
#pragma once

#include <type_traits>

#include "cuda/mma_tiling.h"
#include "cuda/scalar.h"

namespace recurra::gpu::mma {

RECURRA_INLINE int warp_index() { return thread_index() / kWarp; }
RECURRA_INLINE int lane_index() { return thread_index() % kWarp; }

// Where a lane's four sums lie in a tile, in chunks. Writing these, and reading the words of 16
// units of two sequences, both have no bank conflicts.
RECURRA_INLINE int chunk_of(int g, int t) { return 8 * t + (g ^ 2 * t); }
RECURRA_INLINE int own_chunk() { return chunk_of(lane_index() / 4, lane_index() % 4); }

// Calls `f` with `count`, which is between Least and Most, as a constant.
template <int Least, int Most, class F>
RECURRA_INLINE void with_constant(int count, const F& f) {
  constexpr int kMiddle = (Least + Most) / 2;
  if constexpr (Least == Most) {
    f(std::integral_constant<int, Least>{});
  } else if (count <= kMiddle) {
    with_constant<Least, kMiddle>(count, f);
  } else {
    with_constant<kMiddle + 1, Most>(count, f);
  }
}

template <class S>
class Slabs {
 public:
  using Bits = typename S::Bits;
  static constexpr int kSpan = kChunkBytes / sizeof(Bits), kDepth = kSlabBytes / sizeof(Bits);

  // `weight(slab, unit, depth)` gives a number of one of the first `count` slabs.
  template <class Weight>
  RECURRA_INLINE Slabs(int count, const Weight& weight) {
    RECURRA_NO_UNROLL
    for (int first = 0; first < count; first += kSlabsAtOnce) {
      Words fetched[2 * kSlabsAtOnce] = {};
      RECURRA_UNROLL
      for (int i = 0; i < 2 * kSlabsAtOnce * kSpan; ++i) {
        const int own = i / kSpan, k = i % kSpan;
        const std::uint32_t bits = S::as_operand(
            weight(first + own / 2, lane_index() / 4 * 2 + own % 2, lane_index() % 4 * kSpan + k));
        fetched[own].at[k * 4 / kSpan] |= bits << k * 8 * sizeof(Bits) % 32;
      }
      RECURRA_UNROLL
      for (int i = 0; i < 2 * kMostSlabs; ++i) {
        if (first == 0 || first == i / 2 / kSlabsAtOnce * kSlabsAtOnce)
          held_[i] = fetched[i % (2 * kSlabsAtOnce)];
      }
    }
  }

  // Tile i is the product of the slabs from i * Count on with the operand's first `count` slabs.
  // That is Count, or a smaller multiple of kSlabsAtOnce.
  template <int Count, int Tiles>
  RECURRA_INLINE void multiply(const char* operand, int stride, Four<float> (&tiles)[Tiles],
                               int count = Count) const {
    // An instruction takes as long as four take to issue, so that many sums must be under way.
    constexpr int kChains = Tiles >= 4 ? 1 : Tiles >= 2 || Count == 1 ? 2 : 4;
    Four<float> sums[Tiles][kChains] = {};
    operand += lane_index() / 4 * stride + lane_index() % 4 * kChunkBytes;
    RECURRA_UNROLL
    for (int slab = 0; slab < Count; ++slab) {
      if (slab > 0 && slab % kSlabsAtOnce == 0 && slab >= count) break;
      const Words x = *reinterpret_cast<const Words*>(operand + slab * kSlabBytes);
      RECURRA_UNROLL
      for (int i = 0; i < 2 * Tiles; ++i) {
        const int tile = i % Tiles, half = i / Tiles, w = 2 * half;
        const Words &even = held_[2 * (tile * Count + slab)], &odd = (&even)[1];
        add_product(S::kDtype, {{even.at[w], odd.at[w], even.at[w + 1], odd.at[w + 1]}}, x.at[w],
                    x.at[w + 1], sums[tile][(2 * slab + half) % kChains]);
      }
    }
    RECURRA_UNROLL
    for (int i = 0; i < 4 * Tiles; ++i) {
      const auto part = [&](int chain) { return sums[i / 4][chain % kChains].at[i % 4]; };
      float total = part(0);
      if (kChains > 1) total += part(1);
      if (kChains > 2) total += part(2) + part(3);
      tiles[i / 4].at[i % 4] = total;
    }
  }

 private:
  Words held_[2 * kMostSlabs];
};

}  // namespace recurra::gpu::mma
