// One step of a small batch in one launch, for a cell or for a layer whose input has length 1:
//
//     (h, c) = cell(W_ih x + b_ih, W_hh h + b_hh, h, c)
//
// The grid is (H, groups of kCellRows sequences, D), so a block owns one unit of a group in one
// direction. Its threads divide the depth of both products, so that all of a unit's weights are on
// their way from memory at once.
#pragma once

#include "cuda/unit.h"

namespace recurra::gpu {

constexpr int kCellThreads = 128, kCellRows = 4, kCellWarps = kCellThreads / kWarp;

// The products whose sums must stay apart.
template <class Cell>
constexpr int kCellSums = shape_of(Cell::kKind).gates * (Cell::kSumsGates ? 1 : 2);

// A boundary before the only step is none that the reverse direction crosses.
RECURRA_INLINE bool is_reset(const Job& job, Index sequence) {
  return job.reset && block_z() == 0 && job.reset[sequence];
}

RECURRA_INLINE Index slot_of(const Job& job, Index sequence) {
  return Index{block_z()} * job.batch + sequence;
}

RECURRA_INLINE Index in_output(const Job& job, Index sequence, int unit) {
  return (sequence * job.directions + block_z()) * job.hidden + unit;
}

// Adds this thread's terms from sums[row][First] on. Of the rows from `first` on, only those in the
// bits of `live` are read.
template <class S, int Gates, int First, int Sums>
RECURRA_INLINE void add_terms(float (&sums)[kCellRows][Sums], const void* weights, int hidden,
                              int depth, const void* rows, Index first, Index stride, int live) {
  RECURRA_UNROLL_BY_4
  for (int k = thread_index(); k < depth; k += kCellThreads) {
    float w[Gates];
    RECURRA_UNROLL
    for (int gate = 0; gate < Gates; ++gate) {
      w[gate] = S::widen(bits_at<S>(weights, (Index{gate} * hidden + block_x()) * depth + k));
    }
    RECURRA_UNROLL
    for (int row = 0; row < kCellRows; ++row) {
      const Index at = (first + row) * stride + k;
      const float x = live >> row & 1 ? S::widen(bits_at<S>(rows, at)) : 0;
      RECURRA_UNROLL
      for (int gate = 0; gate < Gates; ++gate) sums[row][First + gate] += w[gate] * x;
    }
  }
}

template <class Cell, class S>
RECURRA_KERNEL(kCellThreads)
cell_forward(RECURRA_PARAMETER Arguments arguments) {
  using U = Unit<Cell, S>;
  constexpr int kGates = U::kGates, kSums = kCellSums<Cell>;
  const Job& job = arguments.job;
  const auto& w = job.weights[block_z()];
  const int H = job.hidden, unit = block_x(), first = block_y() * kCellRows,
            thread = thread_index();
  const int rows = job.batch - first < kCellRows ? job.batch - first : kCellRows;
  int kept = 0;  // a bit for each row whose state is not reset
  for (int row = 0; row < rows; ++row) kept |= !is_reset(job, first + row) << row;

  float sums[kCellRows][kSums] = {};
  add_terms<S, kGates, 0>(sums, w.ih, H, job.input_size, job.input, first, job.input_stride,
                          (1 << rows) - 1);
  add_terms<S, kGates, kSums - kGates>(sums, w.hh, H, H, job.h_in, slot_of(job, first), H,
                                       job.h_in ? kept : 0);

  float* by_warp = reinterpret_cast<float*>(shared_memory());
  RECURRA_UNROLL
  for (int row = 0; row < kCellRows; ++row) {
    if (row >= rows) break;
    add_across(sums[row], kWarp);
    RECURRA_UNROLL
    for (int i = 0; i < kSums; ++i) {
      if (thread % kWarp == 0)
        by_warp[(row * kSums + i) * kCellWarps + thread / kWarp] = sums[row][i];
    }
  }
  block_barrier();
  if (thread >= rows) return;

  typename U::Forward s;
  RECURRA_UNROLL
  for (int gate = 0; gate < kGates; ++gate) {
    s.x[gate] = read<S>(w.bias_ih, gate * H + unit);
    s.r[gate] = read<S>(w.bias_hh, gate * H + unit);
    const float* own = by_warp + (thread * kSums + gate) * kCellWarps;
    RECURRA_UNROLL
    for (int warp = 0; warp < kCellWarps; ++warp) {
      s.x[gate] += own[warp];
      if constexpr (kSums > kGates) s.r[gate] += own[kGates * kCellWarps + warp];
    }
  }
  const Index sequence = first + thread, slot = slot_of(job, sequence), at = slot * H + unit;
  const float old_h = s.h = kept >> thread & 1 ? read<S>(job.h_in, at) : 0;
  s.c = kept >> thread & 1 ? read<S>(job.c_in, at) : 0;
  Cell::forward(s, arguments.variant);
  write<S>(job.h_out, at, s.h);
  write<S>(job.c_out, at, s.c);
  write<S>(job.output, in_output(job, sequence, unit), s.h);
  U::save(job, slot, unit, s, old_h);
}

// The gates' derivative, with a thread for each unit. `h_out` gets the part of the old h's gradient
// that does not pass through W_hh.
template <class Cell, class S>
RECURRA_KERNEL(kCellThreads)
cell_backward(RECURRA_PARAMETER Arguments arguments) {
  using U = Unit<Cell, S>;
  const Job& job = arguments.job;
  const int unit = block_x() * kCellThreads + thread_index();
  if (unit >= job.hidden) return;
  const Index sequence = block_y(), slot = slot_of(job, sequence), at = slot * job.hidden + unit;
  typename U::Backward s;
  U::recall(job, slot, unit, s);
  const float old_h = s.h;
  s.dh = read<S>(job.h_in, at) + read<S>(job.output, in_output(job, sequence, unit));
  s.dc = read<S>(job.c_in, at);
  Cell::backward(s, arguments.variant);
  U::store_gates(job, slot, unit, s, old_h);
  write<S>(job.h_out, at, Cell::kReadsH ? s.dh : 0);
  write<S>(job.c_out, at, is_reset(job, sequence) ? 0 : s.dc);
}

}  // namespace recurra::gpu
