// What the CUDA kernels are asked to do, and their launchers. The letters are those of
// recurrence/problem.h.
#pragma once

#include <cstdint>

#include "recurrence/problem.h"

namespace recurra::gpu {

constexpr int kMostSteps = 1 << 28;

// Null stands for absent. All is contiguous but the rows of `input`, and has the layer's dtype
// unless it is typed. In a backward pass, the states, gates and output are their gradients.
struct Job {
  CellKind cell = CellKind::kLstm;
  Dtype dtype = Dtype::kFloat32;
  Options options;
  int steps = 1, batch = 0, directions = 1, input_size = 0, hidden = 0;
  Index tokens = 0;
  struct {
    const void *ih = nullptr, *hh = nullptr, *bias_ih = nullptr, *bias_hh = nullptr;
  } weights[2];
  const void* input = nullptr;  // (B, I), for the cell kernel
  Index input_stride = 0;
  const Index* lengths = nullptr;               // (B); the kernels clamp them
  const Index* offsets = nullptr;               // (T): each step's first token, if packed
  const bool* reset = nullptr;                  // (T, B)
  const void *h_in = nullptr, *c_in = nullptr;  // (D, B, H)
  void *h_out = nullptr, *c_out = nullptr;
  void *x_gates = nullptr, *h_gates = nullptr;  // (D, N, gates * H)
  void* output = nullptr;                       // (N, D * H)
  void* entered = nullptr;                      // (D, N, H): the h that entered each step
  float* reserve = nullptr;                     // (D, N, (saved + 1) * H)
  std::uint32_t* exchange = nullptr;            // a workspace of `exchange_words`
};

// The device is the calling thread's current one in torch.
struct Queue {
  int device;
  std::uintptr_t stream;
};

// In the order of STRATEGIES in recurra/_core/cuda_extension.py.
enum class Strategy { kCell, kMmaCluster, kMmaGrid, kCluster };

struct Kernel {
  Strategy strategy;
  bool backward;
};

// These throw std::runtime_error for any CUDA error.
void launch(Kernel kernel, const Job& job, Queue queue);
// Whether the device can run this kernel for the job's cell, dtype and width.
bool fits(Kernel kernel, const Job& job, int device);
Index exchange_words(Kernel kernel, const Job& job, int device);

// DLPack's number for the memory that the kernels read.
extern const int kDeviceType;

}  // namespace recurra::gpu
