// The backward time loop. With dX and dR the gradients of the two products that a cell is given:
//
//   each step:   (dX, dR, dh, dc) = cell'(dh + d_output, dc);   dh += dR W_hh
//   each chunk:  d_input = dX W_ih;   dW_ih += dX^T x;   dW_hh += dR^T h
//
// Teams and slices are those of plan.h. Only a chunk's dX and dR ever exist. Each group of
// sequences sums weight gradients of its own, and these are added in a fixed order at the end.
#pragma once

#include "core/threads.h"
#include "recurrence/masks.h"
#include "recurrence/norm.h"
#include "recurrence/plan.h"
#include "recurrence/pointwise.h"
#include "recurrence/products.h"

namespace recurra::RECURRA_ISA {

// Only `retreat_rows` is compiled for each cell.
template <class T>
class BackwardLoop {
 public:
  explicit BackwardLoop(const Backward& problem)
      : p_(problem),
        layer_(problem.layer),
        plan_(make_plan(layer_, Pass::kBackward, thread_count())) {
    with_cell(layer_.cell,
              [&](auto cell) { reads_h_ = cell.kReadsH, sums_gates_ = cell.kSumsGates; });
  }

  void run() {
    grad_input_[0] = static_cast<T*>(p_.grad_input);
    if (p_.grad_input && layer_.directions == 2) grad_input_[1] = scratch_.take<T>(input_count());
    const Index count = layer_.directions * plan_.groups;
    Team* teams = scratch_.make<Team>(count);
    for (Index i = 0; i < count; ++i) set_up(teams[i], i / plan_.groups, i % plan_.groups);
    run_teams(count, plan_.slices, plan_.threads,
              scratch_.make<SliceProgress>(count * plan_.slices),
              [&](Index team, Member& member) { loop(teams[team], member); });
    if (has_norm()) add_up_norms(teams);
    if (plan_.groups == 1 && !grad_input_[1]) return;
    parallel(plan_.threads, [&](Range parts) {
      for (Index part = parts.begin; part < parts.end; ++part) add_up(teams, part);
    });
  }

 private:
  struct Slice {
    Range units, outputs, inputs;  // its columns of c, of h and of the input
    Range gates;                   // its rows of the weight gradients
    BackwardProduct<T> ih, hh, hr;
    Rows<T> dx;       // for the chunk
    Rows<T> through;  // dR W_hh, where masks keep it apart from dh
    NormedLstm<T> normed;
  };

  struct Team {
    Index direction;
    Walk walk;
    Slice* slices;
    Weights grads;
    Rows<T> dh, dc, d_unprojected;
    Rows<T> kept_dh, kept_dc;  // what zoneout passes around the cell
    T* entered;                // one row of the old h, after dropout
    // For the chunk:
    Rows<T> dx_gates, dh_gates, d_projected, unprojected;
    Right<T> x, old_h;
  };

  Index input_count() const { return layer_.time.places() * layer_.input_size; }
  bool has_norm() const { return shape_.has_c && layer_.has_norm(); }
  bool is_masked() const { return layer_.masks.dropout || layer_.options.zoneout; }

  void set_up(Team& team, Index direction, Index group) {
    const Index hidden = layer_.hidden_size, state = layer_.state_size();
    const Index gates = layer_.gate_size(), input = layer_.input_size, chunk = plan_.chunk_tokens;
    team.direction = direction;
    team.walk = Walk(layer_.time, group, plan_.groups, direction == 0);
    team.grads = p_.grad_weights[direction];
    layer_.for_weights([&](auto member, Index count) {
      if (group > 0 && team.grads.*member) team.grads.*member = scratch_.take<T>(count);
    });

    const Index rows = team.walk.rows();
    team.dh = take_rows<T>(scratch_, rows, state);
    if (shape_.has_c) team.dc = take_rows<T>(scratch_, rows, hidden);
    if (layer_.masks.dropout) team.entered = take_rows<T>(scratch_, 1, state).data;
    if (layer_.options.zoneout) {
      team.kept_dh = take_rows<T>(scratch_, rows, state);
      if (shape_.has_c) team.kept_dc = take_rows<T>(scratch_, rows, hidden);
    }
    team.dx_gates = take_rows<T>(scratch_, chunk, gates);
    team.dh_gates = sums_gates_ ? team.dx_gates : take_rows<T>(scratch_, chunk, gates);
    if (layer_.proj_size) {
      team.d_unprojected = take_rows<T>(scratch_, rows, hidden);
      team.d_projected = take_rows<T>(scratch_, chunk, state);
      team.unprojected = take_rows<T>(scratch_, chunk, hidden);
    }
    if (team.grads.ih) team.x = Right<T>::packed(scratch_, chunk, input);
    if (team.grads.hh) team.old_h = Right<T>::packed(scratch_, chunk, state);

    const Weights& w = layer_.weights[direction];
    team.slices = scratch_.make<Slice>(plan_.slices);
    for (Index i = 0; i < plan_.slices; ++i) {
      Slice& slice = team.slices[i];
      slice.units = share(hidden, i, plan_.slices, kUnitGrain);
      slice.outputs = share(state, i, plan_.slices, kUnitGrain);
      slice.inputs = share(input, i, plan_.slices, kUnitGrain);
      slice.gates = share(gates, i, plan_.slices, kUnitGrain);
      slice.hh = {scratch_, {w.hh, layer_.dtype, gates, state}, slice.outputs, plan_.pack};
      if (w.hr) slice.hr = {scratch_, {w.hr, layer_.dtype, state, hidden}, slice.units, plan_.pack};
      if (is_masked()) slice.through = take_rows<T>(scratch_, rows, slice.outputs.size());
      if (has_norm()) slice.normed = {scratch_, layer_, direction, true};
      if (!p_.grad_input) continue;
      slice.ih = {scratch_, {w.ih, layer_.dtype, gates, input}, slice.inputs, plan_.pack};
      slice.dx = take_rows<T>(scratch_, chunk, slice.inputs.size());
    }
  }

  void loop(const Team& team, Member& member) const {
    const Walk& walk = team.walk;
    bool first = true;
    for (Chunk chunk = walk.next({}, plan_.chunk_tokens), next; chunk.tokens; chunk = next) {
      Index token = 0, previous_rows = 0;
      for (Index step = chunk.steps.begin; step < chunk.steps.end; ++step) {
        const Index rows = walk.active(step);
        member.phase([&](Index i) {
          const Slice& slice = team.slices[i];
          if (token == 0) {
            if (first) start(team, slice);
            gather(team, chunk, share(chunk.tokens, i, plan_.slices, kPackedRows));
          } else {
            carry(team, slice, step - 1, token - previous_rows, previous_rows);
          }
          add_grad_output(team, slice, step, token, rows);
          if (!layer_.proj_size && !has_norm()) retreat(team, slice, step, token, rows, team.dh);
        });
        if (layer_.proj_size) {
          member.phase([&](Index i) {
            const Slice& slice = team.slices[i];
            slice.hr.apply(rows, team.d_projected.at(token),
                           team.d_unprojected.at(0, slice.units.begin));
            if (!has_norm()) retreat(team, slice, step, token, rows, team.d_unprojected);
          });
        }
        if (has_norm()) {
          member.phase([&](Index i) {
            retreat_normed(team, team.slices[i], step, token, share(rows, i, plan_.slices));
          });
        }
        token += rows;
        previous_rows = rows;
      }
      next = walk.next(chunk, plan_.chunk_tokens);
      member.phase([&](Index i) {
        const Slice& slice = team.slices[i];
        if (next.tokens || p_.grad_h0 || p_.grad_c0) {
          carry(team, slice, chunk.steps.end - 1, token - previous_rows, previous_rows);
        }
        slice.normed.close_sums();
        input_gradient(team, slice, chunk);
        weight_gradients(team, slice, chunk.tokens, first);
        if (p_.terms) store_terms(team, chunk, share(chunk.tokens, i, plan_.slices));
        if (!next.tokens) finish(team, slice);
      });
      first = false;
    }
  }

  void start(const Team& team, const Slice& slice) const {
    slice.ih.prepare();
    slice.hh.prepare();
    slice.hr.prepare();
    slice.normed.prepare();
    for (Index row = 0; row < team.walk.rows(); ++row) {
      const Index sequence = team.walk.sequence(row);
      load_or_zero(team.dh[row], p_.grad_hn, team.direction, sequence, slice.outputs);
      if (shape_.has_c) {
        load_or_zero(team.dc[row], p_.grad_cn, team.direction, sequence, slice.units);
      }
    }
  }

  void finish(const Team& team, const Slice& slice) const {
    const auto store_state = [&](const View& to, Rows<T> from, Range columns) {
      for (Index row = 0; to && row < team.walk.rows(); ++row) {
        store_row(to.row(team.direction, team.walk.sequence(row), columns.begin),
                  from[row] + columns.begin, columns.size());
      }
    };
    store_state(p_.grad_h0, team.dh, slice.outputs);
    if (shape_.has_c) store_state(p_.grad_c0, team.dc, slice.units);
  }

  const T* reserve_row(const Team& team, Index step, Index row) const {
    const Index token = team.direction * layer_.time.tokens() + team.walk.token(step, row);
    return static_cast<const T*>(p_.reserve) + token * layer_.reserve_size();
  }

  // Packs the inputs for W_ih's gradient.
  void gather(const Team& team, const Chunk& chunk, Range tokens) const {
    if (!team.x.data) return;
    const Walk& walk = team.walk;
    walk.for_tokens(chunk, tokens, [&](Index token, Index step, Index row) {
      team.x.set_row(token, p_.input.row(walk.position(step), walk.sequence(row)));
    });
  }

  // Completes the gradient of the state before `step`, whose tokens begin at `token`.
  void carry(const Team& team, const Slice& slice, Index step, Index token, Index rows) const {
    const Index column = slice.outputs.begin, count = slice.outputs.size(),
                unit = slice.units.begin;
    const Rows<T> dh = team.dh.at(0, column);
    if (is_masked()) {
      slice.hh.apply(rows, team.dh_gates.at(token), slice.through);
    } else {
      slice.hh.apply(rows, team.dh_gates.at(token), dh, reads_h_ ? dh : Rows<T>{});
      if (!layer_.masks.reset) return;
    }
    for (Index row = 0; row < rows; ++row) {
      if (team.walk.is_reset(layer_.masks.reset, team.direction, step, row)) {
        zero_row(dh[row], count);
        if (shape_.has_c) zero_row(team.dc[row] + unit, slice.units.size());
      } else if (is_masked()) {
        T* through = slice.through[row];
        if (const View& mask = layer_.masks.dropout) {
          const Row factors = mask.row(team.direction, team.walk.sequence(row), column);
          multiply_row(through, through, factors, count);
        }
        (reads_h_ ? add_row<T> : load_row<T>)(dh[row], as_row(through), count);
        if (team.kept_dh.data) add_row(dh[row], as_row(team.kept_dh[row] + column), count);
        if (team.kept_dc.data) {
          add_row(team.dc[row] + unit, as_row(team.kept_dc[row] + unit), slice.units.size());
        }
      }
    }
  }

  // Adds the output's gradient, and takes the state's back through zoneout and the clip of h.
  void add_grad_output(const Team& team, const Slice& slice, Index step, Index token,
                       Index rows) const {
    const Options& options = layer_.options;
    const Index column = slice.outputs.begin, count = slice.outputs.size(),
                unit = slice.units.begin;
    const Index state = layer_.state_size(), position = team.walk.position(step);
    for (Index row = 0; row < rows; ++row) {
      const Index sequence = team.walk.sequence(row);
      T* dh = team.dh[row] + column;
      if (p_.grad_output) {
        add_row(dh, p_.grad_output.row(position, sequence, team.direction * state + column), count);
      }
      if (options.zoneout) {
        const Shares<T> of_h(layer_, team.direction, position, sequence, column);
        of_h.divide(dh, team.kept_dh[row] + column, count);
        if (shape_.has_c) {
          const Shares<T> of_c(layer_, team.direction, position, sequence, state + unit);
          of_c.divide(team.dc[row] + unit, team.kept_dc[row] + unit, slice.units.size());
        }
      }
      if (options.clips_projection) {
        const T* unclipped = reserve_row(team, step, row) + layer_.saved_size() + state + column;
        clip_row_backward(dh, unclipped, T(options.proj_clip), count);
      }
      if (layer_.proj_size) load_row(team.d_projected[token + row] + column, as_row(dh), count);
      if (has_norm()) pack_old_h(team, slice, step, token, row);
    }
  }

  // The cell's derivative. `d_cell` is the gradient of the h that the cell itself gave.
  void retreat(const Team& team, const Slice& slice, Index step, Index token, Index rows,
               Rows<T> d_cell) const {
    with_cell(layer_.cell, [&](auto cell) {
      retreat_rows<decltype(cell)>(team, slice, step, token, rows, d_cell);
    });
  }

  template <class Cell>
  void retreat_rows(const Team& team, const Slice& slice, Index step, Index token, Index rows,
                    Rows<T> d_cell) const {
    const Index hidden = layer_.hidden_size, unit = slice.units.begin;
    // The reserve comes from memory. This many rows take about as long as a read from there.
    const Index distance = smaller(ceil_div(256, slice.units.size()), 8);
    for (Index row = 0; row < rows; ++row) {
      const T* saved = reserve_row(team, step, row) + unit;
      const Index ahead = team.walk.tokens_to(step, row, rows, distance) * layer_.reserve_size();
      const GradientRun<T> run{d_cell[row] + unit, team.dc.at(row, unit).data,
                               team.dx_gates[token + row] + unit, team.dh_gates[token + row] + unit,
                               team.unprojected.at(token + row, unit).data};
      retreat_cell<Cell>(variant_, hidden, slice.units.size(), saved, run, ahead);
      pack_old_h(team, slice, step, token, row);
    }
  }

  void retreat_normed(const Team& team, const Slice& slice, Index step, Index token,
                      Range rows) const {
    const Rows<T> d_cell = layer_.proj_size ? team.d_unprojected : team.dh;
    for (Index row = rows.begin; row < rows.end; ++row) {
      slice.normed.backward(reserve_row(team, step, row), d_cell[row], team.dc[row],
                            team.dx_gates[token + row],
                            layer_.proj_size ? team.unprojected[token + row] : nullptr);
    }
  }

  // What W_hh multiplied, for its gradient.
  RECURRA_INLINE void pack_old_h(const Team& team, const Slice& slice, Index step, Index token,
                                 Index row) const {
    if (!team.old_h.data) return;
    const T* old_h = reserve_row(team, step, row) + layer_.saved_size();
    if (const View& mask = layer_.masks.dropout) {
      const Index column = slice.outputs.begin;
      multiply_row(team.entered + column, old_h + column,
                   mask.row(team.direction, team.walk.sequence(row), column), slice.outputs.size());
      old_h = team.entered;
    }
    team.old_h.set_row(token + row, as_row(old_h), slice.outputs);
  }

  void input_gradient(const Team& team, const Slice& slice, const Chunk& chunk) const {
    if (!p_.grad_input) return;
    slice.ih.apply(chunk.tokens, team.dx_gates, slice.dx);
    const Rows<T> to{grad_input_[team.direction] + slice.inputs.begin, layer_.input_size};
    team.walk.for_tokens(chunk, {0, chunk.tokens}, [&](Index token, Index step, Index row) {
      store_row(as_row(to[team.walk.place(step, row)]), slice.dx[token], slice.inputs.size());
    });
  }

  void weight_gradients(const Team& team, const Slice& slice, Index tokens, bool first) const {
    const auto weight = [&](void* grad, Range rows, Rows<T> left, const Right<T>& right) {
      if (!grad) return;
      const Rows<T> sum = Rows<T>{static_cast<T*>(grad), right.columns}.at(rows.begin);
      gemm(rows.size(), tokens, left.at(0, rows.begin).transposed(), right, sum,
           first ? Rows<T>{} : sum);
    };
    weight(team.grads.ih, slice.gates, team.dx_gates, team.x);
    weight(team.grads.hh, slice.gates, team.dh_gates, team.old_h);
    weight(team.grads.hr, slice.outputs, team.d_projected,
           Right<T>::row_major(team.unprojected, layer_.hidden_size));

    const auto bias = [&](void* grad, Rows<T> gates) {
      if (!grad) return;
      const T one = 1;
      const Index begin = slice.gates.begin;
      const Rows<T> sum{static_cast<T*>(grad) + begin, 0};
      gemm(1, tokens, Left<T>{&one, 0, 0},
           Right<T>::row_major(gates.at(0, begin), slice.gates.size()), sum,
           first ? Rows<T>{} : sum);
    };
    bias(team.grads.bias_ih, team.dx_gates);
    if (sums_gates_ && team.grads.bias_ih && team.grads.bias_hh) {
      std::memcpy(static_cast<T*>(team.grads.bias_hh) + slice.gates.begin,
                  static_cast<T*>(team.grads.bias_ih) + slice.gates.begin,
                  slice.gates.size() * sizeof(T));
    } else {
      bias(team.grads.bias_hh, team.dh_gates);
    }
  }

  void store_terms(const Team& team, const Chunk& chunk, Range tokens) const {
    const Walk& walk = team.walk;
    walk.for_tokens(chunk, tokens, [&](Index token, Index step, Index row) {
      T* to = static_cast<T*>(p_.terms) + walk.token(step, row) * layer_.terms_size();
      const auto append = [&](const Row& from, Index count) {
        read_row<T>(from, count,
                    [&](Index at, Vec<T> v, Index lanes) { store(to + at, v, lanes); });
        to += count;
      };
      append(as_row(team.dx_gates[token]), layer_.gate_size());
      if (!sums_gates_) append(as_row(team.dh_gates[token]), layer_.gate_size());
      append(p_.input.row(walk.position(step), walk.sequence(row)), layer_.input_size);
      append(as_row(reserve_row(team, step, row) + layer_.saved_size()), layer_.state_size());
    });
  }

  void add_up_norms(const Team* teams) const {
    for (Index i = 0; i < layer_.directions * plan_.groups * plan_.slices; ++i) {
      const Team& team = teams[i / plan_.slices];
      const bool first = i % (plan_.groups * plan_.slices) == 0;
      for (int n = 0; n < layer_.norm_count(); ++n) {
        T* sum = static_cast<T*>(p_.grad_weights[team.direction].norms[n]);
        const T* term = team.slices[i % plan_.slices].normed.sums(n);
        for (Index k = 0; sum && k < layer_.norm_size(n); ++k)
          sum[k] = term[k] + (first ? 0 : sum[k]);
      }
    }
  }

  // One thread's part of adding the groups' weight gradients, and the directions' input gradients.
  void add_up(const Team* teams, Index part) const {
    const auto add = [&](void* sum, const void* term, Index count) {
      const Range range = share(count, part, plan_.threads, kUnitGrain);
      T* to = static_cast<T*>(sum) + range.begin;
      const T* from = static_cast<const T*>(term) + range.begin;
      for_vectors<T>(range.size(), [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
        store(to + at, load(to + at, lanes) + load(from + at, lanes), lanes);
      });
    };
    if (grad_input_[1]) add(grad_input_[0], grad_input_[1], input_count());
    for (Index i = 0; i < layer_.directions * plan_.groups; ++i) {
      if (i % plan_.groups == 0) continue;
      const Weights &sum = p_.grad_weights[teams[i].direction], &term = teams[i].grads;
      layer_.for_weights([&](auto member, Index count) {
        if (term.*member) add(sum.*member, term.*member, count);
      });
    }
  }

  const Backward& p_;
  const Layer& layer_;
  const Plan plan_;
  const CellShape shape_ = shape_of(layer_.cell);
  bool reads_h_ = false, sums_gates_ = false;
  const Variant<T> variant_{layer_.options};
  Scratch scratch_;
  T* grad_input_[2] = {nullptr, nullptr};
};

}  // namespace recurra::RECURRA_ISA
