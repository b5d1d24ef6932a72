// A thread's part of W_hh, which stays on the chip, and the exchange that it is multiplied with.
#pragma once

#include "cuda/scalar.h"

namespace recurra::gpu {

// Forward, each gate has its own sum over h. Backward, there is one sum over all gates' gradients.
//
// A word has one weight, or two of 16 bits. The four weights in the same place of a chunk's words
// lie side by side along the depth, and so do those of neighbouring lanes: the exchange is read in
// vectors, without bank conflicts.
template <class S, int Gates, bool Backward>
class WeightTiles {
 public:
  static constexpr int kSums = Backward ? 1 : Gates, kVectors = Backward ? Gates : 1;

  // A cluster barrier must part this from the first `publish`.
  RECURRA_INLINE WeightTiles(const Division& division, const void* hh, int hidden)
      : d_(division), lane_(thread_index() & (division.lanes - 1)) {
    const int own = thread_index() / d_.lanes;
    unit_ = block_x() * d_.units + own;
    if (own >= d_.units || unit_ >= hidden) unit_ = -1;
    for (int i = thread_index(); i < 2 * kVectors * d_.depth; i += d_.threads) exchange(0)[i] = 0;
    RECURRA_UNROLL
    for (int gate = 0; gate < Gates; ++gate) {
      RECURRA_UNROLL
      for (int chunk = 0; chunk < kHeldChunks; ++chunk)
        held_[chunk][gate] = fetch(hh, hidden, gate, chunk);
      RECURRA_NO_UNROLL
      for (int chunk = kHeldChunks; chunk < d_.chunks; ++chunk) {
        *parked(chunk, gate) = fetch(hh, hidden, gate, chunk);
      }
    }
  }

  // Negative for a thread that only fills its warp.
  RECURRA_INLINE int unit() const { return unit_; }
  // The one lane of a unit that writes to global memory.
  RECURRA_INLINE bool leads() const { return unit_ >= 0 && lane_ == 0; }

  // Gives the unit's numbers to every block. Its lanes, which all have them, share the blocks.
  RECURRA_INLINE void publish(int half, const float* numbers) const {
    for (int block = lane_; unit_ >= 0 && block < d_.blocks; block += d_.lanes) {
      float* to = in_block(exchange(half), block) + unit_;
      RECURRA_UNROLL
      for (int i = 0; i < kVectors; ++i) to[i * d_.depth] = numbers[i];
    }
  }

  RECURRA_INLINE void multiply(int step, float (&totals)[kSums]) const {
    // Zero, but the compiler cannot tell. It would widen 16-bit weights before the loop, and spill.
    const int half = step & 1, zero = kPlaces > 1 ? -(step / kMostSteps) : 0;
    float sums[Gates] = {};
    RECURRA_UNROLL
    for (int chunk = 0; chunk < kHeldChunks; ++chunk) {
      if (chunk < d_.chunks) add_chunk(half, chunk, held_[chunk], zero, sums);
    }
    RECURRA_NO_UNROLL
    for (int chunk = kHeldChunks; chunk < d_.chunks; ++chunk) {
      Words words[Gates];
      RECURRA_UNROLL
      for (int gate = 0; gate < Gates; ++gate) words[gate] = *parked(chunk, gate);
      add_chunk(half, chunk, words, 0, sums);
    }
    RECURRA_UNROLL
    for (int gate = 0; gate < Gates; ++gate) {
      totals[gate % kSums] = gate < kSums ? sums[gate] : totals[0] + sums[gate];
    }
    add_across(totals, d_.lanes);
  }

 private:
  static constexpr int kPlaces = 4 / sizeof(typename S::Bits);

  RECURRA_INLINE float* exchange(int half) const {
    return reinterpret_cast<float*>(shared_memory()) + half * kVectors * d_.depth;
  }

  // Only this thread reads and writes it.
  RECURRA_INLINE Words* parked(int chunk, int gate) const {
    const int index = ((chunk - kHeldChunks) * Gates + gate) * d_.threads + thread_index();
    return reinterpret_cast<Words*>(shared_memory() + d_.exchange_bytes) + index;
  }

  RECURRA_INLINE int depth_of(int chunk, int place) const {
    return ((chunk * kPlaces + place) * d_.lanes + lane_) * 4;
  }

  RECURRA_INLINE Words fetch(const void* hh, int hidden, int gate, int chunk) const {
    Words words{};
    RECURRA_UNROLL
    for (int i = 0; i < 4 * kPlaces; ++i) {
      const int k = depth_of(chunk, i / 4) + i % 4;
      const int at = (gate * hidden + (Backward ? k : unit_)) * hidden + (Backward ? unit_ : k);
      if (unit_ >= 0 && k < hidden)
        words.at[i % 4] |= std::uint32_t{bits_at<S>(hh, at)} << i / 4 * 16;
    }
    return words;
  }

  RECURRA_INLINE void add_chunk(int half, int chunk, const Words* words, int zero,
                                float (&sums)[Gates]) const {
    RECURRA_UNROLL
    for (int place = 0; place < kPlaces; ++place) {
      RECURRA_UNROLL
      for (int gate = 0; gate < Gates; ++gate) {
        const float* from = exchange(half) + gate % kVectors * d_.depth + depth_of(chunk, place);
        const Four<float> x = *reinterpret_cast<const Four<float>*>(from);
        RECURRA_UNROLL
        for (int i = 0; i < 4; ++i)
          sums[gate] += S::widen((words[gate].at[i] ^ zero) >> place * 16) * x.at[i];
      }
    }
  }

  const Division& d_;
  int lane_, unit_;
  Words held_[kHeldChunks][Gates];
};

}  // namespace recurra::gpu
