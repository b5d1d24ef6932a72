// From a job to its kernel and grid. The emulator compiles this as C++.
#include <stdexcept>

#include "cuda/cell.h"
#include "cuda/cluster.h"
#include "cuda/mma.h"

namespace recurra::gpu {
namespace {

struct Choice {
  void (*kernel)(Arguments);
  Grid grid;  // without blocks if the kernel does not fit
  Division division{};
  mma::Tiling tiling{};
};

template <class Cell, class S, bool Backward>
Choice choose_for(Strategy strategy, const Job& job, int device) {
  if (strategy == Strategy::kCell && Backward) {
    const int blocks = ceil_div(job.hidden, kCellThreads);
    return {cell_backward<Cell, S>, {blocks, job.batch, job.directions, kCellThreads, 0}};
  }
  if (strategy == Strategy::kCell) {
    const int groups = ceil_div(job.batch, kCellRows);
    const Index shared = kCellRows * kCellSums<Cell> * kCellWarps * sizeof(float);
    return {cell_forward<Cell, S>, {job.hidden, groups, job.directions, kCellThreads, shared}};
  }
  if (strategy == Strategy::kCluster) {
    const Division d = divide(job, Backward, limits_of(device));
    return {Backward ? cluster_backward<Cell, S> : cluster_forward<Cell, S>,
            {d.blocks, job.batch, job.directions, d.threads, d.shared_bytes, Together::kCluster},
            d};
  }
  const bool clustered = strategy == Strategy::kMmaCluster;
  const mma::Tiling t = mma::tile(job, Backward, clustered, limits_of(device));
  const Together together = clustered ? Together::kCluster : Together::kGrid;
  return {clustered ? mma::in_cluster<Cell, S, Backward> : mma::in_grid<Cell, S, Backward>,
          {t.blocks, t.groups, job.directions, mma::kThreads, t.shared_bytes, together},
          {},
          t};
}

template <class Cell, class S>
Choice choose_for(Kernel kernel, const Job& job, int device) {
  return kernel.backward ? choose_for<Cell, S, true>(kernel.strategy, job, device)
                         : choose_for<Cell, S, false>(kernel.strategy, job, device);
}

template <class Cell>
Choice choose_for(Kernel kernel, const Job& job, int device) {
  if (job.dtype == Dtype::kFloat32) return choose_for<Cell, Single>(kernel, job, device);
  if (job.dtype == Dtype::kFloat16) return choose_for<Cell, Half>(kernel, job, device);
  return choose_for<Cell, Bfloat>(kernel, job, device);
}

Choice choose(Kernel kernel, const Job& job, int device) {
  return job.cell == CellKind::kLstm ? choose_for<Lstm>(kernel, job, device)
                                     : choose_for<Gru>(kernel, job, device);
}

}  // namespace

const int kDeviceType = kMemory;

void launch(Kernel kernel, const Job& job, Queue queue) {
  const Choice choice = choose(kernel, job, queue.device);
  if (choice.grid.x == 0) throw std::runtime_error("the layer does not fit this kernel");
  if (const Index words = choice.tiling.exchange_words) {
    fill_with_zeros(job.exchange, words * sizeof *job.exchange, queue);
  }
  run_grid(choice.kernel, choice.grid, queue,
           Arguments{job, Variant<float>(job.options), choice.division, choice.tiling});
}

bool fits(Kernel kernel, const Job& job, int device) {
  const Choice choice = choose(kernel, job, device);
  return choice.grid.x > 0 && can_run(choice.kernel, choice.grid, device);
}

Index exchange_words(Kernel kernel, const Job& job, int device) {
  return choose(kernel, job, device).tiling.exchange_words;
}

}  // namespace recurra::gpu
