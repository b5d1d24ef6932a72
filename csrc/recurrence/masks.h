// What zoneout, dropout and the projection's clip do to a run of one sequence's units.
//
// These read and write whole vectors of a team's buffers.
#pragma once

#include "recurrence/cells.h"
#include "simd/convert.h"

namespace recurra::RECURRA_ISA {

// How much of each unit of the old state zoneout keeps.
template <class T>
class Shares {
 public:
  // `column` counts the units of h, and then those of c.
  Shares(const Layer& layer, Index direction, Index position, Index sequence, Index column)
      : share_(layer.options.zoneout) {
    const View& mask = layer.masks.zoneout;
    if (mask) flags_ = mask.row(position, sequence, direction * layer.zoned_size() + column).data;
  }

  // state = k old + (1 - k) state
  void blend(const T* old, T* state, Index count) const {
    each(count, [=](Index at, Vec<T> k) RECURRA_INLINE_LAMBDA {
      store(state + at, k * load(old + at) + (1 - k) * load(state + at));
    });
  }

  // Moves the old state's part of a gradient to `to_old`.
  void divide(T* gradient, T* to_old, Index count) const {
    each(count, [=](Index at, Vec<T> k) RECURRA_INLINE_LAMBDA {
      store(to_old + at, k * load(gradient + at));
      store(gradient + at, (1 - k) * load(gradient + at));
    });
  }

 private:
  template <class F>
  RECURRA_INLINE void each(Index count, F&& f) const {
    for_vectors<T>(count, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
      if (!flags_) return f(at, splat(share_));
      char own[kLanes<T>] = {};
      std::memcpy(own, flags_ + at, lanes);
      f(at, load_flags<T>(own) != 0 ? splat(T(1)) : Vec<T>{});
    });
  }

  T share_;
  const char* flags_ = nullptr;
};

// `from` need not have room for a whole vector.
template <class T>
void multiply_row(T* to, const T* from, const Row& factors, Index count) {
  read_row<T>(factors, count, [&](Index at, Vec<T> factor, Index lanes) RECURRA_INLINE_LAMBDA {
    store(to + at, load(from + at, lanes) * factor);
  });
}

template <class T>
void clip_row(T* row, T limit, Index count) {
  for (Index at = 0; at < count; at += kLanes<T>) {
    store(row + at, clamp(load(row + at), -limit, limit));
  }
}

template <class T>
void clip_row_backward(T* gradient, const T* unclipped, T limit, Index count) {
  for_vectors<T>(count, [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
    store(gradient + at, unless_clipped(load(unclipped + at, lanes), limit, load(gradient + at)));
  });
}

}  // namespace recurra::RECURRA_ISA
