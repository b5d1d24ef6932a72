// Pieces of the layers, as the mix sees them: normalised, and without NaN under the mask.
#pragma once

#include <cmath>
#include <tuple>

#include "mix/problem.h"
#include "mix/streams.h"
#include "simd/operands.h"

namespace recurra::RECURRA_ISA {

// A piece has at most this many numbers: two pages of floats, so that memory is read in long runs.
constexpr Index kPieceWidth = 2048;

// Some columns of one token.
struct Piece {
  Index token, outer, row;
  Range columns;
  bool masked;

  Index size() const { return columns.size(); }
  Row of(const View& view) const { return view.row(outer, row, columns.begin); }
};

// Calls f(piece) along a token.
template <class Problem, class F>
void for_pieces(const Problem& p, Index token, Range columns, F&& f) {
  // Each layer meets all the incoming gradients, which should stay in the level-1 cache.
  constexpr Index width = kPieceWidth / (std::is_same_v<Problem, MixBackward> ? 2 : 1);
  Piece piece{token, token / p.rows, token % p.rows, {}, false};
  piece.masked = p.mask && !*p.mask.row(piece.outer, piece.row).data;
  for (Index at = columns.begin; at < columns.end; at += width) {
    piece.columns = {at, smaller(at + width, columns.end)};
    f(piece);
  }
}

template <class V>
RECURRA_INLINE V where_finite(V test, V value) {
  return test - test == Lane<V>(0) ? value : V{};
}

template <class T>
Row as_row(Stream<T> run) {
  return {static_cast<char*>(const_cast<void*>(run.data)), run.dtype, 1};
}

// A count, a mean, and the sum of squared distances from it. Merging them cancels nothing.
struct Moments {
  double count = 0, mean = 0, spread = 0;

  void merge(const Moments& other) {
    if (other.count == 0) return;
    const double gap = other.mean - mean, share = other.count / (count + other.count);
    spread += other.spread + gap * gap * count * share;
    mean += gap * share;
    count += other.count;
  }

  template <class T>
  void store(T* statistics, double epsilon) const {
    statistics[0] = mean;
    statistics[1] = 1 / std::sqrt((count ? spread / count : 0) + epsilon);
  }
};

template <class T>
class Reader {
 public:
  Reader(Scratch& scratch, const Mix& p)
      : p_(p),
        staged_(take_rows<T>(scratch, kStreams, smaller(p.width, kPieceWidth))),
        own_statistics_(scratch.take<T>(2 * p.sources)) {}

  T* statistics(Index layer, Index token) const {
    T* all = static_cast<T*>(p_.statistics);
    if (!all) return own_statistics_ + 2 * layer;
    return all + 2 * (p_.norm == Norm::kToken ? layer * p_.tokens() + token : layer);
  }

  T scale(Index layer, const Piece& piece) const {
    return p_.norm == Norm::kNone ? 1 : statistics(layer, piece.token)[1];
  }

  // The layer without its mean; `scale` completes the norm. It lasts until the slot is used again.
  Stream<T> read(Index layer, const Piece& piece, Index slot) const {
    Stream<T> run = raw(layer, piece, slot);
    if (p_.norm != Norm::kNone) run.shift = statistics(layer, piece.token)[0];
    return run;
  }

  // Calls f(first layer, terms) for groups of layers that can be read side by side.
  template <class F>
  void for_groups(const Piece& piece, F&& f) const {
    const Index most = ceil_div(p_.sources, ceil_div(p_.sources, kStreams));
    for (Index first = 0; first < p_.sources;) {
      Terms<T> terms;
      for (Index n = 0; n < most && first + n < p_.sources; terms.count = ++n) {
        terms.runs[n] = read(first + n, piece, n);
        if (terms.runs[n].dtype != terms.runs[0].dtype) break;
      }
      f(first, terms);
      first += terms.count;
    }
  }

  // Of the numbers as they are. It uses the first slot.
  Moments moments(Index layer, const Piece& piece) const {
    const Index count = piece.size();
    Stream<T> run = raw(layer, piece, 0);
    auto [rest, squares] = sum_up(run, count);
    if (!(4 * rest * (rest / count) < squares)) {  // the mean is large, and would cancel
      run.shift = rest / count;
      std::tie(rest, squares) = sum_up(run, count);
    }
    double spread = squares;
    if (std::isinf(spread)) {  // the squares of large floats
      spread = 0;
      read_row<T>(as_row(run), count, [&](Index, Vec<T> x, Index lanes) {
        for (Index i = 0; i < lanes; ++i) spread += std::pow(double(x[i]) - run.shift, 2);
      });
    }
    const double off = rest / double(count);
    spread -= off * off * count;
    return {double(count), run.shift + off, spread < 0 ? 0 : spread};
  }

 private:
  // In place, if it can be.
  Stream<T> raw(Index layer, const Piece& piece, Index slot) const {
    const Row from = piece.of(p_.layers[layer]);
    if (!piece.masked && from.stride == 1) return {from.data, from.dtype};
    T* to = staged_[slot];
    read_row<T>(from, piece.size(), [to, masked = piece.masked](Index at, Vec<T> x, Index) {
      store(to + at, masked ? where_finite(x, x) : x);
    });
    return {to, p_.dtype};
  }

  const Mix& p_;
  Rows<T> staged_;
  T* own_statistics_;
};

}  // namespace recurra::RECURRA_ISA
