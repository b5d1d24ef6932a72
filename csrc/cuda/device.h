// All that the kernels and their launchers use of CUDA. tests/emulator.h has the same on host
// threads.
#pragma once

#ifdef RECURRA_EMULATED
#include "tests/emulator.h"
#else

#include <cooperative_groups.h>
#include <cuda_runtime.h>

#include <stdexcept>
#include <string>

#include "cuda/grid.h"

#define RECURRA_INLINE __device__ __forceinline__
#define RECURRA_KERNEL(threads) __global__ void __launch_bounds__(threads, 1)
#define RECURRA_PARAMETER const __grid_constant__
#define RECURRA_UNROLL _Pragma("unroll")
#define RECURRA_UNROLL_BY_4 _Pragma("unroll 4")
#define RECURRA_NO_UNROLL _Pragma("unroll 1")
#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ >= 900
#define RECURRA_CLUSTERS
#endif

namespace recurra::gpu {

constexpr int kMemory = 2;

RECURRA_INLINE int thread_index() { return threadIdx.x; }
RECURRA_INLINE int block_x() { return blockIdx.x; }
RECURRA_INLINE int block_y() { return blockIdx.y; }
RECURRA_INLINE int block_z() { return blockIdx.z; }

RECURRA_INLINE char* shared_memory() {
  extern __shared__ __align__(16) char memory[];
  return memory;
}

// Every thread of the warp must call it.
RECURRA_INLINE float shuffle_xor(float x, int mask) { return __shfl_xor_sync(~0u, x, mask); }
RECURRA_INLINE void block_barrier() { __syncthreads(); }

#ifdef RECURRA_CLUSTERS
// A cluster is the grid's whole x axis. Arriving releases this thread's writes; waiting acquires.
RECURRA_INLINE void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
RECURRA_INLINE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }
RECURRA_INLINE float* in_block(float* own, int block) {
#ifdef __CUDA_ARCH__
  own = cooperative_groups::this_cluster().map_shared_rank(own, block);
#endif
  return own;
}
#endif

RECURRA_INLINE float reciprocal(float x) { return __fdividef(1, x); }
RECURRA_INLINE float from_bits(std::uint32_t bits) { return __uint_as_float(bits); }
RECURRA_INLINE std::uint32_t to_bits(float x) { return __float_as_uint(x); }

RECURRA_INLINE float from_half(std::uint16_t bits) {
  float x;
  asm("cvt.f32.f16 %0, %1;" : "=f"(x) : "h"(bits));
  return x;
}

RECURRA_INLINE std::uint16_t to_half(float x) {
  std::uint16_t bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
}

inline Limits limits_of(int device) {
  int major = 0, shared = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  return {kMostThreads, major >= 9 ? kMostBlocks : 0, shared};
}

class Launch {
 public:
  template <class Kernel>
  Launch(Kernel kernel, const Grid& grid, Queue queue) {
    check(cudaSetDevice(queue.device));
    config_.gridDim = dim3(grid.x, grid.y, grid.z);
    config_.blockDim = dim3(grid.threads);
    config_.dynamicSmemBytes = grid.shared_bytes;
    config_.stream = reinterpret_cast<cudaStream_t>(queue.stream);
    if (!grid.clustered) return;
    // Always the same value, so that no thread lowers it under another's launch.
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                               limits_of(queue.device).shared_bytes));
    cluster_.id = cudaLaunchAttributeClusterDimension;
    cluster_.val.clusterDim = {static_cast<unsigned>(grid.x), 1, 1};
    config_.attrs = &cluster_;
    config_.numAttrs = 1;
  }

  Launch(const Launch&) = delete;

  const cudaLaunchConfig_t* config() const { return &config_; }

 private:
  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute cluster_{};
};

template <class Argument>
void run_grid(void (*kernel)(Argument), const Grid& grid, Queue queue, const Argument& argument) {
  check(cudaLaunchKernelEx(Launch(kernel, grid, queue).config(), kernel, argument));
}

template <class Argument>
bool can_run(void (*kernel)(Argument), const Grid& grid, int device) {
  check(cudaSetDevice(device));
  cudaFuncAttributes attributes;
  check(cudaFuncGetAttributes(&attributes, kernel));  // fails if there is no code for this card
  int clusters = 1;
  if (grid.clustered) {
    check(cudaOccupancyMaxActiveClusters(&clusters, kernel,
                                         Launch(kernel, grid, {device, 0}).config()));
  }
  return clusters > 0;
}

}  // namespace recurra::gpu

#endif
