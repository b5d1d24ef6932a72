// The forward time loop:  (h, c) = cell(W_ih x + b_ih, W_hh h + b_hh, h, c);  h = W_hr h.
//
// A team owns one direction of a group of sequences; each of its slices owns all the gates of a
// range of units (see plan.h). The input product runs a chunk of steps ahead, so that its results
// are still in cache when they are used. A norm needs a whole sequence's gates, so for the cell the
// slices then divide the rows instead.
#pragma once

#include "core/threads.h"
#include "recurrence/masks.h"
#include "recurrence/norm.h"
#include "recurrence/plan.h"
#include "recurrence/pointwise.h"
#include "recurrence/products.h"

namespace recurra::RECURRA_ISA {

// Only `advance` is compiled for each cell.
template <class T>
class ForwardLoop {
 public:
  explicit ForwardLoop(const Forward& problem)
      : p_(problem),
        layer_(problem.layer),
        plan_(make_plan(layer_, Pass::kForward, thread_count())) {}

  void run() {
    const Index count = layer_.directions * plan_.groups;
    Team* teams = scratch_.make<Team>(count);
    for (Index i = 0; i < count; ++i) set_up(teams[i], i / plan_.groups, i % plan_.groups);
    run_teams(count, plan_.slices, plan_.threads,
              scratch_.make<SliceProgress>(count * plan_.slices),
              [&](Index team, Member& member) { loop(teams[team], member); });
  }

 private:
  // This many rows of a strip take about as long as fetching the reserve's lines from memory.
  static constexpr Index kRowsAhead = 4;

  struct Slice {
    Range units, outputs;  // its columns of c, and of h
    ForwardProduct<T> ih, hh, hr;
    Rows<T> x_gates;  // for the chunk
    Rows<T> h_gates;  // for one strip of one block of rows
    NormedLstm<T> normed;
  };

  struct Team {
    Index direction;
    Walk walk;
    Slice* slices;
    Rows<T> x;  // the chunk's inputs
    // A step reads one of each and writes the other. Without dropout what enters W_hh is h itself,
    // and without zoneout the two of c are one.
    Rows<T> h[2], entering[2], c[2];
    Rows<T> unprojected, gates;
  };

  // Some rows' columns of h and of c.
  struct Part {
    Range rows, outputs, units;
  };

  bool has_norm() const { return shape_.has_c && layer_.has_norm(); }

  void set_up(Team& team, Index direction, Index group) {
    const Index hidden = layer_.hidden_size, state = layer_.state_size();
    team.direction = direction;
    team.walk = Walk(layer_.time, group, plan_.groups, direction == 1);
    const Index rows = team.walk.rows();
    team.x = take_rows<T>(scratch_, plan_.chunk_tokens, layer_.input_size);
    for (int i = 0; i < 2; ++i) {
      team.h[i] = take_rows<T>(scratch_, rows, state);
      team.entering[i] = layer_.masks.dropout ? take_rows<T>(scratch_, rows, state) : team.h[i];
      const bool own = shape_.has_c && (i == 0 || layer_.options.zoneout);
      team.c[i] = own ? take_rows<T>(scratch_, rows, hidden) : team.c[0];
    }
    if (has_norm()) team.gates = take_rows<T>(scratch_, rows, layer_.gate_size());
    if (layer_.proj_size) team.unprojected = take_rows<T>(scratch_, rows, hidden);

    const Weights& w = layer_.weights[direction];
    const Matrix ih{w.ih, layer_.dtype, layer_.gate_size(), layer_.input_size};
    const Matrix hh{w.hh, layer_.dtype, layer_.gate_size(), state};
    const Matrix hr{w.hr, layer_.dtype, state, hidden};
    const auto product = [&](Matrix weight, void* bias, Index gates, Range units, Index most_rows) {
      return layer_.frozen
                 ? ForwardProduct<T>::frozen(scratch_, weight, bias, gates, units, most_rows)
                 : ForwardProduct<T>(scratch_, weight, bias, gates, units, plan_.pack);
    };
    team.slices = scratch_.make<Slice>(plan_.slices);
    for (Index i = 0; i < plan_.slices; ++i) {
      Slice& slice = team.slices[i];
      slice.units = share(hidden, i, plan_.slices, kUnitGrain);
      slice.outputs = share(state, i, plan_.slices, kUnitGrain);
      slice.ih = product(ih, w.bias_ih, shape_.gates, slice.units, plan_.chunk_tokens);
      slice.hh = product(hh, w.bias_hh, shape_.gates, slice.units, smaller(rows, kBlockRows));
      if (w.hr) slice.hr = product(hr, nullptr, 1, slice.outputs, rows);
      slice.x_gates = take_rows<T>(scratch_, plan_.chunk_tokens, slice.ih.columns());
      slice.h_gates = take_rows<T>(scratch_, smaller(rows, kBlockRows),
                                   shape_.gates * smaller(kStripUnits, slice.units.size()));
      if (has_norm()) slice.normed = {scratch_, layer_, direction, false};
    }
  }

  void loop(const Team& team, Member& member) const {
    const Walk& walk = team.walk;
    bool first = true;
    for (Chunk chunk; (chunk = walk.next(chunk, plan_.chunk_tokens)).tokens; first = false) {
      member.phase([&](Index i) {
        if (first) start(team, team.slices[i]);
        gather(team, chunk, share(chunk.tokens, i, plan_.slices));
      });
      for (Index step = chunk.steps.begin, token = 0; step < chunk.steps.end; ++step) {
        const Index rows = walk.active(step);
        member.phase([&](Index i) {
          const Slice& slice = team.slices[i];
          if (token == 0) {
            slice.ih.apply(chunk.tokens, team.x, {0, slice.units.size()}, slice.x_gates);
          }
          with_cell(layer_.cell, [&](auto cell) {
            advance<decltype(cell)>(team, slice, step, rows, slice.x_gates.at(token));
          });
          if (!layer_.proj_size && !has_norm()) {
            conclude(team, {{0, rows}, slice.outputs, slice.units}, step);
          }
        });
        if (has_norm()) {
          member.phase([&](Index i) {
            const Range own = share(rows, i, plan_.slices), all{0, layer_.hidden_size};
            apply_normed_cell(team, team.slices[i], step, own);
            if (!layer_.proj_size) conclude(team, {own, all, all}, step);
          });
        }
        if (layer_.proj_size) {
          member.phase([&](Index i) {
            const Slice& slice = team.slices[i];
            slice.hr.apply(rows, team.unprojected, {0, slice.outputs.size()},
                           team.h[~step & 1].at(0, slice.outputs.begin));
            conclude(team, {{0, rows}, slice.outputs, slice.units}, step);
          });
        }
        token += rows;
      }
    }
  }

  void start(const Team& team, const Slice& slice) const {
    slice.ih.prepare();
    slice.hh.prepare();
    slice.hr.prepare();
    slice.normed.prepare();
    for (Index row = 0; row < team.walk.rows(); ++row) {
      const Index sequence = team.walk.sequence(row);
      // Into both, because in reverse a sequence may join at any step.
      for (int i = 0; i < 2; ++i) {
        load_or_zero(team.h[i][row], p_.h0, team.direction, sequence, slice.outputs);
        if (shape_.has_c && (i == 0 || layer_.options.zoneout)) {
          load_or_zero(team.c[i][row], p_.c0, team.direction, sequence, slice.units);
        }
        mask_state(team, slice.outputs, slice.units, 0, i, row);
      }
    }
  }

  // Applies resets and dropout to the state that `step` will read from the buffers `half`.
  RECURRA_INLINE void mask_state(const Team& team, Range outputs, Range units, Index step,
                                 Index half, Index row) const {
    T* h = team.h[half][row] + outputs.begin;
    if (team.walk.is_reset(layer_.masks.reset, team.direction, step, row)) {
      zero_row(h, outputs.size());
      if (shape_.has_c) zero_row(team.c[half][row] + units.begin, units.size());
    }
    if (const View& mask = layer_.masks.dropout) {
      multiply_row(team.entering[half][row] + outputs.begin, h,
                   mask.row(team.direction, team.walk.sequence(row), outputs.begin),
                   outputs.size());
    }
  }

  void gather(const Team& team, const Chunk& chunk, Range tokens) const {
    const Walk& walk = team.walk;
    walk.for_tokens(chunk, tokens, [&](Index token, Index step, Index row) {
      load_row(team.x[token], p_.input.row(walk.position(step), walk.sequence(row)),
               layer_.input_size);
    });
  }

  T* reserve_row(const Team& team, Index step, Index row) const {
    const Index token = team.direction * layer_.time.tokens() + team.walk.token(step, row);
    return static_cast<T*>(p_.reserve) + token * layer_.reserve_size();
  }

  // The recurrent product and the cell, strip by strip.
  template <class Cell>
  void advance(const Team& team, const Slice& slice, Index step, Index rows,
               Rows<T> x_gates) const {
    const Rows<T> old_h = team.h[step & 1];
    const Rows<T> new_h = layer_.proj_size ? team.unprojected : team.h[~step & 1];
    const Index strips = ceil_div(slice.units.size(), kStripUnits);
    for (Index first = 0; first < rows; first += kBlockRows) {
      const Index block = smaller(kBlockRows, rows - first);
      for (Index i = 0; i < strips; ++i) {
        // Back and forth: weights that overflow the cache are met again while some are still in it.
        const Index begin = (step & 1 ? strips - 1 - i : i) * kStripUnits;
        const Range strip{begin, smaller(begin + kStripUnits, slice.units.size())};
        slice.hh.apply(block, team.entering[step & 1].at(first), strip, slice.h_gates, i > 0);
        const Blocks units{strip.size(), slice.hh.block_units()};
        const Index unit = slice.units.begin + begin;
        for (Index row = first; row < first + block; ++row) {
          const T *x = x_gates[row] + begin * shape_of(Cell::kKind).gates,
                  *r = slice.h_gates[row - first];
          if (shape_of(Cell::kKind).has_c && has_norm()) {
            sum_gates(layer_.hidden_size, units, x, r, team.gates[row] + unit);
            continue;
          }
          apply_cell<Cell>(
              variant_, layer_.hidden_size, units, x, r,
              {Cell::kReadsH ? old_h[row] + unit : nullptr, team.c[step & 1].at(row, unit).data,
               new_h[row] + unit, team.c[~step & 1].at(row, unit).data},
              p_.reserve ? reserve_row(team, step, row) + unit : nullptr,
              p_.reserve ? team.walk.tokens_to(step, row, rows, kRowsAhead) * layer_.reserve_size()
                         : 0);
        }
      }
    }
  }

  void apply_normed_cell(const Team& team, const Slice& slice, Index step, Range rows) const {
    const Rows<T> new_h = layer_.proj_size ? team.unprojected : team.h[~step & 1];
    for (Index row = rows.begin; row < rows.end; ++row) {
      slice.normed.forward(team.gates[row], team.c[step & 1][row], team.c[~step & 1][row],
                           new_h[row], p_.reserve ? reserve_row(team, step, row) : nullptr);
    }
  }

  // Completes the new state and writes the output. Then the state is final, or the next step's.
  void conclude(const Team& team, const Part& part, Index step) const {
    const Walk& walk = team.walk;
    const Options& options = layer_.options;
    const Index column = part.outputs.begin, count = part.outputs.size(), unit = part.units.begin;
    const Index state = layer_.state_size(), old = step & 1, next = ~step & 1;
    const Index position = walk.position(step), continuing = walk.active(step + 1);
    const bool masked = layer_.masks.reset || layer_.masks.dropout;
    for (Index row = part.rows.begin; row < part.rows.end; ++row) {
      const Index sequence = walk.sequence(row);
      T* h = team.h[next][row] + column;
      T* c = shape_.has_c ? team.c[next][row] + unit : nullptr;
      if (p_.reserve) {
        T* saved_h = reserve_row(team, step, row) + layer_.saved_size() + column;
        store_row(as_row(saved_h), team.h[old][row] + column, count);
        if (options.clips_projection) store_row(as_row(saved_h + state), h, count);
      }
      if (options.clips_projection) clip_row(h, T(options.proj_clip), count);
      if (options.zoneout) {
        const Shares<T> of_h(layer_, team.direction, position, sequence, column);
        of_h.blend(team.h[old][row] + column, h, count);
        if (shape_.has_c) {
          const Shares<T> of_c(layer_, team.direction, position, sequence, state + unit);
          of_c.blend(team.c[old][row] + unit, c, part.units.size());
        }
      }
      if (p_.output) {
        store_row(p_.output.row(position, sequence, team.direction * state + column), h, count);
      }
      if (row < continuing) {
        if (masked) mask_state(team, part.outputs, part.units, step + 1, next, row);
        continue;
      }
      store_row(p_.hn.row(team.direction, sequence, column), h, count);
      if (c) store_row(p_.cn.row(team.direction, sequence, unit), c, part.units.size());
    }
  }

  const Forward& p_;
  const Layer& layer_;
  const Plan plan_;
  const CellShape shape_ = shape_of(layer_.cell);
  const Variant<T> variant_{layer_.options};
  Scratch scratch_;
};

}  // namespace recurra::RECURRA_ISA
