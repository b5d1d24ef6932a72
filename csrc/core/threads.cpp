#include "core/threads.h"

#include <stdexcept>
#include <thread>

#ifdef __x86_64__
#include <xmmintrin.h>
#endif

namespace recurra {
namespace {

// A few microseconds: longer than the skew between members that are all running.
constexpr int kSpinsBeforeClaim = 128;
// About a hundred microseconds; after that the other member has probably lost its core.
constexpr int kSpinsBeforeYield = 4096;

ThreadPool pool;

void relax() {
#if defined(__x86_64__)
  _mm_pause();
#elif defined(__aarch64__)
  asm volatile("isb");
#endif
}

// Gradients that decay over a long sequence pass through the subnormal range, where many x86
// cores take a microcode assist for each operation.
struct FlushSubnormals {
#ifdef __x86_64__
  unsigned saved = _mm_getcsr();
  FlushSubnormals() { _mm_setcsr(saved | _MM_FLUSH_ZERO_ON); }
  ~FlushSubnormals() { _mm_setcsr(saved); }
#endif
};

struct Job {
  ThreadPool::Body body;
  void* context;
};

void run_job(std::int64_t begin, std::int64_t end, void* job) {
  [[maybe_unused]] const FlushSubnormals flush;
  static_cast<Job*>(job)->body(begin, end, static_cast<Job*>(job)->context);
}

}  // namespace

void set_thread_pool(ThreadPool replacement) { pool = replacement; }

Index thread_count() {
  std::uint32_t count = 1;
  if (!pool.num_threads || pool.num_threads(&count) != 0) return 1;
  return larger(count, 1);
}

void run_on_pool(Index count, ThreadPool::Body body, void* context) {
  Job job{body, context};
  if (count == 1 || !pool.parallel_for) return run_job(0, count, &job);
  if (pool.parallel_for(0, count, 1, run_job, &job) != 0) {
    throw std::runtime_error("recurra: torch's thread pool failed");
  }
}

bool Member::wait_or_claim(Index slice) {
  for (Index spins = 0; !finished(slice); ++spins) {
    if (spins == kSpinsBeforeClaim && claim(slice)) return true;
    if (spins < kSpinsBeforeYield) {
      relax();
    } else {
      std::this_thread::yield();
    }
  }
  return false;
}

}  // namespace recurra
