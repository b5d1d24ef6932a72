// The mix's backward pass.
//
// With n = normalised(layer), the gradient of n is dn = sum_j weights[j] * incoming_j, and that of
// the layer is (dn - mean(dn) - n * mean(dn * n)) / deviation.
//
// "Products" are the sums that this needs: of each layer's n with each incoming gradient, which is
// also the gradient of the weights, and then of each incoming gradient alone.
#pragma once

#include "mix/tasks.h"

namespace recurra::RECURRA_ISA {

template <class T>
class MixBackwardWorker {
 public:
  MixBackwardWorker(Scratch& scratch, const MixBackward& p)
      : p_(p),
        reader_(scratch, p),
        incoming_(scratch, p, p.outputs),
        sums_(scratch, p, kMostSums),
        wanted_(scratch.take<Index>(p.sources)),
        transposed_(scratch.take<T>(p.sources * p.outputs)),
        means_(scratch.take<T>(2 * p.sources)),
        own_products_(scratch.take<double>(products_size(p))) {
    for (Index i = 0; i < p.sources; ++i) {
      if (!p.grad_layers[i]) continue;
      for (Index j = 0; j < p.outputs; ++j) transposed_[j * p.sources + count_] = weight(i, j);
      wanted_[count_++] = i;
    }
  }

  static Index products_size(const Mix& p) { return round_up((p.sources + 1) * p.outputs, 16); }
  bool has_layers() const { return count_ > 0; }

  // Everything but the layers' gradients under a norm over the batch.
  void run(Index token, Range columns, double* products) {
    if (p_.norm != Norm::kToken) {
      return for_pieces(p_, token, columns, [&](const Piece& piece) {
        load_incoming(piece);
        if (p_.grad_weights || p_.norm == Norm::kBatch) take_products(piece, products);
        if (p_.norm == Norm::kNone) write_layers(piece);
      });
    }
    std::fill_n(own_products_, products_size(p_), 0.0);
    for_pieces(p_, token, columns, [&](const Piece& piece) {
      load_incoming(piece);
      take_products(piece, own_products_);
    });
    for (Index i = 0; i < products_size(p_); ++i) products[i] += own_products_[i];
    set_means(own_products_, p_.width);
    if (has_layers()) run_layers(token, columns);
  }

  void set_means(const double* products, double count) {
    for (Index i = 0; i < p_.sources; ++i) {
      double plain = 0, weighted = 0;
      for (Index j = 0; j < p_.outputs; ++j) {
        plain += weight(i, j) * products[p_.sources * p_.outputs + j];
        weighted += weight(i, j) * products[i * p_.outputs + j];
      }
      means_[2 * i] = plain / count;
      means_[2 * i + 1] = weighted / count;
    }
  }

  void run_layers(Index token, Range columns) const {
    for_pieces(p_, token, columns, [&](const Piece& piece) {
      load_incoming(piece);
      write_layers(piece);
    });
  }

 private:
  T weight(Index i, Index j) const { return static_cast<const T*>(p_.weights)[i * p_.outputs + j]; }

  // Afterwards `incoming_.ends` has each gradient, in place if it can be.
  void load_incoming(const Piece& piece) const {
    for (Index j = 0; j < p_.outputs; ++j) {
      const Row from = piece.of(p_.incoming[j]);
      incoming_.aim(j, from, from.stride != 1);
      if (incoming_.ends[j] == incoming_.rows[j]) load_row(incoming_.rows[j], from, piece.size());
    }
  }

  Stream<T> gradient(Index j) const { return {incoming_.ends[j], p_.dtype}; }

  void take_products(const Piece& piece, double* products) const {
    const Index M = p_.outputs;
    reader_.for_groups(piece, [&](Index first, const Terms<T>& terms) {
      T found[kStreams];
      if (M == 1) products_with_one(terms, incoming_.ends[0], piece.size(), found);
      for (Index n = 0, i = first; n < terms.count; ++n, ++i) {
        const double scale = reader_.scale(i, piece);
        if (M == 1) {
          products[i] += scale * found[n];
        } else {
          add_products(terms.runs[n], incoming_.ends, M, piece.size(), scale, products + i * M);
        }
      }
    });
    for (Index j = 0; p_.norm != Norm::kNone && j < M; ++j) {
      products[p_.sources * M + j] += sum_up(gradient(j), piece.size()).first;
    }
  }

  void write_layers(const Piece& piece) const {
    const bool more = p_.norm != Norm::kNone || piece.masked;
    for (Index first = 0; first < count_; first += kMostSums) {
      const Index* layers = wanted_ + first;
      const Index count = smaller(kMostSums, count_ - first);
      for (Index n = 0; n < count; ++n) sums_.aim(n, piece.of(p_.grad_layers[layers[n]]), more);
      for (Index j = 0; j < p_.outputs; j += kStreams) {
        Terms<T> terms;
        for (Index n = 0; n < kStreams && j + n < p_.outputs; terms.count = ++n) {
          terms.runs[n] = gradient(j + n);
          terms.weights[n] = transposed_ + (j + n) * p_.sources + first;
        }
        combine(terms, piece.size(), count, j ? sums_.rows : nullptr,
                j + kStreams >= p_.outputs ? sums_.ends : sums_.rows);
      }
      for (Index n = 0; n < count; ++n) {
        if (more) through_reader(layers[n], piece, sums_.rows[n]);
        sums_.finish(n, piece.of(p_.grad_layers[layers[n]]), piece.size());
      }
    }
  }

  // From the gradient of what the reader gave to that of the layer.
  void through_reader(Index layer, const Piece& piece, T* grad) const {
    if (p_.norm != Norm::kNone) {
      const T scale = reader_.scale(layer, piece);
      const bool counted = p_.norm == Norm::kToken || !piece.masked;
      const T plain = counted ? means_[2 * layer] : 0,
              weighted = counted ? means_[2 * layer + 1] : 0;
      const Stream<T> run = reader_.read(layer, piece, 0);
      read_row<T>(as_row(run), piece.size(), [=](Index at, Vec<T> x, Index) {
        const Vec<T> n = (x - run.shift) * scale;
        store(grad + at, (load(grad + at) - plain - n * weighted) * scale);
      });
    }
    if (!piece.masked) return;
    read_row<T>(piece.of(p_.layers[layer]), piece.size(), [=](Index at, Vec<T> x, Index) {
      store(grad + at, where_finite(x, load(grad + at)));
    });
  }

  const MixBackward& p_;
  Reader<T> reader_;
  Sums<T> incoming_, sums_;
  Index *wanted_, count_ = 0;  // the layers that want a gradient
  T *transposed_, *means_;     // their weights, output by output; each layer's two means
  double* own_products_;
};

template <class T>
void mix_backward(const MixBackward& p) {
  using Worker = MixBackwardWorker<T>;
  const MixTasks tasks(p);
  Scratch scratch;
  Worker* workers = scratch.make_each<Worker>(tasks.workers, p);
  const Index size = Worker::products_size(p);
  double* products = scratch.make<double>(tasks.count * size);
  tasks.run([&](Index worker, Index task, Index token, Range columns) {
    workers[worker].run(token, columns, products + task * size);
  });
  for (Index i = size; i < tasks.count * size; ++i) products[i % size] += products[i];
  if (p.grad_weights) std::copy_n(products, p.sources * p.outputs, static_cast<T*>(p.grad_weights));
  if (p.norm != Norm::kBatch || !workers[0].has_layers()) return;

  Index counted = 0;
  for (Index token = 0; token < p.tokens(); ++token) {
    for_pieces(p, token, {0, 1}, [&](const Piece& piece) { counted += !piece.masked; });
  }
  for (Index i = 0; i < tasks.workers; ++i)
    workers[i].set_means(products, larger(counted, 1) * p.width);
  tasks.run([&](Index worker, Index, Index token, Range columns) {
    workers[worker].run_layers(token, columns);
  });
}

}  // namespace recurra::RECURRA_ISA
