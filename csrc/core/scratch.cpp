#include "core/scratch.h"

#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <stdexcept>

namespace recurra {
namespace {

constexpr std::size_t kLine = 64;
// The most that a thread keeps between calls: room for the packed weights of a 1024-wide LSTM.
constexpr std::size_t kKept = std::size_t{40} << 20;
// The start of the region has small pages, so that single steps never commit a huge one.
constexpr std::size_t kSmallPart = std::size_t{512} << 10;

#ifdef RECURRA_CHECK_MEMORY
constexpr bool kSeparateBuffers = true;  // a sanitizer sees each buffer's ends; contents are NaN
#else
constexpr bool kSeparateBuffers = false;
#endif

[[noreturn]] void out_of_memory() {
  throw std::runtime_error("recurra: can't allocate memory for the CPU kernel's working buffers");
}

std::uintptr_t next_huge_page(std::uintptr_t address) {
  return (address + kHugePage - 1) / kHugePage * kHugePage;
}

struct Region {
  void* mapping = nullptr;
  char* begin = nullptr;
  std::size_t used = 0;

  ~Region() {
    if (mapping) munmap(mapping, kKept + kHugePage);
  }

  void map() {
    void* memory = mmap(nullptr, kKept + kHugePage, PROT_READ | PROT_WRITE,
                        MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (memory == MAP_FAILED) out_of_memory();
    mapping = memory;
    const auto huge = next_huge_page(reinterpret_cast<std::uintptr_t>(memory) + kSmallPart);
    begin = reinterpret_cast<char*>(huge - kSmallPart);
    expect_first_write(begin + kSmallPart, kKept - kSmallPart);
  }
};

thread_local Region region;

}  // namespace

Scratch::Scratch() : mark_(region.used) {}

Scratch::~Scratch() {
  region.used = mark_;
  for (void* buffer : overflow_) std::free(buffer);
}

void* Scratch::bytes(Index count, Index size) {
  Index exact = 0;
  if (count < 0 || __builtin_mul_overflow(count, size, &exact) || exact >> 56) out_of_memory();
  const std::size_t rounded = round_up(exact, kLine);
  Region& kept = region;
  if (!kSeparateBuffers && kept.used + rounded <= kKept) {
    if (!kept.mapping) kept.map();
    kept.used += rounded;
    return kept.begin + kept.used - rounded;
  }
  void*& buffer = overflow_.emplace_back(nullptr);
  if (posix_memalign(&buffer, kLine, larger(exact, 1)) != 0) out_of_memory();
  if (kSeparateBuffers) std::memset(buffer, 0xff, exact);
  expect_first_write(buffer, exact);
  return buffer;
}

void expect_first_write([[maybe_unused]] void* data, [[maybe_unused]] Index bytes) {
#ifdef MADV_HUGEPAGE
  const auto address = reinterpret_cast<std::uintptr_t>(data);
  const std::uintptr_t begin = next_huge_page(address);
  const std::uintptr_t end = (address + bytes) / kHugePage * kHugePage;
  if (begin < end) madvise(reinterpret_cast<void*>(begin), end - begin, MADV_HUGEPAGE);
#endif
}

}  // namespace recurra
