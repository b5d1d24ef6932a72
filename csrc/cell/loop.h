// The time loop of a cell's bytecode. A backward pass is one more such loop, run the other way.
//
// A team owns a range of sequences, and meets after each stage (see problem.h).
#pragma once

#include <algorithm>

#include "cell/instructions.h"
#include "cell/weights.h"
#include "core/threads.h"

namespace recurra::RECURRA_ISA {

template <class T>
class ScanLoop {
 public:
  explicit ScanLoop(const Scan& scan)
      : p_(scan), code_(*scan.code), plan_(plan_scan(scan, thread_count())) {}

  void run() {
    const Index threads = plan_.groups * plan_.slices;
    set_up_buffers();
    weights_ = scratch_.make<PackedWeight<T>>(code_.weights.size());
    for (std::size_t i = 0; i < code_.weights.size(); ++i) {
      weights_[i] = {scratch_, code_.weights[i], p_.weights[i], threads};
    }
    Slice* slices = scratch_.make<Slice>(threads);
    for (Index i = 0; i < threads; ++i) set_up(slices[i], i / plan_.slices, i % plan_.slices);
    if (!code_.weights.empty()) {
      parallel(threads, [&](Range parts) {
        for (Index part = parts.begin; part < parts.end; ++part) {
          for (std::size_t i = 0; i < code_.weights.size(); ++i) weights_[i].pack(part, threads);
        }
      });
    }
    run_teams(plan_.groups, plan_.slices, threads, scratch_.make<SliceProgress>(threads),
              [&](Index team, Member& member) { loop(slices + team * plan_.slices, member); });
  }

 private:
  struct Buffer {
    T* data;
    Index step_stride, row_stride;
  };

  struct Slice {
    Index index, number;  // in its team, and among all
    Range rows;           // the team's
    Rows<T> local;
    // With lengths: the team's sequences that have not ended, and a product's rows of them.
    Index *live, live_count;
    Rows<T> operand, result;
  };

  void set_up_buffers() {
    buffers_ = scratch_.make<Buffer>(code_.widths.size());
    T* constants = scratch_.take<T>(code_.constants.size() + 1);
    std::copy(code_.constants.begin(), code_.constants.end(), constants);
    buffers_[kConstants] = {constants, 0, 0};
    const Rows<T> workspace = take_rows<T>(scratch_, p_.batch, code_.widths[kWorkspace]);
    buffers_[kWorkspace] = {workspace.data, 0, workspace.stride};
    for (std::size_t i = kOwnBuffers; i < code_.widths.size(); ++i) {
      const View& view = p_.buffers[i - kOwnBuffers];
      buffers_[i] = {reinterpret_cast<T*>(view.data), view.strides[0], view.strides[1]};
    }
  }

  void set_up(Slice& slice, Index group, Index index) {
    slice.index = index;
    slice.number = group * plan_.slices + index;
    slice.rows = group_rows(p_, group, plan_.groups);
    slice.local = take_rows<T>(scratch_, plan_.block_rows, code_.widths[kLocal]);
    if (!p_.lengths) return;
    Index depth = 0, columns = 0;
    for (const WeightShape& w : code_.weights) {
      depth = larger(depth, w.groups * w.depth);
      columns = larger(columns, w.groups * w.columns);
    }
    slice.live = scratch_.take<Index>(slice.rows.size() + 1);
    slice.operand = take_rows<T>(scratch_, slice.rows.size(), depth);
    slice.result = take_rows<T>(scratch_, slice.rows.size(), columns);
  }

  void loop(Slice* slices, Member& member) const {
    if (slices->rows.size() == 0) return;
    for (Index step = 0; step < p_.steps; ++step) {
      const Index t = p_.reverse ? p_.steps - 1 - step : step;
      for (const Range& stage : code_.stages) {
        member.phase([&](Index i) {
          if (p_.lengths && &stage == code_.stages.data()) find_live(slices[i], t);
          code_.has_products(stage) ? multiply(slices[i], stage, t)
                                    : interpret(slices[i], stage, t);
        });
      }
    }
  }

  // It also zeroes the outputs of the other sequences, which nothing else touches in this step.
  void find_live(Slice& slice, Index t) const {
    slice.live_count = 0;
    for (Index row = slice.rows.begin; row < slice.rows.end; ++row) {
      if (t < p_.lengths[row]) {
        slice.live[slice.live_count++] = row;
      } else if (row % plan_.slices == slice.index) {
        for (std::size_t i = kOwnBuffers + code_.streams + code_.states; i < code_.widths.size();
             ++i) {
          std::fill_n(at({Index(i), 0, 0}, t, row).data, code_.widths[i], T(0));
        }
      }
    }
  }

  Index live_count(const Slice& s) const { return p_.lengths ? s.live_count : s.rows.size(); }
  Index live_row(const Slice& s, Index i) const {
    return p_.lengths ? s.live[i] : s.rows.begin + i;
  }

  RECURRA_INLINE Rows<T> at(const Operand& operand, Index t, Index row) const {
    const Buffer& b = buffers_[operand.buffer];
    return {b.data + t * b.step_stride + row * b.row_stride + operand.column, b.row_stride};
  }

  void interpret(const Slice& slice, Range stage, Index t) const {
    const Range own = share(live_count(slice), slice.index, plan_.slices);
    for (Index next = own.begin, rows; next < own.end; next += rows) {
      const Index first = live_row(slice, next), most = smaller(plan_.block_rows, own.end - next);
      for (rows = 1; rows < most && live_row(slice, next + rows) == first + rows;) ++rows;
      const auto place = [&](const Operand& operand) RECURRA_INLINE_LAMBDA {
        return operand.buffer == kLocal ? slice.local.at(0, operand.column) : at(operand, t, first);
      };
      for (Index i = stage.begin; i < stage.end; ++i) {
        const Instruction& instruction = code_.instructions[i];
        RowInstruction<T> placed(instruction, rows);
        placed.to = place(instruction.to);
        for (int j = 0; j < instruction.operands; ++j) placed.from[j] = place(instruction.from[j]);
        placed.run(code_.runs.data());
      }
    }
  }

  void multiply(const Slice& slice, Range stage, Index t) const {
    const Index rows = live_count(slice);
    if (rows == 0) return;
    const Index first = live_row(slice, 0);
    for (Index i = stage.begin; i < stage.end; ++i) {
      const Instruction& own = code_.instructions[i];
      if (live_row(slice, rows - 1) != first + rows - 1) {
        multiply_scattered(slice, own, t);
        continue;
      }
      const Rows<T> init = own.operands > 1 ? at(own.from[1], t, first) : Rows<T>{};
      weights_[own.detail.begin].apply(slice.number, slice.index, plan_.slices, rows,
                                       at(own.from[0], t, first), at(own.to, t, first), init);
    }
  }

  // For live rows with gaps between them.
  void multiply_scattered(const Slice& slice, const Instruction& own, Index t) const {
    const PackedWeight<T>& weight = weights_[own.detail.begin];
    const bool adds = own.operands > 1;
    for (Index i = 0; i < slice.live_count; ++i) {
      std::copy_n(at(own.from[0], t, slice.live[i]).data, own.from[0].width, slice.operand[i]);
      if (!adds) continue;
      weight.for_columns(slice.index, plan_.slices, [&](Index first, Index count) {
        std::copy_n(at(own.from[1], t, slice.live[i]).data + first, count, slice.result[i] + first);
      });
    }
    weight.apply(slice.number, slice.index, plan_.slices, slice.live_count, slice.operand,
                 slice.result, adds ? slice.result : Rows<T>{});
    for (Index i = 0; i < slice.live_count; ++i) {
      weight.for_columns(slice.index, plan_.slices, [&](Index first, Index count) {
        std::copy_n(slice.result[i] + first, count, at(own.to, t, slice.live[i]).data + first);
      });
    }
  }

  const Scan& p_;
  const CellCode& code_;
  const ScanPlan plan_;
  Scratch scratch_;
  Buffer* buffers_ = nullptr;
  PackedWeight<T>* weights_ = nullptr;
};

}  // namespace recurra::RECURRA_ISA
