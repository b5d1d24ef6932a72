// Which keys a group of queries sees: the BlockMask's lists, and mask_mod in the partial blocks.
#pragma once

#include "flex/interpreter.h"

namespace recurra::RECURRA_ISA {

// Consecutive keys that the same queries see. No other key is ever read.
struct Segment {
  Index first;
  std::uint32_t count;
  QueryBits bits;
};

struct Segments {
  const Segment* data = nullptr;
  Index count = 0;
};

inline Index groups_of(const Attention& p) { return ceil_div(p.queries, kGroupQueries); }

inline QueryGroup group_at(const Attention& p, Index head, Index group) {
  const Index first = group * kGroupQueries;
  return {head / p.heads, head % p.heads, {first, smaller(first + kGroupQueries, p.queries)}};
}

// Keeps the lowest number, so that the error does not depend on the threads.
inline void note_fault(std::atomic<Index>& kept, Index fault) {
  Index old = kept.load(std::memory_order_relaxed);
  while (fault != flex::kNoFault && (old == flex::kNoFault || fault < old) &&
         !kept.compare_exchange_weak(old, fault, std::memory_order_relaxed)) {
  }
}

// One thread's.
template <class T>
class SegmentFinder {
 public:
  SegmentFinder(Scratch& scratch, const Attention& p, const flex::Functions& functions)
      : keys_(p.keys),
        lanes_(lanes_for<T>(p)),
        blocks_(functions.blocks),
        has_function_(functions.code->mask),
        mask_(scratch, p, functions, functions.code->mask),
        segments_(scratch.take<Segment>(p.keys)) {
    if (!blocks_.partial.counts) return;
    const Index count = ceil_div(p.keys, blocks_.keys);
    bits_ = scratch.make<QueryBits>(p.keys);
    touched_ = scratch.take<Index>(count);
    is_touched_ = scratch.make<bool>(count);
  }

  // They last until the next call.
  Segments find(const QueryGroup& group, std::atomic<Index>& fault) {
    count_ = touched_count_ = 0;
    if (!blocks_.partial.counts) {
      append(0, keys_, group.all());
      return {segments_, count_};
    }
    mask_.begin(group);
    const Index plane = (blocks_.sequences > 1 ? group.sequence : 0) * blocks_.heads +
                        (blocks_.heads > 1 ? group.head : 0);
    for (Index q = group.queries.begin; q < group.queries.end;) {
      const Index row = q / blocks_.queries;
      const Index end = smaller((row + 1) * blocks_.queries, group.queries.end);
      const QueryBits own = QueryGroup{0, 0, {q, end}}.all() << (q - group.queries.begin);
      const auto all = [&](Range keys) {
        for (Index k = keys.begin; k < keys.end; ++k) bits_[k] |= own;
      };
      for_blocks(blocks_.full, plane * blocks_.rows + row, all);
      for_blocks(blocks_.partial, plane * blocks_.rows + row,
                 [&](Range keys) { has_function_ ? evaluate(keys, own, fault) : all(keys); });
      q = end;
    }
    std::sort(touched_, touched_ + touched_count_);
    for (Index i = 0; i < touched_count_; ++i) {
      const Range keys = keys_of(touched_[i]);
      for (Index k = keys.begin, end; k < keys.end; k = end) {
        for (end = k + 1; end < keys.end && bits_[end] == bits_[k];) ++end;
        if (bits_[k]) append(k, end - k, bits_[k]);
      }
      std::fill_n(bits_ + keys.begin, keys.size(), 0);
      is_touched_[touched_[i]] = false;
    }
    return {segments_, count_};
  }

 private:
  Range keys_of(Index block) const {
    return {block * blocks_.keys, smaller((block + 1) * blocks_.keys, keys_)};
  }

  template <class F>
  void for_blocks(const flex::BlockList& list, Index row, F&& f) {
    for (Index i = 0; list.counts && i < list.counts[row]; ++i) {
      const Index block = list.blocks[row * list.width + i];
      if (!std::exchange(is_touched_[block], true)) touched_[touched_count_++] = block;
      f(keys_of(block));
    }
  }

  // Of a run of keys that the function cannot tell apart, only the first is evaluated.
  void evaluate(Range keys, QueryBits own, std::atomic<Index>& fault) {
    Index firsts[kTileKeys + 1];
    QueryBits asked[kTileKeys];
    std::fill_n(asked, kTileKeys, own);
    for (Index k = keys.begin; k < keys.end;) {
      Index count = 0;
      for (; count < kTileKeys && k < keys.end; ++count) {
        firsts[count] = k;
        k = mask_.end_of_alike({k, keys.end});
      }
      firsts[count] = k;
      const T* results = mask_.forward({firsts, count});
      note_fault(fault, mask_.fault(asked, count));
      for (Index i = 0; i < count; ++i) {
        const QueryBits seen = mask_.truths(results + i * lanes_) & own;
        for (Index key = firsts[i]; seen && key < firsts[i + 1]; ++key) bits_[key] |= seen;
      }
    }
  }

  void append(Index first, Index count, QueryBits bits) {
    constexpr Index kLongest = Index{1} << 30;
    if (count_) {
      Segment& last = segments_[count_ - 1];
      if (last.first + last.count == first && last.bits == bits && last.count + count < kLongest) {
        last.count += count;
        return;
      }
    }
    for (Index at = 0; at < count; at += kLongest) {
      segments_[count_++] = {first + at, std::uint32_t(smaller(kLongest, count - at)), bits};
    }
  }

  const Index keys_, lanes_;
  const flex::Blocks& blocks_;
  const bool has_function_;
  TileInterpreter<T> mask_;
  Segment* segments_;
  QueryBits* bits_ = nullptr;  // for each key; zero between calls
  Index* touched_ = nullptr;   // blocks
  bool* is_touched_ = nullptr;
  Index count_ = 0, touched_count_ = 0;
};

// The segments of every group, found once for all the heads or sequences that have the same mask.
// A group that has too many for its room is left to each head, which keeps the memory linear.
template <class T>
class MaskLayout {
 public:
  MaskLayout(Scratch& scratch, const Attention& p, const flex::Functions& functions, Index workers)
      : groups_(groups_of(p)),
        sequences_(functions.blocks.sequences),
        heads_(functions.blocks.heads),
        finders_(scratch.take<SegmentFinder<T>>(workers)) {
    for (Index i = 0; i < workers; ++i) new (finders_ + i) SegmentFinder<T>(scratch, p, functions);
    for (const flex::Instruction& own : functions.code->mask.instructions) {
      if (own.op != flex::Op::source && own.op != flex::Op::gather) continue;
      const flex::Source& source = functions.sources[own.data];
      if (!source.data) continue;
      sequences_ = larger(sequences_, source.sequences), heads_ = larger(heads_, source.heads);
    }
    if (!functions.blocks.partial.counts || sequences_ * heads_ == p.batch * p.heads) return;
    const Index tasks = sequences_ * heads_ * groups_;
    Segment* room = scratch.take<Segment>(tasks * kRoom);
    shared_ = scratch.make<Segments>(tasks);
    take_tasks(tasks, workers, [&](Index worker, Index task) {
      const Index plane = task / groups_, head = plane / heads_ * p.heads + plane % heads_;
      const Segments found = finders_[worker].find(group_at(p, head, task % groups_), fault);
      if (found.count > kRoom) return;
      std::copy_n(found.data, found.count, room + task * kRoom);
      shared_[task] = {room + task * kRoom, found.count};
    });
  }

  Segments of(const QueryGroup& group, Index worker) {
    const Index plane =
        (sequences_ > 1 ? group.sequence : 0) * heads_ + (heads_ > 1 ? group.head : 0);
    const Index task = plane * groups_ + group.queries.begin / kGroupQueries;
    return shared_ && shared_[task].data ? shared_[task] : finders_[worker].find(group, fault);
  }

  std::atomic<Index> fault{flex::kNoFault};

 private:
  // Each sloping edge of a mask takes 31. This is as much memory as a head's queries of width 64.
  static constexpr Index kRoom = 512;

  const Index groups_;
  Index sequences_, heads_;
  SegmentFinder<T>* finders_;
  Segments* shared_ = nullptr;
};

}  // namespace recurra::RECURRA_ISA
