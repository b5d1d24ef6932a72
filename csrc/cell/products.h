// The products that need no time loop, for all tokens at once (see `TokenProduct`).
//
// Each divides its work in two ways: by tokens, and by the weight's columns.
#pragma once

#include "cell/weights.h"
#include "core/threads.h"

namespace recurra::RECURRA_ISA {

template <class T>
Rows<T> token_rows(const View& view) {
  return {reinterpret_cast<T*>(view.data), view.strides[1]};
}

// y = x W' + addend.
template <class T>
void project(const TokenProduct& p) {
  const ProductPlan plan = plan_projection(p, thread_count());
  const Index threads = plan.token_parts * plan.column_parts;
  Scratch scratch;
  const PackedWeight<T> weight(scratch, p.shape, p.weight, threads);
  parallel(threads, [&](Range parts) {
    for (Index part = parts.begin; part < parts.end; ++part) weight.pack(part, threads);
  });
  parallel(threads, [&](Range parts) {
    for (Index part = parts.begin; part < parts.end; ++part) {
      const Range own = share(p.tokens, part % plan.token_parts, plan.token_parts, kTileRows);
      const auto rows = [&](const View& view) { return token_rows<T>(view).at(own.begin); };
      if (own.size() == 0) continue;
      weight.apply(part, part / plan.token_parts, plan.column_parts, own.size(), rows(p.x),
                   rows(p.y), rows(p.addend));
    }
  });
}

// W = y' x + addend, where y is the gradient of a product's result. Each range of tokens has a sum
// of its own, and these are added in a fixed order.
template <class T>
class WeightGradient {
 public:
  explicit WeightGradient(const TokenProduct& product)
      : p_(product), plan_(plan_weight_gradient(product, thread_count())) {}

  void run() {
    const Index threads = plan_.token_parts * plan_.column_parts, count = columns() * depth();
    T* const total = reinterpret_cast<T*>(p_.weight.view.data);
    T* const others = scratch_.take<T>((plan_.token_parts - 1) * count);
    Part* parts = scratch_.make<Part>(threads);
    for (Index i = 0; i < threads; ++i) {
      const Index range = i / plan_.column_parts;
      const Index tokens = smaller(kBlockTokens, p_.tokens);
      parts[i] = {share(p_.tokens, range, plan_.token_parts),
                  share(columns(), i % plan_.column_parts, plan_.column_parts),
                  {range ? others + (range - 1) * count : total, depth()},
                  range == 0 && p_.addend,
                  take_rows<T>(scratch_, tokens, kBlockRows),
                  Right<T>::packed(scratch_, tokens, depth())};
    }
    parallel(threads, [&](Range own) {
      for (Index i = own.begin; i < own.end; ++i) sum(parts[i]);
    });
    if (plan_.token_parts == 1) return;
    parallel(threads, [&](Range own) {
      const Index begin = share(count, own.begin, threads, kLanes<T>).begin;
      const Index end = share(count, own.end - 1, threads, kLanes<T>).end;
      for (Index i = 0; i < plan_.token_parts - 1; ++i) {
        T *to = total + begin, *from = others + i * count + begin;
        for_vectors<T>(end - begin, [=](Index at, Index lanes) RECURRA_INLINE_LAMBDA {
          store(to + at, load(to + at, lanes) + load(from + at, lanes), lanes);
        });
      }
    });
  }

 private:
  // A sum starts from zero in each block. A longer chain rounds worse than the Python loop does.
  static constexpr Index kBlockTokens = 192;

  struct Part {
    Range tokens, columns;
    Rows<T> sum;
    bool adds;
    Rows<T> y;  // a block's, at a stride that spreads a column over the cache's sets
    Right<T> x;
  };

  Index columns() const { return p_.shape.groups * p_.shape.columns; }
  Index depth() const { return p_.shape.depth; }

  void sum(const Part& part) const {
    const Index blocks = ceil_div(part.tokens.size(), kBlockTokens);
    for (Index block = 0; block < blocks; ++block) {
      const Range own = share(part.tokens.size(), block, blocks);
      const Range tokens{part.tokens.begin + own.begin, part.tokens.begin + own.end};
      for (Index at = part.columns.begin, end; at < part.columns.end; at = end) {
        const Index group = at / p_.shape.columns;
        end = smaller(part.columns.end, (group + 1) * p_.shape.columns);
        add_block(part, tokens, group, {at, end}, part.adds || block > 0);
      }
    }
  }

  void add_block(const Part& part, Range tokens, Index group, Range columns, bool adds) const {
    for (Index i = 0; i < tokens.size(); ++i) {
      part.x.set_row(i, p_.x.row(0, tokens.begin + i, group * depth()));
    }
    const Index strips = ceil_div(columns.size(), kBlockRows);
    for (Index strip = 0; strip < strips; ++strip) {
      const Range own = share(columns.size(), strip, strips, kTileRows);
      const Index first = columns.begin + own.begin;
      for (Index i = 0; i < tokens.size(); ++i) {
        load_row(part.y[i], p_.y.row(0, tokens.begin + i, first), own.size());
      }
      const Rows<T> sum = part.sum.at(first);
      gemm(own.size(), tokens.size(), part.y.transposed(), part.x, sum, adds ? sum : Rows<T>{});
    }
  }

  const TokenProduct& p_;
  const ProductPlan plan_;
  Scratch scratch_;
};

}  // namespace recurra::RECURRA_ISA
