// Where a sequence's tokens lie, in the block's direction.
#pragma once

#include "cuda/device.h"

namespace recurra::gpu {

// Its steps are numbered in the order of the forward pass.
class Sequence {
 public:
  // One that is not `real` has no steps.
  RECURRA_INLINE Sequence(const Job& job, int index, bool real = true)
      : job_(job), index_(index), length_(real ? job.steps : 0) {
    const Index given = real && job.lengths ? job.lengths[index] : length_;
    if (given < length_) length_ = given < 0 ? 0 : given;
  }

  RECURRA_INLINE int length() const { return length_; }
  RECURRA_INLINE bool has(int step) const { return step >= 0 && step < length_; }
  RECURRA_INLINE Index state(int unit) const {
    return (Index{block_z()} * job_.batch + index_) * job_.hidden + unit;
  }

  RECURRA_INLINE int index() const { return index_; }
  RECURRA_INLINE Index token(int step) const {
    return (job_.offsets ? job_.offsets[time(step)] : Index{time(step)} * job_.batch) + index_;
  }
  RECURRA_INLINE Index slot(Index token) const { return block_z() * job_.tokens + token; }
  RECURRA_INLINE Index output(Index token, int unit) const {
    return (token * job_.directions + block_z()) * job_.hidden + unit;
  }

  // In reverse a boundary is met a step earlier, and none lies beyond the end. The flag's byte is
  // given as it is, so that nothing waits for the load.
  RECURRA_INLINE std::uint32_t reset(int step) const {
    const int t = time(step) + block_z();
    const auto* flags = reinterpret_cast<const unsigned char*>(job_.reset);
    return flags && t < length_ ? flags[Index{t} * job_.batch + index_] : 0;
  }

  RECURRA_INLINE int time(int step) const { return block_z() ? length_ - 1 - step : step; }

 private:
  const Job& job_;
  int index_, length_;
};

}  // namespace recurra::gpu
