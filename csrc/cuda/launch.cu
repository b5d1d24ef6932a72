// From a job to its kernel and grid. The emulator compiles this as C++.
#include <stdexcept>

#include "cuda/cell.h"
#include "cuda/cluster.h"

namespace recurra::gpu {
namespace {

struct Choice {
  void (*kernel)(Arguments);
  Grid grid;  // without threads if the kernel does not fit
  Division division;
};

template <class Cell, class S>
Choice choose_for(Kernel kernel, const Job& job, int device) {
  if (kernel == Kernel::kCellForward) {
    const int groups = ceil_div(job.batch, kCellRows);
    const Index shared = kCellRows * kCellSums<Cell> * kCellWarps * sizeof(float);
    return {cell_forward<Cell, S>, {job.hidden, groups, job.directions, kCellThreads, shared}, {}};
  }
  if (kernel == Kernel::kCellBackward) {
    const int blocks = ceil_div(job.hidden, kCellThreads);
    return {cell_backward<Cell, S>, {blocks, job.batch, job.directions, kCellThreads, 0}, {}};
  }
  const bool backward = kernel == Kernel::kClusterBackward;
  const Division d = divide(job, backward, limits_of(device));
  const Grid grid{d.blocks, job.batch, job.directions, d.threads, d.shared_bytes, true};
  if (backward) return {cluster_backward<Cell, S>, grid, d};
  return {cluster_forward<Cell, S>, grid, d};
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
  if (choice.grid.threads == 0) throw std::runtime_error("the layer does not fit in a cluster");
  run_grid(choice.kernel, choice.grid, queue,
           Arguments{job, Variant<float>(job.options), choice.division});
}

bool fits(Kernel kernel, const Job& job, int device) {
  const Choice choice = choose(kernel, job, device);
  return choice.grid.threads > 0 && can_run(choice.kernel, choice.grid, device);
}

}  // namespace recurra::gpu
