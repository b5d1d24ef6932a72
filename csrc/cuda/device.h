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
RECURRA_INLINE std::uint32_t shuffle(std::uint32_t x, int lane) {
  return __shfl_sync(~0u, x, lane);
}
RECURRA_INLINE void block_barrier() { __syncthreads(); }

// The warp's sums += a b, with the fragments of mma.m16n8k16, or of m16n8k8 in TF32.
RECURRA_INLINE void add_product(Dtype dtype, const Words& a, std::uint32_t b0, std::uint32_t b1,
                                Four<float>& sums) {
#define RECURRA_MMA(shape, type)                                                        \
  asm volatile("mma.sync.aligned." shape ".row.col.f32." type "." type                  \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"   \
               : "+f"(sums.at[0]), "+f"(sums.at[1]), "+f"(sums.at[2]), "+f"(sums.at[3]) \
               : "r"(a.at[0]), "r"(a.at[1]), "r"(a.at[2]), "r"(a.at[3]), "r"(b0), "r"(b1))
  if (dtype == Dtype::kFloat32) RECURRA_MMA("m16n8k8", "tf32");
  if (dtype == Dtype::kFloat16) RECURRA_MMA("m16n8k16", "f16");
  if (dtype == Dtype::kBfloat16) RECURRA_MMA("m16n8k16", "bf16");
#undef RECURRA_MMA
}

// The compiler would work the value out again wherever it is used.
RECURRA_INLINE void keep_in_registers(std::uintptr_t& x) { asm("" : "+l"(x)); }

template <class T>
RECURRA_INLINE T* in_global_memory(std::uintptr_t address) {
  return static_cast<T*>(__cvta_global_to_generic(address));
}

// Global memory that other blocks use meanwhile. Each word is atomic, and orders nothing else.
RECURRA_INLINE void publish(std::uint32_t* to, std::uint32_t x) {
  asm volatile("st.relaxed.gpu.global.b32 [%0], %1;" ::"l"(to), "r"(x) : "memory");
}

RECURRA_INLINE void publish(std::uint32_t* to, const Words& x) {
  asm volatile("st.relaxed.gpu.global.v4.b32 [%0], {%1, %2, %3, %4};" ::"l"(to), "r"(x.at[0]),
               "r"(x.at[1]), "r"(x.at[2]), "r"(x.at[3])
               : "memory");
}

RECURRA_INLINE Words peek(const std::uint32_t* from) {
  Words x;
  asm volatile("ld.relaxed.gpu.global.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(x.at[0]), "=r"(x.at[1]), "=r"(x.at[2]), "=r"(x.at[3])
               : "l"(from)
               : "memory");
  return x;
}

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

// An mbarrier. A phase ends once one thread has said how many bytes to expect, and they are there.
using Mailbox = std::uint64_t;

RECURRA_INLINE unsigned shared_address(const void* own) { return __cvta_generic_to_shared(own); }

// A cluster barrier must follow.
RECURRA_INLINE void open_mailbox(Mailbox* own) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(own)) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}

RECURRA_INLINE void expect_bytes(Mailbox* own, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(own)),
               "r"(bytes)
               : "memory");
}

// It acquires at the block's scope. The cluster's would only add an invalidation of the level-1
// cache, which holds no shared memory.
RECURRA_INLINE void await_phase(Mailbox* own, int parity) {
  asm volatile(
      "{.reg .pred done; again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
      "@!done bra again;}" ::"r"(shared_address(own)),
      "r"(parity)
      : "memory");
}

// To the same place in another block, whose mailbox counts it.
RECURRA_INLINE void send(const Words& x, void* own, Mailbox* mailbox, int block) {
  asm volatile(
      "{.reg .b32 to, box; mapa.shared::cluster.u32 to, %0, %2;"
      "mapa.shared::cluster.u32 box, %1, %2;"
      "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
      " [to], {%3, %4, %5, %6}, [box];}" ::"r"(shared_address(own)),
      "r"(shared_address(mailbox)), "r"(block), "r"(x.at[0]), "r"(x.at[1]), "r"(x.at[2]),
      "r"(x.at[3])
      : "memory");
}
#endif

// One instruction each, good to two ulps. Subnormal results become zero.
RECURRA_INLINE float reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

RECURRA_INLINE float power_of_two(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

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

RECURRA_INLINE std::uint16_t to_bfloat(float x) {
  std::uint16_t bits;
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(bits) : "f"(x));
  return bits;
}

RECURRA_INLINE std::uint32_t to_tf32(float x) {
  std::uint32_t bits;
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(bits) : "f"(x));
  return bits;
}

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();
  throw std::runtime_error(std::string("CUDA error: ") + cudaGetErrorString(error));
}

inline Limits limits_of(int device) {
  int major = 0, shared = 0, processors = 0;
  check(cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device));
  check(cudaDeviceGetAttribute(&shared, cudaDevAttrMaxSharedMemoryPerBlockOptin, device));
  check(cudaDeviceGetAttribute(&processors, cudaDevAttrMultiProcessorCount, device));
  return {kMostThreads, major >= 9 ? kMostBlocks : 0, shared, processors};
}

inline void fill_with_zeros(void* memory, Index bytes, Queue queue) {
  check(cudaSetDevice(queue.device));
  check(cudaMemsetAsync(memory, 0, bytes, reinterpret_cast<cudaStream_t>(queue.stream)));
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
    if (grid.together == Together::kNone) return;
    config_.attrs = &together_;
    config_.numAttrs = 1;
    if (grid.together == Together::kGrid) {
      together_.id = cudaLaunchAttributeCooperative;
      together_.val.cooperative = 1;
      return;
    }
    together_.id = cudaLaunchAttributeClusterDimension;
    together_.val.clusterDim = {static_cast<unsigned>(grid.x), 1, 1};
    // Always the same values, so that no thread lowers one under another's launch.
    if (grid.shared_bytes > kPlainSharedBytes) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                 limits_of(queue.device).shared_bytes));
    }
    if (grid.x > kMostBlocks) {
      check(cudaFuncSetAttribute(kernel, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
    }
  }

  Launch(const Launch&) = delete;

  const cudaLaunchConfig_t* config() const { return &config_; }

 private:
  cudaLaunchConfig_t config_{};
  cudaLaunchAttribute together_{};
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
  if (grid.together == Together::kCluster) {
    const cudaError_t error = cudaOccupancyMaxActiveClusters(
        &clusters, kernel, Launch(kernel, grid, {device, 0}).config());
    if (error == cudaErrorInvalidClusterSize) {
      cudaGetLastError();
      return false;
    }
    check(error);
  }
  return clusters > 0;
}

}  // namespace recurra::gpu

#endif
