// A tile's integers, where each is a query's part plus a key's part.
//
// Most places in a table are, as in bias[h, i, j] or bias[i / W - j / W, i % W - j % W]. Their
// arithmetic then takes 64 numbers, not 1024, and their bounds decide an index's check for the
// whole tile.
#pragma once

#include <algorithm>

#include "flex/integers.h"
#include "flex/tile.h"

namespace recurra::RECURRA_ISA {

class Separable {
 public:
  using Part = std::int32_t;

  // Without it, the integers have no such form, or are too large for it.
  explicit operator bool() const { return known_; }
  Index least() const { return Index{least_[0]} + least_[1]; }
  Index most() const { return Index{most_[0]} + most_[1]; }
  bool is_uniform() const { return least() == most(); }
  // Past a tile's last query or key, its part is repeated.
  const Part* by_query() const { return parts_[0]; }
  const Part* by_key() const { return parts_[1]; }

  void forget() { known_ = false; }

  void set_uniform(Index number) {
    if (!(known_ = fits(number))) return;
    least_[0] = most_[0] = number, least_[1] = most_[1] = 0;
    each([&](int side, int) { return splat(least_[side]); });
  }

  // `of_query(q)` and `of_key(k)` give the parts.
  template <class Q, class K>
  void set(Index queries, Q&& of_query, Index keys, K&& of_key) {
    bool fit = true;
    for (Index i = 0; i < kSide; ++i) {
      const Index query = of_query(smaller(i, queries - 1)), key = of_key(smaller(i, keys - 1));
      fit &= fits(query) & fits(key);
      parts_[0][i] = query, parts_[1][i] = key;
    }
    fit ? find_bounds() : forget();
  }

  // To an instruction's result, where its operands' bounds give that. A truth value is 0 or 1.
  __attribute__((noinline)) void set(flex::Op op, const Separable& a, const Separable& b) {
    using flex::Op;
    forget();
    if (!a || !b) return;
    if (op == Op::iadd) return set_sum(a, 1, b);
    if (op == Op::imul && a.is_uniform()) return set_product(b, a.least());
    if (op == Op::imul) return b.is_uniform() ? set_product(a, b.least()) : forget();
    if (op == Op::ifloor && b.is_uniform() && b.least() > 0) {
      const Index quotient = floored_quotient(a.least(), b.least());
      if (quotient == floored_quotient(a.most(), b.least())) set_uniform(quotient);
      return;
    }
    set_sum(a, -1, b);
    if (op == Op::isub || !known_) return;
    const bool below = most() < 0, above = least() > 0;
    const bool at_most = most() <= 0, at_least = least() >= 0;
    forget();
    if (op == Op::ilt && (below || at_least)) set_uniform(below);
    if (op == Op::ile && (at_most || above)) set_uniform(at_most);
    if ((op == Op::ieq || op == Op::ine) && (below || above || (at_most && at_least))) {
      set_uniform((below || above) == (op == Op::ine));
    }
    if ((op == Op::imin || op == Op::imax) && (at_most || at_least)) {
      *this = at_most == (op == Op::imin) ? a : b;
    }
  }

  // All kTileKeys rows.
  __attribute__((noinline)) void write(Index* to, Index lanes) const {
    Index row[kSide];
    std::copy_n(by_query(), kSide, row);
    for (Index k = 0; k < kSide; ++k, to += lanes) {
      for (Index at = 0; at < lanes; at += kLanes<Index>) {
        store(to + at, load(row + at) + Index{by_key()[k]});
      }
    }
  }

 private:
  static constexpr int kSide = kTileKeys, L = kLanes<Part>;
  static_assert(kGroupQueries == kSide);

  // The sum of two such parts cannot overflow.
  static bool fits(Index number) { return std::uint64_t(number) + (1 << 29) <= 1 << 30; }

  template <class F>
  void each(F&& f) {
    for (int side = 0; side < 2; ++side) {
      for (int at = 0; at < kSide; at += L) store(parts_[side] + at, f(side, at));
    }
  }

  void set_sum(const Separable& a, Part sign, const Separable& b) {
    each([&](int side, int at) {
      return load(a.parts_[side] + at) + load(b.parts_[side] + at) * sign;
    });
    find_bounds();
  }

  void set_product(const Separable& a, Index factor) {
    for (int side = 0; side < 2; ++side) {
      if (!fits(a.least_[side] * factor) || !fits(a.most_[side] * factor)) return;
    }
    each([&](int side, int at) { return load(a.parts_[side] + at) * Part(factor); });
    find_bounds();
  }

  void find_bounds() {
    const auto lower = [](Vec<Part> a, Vec<Part> b) RECURRA_INLINE_LAMBDA { return a < b ? a : b; };
    known_ = true;
    for (int side = 0; side < 2; ++side) {
      Vec<Part> low = load(parts_[side]), high = low;
      for (int at = L; at < kSide; at += L) {
        const Vec<Part> own = load(parts_[side] + at);
        low = lower(low, own), high = high > own ? high : own;
      }
      least_[side] = across(low, lower), most_[side] = greatest(high);
      known_ &= fits(least_[side]) && fits(most_[side]);
    }
  }

  Part parts_[2][kSide], least_[2], most_[2];
  bool known_ = false;
};

}  // namespace recurra::RECURRA_ISA
