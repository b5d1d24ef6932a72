#include <chrono>
#include <cstdio>
#include <thread>
#include <vector>

#include "core/threads.h"
#include "tests/harness.h"

namespace recurra::tests {
namespace {

int passed = 0, failed = 0;
Schedule schedule = Schedule::kOneCall;
Index pool_size = 1;

std::int32_t parallel_for(std::int64_t begin, std::int64_t end, std::int64_t, ThreadPool::Body body,
                          void* context) {
  if (schedule == Schedule::kOneCall) {
    body(begin, end, context);
  } else if (schedule == Schedule::kBackwards) {
    for (Index i = end; i-- > begin;) body(i, i + 1, context);
  } else {
    std::vector<std::thread> threads;
    for (Index i = begin; i < end; ++i) {
      const std::chrono::microseconds delay(schedule == Schedule::kStaggered ? i % 3 * 400 : 0);
      threads.emplace_back([=] {
        std::this_thread::sleep_for(delay);
        body(i, i + 1, context);
      });
    }
    for (std::thread& thread : threads) thread.join();
  }
  return 0;
}

std::int32_t num_threads(std::uint32_t* count) {
  *count = pool_size;
  return 0;
}

}  // namespace

void expect(bool condition, const std::string& what) {
  ++(condition ? passed : failed);
  if (!condition) std::printf("FAILED: %s\n", what.c_str());
}

void use_pool(Schedule new_schedule, Index threads) {
  schedule = new_schedule;
  pool_size = threads;
  set_thread_pool({parallel_for, num_threads});
}

}  // namespace recurra::tests

int main() {
  using namespace recurra::tests;
  test_teams();
  test_scratch();
  test_recurrence();
  test_attention();
  test_flex();
  test_mix();
  test_decoder();
  test_cell();
  test_cell_products();
  test_packed();
  std::printf("%d passed, %d failed\n", passed, failed);
  return failed != 0;
}
