// Runs a function on a tile of a few keys by a group's queries, which lie along the lanes.
//
// Each instruction has a buffer of its own, with a row for each key.
#pragma once

#include <algorithm>

#include "cell/instructions.h"
#include "flex/integers.h"

namespace recurra::RECURRA_ISA {

// A bit for each of a group's queries.
using QueryBits = std::uint32_t;
constexpr Index kGroupQueries = 32;
// Each buffer then takes 4 KiB in float32, so a small function stays in the level-1 cache.
constexpr Index kTileKeys = 32;

// Consecutive queries of one head.
struct QueryGroup {
  Index sequence, head;
  Range queries;

  QueryBits all() const { return ~QueryBits{0} >> (kGroupQueries - queries.size()); }
};

// The length of a key's row: a whole group, or fewer vectors if those hold all the queries.
template <class T>
Index lanes_for(const Attention& p) {
  return smaller(kGroupQueries, round_up(p.queries, kLanes<T>));
}

// Where a thread adds up a source's gradient. A table whose places have one writer has no sums.
using SourceSums = double* const*;

template <class T>
class TileInterpreter {
 public:
  TileInterpreter(Scratch& scratch, const Attention& p, const flex::Functions& functions,
                  const flex::Function& f)
      : f_(f),
        kinds_(functions.code->sources.data()),
        sources_(functions.sources.data()),
        keys_(p.keys),
        lanes_(lanes_for<T>(p)),
        values_(scratch.take<void*>(f.instructions.size())) {
    const Index count = kTileKeys * lanes_;
    for (std::size_t i = 0; i < f.instructions.size(); ++i) {
      const flex::Instruction& own = f.instructions[i];
      const auto filled = [&](auto number) {
        auto* buffer = scratch.take<decltype(number)>(count);
        std::fill_n(buffer, count, number);
        return buffer;
      };
      if (own.integer) values_[i] = filled(own.op == flex::Op::integer ? own.data : 0);
      if (!own.integer) values_[i] = filled(T(own.op == flex::Op::number ? own.number : 0));
      if (reads(own, flex::Axis::kDistance)) by_distance_ = true;
    }
  }

  void begin(const QueryGroup& group) {
    group_ = group;
    for (Index i = 0; i < f_.gradient; ++i) {
      if (reads(f_.instructions[i], flex::Axis::kNone) ||
          reads(f_.instructions[i], flex::Axis::kQuery)) {
        typed(i, [&](auto* to, const auto* from) { load_fixed(i, to, from); });
      }
    }
  }

  // Whether the function is known to give the same for two keys.
  bool is_alike(Index key, Index other) const {
    if (by_distance_) return false;
    for (const flex::Instruction& own : f_.instructions) {
      if (!reads(own, flex::Axis::kKey)) continue;
      const auto differ = [&](auto bits) {
        const char* row = sources_[own.data].data + start(own) * sizeof bits;
        return std::memcmp(row + key * sizeof bits, row + other * sizeof bits, sizeof bits) != 0;
      };
      if (own.integer ? differ(Index{}) : differ(T{})) return false;
    }
    return true;
  }

  // Gives the results of at most kTileKeys keys. `scores` must have room for that many.
  const T* forward(const Index* keys, Index count, T* scores = nullptr) {
    run({0, f_.gradient}, keys, count, scores);
    return floats(f_.result);
  }

  // The number of a fault of the last tile, at the queries in each key's bits.
  Index fault(const QueryBits* bits, Index count) const {
    for (const flex::Link& check : f_.checks) {
      const flex::Instruction& own = f_.instructions[check.value];
      if (own.op == flex::Op::source && !sources_[own.data].data) continue;
      for (Index k = 0; k < count; ++k) {
        if (truths(floats(check.value) + k * lanes_) & bits[k]) return check.other;
      }
    }
    return flex::kNoFault;
  }

  QueryBits truths(const T* row) const {
    Bits<T> found{};
    for (Index at = 0; at < lanes_; at += L) {
      found |= load(row + at) != 0 ? lane_bits() << at : Bits<T>{};
    }
    return across(found, [](Bits<T> a, Bits<T> b) RECURRA_INLINE_LAMBDA { return a | b; });
  }

  static RECURRA_INLINE Bits<T> lane_bits() {
    return (Bits<T>{} + 1) << __builtin_convertvector(lane_numbers<T>(), Bits<T>);
  }

  // For the tile that `forward` ran last. Turns `grads` from the result's gradient into the
  // scores'. Where a probability is zero nothing is added, whatever the function gave there.
  void backward(const Index* keys, Index count, const T* probabilities, T* grads, SourceSums sums) {
    const Index numbers = count * lanes_;
    run({f_.gradient, Index(f_.instructions.size())}, keys, count, grads);
    T* of_scores = nullptr;
    for (const flex::Link& link : f_.gradients) {
      T* grad = floats(link.value);
      const flex::Instruction& own = f_.instructions[link.other];
      if (own.op == flex::Op::score) {
        of_scores = grad;
      } else if (sources_[own.data].gradient) {
        add_gradient(own, keys, count, {grad, probabilities}, sums[own.data]);
      }
    }
    for (Index at = 0; of_scores != grads && at < numbers; at += L) {
      store(grads + at, of_scores ? Gradient{of_scores, probabilities}.vector(at) : Vec<T>{});
    }
  }

 private:
  static constexpr int L = kLanes<T>;

  struct Gradient {
    const T *values, *probabilities;

    RECURRA_INLINE Vec<T> vector(Index at) const {
      return load(probabilities + at) == 0 ? Vec<T>{} : load(values + at);
    }
  };

  // A source of zeros is never loaded.
  bool reads(const flex::Instruction& own, flex::Axis axis) const {
    return own.op == flex::Op::source && kinds_[own.data].axis == axis && sources_[own.data].data;
  }

  T* floats(Index value) const { return static_cast<T*>(values_[value]); }
  Index start(const flex::Instruction& own) const {
    return sources_[own.data].start(group_.sequence, group_.head);
  }
  Index first_distance(Index key) const { return group_.queries.begin - key + keys_ - 1; }

  // Calls f(the instruction's buffer, its source's numbers for this head).
  template <class F>
  void typed(Index i, F&& f) const {
    const flex::Instruction& own = f_.instructions[i];
    const char* data = sources_[own.data].data;
    if (own.integer) {
      f(static_cast<Index*>(values_[i]), reinterpret_cast<const Index*>(data) + start(own));
    } else {
      f(floats(i), reinterpret_cast<const T*>(data) + start(own));
    }
  }

  template <class U>
  void copy_lanes(U* to, const U* from) const {
    if (group_.queries.size() == kGroupQueries) {
      std::memcpy(to, from, kGroupQueries * sizeof(U));
    } else {
      std::copy_n(from, group_.queries.size(), to);
    }
  }

  template <class U>
  void fill_lanes(U* to, U number) const {
    for (Index at = 0; at < lanes_; at += L) {
      RECURRA_UNROLL
      for (Index i = 0; i < L; i += kLanes<U>) store(to + at + i, number - Vec<U>{});
    }
  }

  template <class U>
  void load_fixed(Index i, U* to, const U* from) const {
    for (Index k = 0; k < kTileKeys; ++k, to += lanes_) {
      if (kinds_[f_.instructions[i].data].axis == flex::Axis::kNone) {
        fill_lanes(to, *from);
      } else {
        copy_lanes(to, from + group_.queries.begin);
      }
    }
  }

  void run(Range instructions, const Index* keys, Index count, T* given) {
    using flex::Op;
    const Index numbers = count * lanes_;
    for (Index i = instructions.begin; i < instructions.end; ++i) {
      const flex::Instruction& own = f_.instructions[i];
      void* from[3] = {};
      for (std::size_t j = 0; j < own.from.size(); ++j) from[j] = values_[own.from[j]];
      if (own.op == Op::score || own.op == Op::gradient) {
        if (given) values_[i] = given;
      } else if (own.op == Op::pointwise) {
        const Operand whole{0, 0, numbers};
        const Instruction row{own.pointwise, whole, 3, {whole, whole, whole}, {}};
        RowInstruction<T> pointwise(row, 1);
        pointwise.to = {floats(i), 0};
        for (int j = 0; j < 3; ++j) pointwise.from[j] = {static_cast<T*>(from[j]), 0};
        pointwise.run(nullptr);
      } else if (reads(own, flex::Axis::kKey)) {
        typed(i, [&](auto* to, const auto* row) {
          for (Index k = 0; k < count; ++k) fill_lanes(to + k * lanes_, row[keys[k]]);
        });
      } else if (reads(own, flex::Axis::kDistance)) {
        typed(i, [&](auto* to, const auto* row) {
          for (Index k = 0; k < count; ++k)
            copy_lanes(to + k * lanes_, row + first_distance(keys[k]));
        });
      } else if (own.op == Op::gather) {
        const std::uint64_t length = sources_[own.data].length;
        const auto* places = static_cast<const std::uint64_t*>(from[0]);
        typed(i, [&](auto* to, const auto* table) {
          for (Index n = 0; n < numbers; ++n) to[n] = table[places[n] < length ? places[n] : 0];
        });
      } else {
        run_on_integers<T>(own.op, values_[i], from, round_up(numbers, kIntegerRun));
      }
    }
  }

  void add_gradient(const flex::Instruction& own, const Index* keys, Index count, Gradient grad,
                    double* sums) const {
    const flex::Axis axis = kinds_[own.data].axis;
    const Index queries = group_.queries.size(), first = start(own);
    if (axis == flex::Axis::kDistance && keys[count - 1] - keys[0] == count - 1) {
      return add_diagonals(count, grad, sums + first + first_distance(keys[count - 1]));
    }
    alignas(64) T row[kGroupQueries] = {};
    for (Index k = 0; k < count; ++k) {
      const bool over_keys = axis == flex::Axis::kNone || axis == flex::Axis::kQuery;
      for (Index at = 0; at < lanes_; at += L) {
        store(row + at, grad.vector(k * lanes_ + at) + (over_keys ? load(row + at) : Vec<T>{}));
      }
      if (over_keys && k + 1 < count) continue;
      if (axis == flex::Axis::kTable) {
        scatter(own, static_cast<const std::uint64_t*>(values_[own.from[0]]) + k * lanes_, row,
                sums);
      } else if (axis == flex::Axis::kNone || axis == flex::Axis::kKey) {
        Vec<T> sum{};
        for (Index at = 0; at < lanes_; at += L) sum += load(row + at);
        sums[first + (over_keys ? 0 : keys[k])] += total(sum);
      } else {
        double* to = sums + first + (over_keys ? group_.queries.begin : first_distance(keys[k]));
        for (Index q = 0; q < queries; ++q) to[q] += row[q];
      }
    }
  }

  // For consecutive keys. Those a vector apart follow each other, because a load that overlaps a
  // part of a recent store must wait for it.
  void add_diagonals(Index count, Gradient grad, double* sums) const {
    T diagonals[kTileKeys + kGroupQueries] = {};
    for (Index start = 0; start < L; ++start) {
      for (Index k = start; k < count; k += L) {
        T* to = diagonals + (count - 1 - k);
        for (Index at = 0; at < lanes_; at += L) {
          store(to + at, load(to + at) + grad.vector(k * lanes_ + at));
        }
      }
    }
    for (Index i = 0; i < count + group_.queries.size() - 1; ++i) sums[i] += diagonals[i];
  }

  void scatter(const flex::Instruction& own, const std::uint64_t* places, const T* row,
               double* sums) const {
    const flex::Source& table = sources_[own.data];
    const Index first = start(own);
    for (Index q = 0; q < group_.queries.size(); ++q) {
      if (row[q] == 0 || places[q] >= std::uint64_t(table.length)) continue;
      if (sums) {
        sums[first + places[q]] += row[q];
      } else {
        reinterpret_cast<T*>(table.gradient)[first + places[q]] += row[q];
      }
    }
  }

  const flex::Function& f_;
  const flex::SourceKind* kinds_;
  const flex::Source* sources_;
  const Index keys_, lanes_;
  void** values_;
  bool by_distance_ = false;
  QueryGroup group_{};
};

}  // namespace recurra::RECURRA_ISA
