// A slice's products with a weight matrix, frozen, packed for the call or read in place.
#pragma once

#include "core/scratch.h"
#include "packed/product.h"
#include "simd/dots.h"
#include "simd/gemm.h"

namespace recurra::RECURRA_ISA {

// Units whose gates are computed together, and then used while they are in the level-1 cache.
constexpr Index kStripUnits = 64;

// A contiguous matrix in a tensor's dtype.
struct Matrix {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;
  Index rows = 0, columns = 0;

  Row row(Index index) const {
    return Row{static_cast<char*>(data), dtype, 1}.from(index * columns);
  }
};

// A W^T + bias for a range of units, where W has `gates` blocks of rows with a row for each unit.
// Results come block by block of units, and within a block gate by gate, without gaps.
template <class T>
class ForwardProduct {
 public:
  ForwardProduct() = default;

  ForwardProduct(Scratch& scratch, Matrix weight, void* bias, Index gates, Range units, bool pack)
      : weight_(weight), bias_source_{bias, weight.dtype, 1, 0}, gates_(gates), units_(units) {
    if (bias) bias_ = scratch.take<T>(columns() + kLanes<T>);
    if (pack) packed_ = Right<T>::packed(scratch, weight.columns, columns());
  }

  // For a frozen W, whose `data` is a PackedMatrix.
  static ForwardProduct frozen(Scratch& scratch, Matrix weight, void* bias, Index gates,
                               Range units, Index most_rows) {
    ForwardProduct product(scratch, weight, bias, gates, units, false);
    product.frozen_ = {scratch, *static_cast<const PackedMatrix*>(weight.data), most_rows};
    return product;
  }

  Index columns() const { return gates_ * units_.size(); }
  Index block_units() const { return frozen_ ? kLineWords : kStripUnits; }

  // Must precede apply(), on the thread that is to keep the weights in its cache.
  void prepare() const {
    if (bias_) {
      with_stored<T>(bias_source_.data, bias_source_.dtype, [&](const auto* from) {
        for_runs({0, units_.size()}, [&](Index column, Index row, Index count) {
          for_vectors<T>(count, [&](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
            store(bias_ + column + at, load_as<T>(from + row + at, lanes));
          });
        });
      });
    }
    if (packed_.data) with_stored<T>(weight_.data, weight_.dtype, [&](auto* w) { pack(w); });
  }

  // `strips` counts units from the slice's first, and begins at a multiple of kStripUnits. With
  // `again`, `a` is as it was in the call before.
  void apply(Index rows, Rows<T> a, Range strips, Rows<T> c, bool again = false) const {
    const Index first = strips.begin * gates_, depth = weight_.columns;
    if constexpr (std::is_same_v<T, float>) {
      if (frozen_) {
        const Index begin = units_.begin * gates_ + first;
        return frozen_.apply(0, {begin, begin + strips.size() * gates_}, rows, {a.data, a.stride},
                             {c.data, c.stride}, {bias_ ? bias_ + first : nullptr, 0}, again);
      }
    }
    if (packed_.data) {
      const Rows<T> bias{bias_ ? bias_ + first : nullptr, 0};
      return gemm(rows, depth, a.left(), packed_.slice({first, strips.end * gates_}), c, bias);
    }
    with_stored<T>(weight_.data, weight_.dtype, [&](const auto* w) {
      for_runs(strips, [&](Index column, Index row, Index count) {
        dots(rows, a, w + row * depth, count, depth, bias_ ? bias_ + column : nullptr,
             c.at(0, column - first));
      });
    });
  }

 private:
  // Calls f(column, row of W, count) for each gate of each block, in order.
  template <class F>
  void for_runs(Range strips, F&& f) const {
    const Index gate_rows = weight_.rows / gates_;
    for (Index unit = strips.begin; unit < strips.end; unit += block_units()) {
      const Index count = smaller(block_units(), strips.end - unit);
      for (Index gate = 0; gate < gates_; ++gate) {
        f(unit * gates_ + gate * count, gate * gate_rows + units_.begin + unit, count);
      }
    }
  }

  template <class Stored>
  void pack(const Stored* w) const {
    const Stored* rows[kLanes<T>];
    Index done = 0, waiting = 0;
    for_runs({0, units_.size()}, [&](Index, Index row, Index count) {
      for (Index i = 0; i < count; ++i) {
        rows[waiting++] = w + (row + i) * weight_.columns;
        if (waiting < kLanes<T> && done + waiting < columns()) continue;
        for (Index j = waiting; j < kLanes<T>; ++j) rows[j] = rows[0];
        pack_vector(rows, done);
        done += waiting;
        waiting = 0;
      }
    });
  }

  // Turns a vector's worth of rows of W into columns of the packed matrix.
  template <class Stored>
  void pack_vector(const Stored* const* rows, Index column) const {
    const Index within = column % kPanel<T>;
    const Rows<T> to = packed_.panel(column - within).at(0, within);
    for_vectors<T>(packed_.packed_rows, [&](Index k, Index lanes) RECURRA_INLINE_LAMBDA {
      Vec<T> square[kLanes<T>];
      RECURRA_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        if constexpr (kPairs) {
          square[i] = load_pairs(rows[i] + 2 * k, weight_.columns - 2 * k);
        } else {
          square[i] = load_as<T>(rows[i] + k, lanes);
        }
      }
      transpose(square);
      RECURRA_UNROLL
      for (int i = 0; i < kLanes<T>; ++i) {
        if (i < lanes) store(to[k + i], square[i]);
      }
    });
  }

  Matrix weight_, bias_source_;
  Index gates_ = 1;
  Range units_;
  T* bias_ = nullptr;
  Right<T> packed_;
  PackedProduct frozen_;
};

// A W[:, columns] + init.
template <class T>
class BackwardProduct {
 public:
  BackwardProduct() = default;

  BackwardProduct(Scratch& scratch, Matrix weight, Range columns, bool pack)
      : weight_(weight), first_(columns.begin) {
    const Index count = columns.size();
    if (pack || size_of(weight.dtype) != sizeof(T) || count % kLanes<T>) {
      right_ = Right<T>::packed(scratch, weight.rows, count);
    } else {
      right_ = Right<T>::row_major({static_cast<T*>(weight.data) + first_, weight.columns}, count);
    }
  }

  void prepare() const {
    if (right_.stride) return;
    for (Index row = 0; row < weight_.rows; ++row) {
      right_.set_row(row, weight_.row(row).from(first_));
    }
  }

  void apply(Index rows, Rows<T> a, Rows<T> c, Rows<T> init = {}) const {
    gemm(rows, weight_.rows, a.left(), right_, c, init);
  }

 private:
  Matrix weight_;
  Index first_ = 0;
  Right<T> right_;
};

}  // namespace recurra::RECURRA_ISA
