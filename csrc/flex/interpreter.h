// Runs a function on a tile. Each instruction has a buffer of its own. That of a separable integer
// is written only if another instruction needs it.
#pragma once

#include <algorithm>

#include "cell/instructions.h"
#include "flex/source_sums.h"
#include "flex/tables.h"

namespace recurra::RECURRA_ISA {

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
        values_(scratch.make<Value>(f.instructions.size())) {
    const Index count = kTileKeys * lanes_;
    for (std::size_t i = 0; i < f.instructions.size(); ++i) {
      const flex::Instruction& own = f.instructions[i];
      const auto filled = [&](auto number) {
        auto* buffer = scratch.take<decltype(number)>(count);
        std::fill_n(buffer, count, number);
        return buffer;
      };
      const Index integer = own.op == flex::Op::integer ? own.data : 0;
      const T number = own.op == flex::Op::number ? own.number : 0;
      values_[i].buffer = own.integer ? static_cast<void*>(filled(integer)) : filled(number);
      if (own.integer) values_[i].separable.set_uniform(integer);
      if (reads(own, flex::Axis::kDistance)) by_distance_ = true;
    }
  }

  void begin(const QueryGroup& group) {
    group_ = group;
    for (Index i = 0; i < f_.gradient; ++i) {
      const flex::Instruction& own = f_.instructions[i];
      if (reads(own, flex::Axis::kNone) || reads(own, flex::Axis::kQuery)) {
        load_source(i, {nullptr, kTileKeys});
      }
    }
  }

  // The end of the first keys, for which the function is known to give the same. It looks ever
  // further ahead, so that one source's long run is not read again for each of another's.
  Index end_of_alike(Range keys) const {
    Index end = keys.begin + 1;
    for (Index ahead = 1, limit = end; !by_distance_ && end == limit && end < keys.end;
         ahead *= 8) {
      const Index from = std::exchange(end, limit = smaller(end + ahead, keys.end));
      for (const flex::Instruction& own : f_.instructions) {
        if (!reads(own, flex::Axis::kKey)) continue;
        const auto shorten = [&](auto bits) {
          const char* row = sources_[own.data].data + start(own) * sizeof bits;
          const char* first = row + keys.begin * sizeof bits;
          Index key = from;
          while (key < end && !std::memcmp(first, row + key * sizeof bits, sizeof bits)) ++key;
          end = key;
        };
        own.integer ? shorten(Index{}) : shorten(T{});
      }
    }
    return end;
  }

  // `scores` must have room for kTileKeys keys.
  const T* forward(TileKeys keys, T* scores = nullptr) {
    run({0, f_.gradient}, keys, scores);
    return floats(f_.result);
  }

  // The number of a fault of the last tile, at the queries in each key's bits.
  Index fault(const QueryBits* bits, Index count) const {
    for (const flex::Link& check : f_.checks) {
      const flex::Instruction& own = f_.instructions[check.value];
      if (own.op == flex::Op::source && !sources_[own.data].data) continue;
      const T* flags = floats(check.value);
      Bits<T> any{};
      for (Index at = 0; at < count * lanes_; at += L) any |= bit_cast<Bits<T>>(load(flags + at));
      for (Index k = 0, end = greatest(any) ? count : 0; k < end; ++k) {
        if (truths(flags + k * lanes_) & bits[k]) return check.other;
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
  // scores'.
  void backward(TileKeys keys, const T* probabilities, T* grads, SourceSums sums) {
    run({f_.gradient, Index(f_.instructions.size())}, keys, grads);
    T* of_scores = nullptr;
    for (const flex::Link& link : f_.gradients) {
      T* grad = floats(link.value);
      const flex::Instruction& own = f_.instructions[link.other];
      if (own.op == flex::Op::score) {
        of_scores = grad;
      } else if (sources_[own.data].gradient) {
        add_gradient(own, keys, {grad, probabilities}, sums[own.data]);
      }
    }
    const TileGradient<T> found{of_scores, probabilities};
    for (Index at = 0; of_scores != grads && at < keys.count * lanes_; at += L) {
      store(grads + at, of_scores ? found.vector(at) : Vec<T>{});
    }
  }

 private:
  static constexpr int L = kLanes<T>;

  struct Value {
    void* buffer;
    Separable separable;
    bool is_unwritten;
  };

  // A source of zeros is never loaded.
  bool reads(const flex::Instruction& own, flex::Axis axis) const {
    return own.op == flex::Op::source && kinds_[own.data].axis == axis && sources_[own.data].data;
  }

  T* floats(Index value) const { return static_cast<T*>(values_[value].buffer); }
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
      f(static_cast<Index*>(values_[i].buffer), reinterpret_cast<const Index*>(data) + start(own));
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

  void* written(Index i) {
    Value& value = values_[i];
    if (std::exchange(value.is_unwritten, false)) {
      value.separable.write(static_cast<Index*>(value.buffer), lanes_);
    }
    return value.buffer;
  }

  void separate(Separable& to, flex::Axis axis, const Index* from, TileKeys keys) const {
    const Index queries = group_.queries.size();
    const auto zero = [](Index) { return Index{0}; };
    if (axis == flex::Axis::kNone) return to.set_uniform(*from);
    if (axis == flex::Axis::kKey) {
      return to.set(1, zero, keys.count, [&](Index k) { return from[keys.at[k]]; });
    }
    if (axis == flex::Axis::kQuery) {
      return to.set(queries, [&](Index q) { return from[group_.queries.begin + q]; }, 1, zero);
    }
    // A function of the distance is separable where it is a straight line.
    if (!keys.is_consecutive()) return to.forget();
    const auto* line = reinterpret_cast<const std::uint64_t*>(from + first_distance(keys.at[0]));
    for (Index i = 3 - keys.count; i < queries; ++i) {
      if (line[i] - line[i - 1] != line[i - 1] - line[i - 2]) return to.forget();
    }
    to.set(
        queries, [&](Index q) { return Index(line[q]); }, keys.count,
        [&](Index k) { return Index(line[-k] - line[0]); });
  }

  void load_source(Index i, TileKeys keys) {
    const flex::Axis axis = kinds_[f_.instructions[i].data].axis;
    typed(i, [&](auto* to, const auto* from) {
      if constexpr (std::is_same_v<decltype(to), Index*>) {
        separate(values_[i].separable, axis, from, keys);
        if ((values_[i].is_unwritten = bool(values_[i].separable))) return;
      }
      const auto rows = [&](auto load_row) RECURRA_INLINE_LAMBDA {
        for (Index k = 0; k < keys.count; ++k) load_row(to + k * lanes_, k);
      };
      if (axis == flex::Axis::kDistance) {
        rows([&](auto* row, Index k) { copy_lanes(row, from + first_distance(keys.at[k])); });
      } else if (axis == flex::Axis::kQuery) {
        rows([&](auto* row, Index) { copy_lanes(row, from + group_.queries.begin); });
      } else {
        rows([&](auto* row, Index k) { fill_lanes(row, from[keys.at ? keys.at[k] : 0]); });
      }
    });
  }

  Places places_of(const flex::Instruction& gather, TileKeys keys) {
    const Separable& own = values_[gather.from[0]].separable;
    const Index length = sources_[gather.data].length;
    const bool inside = own && own.least() >= 0 && own.most() < length;
    const void* all = inside ? nullptr : written(gather.from[0]);
    return {inside ? &own : nullptr,
            static_cast<const Index*>(all),
            keys.count,
            group_.queries.size(),
            lanes_,
            std::uint64_t(length)};
  }

  void run(Range instructions, TileKeys keys, T* given) {
    using flex::Op;
    const Index numbers = keys.count * lanes_;
    for (Index i = instructions.begin; i < instructions.end; ++i) {
      const flex::Instruction& own = f_.instructions[i];
      if (own.op == Op::score || own.op == Op::gradient) {
        if (given) values_[i].buffer = given;
      } else if (own.op == Op::pointwise) {
        const Operand whole{0, 0, numbers};
        const Instruction row{own.pointwise, whole, 3, {whole, whole, whole}, {}};
        RowInstruction<T> pointwise(row, 1);
        pointwise.to = {floats(i), 0};
        for (std::size_t j = 0; j < own.from.size(); ++j) {
          pointwise.from[j] = {floats(own.from[j]), 0};
        }
        pointwise.run(nullptr);
      } else if (reads(own, flex::Axis::kKey) || reads(own, flex::Axis::kDistance)) {
        load_source(i, keys);
      } else if (own.op == Op::gather) {
        values_[i].separable.forget();
        typed(i, [&](auto* to, const auto* table) { gather(to, table, places_of(own, keys)); });
      } else if (!own.from.empty()) {
        run_integers(own, values_[i], numbers);
      }
    }
  }

  void run_integers(const flex::Instruction& own, Value& to, Index numbers) {
    to.separable.forget();
    if (own.from.size() == 2) {
      to.separable.set(own.op, values_[own.from[0]].separable, values_[own.from[1]].separable);
    }
    to.is_unwritten = to.separable && own.integer;
    if (!to.separable) {
      void* from[3] = {};
      for (std::size_t j = 0; j < own.from.size(); ++j) from[j] = written(own.from[j]);
      run_on_integers<T>(own.op, to.buffer, from, round_up(numbers, kIntegerRun));
    } else if (!own.integer) {
      const Vec<T> truth = splat(T(to.separable.least()));
      for (Index at = 0; at < numbers; at += L) store(static_cast<T*>(to.buffer) + at, truth);
    }
  }

  void add_gradient(const flex::Instruction& own, TileKeys keys, TileGradient<T> grad,
                    double* sums) {
    const flex::Axis axis = kinds_[own.data].axis;
    Index first = start(own);
    if (axis == flex::Axis::kTable) {
      T* whole = reinterpret_cast<T*>(sources_[own.data].gradient);
      return sums ? scatter(sums + first, places_of(own, keys), grad)
                  : scatter(whole + first, places_of(own, keys), grad);
    }
    if (axis == flex::Axis::kQuery) first += group_.queries.begin;
    if (axis == flex::Axis::kDistance) first += first_distance(0);
    add_to_source(axis, keys, group_.queries.size(), lanes_, grad, sums + first);
  }

  const flex::Function& f_;
  const flex::SourceKind* kinds_;
  const flex::Source* sources_;
  const Index keys_, lanes_;
  Value* values_;
  bool by_distance_ = false;
  QueryGroup group_{};
};

}  // namespace recurra::RECURRA_ISA
