// Dot attention over short sequences, with one head in each lane of a vector.
//
// A head of a few queries and keys is too small for a GEMM or for a vector along its keys. A task
// owns kLanes heads, and transposes them so that each number of their matrices is a vector. The
// backward pass computes the scores again, and reads nothing of the reserve.
#pragma once

#include <algorithm>

#include "attention/head.h"
#include "core/scratch.h"
#include "simd/activations.h"

namespace recurra::RECURRA_ISA {

template <class T>
class ShortHeads {
 public:
  ShortHeads(Scratch& scratch, const Attention& p)
      : p_(p),
        query_(take(scratch, p.queries, p.width)),
        key_(take(scratch, p.keys, p.width)),
        value_(take(scratch, p.keys, p.value_width)),
        context_(take(scratch, p.queries, p.value_width)),
        offsets_(take(scratch, p.queries, p.keys)),
        weights_(take(scratch, p.queries, p.keys)),
        grads_(take(scratch, p.queries, p.keys)),
        result_(take(scratch, larger(p.queries, p.keys), larger(p.width, p.value_width))),
        has_keys_(take(scratch, 1, p.queries).data),
        is_used_(take(scratch, 1, p.keys).data),
        rows_(scratch.take<T>(L * kRow)) {}

  void forward(const AttentionForward& p, Index task) {
    begin(task);
    multiply(p.queries, p.keys, p.value_width, weights_, value_, result_);
    put(p.context, p.queries, p.value_width, result_, has_keys_);
    put(p.weights, p.queries, p.keys, weights_);
    if (!p.reserve) return;
    const Index each = p.queries * (kStatistics + p.kept);
    std::fill_n(static_cast<T*>(p.reserve) + first_ * each, count_ * each, T(0));
  }

  void backward(const AttentionBackward& p, Index task) {
    begin(task);
    if (p.grad_context) {
      get(p.grad_context, p.queries, p.value_width, context_, has_keys_);
    } else {
      std::fill_n(context_.data, p.queries * context_.row, V{});
    }
    if (p.grad_value) {
      multiply(p.keys, p.queries, p.value_width, weights_.transposed(), context_, result_);
      put(p.grad_value, p.keys, p.value_width, result_, is_used_);
    }
    multiply(p.queries, p.value_width, p.keys, context_, value_.transposed(), grads_);
    through_softmax(p);
    put(p.grad_bias, p.queries, p.keys, grads_);
    if (p.grad_key_bias) {
      for (Index k = 0; k < p.keys; ++k) {
        V sum{};
        for (Index q = 0; q < p.queries; ++q) sum += grads_(q, k);
        offsets_(0, k) = sum;
      }
      put(p.grad_key_bias, 1, p.keys, offsets_);
    }
    if (p.grad_query) {
      multiply(p.queries, p.keys, p.width, grads_, key_, result_, p.scale);
      put(p.grad_query, p.queries, p.width, result_, has_keys_);
    }
    if (p.grad_key) {
      multiply(p.keys, p.queries, p.width, grads_.transposed(), query_, result_, p.scale);
      put(p.grad_key, p.keys, p.width, result_, is_used_);
    }
  }

 private:
  using V = Vec<T>;
  static constexpr int L = kLanes<T>;
  static constexpr Index kRow = kShortLength + L;  // room for one query's offsets

  struct Matrix {
    V* data;
    Index row, column;  // strides

    V& operator()(Index i, Index j) const { return data[i * row + j * column]; }
    Matrix transposed() const { return {data, column, row}; }
  };

  // Its rows hold whole squares. The spare column keeps them out of each other's cache sets.
  static Matrix take(Scratch& scratch, Index rows, Index columns) {
    const Index stride = round_up(columns, L) + 1;
    return {static_cast<V*>(scratch.bytes(rows * stride, sizeof(V))), stride, 1};
  }

  // Loads the task's heads, and leaves their softmax in weights_.
  void begin(Index task) {
    first_ = task * L;
    count_ = smaller(Index{L}, p_.batch * p_.heads - first_);
    for (int i = 0; i < L; ++i) {  // lanes past the last head repeat it
      const Index index = first_ + smaller(Index{i}, count_ - 1);
      batch_[i] = index / p_.heads, head_[i] = index % p_.heads;
    }
    const bool masked = p_.mask || p_.bias || p_.lengths || p_.causal;
    std::fill_n(has_keys_, p_.queries, splat(T(!masked)));
    std::fill_n(is_used_, p_.keys, splat(T(!masked)));
    if (masked) load_offsets();
    get(p_.query, p_.queries, p_.width, query_, has_keys_);
    get(p_.key, p_.keys, p_.width, key_, is_used_);
    get(p_.value, p_.keys, p_.value_width, value_, is_used_);
    multiply(p_.queries, p_.width, p_.keys, query_, key_.transposed(), weights_, p_.scale);
    for (Index q = 0; q < p_.queries; ++q) softmax(q, masked);
  }

  // Each score's bias or kExcluded, and which queries and keys take part.
  void load_offsets() {
    const Index keys = p_.keys;
    const bool by_query =
        p_.causal || (p_.mask && p_.mask.strides[2]) || (p_.bias && p_.bias.strides[2]);
    const bool by_head = (p_.mask && p_.mask.strides[1]) || (p_.bias && p_.bias.strides[1]);
    const bool by_batch =
        p_.lengths || (p_.mask && p_.mask.strides[0]) || (p_.bias && p_.bias.strides[0]);
    for (Index q = 0; q < p_.queries; ++q) {
      if (q && !by_query) {
        std::copy_n(&offsets_(0, 0), keys, &offsets_(q, 0));
        has_keys_[q] = has_keys_[0];
        continue;
      }
      const T* lanes[L];
      for (int i = 0; i < L; ++i) {
        if (i && !(by_head || (by_batch && batch_[i] != batch_[i - 1]))) {
          lanes[i] = lanes[i - 1];
          continue;
        }
        const Head<T> head(p_, batch_[i] * p_.heads + head_[i]);
        T* row = rows_ + i * kRow;
        head.load_offsets(q, {0, keys}, row);
        std::fill(row + head.reach(q).end, row + keys, kExcluded<T>);
        lanes[i] = row;
      }
      get_row(lanes, keys, &offsets_(q, 0));
      for (Index k = 0; k < keys; ++k) {
        const auto excluded = offsets_(q, k) == kExcluded<T>;
        has_keys_[q] = excluded ? has_keys_[q] : splat(T(1));
        is_used_[k] = excluded ? is_used_[k] : splat(T(1));
      }
    }
  }

  void softmax(Index q, bool masked) const {
    V *row = &weights_(q, 0), top = splat(kExcluded<T>), sum{};
    const V* offsets = &offsets_(q, 0);
    for (Index k = 0; k < p_.keys; ++k) {
      if (masked) row[k] = offsets[k] == kExcluded<T> ? offsets[k] : row[k] + offsets[k];
      top = row[k] > top ? row[k] : top;
    }
    for (Index k = 0; k < p_.keys; ++k) sum += row[k] = decay(row[k] - top);
    const V inverse = T(1) / sum;
    for (Index k = 0; k < p_.keys; ++k) {
      row[k] *= inverse;
      if (masked) row[k] = offsets[k] == kExcluded<T> ? V{} : row[k];
    }
  }

  // From the gradient of the weights in grads_, to that of the scores.
  void through_softmax(const AttentionBackward& p) {
    if (p.grad_weights) get(p.grad_weights, p.queries, p.keys, offsets_);
    for (Index q = 0; q < p.queries; ++q) {
      V *grads = &grads_(q, 0), mean{};
      const V* weights = &weights_(q, 0);
      for (Index k = 0; k < p.keys; ++k) {
        if (p.grad_weights) grads[k] += offsets_(q, k);
        grads[k] = weights[k] == 0 ? V{} : grads[k];  // what an excluded key gave may be NaN
        mean += weights[k] * grads[k];
      }
      for (Index k = 0; k < p.keys; ++k) {
        grads[k] = weights[k] == 0 ? V{} : weights[k] * (grads[k] - mean);
      }
    }
  }

  // c = scale * a b. A tile that overhangs repeats the last row or column.
  static void multiply(Index rows, Index depth, Index columns, Matrix a, Matrix b, Matrix c,
                       T scale = 1) {
    constexpr int M = kRegisters / 8, N = 4;
    for (Index j = 0; j < columns; j += N) {
      for (Index i = 0; i < rows; i += M) {
        const V *left[M], *right[N];
        for (int m = 0; m < M; ++m) left[m] = &a(smaller(i + m, rows - 1), 0);
        for (int n = 0; n < N; ++n) right[n] = &b(0, smaller(j + n, columns - 1));
        V sums[M][N] = {};
        for (Index k = 0; k < depth; ++k) {
          RECURRA_UNROLL
          for (int n = 0; n < N; ++n) {
            const V y = right[n][k * b.row];
            RECURRA_UNROLL
            for (int m = 0; m < M; ++m) sums[m][n] += left[m][k * a.column] * y;
          }
        }
        RECURRA_UNROLL
        for (int m = 0; m < M; ++m) {
          RECURRA_UNROLL
          for (int n = 0; n < N; ++n) {
            c(smaller(i + m, rows - 1), smaller(j + n, columns - 1)) = sums[m][n] * scale;
          }
        }
      }
    }
  }

  template <class Stored>
  RECURRA_INLINE static void get_row(Stored* const* lanes, Index width, V* to, Index start = 0) {
    for_vectors<T>(width, [&](Index at, Index count) RECURRA_INLINE_LAMBDA {
      V square[L];
      RECURRA_UNROLL
      for (int i = 0; i < L; ++i) square[i] = load_as<T>(lanes[i] + start + at, count);
      transpose(square);
      RECURRA_UNROLL
      for (int i = 0; i < L; ++i) to[at + i] = square[i];
    });
  }

  // Calls f with where each lane's matrix begins.
  template <class F>
  void with_lanes(const Heads& tensor, F&& f) const {
    with_stored<T>(tensor.data, tensor.dtype, [&](auto* data) {
      decltype(data) lanes[L];
      for (int i = 0; i < L; ++i) {
        lanes[i] = data + batch_[i] * tensor.strides[0] + head_[i] * tensor.strides[1];
      }
      f(lanes);
    });
  }

  // A row whose flag is zero becomes zeros, because it may hold NaN.
  void get(const Heads& from, Index rows, Index width, Matrix to, const V* flags = nullptr) const {
    with_lanes(from, [&](auto* lanes) {
      for (Index row = 0; row < rows; ++row) {
        const Index start = row * from.strides[2], step = from.strides[3];
        if (step == 1) get_row(lanes, width, &to(row, 0), start);
        for (Index at = 0; step != 1 && at < width; ++at) {
          std::decay_t<decltype(**lanes)> column[L];
          for (int i = 0; i < L; ++i) column[i] = lanes[i][start + at * step];
          to(row, at) = load_as<T>(column, L);
        }
        if (flags) clear_unless(flags[row], &to(row, 0), width);
      }
    });
  }

  void put(const Heads& to, Index rows, Index width, Matrix from, const V* flags = nullptr) const {
    if (!to) return;
    with_lanes(to, [&](auto* lanes) {
      for (Index row = 0; row < rows; ++row) {
        if (flags) clear_unless(flags[row], &from(row, 0), width);
        for_vectors<T>(width, [&](Index at, Index count) RECURRA_INLINE_LAMBDA {
          V square[L];
          RECURRA_UNROLL
          for (int i = 0; i < L; ++i) square[i] = i < count ? from(row, at + i) : V{};
          transpose(square);
          RECURRA_UNROLL
          for (int i = 0; i < L; ++i)
            store_as<T>(lanes[i] + row * to.strides[2] + at, square[i], count);
        });
      }
    });
  }

  static void clear_unless(V flags, V* row, Index width) {
    if (total(flags) == L) return;
    for (Index at = 0; at < width; ++at) row[at] = flags == 0 ? V{} : row[at];
  }

  const Attention& p_;
  Matrix query_, key_, value_, context_, offsets_, weights_, grads_, result_;
  V *has_keys_, *is_used_;  // one or zero
  T* rows_;
  Index first_ = 0, count_ = 0, batch_[L] = {}, head_[L] = {};
};

}  // namespace recurra::RECURRA_ISA
