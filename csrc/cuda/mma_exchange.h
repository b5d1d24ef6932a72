// How the blocks of a group give each other a step's numbers, without a barrier.
//
// Forward, each block broadcasts its units' h. Backward, it has a partial sum for every unit of the
// layer, and scatters those to the units' owners. The numbers announce their own arrival, so an
// exchange takes one trip.
//
// An inbox has two halves, for even and odd rounds. In each round every block sends to every block,
// and only after its threads have read the round before and met at a block barrier. So whoever
// writes a half again knows that all have read it. Sequences from `rows` on are not sent.
#pragma once

#include "cuda/mma_slabs.h"
#include "cuda/unit.h"

namespace recurra::gpu::mma {

// A thread's place in the pointwise work. A warp has 16 units of two sequences.
template <int Units>
struct Place {
  int tile = warp_index() / 4, pair = warp_index() % 4;
  int row = 2 * pair + lane_index() / kTileUnits;           // its sequence in the group
  int own = tile * kTileUnits + lane_index() % kTileUnits;  // its unit in the block
  int unit = block_x() * Units + own;
  // Of its sum, in a block's tiles.
  int word = tile * kTileWords + 4 * chunk_of(own % kTileUnits / 2, pair) + own % 2 * 2 + row % 2;

  RECURRA_INLINE bool is_used(int rows) const { return own < Units && row < rows; }
};

RECURRA_INLINE void clear(char* begin, int bytes) {
  for (int i = thread_index(); i < bytes / kChunkBytes; i += kThreads) {
    reinterpret_cast<Words*>(begin)[i] = {};
  }
}

RECURRA_INLINE Words bits_of(const Four<float>& x) {
  return {{to_bits(x.at[0]), to_bits(x.at[1]), to_bits(x.at[2]), to_bits(x.at[3])}};
}

// The kernel has the shared memory from `shared_begin` to the exchange's own.
RECURRA_INLINE char* shared_begin() { return shared_memory() + kMailboxBytes; }

#ifdef RECURRA_CLUSTERS
// Through distributed shared memory. A mailbox for each half counts the bytes that have arrived.
template <class S>
class ClusterExchange {
 public:
  static constexpr int kUnits = kClusterUnits;

  RECURRA_INLINE ClusterExchange(const Arguments& arguments, char* room, bool backward)
      : blocks_(arguments.tiling.blocks),
        half_bytes_(backward ? round_up(blocks_, 4) * kBlockWords * sizeof(float)
                             : kRows * row_bytes(arguments.tiling.slabs)),
        room_(room) {
    clear(shared_begin(), arguments.tiling.shared_bytes - kMailboxBytes);
    if (thread_index() < 2) open_mailbox(mailbox(thread_index()));
    cluster_arrive();
    cluster_wait();
  }

  // No block may end while its numbers are on their way.
  RECURRA_INLINE void close() const {
    cluster_arrive();
    cluster_wait();
  }

  // The lanes of a chunk collect it, and share the blocks.
  RECURRA_INLINE void broadcast(const Place<kUnits>& place, int rows, float h) const {
    constexpr int kSpan = Slabs<S>::kSpan;
    const std::uint32_t bits = S::as_operand(S::narrow(h));
    const int lane = lane_index() % kSpan;
    Words chunk{};
    RECURRA_UNROLL
    for (int i = 0; i < kSpan; ++i) {
      chunk.at[i * 4 / kSpan] |= shuffle(bits, lane_index() - lane + i) << i * 128 / kSpan % 32;
    }
    if (!place.is_used(rows)) return;
    char* to = inbox() + place.row * (half_bytes_ / kRows) + place.unit / kSpan * kChunkBytes;
    RECURRA_UNROLL
    for (int i = 0; i < 2; ++i) {
      if (lane + i * kSpan < blocks_) send(chunk, to, mailbox(round_), lane + i * kSpan);
    }
  }

  // Gives the rows of h.
  RECURRA_INLINE const char* receive(int rows) {
    return wait(rows * blocks_ * kUnits * sizeof(typename S::Bits));
  }

  RECURRA_INLINE void scatter(int tile, int rows, const Four<float>& sums) const {
    if (tile >= 2 * blocks_ || lane_index() % 4 * 2 >= rows) return;
    const int chunk = (2 * block_x() + tile % 2) * kWarp + own_chunk();
    send(bits_of(sums), inbox() + chunk * kChunkBytes, mailbox(round_), tile / 2);
  }

  // Gives the total of the thread's unit and sequence. The inbox is padded to fours of blocks.
  RECURRA_INLINE float total(const Place<kUnits>& place, int rows) {
    const float* parts =
        reinterpret_cast<const float*>(wait(round_up(rows, 2) * blocks_ * kUnits * sizeof(float)));
    float sums[4] = {};
    with_constant<1, Slabs<S>::kSpan / 2>((blocks_ + 3) / 4, [&](auto fours) {
      RECURRA_UNROLL
      for (int i = 0; i < 4 * fours(); ++i) sums[i % 4] += parts[i * kBlockWords + place.word];
    });
    return (sums[0] + sums[1]) + (sums[2] + sums[3]);
  }

 private:
  static constexpr int kBlockWords = kUnits * kRows;

  static RECURRA_INLINE Mailbox* mailbox(unsigned round) {
    return reinterpret_cast<Mailbox*>(shared_memory()) + round % 2;
  }
  RECURRA_INLINE char* inbox() const { return room_ + round_ % 2 * half_bytes_; }

  RECURRA_INLINE const char* wait(int bytes) {
    const char* arrived = inbox();
    if (thread_index() == kThreads - 1) expect_bytes(mailbox(round_), bytes);
    await_phase(mailbox(round_), round_ / 2 % 2);
    ++round_;
    return arrived;
  }

  int blocks_, half_bytes_;
  char* room_;
  unsigned round_ = 0;
};
#endif

// Through the level-2 cache, among the blocks of a cooperative launch. Each number is a word whose
// lowest bit flips whenever its place is written again, and the readers poll the words themselves.
// No operand has that bit, and a partial sum loses half an ulp of float32.
template <class S>
class GridExchange {
 public:
  static constexpr int kUnits = kGridUnits;

  RECURRA_INLINE GridExchange(const Arguments& arguments, char* room, bool backward)
      : blocks_(arguments.tiling.blocks),
        stride_(row_bytes(2 * arguments.tiling.slabs)),
        half_words_(blocks_ * kTileWords * (backward ? blocks_ : 1)),
        words_(arguments.job.exchange +
               Index{2} * half_words_ * (block_z() * arguments.tiling.groups + block_y())),
        room_(room) {
    clear(shared_begin(), arguments.tiling.shared_bytes - kMailboxBytes);
    block_barrier();
  }

  RECURRA_INLINE void close() const {}

  RECURRA_INLINE void broadcast(const Place<kUnits>& place, int rows, float h) const {
    if (!place.is_used(rows)) return;
    const std::uint32_t bits = S::as_operand(S::narrow(h));
    publish(inbox() + place.row * blocks_ * kUnits + place.unit,
            (kNarrow ? bits << 16 : bits & ~1u) | tag());
  }

  // Each warp fetches a row.
  RECURRA_INLINE const char* receive(int rows) {
    const int row = warp_index(), chunks = row < rows ? blocks_ * kUnits / 4 : 0;
    poll<kWarp>(inbox() + row * blocks_ * kUnits, lane_index(), chunks,
                [&](int chunk, const Words& x) {
                  char* to = room_ + row * stride_ + chunk * 4 * sizeof(typename S::Bits);
                  if constexpr (kNarrow) {
                    *reinterpret_cast<Pair*>(to) = {x.at[0] >> 16 | (x.at[1] & 0xffff0000),
                                                    x.at[2] >> 16 | (x.at[3] & 0xffff0000)};
                  } else {
                    *reinterpret_cast<Words*>(to) = x;  // the tensor cores ignore the low bits
                  }
                });
    block_barrier();
    return room_;
  }

  RECURRA_INLINE void scatter(int tile, int rows, const Four<float>& sums) const {
    if (tile >= blocks_ || lane_index() % 4 * 2 >= rows) return;
    Words x = bits_of(sums);
    RECURRA_UNROLL
    for (int i = 0; i < 4; ++i) x.at[i] = (x.at[i] & ~1u) | tag();
    publish(inbox() + (tile * blocks_ + block_x()) * kTileWords + 4 * own_chunk(), x);
  }

  // Each warp adds up every kWarps-th block's tile.
  RECURRA_INLINE float total(const Place<kUnits>& place, int rows) {
    const int chunks = lane_index() / 8 * 2 < rows ? blocks_ * kWarp : 0;
    Four<float> sums{};
    poll<kThreads>(inbox() + block_x() * blocks_ * kTileWords, thread_index(), chunks,
                   [&](int, const Words& x) {
                     RECURRA_UNROLL
                     for (int i = 0; i < 4; ++i) sums.at[i] += from_bits(x.at[i] & ~1u);
                   });
    reinterpret_cast<Four<float>*>(room_)[thread_index()] = sums;
    block_barrier();
    const float* parts = reinterpret_cast<const float*>(room_) + place.word % kTileWords;
    float halves[2] = {};
    RECURRA_UNROLL
    for (int warp = 0; warp < kWarps; ++warp) halves[warp % 2] += parts[warp * kTileWords];
    return halves[0] + halves[1];
  }

 private:
  static constexpr bool kNarrow = sizeof(typename S::Bits) == 2;
  static constexpr int kMostPolled = Slabs<S>::kSpan;
  struct alignas(8) Pair {
    std::uint32_t low, high;
  };

  RECURRA_INLINE std::uint32_t* inbox() const { return words_ + round_ % 2 * half_words_; }
  RECURRA_INLINE std::uint32_t tag() const { return ~round_ / 2 % 2; }

  // Waits for the chunks first, first + Step, ... below `end`, and ends the round. Only those that
  // were stale are read again.
  template <int Step, class Take>
  RECURRA_INLINE void poll(const std::uint32_t* from, int first, int end, const Take& take) {
    const int count = first < end ? (end - first + Step - 1) / Step : 0;
    const std::uint32_t fresh = tag();
    Words x[kMostPolled] = {};
    from += 4 * first;
    for (std::uint32_t pending = (1 << count) - 1; pending;) {
      RECURRA_UNROLL
      for (int i = 0; i < kMostPolled; ++i) {
        if (pending >> i & 1) x[i] = peek(from + 4 * i * Step);
      }
      std::uint32_t stale = 0;
      RECURRA_UNROLL
      for (int i = 0; i < kMostPolled; ++i) {
        const std::uint32_t* w = x[i].at;
        stale += (((w[0] ^ fresh) | (w[1] ^ fresh) | (w[2] ^ fresh) | (w[3] ^ fresh)) & 1) << i;
      }
      pending &= stale;
    }
    RECURRA_UNROLL
    for (int i = 0; i < kMostPolled; ++i) {
      if (i < count) take(first + i * Step, x[i]);
    }
    ++round_;
  }

  int blocks_, stride_, half_words_;
  std::uint32_t* words_;
  char* room_;
  unsigned round_ = 0;
};

}  // namespace recurra::gpu::mma
