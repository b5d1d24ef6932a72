// A whole sequence in one launch, with W_hh in registers and its products on the tensor cores:
//
//     (h, c) = cell(x_gates[t] + b_ih, W_hh h + b_hh, h, c)
//
// The grid is (blocks, groups, D). A group takes 8 sequences through time, and then the 8 that are
// a grid further on. A block owns some units with all their gates, in both passes, and a thread the
// state of one unit of one sequence. A finished sequence keeps its state.
//
// A step is bound by latency: exchange, product, block barrier, cell. So global memory is used only
// while the exchange is under way, and each load is issued a whole step before it is needed.
#pragma once

#include "cuda/mma_exchange.h"
#include "cuda/sequence.h"

namespace recurra::gpu::mma {

// The sequences that a group takes at a time.
struct Turn {
  RECURRA_INLINE Turn(const Job& job, int first) : rows(smaller(kRows, job.batch - first)) {
    for (int row = 0; row < rows; ++row) steps = larger(steps, Sequence(job, first + row).length());
  }

  int rows, steps = 0;
};

// The first token at each of a sequence's times, in the order of a pass. A packed batch's are in
// memory, so they are looked up a step ahead.
class Times {
 public:
  RECURRA_INLINE Times(const Job& job, const Sequence& sequence, int step)
      : job_(job), sequence_(sequence) {
    take(step);
  }

  // Gives that of the step which was named last.
  RECURRA_INLINE std::uint32_t take(int next_step) {
    const std::uint32_t found = next_, t = sequence_.time(next_step);
    next_ = t * job_.batch;
    if (job_.offsets && sequence_.has(next_step)) next_ = job_.offsets[t];
    return found;
  }

 private:
  const Job& job_;
  const Sequence& sequence_;
  std::uint32_t next_ = 0;
};

// A thread's numbers in a tensor of tokens. An address takes one instruction, because a step has
// time for few.
template <class T>
class Column {
 public:
  // The tensor has `blocks` blocks of H numbers for a token. The thread's are at `unit` in the
  // blocks from `first` on, and `row` is its sequence's token at time zero.
  RECURRA_INLINE Column(const Job& job, void* tensor, Index row, int unit, int blocks,
                        int first = 0)
      : exists_(tensor),
        block_bytes_(job.hidden * sizeof(T)),
        token_bytes_(blocks * block_bytes_),
        start_(reinterpret_cast<std::uintptr_t>(tensor) + row * token_bytes_ +
               first * block_bytes_ + unit * sizeof(T)) {
    keep_in_registers(start_);
  }

  RECURRA_INLINE explicit operator bool() const { return exists_; }
  RECURRA_INLINE T& operator()(std::uint32_t time, int block = 0) const {
    return *in_global_memory<T>(start_ + std::uint64_t{time} * token_bytes_ + block * block_bytes_);
  }

 private:
  bool exists_;
  std::uint32_t block_bytes_, token_bytes_;
  std::uintptr_t start_;
};

// Each warp multiplies 16 units of one gate, over all the depth or half of it.
template <class Cell, class S, class Exchange>
RECURRA_INLINE void forward(const Arguments& arguments) {
  using U = Unit<Cell, S>;
  using Bits = typename S::Bits;
  constexpr int kUnits = Exchange::kUnits, kGates = U::kGates;
  constexpr int kTiles = kUnits / kTileUnits, kSplits = 2 / kTiles;
  const Job& job = arguments.job;
  const auto& w = job.weights[block_z()];
  const int H = job.hidden, slabs = arguments.tiling.slabs;
  const int gate = warp_index() / 2, tile = warp_index() % kTiles, split = warp_index() % kSplits;
  const Slabs<S> held(slabs, [&](int slab, int own, int k) -> Bits {
    const int unit = block_x() * kUnits + tile * kTileUnits + own;
    k += (split * slabs + slab) * Slabs<S>::kDepth;
    return gate < kGates && unit < H && k < H ? bits_at<S>(w.hh, (gate * H + unit) * H + k) : 0;
  });
  Exchange exchange(arguments, shared_begin() + 2 * kSumsBytes, false);
  const Place<kUnits> place;
  const int unit = place.unit < H ? place.unit : 0;

  float bias[kGates], recurrent_bias[kGates];
  RECURRA_UNROLL
  for (int i = 0; i < kGates; ++i) {
    bias[i] = read<S>(w.bias_ih, i * H + unit);
    recurrent_bias[i] = read<S>(w.bias_hh, i * H + unit);
    if constexpr (Cell::kSumsGates) bias[i] += recurrent_bias[i];
  }

  int half = 0;  // of the sums
  RECURRA_NO_UNROLL
  for (int first = block_y() * kRows; first < job.batch; first += arguments.tiling.groups * kRows) {
    const Turn turn(job, first);
    const bool real = place.is_used(turn.rows) && place.unit < H;
    const Sequence sequence(job, first + place.row, real);
    const Index row = sequence.index(), slot = sequence.slot(row);
    const Column<Bits> x_gates(job, job.x_gates, slot, unit, kGates);
    const Column<Bits> output(job, job.output, row, unit, job.directions, block_z());
    const Column<float> reserve(job, job.reserve, slot, unit, U::kSaved + 1);
    Times times(job, sequence, 0);
    struct {
      std::uint32_t time, x[kGates], reset;
    } coming{};
    const auto fetch = [&](int step) {
      coming.time = times.take(step + 1);
      if (!sequence.has(step)) return;
      RECURRA_UNROLL
      for (int i = 0; i < kGates; ++i) coming.x[i] = x_gates(coming.time, i);
      if (job.reset) coming.reset = sequence.reset(step);
    };
    fetch(0);
    typename U::Forward s;
    s.h = real ? read<S>(job.h_in, sequence.state(unit)) : 0;
    s.c = real ? read<S>(job.c_in, sequence.state(unit)) : 0;
    if (turn.steps > 0) exchange.broadcast(place, turn.rows, s.h);

    RECURRA_NO_UNROLL
    for (int step = 0; step < turn.steps; ++step, half ^= 1) {
      const std::uint32_t time = coming.time;
      const bool reset = coming.reset;
      RECURRA_UNROLL
      for (int i = 0; i < kGates; ++i) s.x[i] = S::widen(coming.x[i]) + bias[i];
      fetch(step + 1);

      char* sums = shared_begin() + half * kSumsBytes;
      const char* operand = exchange.receive(turn.rows) + split * slabs * kSlabBytes;
      if (gate < kGates) {
        Four<float> product[1];
        held.template multiply<kMostSlabs>(operand, row_bytes(kSplits * slabs), product, slabs);
        reinterpret_cast<Four<float>*>(sums)[warp_index() * kWarp + own_chunk()] = product[0];
      }
      block_barrier();

      const bool live = sequence.has(step);
      if (live && reset) s.h = s.c = 0;
      const float old_h = s.h;
      if (live) {
        RECURRA_UNROLL
        for (int i = 0; i < kGates; ++i) {
          const float* own = reinterpret_cast<const float*>(sums) + 2 * i * kTileWords + place.word;
          s.r[i] = reset ? 0 : kSplits == 1 ? own[0] : own[0] + own[kTileWords];
          if constexpr (!Cell::kSumsGates) s.r[i] += recurrent_bias[i];
        }
        Cell::forward(s, arguments.variant);
      }
      if (step + 1 < turn.steps) exchange.broadcast(place, turn.rows, s.h);
      if (live && output) output(time) = S::narrow(s.h);
      if (live && reserve) {
        RECURRA_UNROLL
        for (int i = 0; i < U::kSaved; ++i) reserve(time, i) = s.saved[i];
        reserve(time, U::kSaved) = old_h;
      }
    }
    if (real) {
      write<S>(job.h_out, sequence.state(unit), s.h);
      write<S>(job.c_out, sequence.state(unit), s.c);
    }
  }
  exchange.close();
}

// The depth of the product is the block's own gates. Each warp multiplies every kWarps-th tile of
// the layer's units.
template <class Cell, class S, class Exchange>
RECURRA_INLINE void backward(const Arguments& arguments) {
  using U = Unit<Cell, S>;
  using Bits = typename S::Bits;
  constexpr int kUnits = Exchange::kUnits, kGates = U::kGates;
  constexpr int kSlabs = gradient_slabs(kGates, kUnits, sizeof(Bits)), kStride = row_bytes(kSlabs);
  constexpr int kMostTiles = kMostSlabs / gradient_slabs(4, kUnits, sizeof(Bits));
  const Job& job = arguments.job;
  const int H = job.hidden, tiles = arguments.tiling.tiles;
  const Slabs<S> held(tiles * kSlabs, [&](int slab, int own, int k) -> Bits {
    k += slab % kSlabs * Slabs<S>::kDepth;
    const int gate = k / kUnits, unit = block_x() * kUnits + k % kUnits;
    const int column = (slab / kSlabs * kWarps + warp_index()) * kTileUnits + own;
    const bool real = gate < kGates && unit < H && column < H;
    return real ? bits_at<S>(job.weights[block_z()].hh, (gate * H + unit) * H + column) : 0;
  });
  Exchange exchange(arguments, shared_begin() + 2 * kRows * kStride, true);
  const Place<kUnits> place;
  const int unit = place.unit < H ? place.unit : 0;

  int half = 0;  // of the operand
  RECURRA_NO_UNROLL
  for (int first = block_y() * kRows; first < job.batch; first += arguments.tiling.groups * kRows) {
    const Turn turn(job, first);
    const bool real = place.is_used(turn.rows) && place.unit < H;
    const Sequence sequence(job, first + place.row, real);
    const Index row = sequence.index(), slot = sequence.slot(row);
    const Column<float> reserve(job, job.reserve, slot, unit, U::kSaved + 1);
    const Column<Bits> output(job, job.output, row, unit, job.directions, block_z());
    const Column<Bits> x_gates(job, job.x_gates, slot, unit, kGates);
    const Column<Bits> h_gates(job, job.h_gates, slot, unit, kGates);
    const Column<Bits> entered(job, job.entered, slot, unit, 1);
    Times times(job, sequence, turn.steps - 1);
    struct {
      typename U::Backward s;
      std::uint32_t time, grad_output, reset;
    } coming{};
    const auto fetch = [&](int step) {
      coming.time = times.take(step - 1);
      if (!sequence.has(step)) return;
      RECURRA_UNROLL
      for (int i = 0; i < U::kSaved; ++i) coming.s.saved[i] = reserve(coming.time, i);
      coming.s.h = reserve(coming.time, U::kSaved);
      if (output) coming.grad_output = output(coming.time);
      if (job.reset) coming.reset = sequence.reset(step);
    };
    fetch(turn.steps - 1);
    auto now = coming;
    fetch(turn.steps - 2);
    float dh = real ? read<S>(job.h_in, sequence.state(unit)) : 0;
    float dc = real ? read<S>(job.c_in, sequence.state(unit)) : 0;

    RECURRA_NO_UNROLL
    for (int step = turn.steps - 1; step >= 0; --step, half ^= 1) {
      const bool live = sequence.has(step), reset = now.reset;
      typename U::Backward s = now.s;
      s.dh = dh + S::widen(now.grad_output), s.dc = dc;
      Cell::backward(s, arguments.variant);
      char* operand = shared_begin() + half * kRows * kStride;
      if (place.own < kUnits) {
        Bits* own = reinterpret_cast<Bits*>(operand + place.row * kStride) + place.own;
        RECURRA_UNROLL
        for (int i = 0; i < kGates; ++i) {
          own[i * kUnits] =
              live ? S::as_operand(S::narrow((Cell::kSumsGates ? s.dx : s.dr)[i])) : 0;
        }
      }
      block_barrier();

      with_constant<1, kMostTiles>(tiles, [&](auto count) {
        Four<float> products[count()];
        held.template multiply<kSlabs>(operand, kStride, products);
        RECURRA_UNROLL
        for (int i = 0; i < count(); ++i) {
          exchange.scatter(i * kWarps + warp_index(), turn.rows, products[i]);
        }
      });
      if (live) {
        RECURRA_UNROLL
        for (int i = 0; i < kGates; ++i) {
          x_gates(now.time, i) = S::narrow(s.dx[i]);
          if constexpr (!Cell::kSumsGates) h_gates(now.time, i) = S::narrow(s.dr[i]);
        }
        if (entered) entered(now.time) = S::narrow(now.s.h);
      }
      now = coming;
      fetch(step - 2);

      const float through = exchange.total(place, turn.rows);
      if (live) {
        dh = reset ? 0 : Cell::kReadsH ? s.dh + through : through;
        dc = reset ? 0 : s.dc;
      }
    }
    if (real) {
      write<S>(job.h_out, sequence.state(unit), dh);
      write<S>(job.c_out, sequence.state(unit), dc);
    }
  }
  exchange.close();
}

template <class Cell, class S, bool Backward, class Exchange>
RECURRA_INLINE void pass(const Arguments& arguments) {
  if constexpr (Backward) {
    backward<Cell, S, Exchange>(arguments);
  } else {
    forward<Cell, S, Exchange>(arguments);
  }
}

template <class Cell, class S, bool Backward>
RECURRA_KERNEL(kThreads)
in_cluster(RECURRA_PARAMETER Arguments arguments) {
#ifdef RECURRA_CLUSTERS
  pass<Cell, S, Backward, ClusterExchange<S>>(arguments);
#endif
}

template <class Cell, class S, bool Backward>
RECURRA_KERNEL(kThreads)
in_grid(RECURRA_PARAMETER Arguments arguments) {
  pass<Cell, S, Backward, GridExchange<S>>(arguments);
}

}  // namespace recurra::gpu::mma
