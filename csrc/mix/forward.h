// The mix's forward pass: each piece of the results is summed from a few layers at a time.
#pragma once

#include "mix/tasks.h"

namespace recurra::RECURRA_ISA {

template <class T>
class MixForwardWorker {
 public:
  MixForwardWorker(Scratch& scratch, const MixForward& p)
      : reader(scratch, p),
        p_(p),
        sums_(scratch, p, p.outputs),
        scaled_(take_rows<T>(scratch, kStreams, p.outputs)) {}

  void run(Index token, Range columns) const {
    for (Index i = 0; p_.norm == Norm::kToken && i < p_.sources; ++i) {
      Moments all;
      for_pieces(p_, token, columns,
                 [&](const Piece& piece) { all.merge(reader.moments(i, piece)); });
      all.store(reader.statistics(i, token), p_.epsilon);
    }
    for_pieces(p_, token, columns, [&](const Piece& piece) { mix(piece); });
  }

  Reader<T> reader;

 private:
  void mix(const Piece& piece) const {
    const Index M = p_.outputs;
    for (Index j = 0; j < M; ++j) sums_.aim(j, piece.of(p_.results[j]), false);
    reader.for_groups(piece, [&](Index first, Terms<T>& terms) {
      for (Index n = 0; n < terms.count; ++n) {
        const T* weights = static_cast<const T*>(p_.weights) + (first + n) * M;
        const T scale = reader.scale(first + n, piece);
        for (Index j = 0; j < M; ++j) scaled_[n][j] = weights[j] * scale;
        terms.weights[n] = scaled_[n];
      }
      combine(terms, piece.size(), M, first ? sums_.rows : nullptr,
              first + terms.count == p_.sources ? sums_.ends : sums_.rows);
    });
    for (Index j = 0; j < M; ++j) sums_.finish(j, piece.of(p_.results[j]), piece.size());
  }

  const MixForward& p_;
  Sums<T> sums_;
  Rows<T> scaled_;
};

template <class T>
void mix_forward(const MixForward& p) {
  const MixTasks tasks(p);
  Scratch scratch;
  auto* workers = scratch.make_each<MixForwardWorker<T>>(tasks.workers, p);
  if (p.norm == Norm::kBatch) {
    const Index stride = round_up(p.sources, 8);  // no cache line is shared
    Moments* moments = scratch.make<Moments>(tasks.count * stride);
    tasks.run([&](Index worker, Index task, Index token, Range columns) {
      for_pieces(p, token, columns, [&](const Piece& piece) {
        for (Index i = 0; !piece.masked && i < p.sources; ++i) {
          moments[task * stride + i].merge(workers[worker].reader.moments(i, piece));
        }
      });
    });
    for (Index i = 0; i < p.sources; ++i) {
      for (Index task = 1; task < tasks.count; ++task) moments[i].merge(moments[task * stride + i]);
      moments[i].store(workers[0].reader.statistics(i, 0), p.epsilon);
    }
  }
  tasks.run([&](Index worker, Index, Index token, Range columns) {
    workers[worker].run(token, columns);
  });
}

}  // namespace recurra::RECURRA_ISA
