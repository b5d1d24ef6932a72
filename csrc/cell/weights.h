// A cell's weights, frozen or packed for one call, and shared by all its threads.
#pragma once

#include "cell/problem.h"
#include "packed/product.h"
#include "simd/gemm.h"

namespace recurra::RECURRA_ISA {

// Its columns are dealt out a panel at a time, and a panel lies within one group.
template <class T>
class PackedWeight {
 public:
  PackedWeight() = default;

  PackedWeight(Scratch& scratch, WeightShape shape, const WeightSource& source, Index threads)
      : shape_(shape), source_(source.view) {
    if (source.frozen) {
      frozen_ = scratch.make<PackedProduct>(threads);
      for (Index i = 0; i < threads; ++i) frozen_[i] = {scratch, *source.frozen, kBlockRows};
      return;
    }
    groups_ = scratch.make<Right<T>>(shape.groups);
    for (Index group = 0; group < shape.groups; ++group) {
      groups_[group] = Right<T>::packed(scratch, shape.depth, shape.columns);
    }
  }

  void pack(Index part, Index parts) const {
    if (frozen_) return;
    for_part(part, parts, [&](Index group, Range columns) {
      if (source_.strides[2] == 1) return pack_transposed(group, columns);
      for (Index k = 0; k < shape_.depth; ++k) {
        const Row row{source_.row(group, 0, k).data, source_.dtype, source_.strides[1]};
        groups_[group].set_row(k, row, columns);
      }
    });
  }

  // Calls f(first column, count) for the results that a part makes.
  template <class F>
  void for_columns(Index part, Index parts, F&& f) const {
    for_part(part, parts, [&](Index group, Range columns) {
      f(group * shape_.columns + columns.begin, columns.size());
    });
  }

  // c = a W' + init, for that part's columns. No two calls for one `thread` overlap.
  void apply(Index thread, Index part, Index parts, Index rows, Rows<T> a, Rows<T> c,
             Rows<T> init) const {
    for_part(part, parts, [&](Index group, Range columns) {
      const Index first = group * shape_.columns + columns.begin;
      if constexpr (std::is_same_v<T, float>) {
        for (Index row = 0; frozen_ && row < rows; row += kBlockRows) {
          frozen_[thread].apply(group, columns, smaller(kBlockRows, rows - row),
                                {a[row] + group * shape_.depth, a.stride},
                                {c[row] + first, c.stride},
                                {init.at(row, first).data, init.stride});
        }
        if (frozen_) return;
      }
      gemm(rows, shape_.depth, a.at(0, group * shape_.depth).left(), groups_[group].slice(columns),
           c.at(0, first), init.at(0, first));
    });
  }

 private:
  template <class F>
  void for_part(Index part, Index parts, F&& f) const {
    const Index width = frozen_ ? kLineWords : kPanel<T>, panels = ceil_div(shape_.columns, width);
    const Range own = share(shape_.groups * panels, part, parts);
    for (Index at = own.begin, end; at < own.end; at = end) {
      const Index group = at / panels, first = group * panels;
      end = smaller(own.end, first + panels);
      f(group, Range{(at - first) * width, smaller((end - first) * width, shape_.columns)});
    }
  }

  // For a weight whose depth is contiguous, as nn.Linear's is.
  void pack_transposed(Index group, Range columns) const {
    constexpr int L = kLanes<T>;
    for (Index column = columns.begin; column < columns.end; column += L) {
      const Index within = column % kPanel<T>;
      const Rows<T> to = groups_[group].panel(column - within).at(0, within);
      const T* rows[L];
      for (int i = 0; i < L; ++i) {
        rows[i] =
            reinterpret_cast<T*>(source_.row(group, smaller(column + i, columns.end - 1)).data);
      }
      for_vectors<T>(shape_.depth, [&](Index k, Index lanes) RECURRA_INLINE_LAMBDA {
        Vec<T> square[L];
        RECURRA_UNROLL
        for (int i = 0; i < L; ++i) square[i] = load(rows[i] + k, lanes);
        transpose(square);
        RECURRA_UNROLL
        for (int i = 0; i < L; ++i) {
          if (i < lanes) store(to[k + i], square[i]);
        }
      });
    }
  }

  WeightShape shape_{};
  View source_;
  Right<T>* groups_ = nullptr;
  PackedProduct* frozen_ = nullptr;  // for each thread
};

}  // namespace recurra::RECURRA_ISA
