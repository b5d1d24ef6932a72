// A whole sequence in one launch, with W_hh in the registers and shared memory of one cluster.
//
// The grid is (blocks, B, D): a cluster owns one sequence in one direction, since a small batch
// leaves multiprocessors to spare. A block owns a range of units with all their gates (see grid.h).
// At each step it writes its h, or backward its gates' gradients, into every block's shared memory.
//
// The exchange has two halves, so one barrier a step is enough: whoever writes a half again has
// passed a barrier that all reached after reading it. Every write is followed by a barrier, so no
// block ends while another may write to it. Global memory is used between arriving and waiting,
// where its latency hides behind the barrier's.
#pragma once

#include "cuda/sequence.h"
#include "cuda/unit.h"

#ifdef RECURRA_CLUSTERS
#include "cuda/weight_tiles.h"
#endif

namespace recurra::gpu {

template <class Cell, class S>
RECURRA_KERNEL(kMostThreads)
cluster_forward(RECURRA_PARAMETER Arguments arguments) {
#ifdef RECURRA_CLUSTERS
  using U = Unit<Cell, S>;
  const Job& job = arguments.job;
  const auto& w = job.weights[block_z()];
  const Sequence sequence(job, block_y());
  const WeightTiles<S, U::kGates, false> held(arguments.division, w.hh, job.hidden);
  const int unit = held.unit() < 0 ? 0 : held.unit();

  float bias[U::kGates], recurrent_bias[U::kGates];
  RECURRA_UNROLL
  for (int gate = 0; gate < U::kGates; ++gate) {
    bias[gate] = read<S>(w.bias_ih, gate * job.hidden + unit);
    recurrent_bias[gate] = read<S>(w.bias_hh, gate * job.hidden + unit);
    if constexpr (Cell::kSumsGates) bias[gate] += recurrent_bias[gate];
  }
  typename U::Forward s;
  s.h = read<S>(job.h_in, sequence.state(unit));
  s.c = read<S>(job.c_in, sequence.state(unit));
  cluster_arrive();  // every block has started, and has cleared its exchange
  cluster_wait();
  held.publish(0, &s.h);
  cluster_arrive();

  RECURRA_NO_UNROLL
  for (int step = 0; step < sequence.length(); ++step) {
    const Index token = sequence.token(step), slot = sequence.slot(token);
    const bool reset = sequence.reset(step);
    typename S::Bits x[U::kGates];
    RECURRA_UNROLL
    for (int gate = 0; gate < U::kGates; ++gate) {
      x[gate] = bits_at<S>(job.x_gates, (slot * U::kGates + gate) * job.hidden + unit);
    }
    cluster_wait();

    held.multiply(step, s.r);
    if (reset) s.h = s.c = 0;
    RECURRA_UNROLL
    for (int gate = 0; gate < U::kGates; ++gate) {
      s.x[gate] = S::widen(x[gate]) + bias[gate];
      if (reset) s.r[gate] = 0;
      if constexpr (!Cell::kSumsGates) s.r[gate] += recurrent_bias[gate];
    }
    const float old_h = s.h;
    Cell::forward(s, arguments.variant);
    held.publish(~step & 1, &s.h);
    cluster_arrive();

    if (held.leads()) {
      write<S>(job.output, sequence.output(token, unit), s.h);
      U::save(job, slot, unit, s, old_h);
    }
  }
  cluster_wait();
  if (held.leads()) {
    write<S>(job.h_out, sequence.state(unit), s.h);
    write<S>(job.c_out, sequence.state(unit), s.c);
  }
#endif
}

template <class Cell, class S>
RECURRA_KERNEL(kMostThreads)
cluster_backward(RECURRA_PARAMETER Arguments arguments) {
#ifdef RECURRA_CLUSTERS
  using U = Unit<Cell, S>;
  const Job& job = arguments.job;
  const Sequence sequence(job, block_y());
  const WeightTiles<S, U::kGates, true> held(arguments.division, job.weights[block_z()].hh,
                                             job.hidden);
  const int unit = held.unit() < 0 ? 0 : held.unit();

  typename U::Backward s;
  s.dh = read<S>(job.h_in, sequence.state(unit));
  s.dc = read<S>(job.c_in, sequence.state(unit));
  Index slot = 0;
  typename S::Bits grad_output = 0;
  const auto fetch = [&](int step) {
    if (step < 0) return;
    const Index token = sequence.token(step);
    U::recall(job, slot = sequence.slot(token), unit, s);
    if (job.output) grad_output = bits_at<S>(job.output, sequence.output(token, unit));
  };
  fetch(sequence.length() - 1);
  cluster_arrive();  // every block has started, and has cleared its exchange
  cluster_wait();

  RECURRA_NO_UNROLL
  for (int step = sequence.length() - 1; step >= 0; --step) {
    const float old_h = s.h;
    s.dh += S::widen(grad_output);
    Cell::backward(s, arguments.variant);
    held.publish(step & 1, Cell::kSumsGates ? s.dx : s.dr);
    cluster_arrive();

    if (held.leads()) U::store_gates(job, slot, unit, s, old_h);
    const bool reset = sequence.reset(step);
    fetch(step - 1);
    cluster_wait();

    float through[1];
    held.multiply(step, through);
    s.dh = Cell::kReadsH ? s.dh + through[0] : through[0];
    if (reset) s.dh = s.dc = 0;
  }
  if (held.leads()) {
    write<S>(job.h_out, sequence.state(unit), s.dh);
    write<S>(job.c_out, sequence.state(unit), s.dc);
  }
#endif
}

}  // namespace recurra::gpu
