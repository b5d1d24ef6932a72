// Working memory for one call.
#pragma once

#include <cstddef>
#include <new>
#include <type_traits>
#include <vector>

#include "core/view.h"

namespace recurra {

constexpr Index kHugePage = 2 << 20;

// A stack allocator over a region that each calling thread keeps, so that a call pays no page
// faults. Everything taken is given back on destruction; no contents outlive it. Scopes nest, and
// only the innermost may take.
class Scratch {
 public:
  Scratch();
  ~Scratch();
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;

  // Uninitialised, and aligned to a cache line. Throws std::runtime_error when memory runs out.
  void* bytes(Index count, Index size);

  template <class T>
  T* take(Index count) {
    return static_cast<T*>(bytes(count, sizeof(T)));
  }

  // Value-initialised objects.
  template <class T>
  T* make(Index count) {
    static_assert(std::is_trivially_destructible_v<T>);
    T* objects = take<T>(count);
    for (Index i = 0; i < count; ++i) new (objects + i) T();
    return objects;
  }

  // Objects that take their own buffers from this scratch, as each thread's worker does.
  template <class T, class Problem>
  T* make_each(Index count, const Problem& problem) {
    static_assert(std::is_trivially_destructible_v<T>);
    T* objects = take<T>(count);
    for (Index i = 0; i < count; ++i) new (objects + i) T(*this, problem);
    return objects;
  }

 private:
  std::size_t mark_;
  std::vector<void*> overflow_;
};

// Asks for huge pages under a large buffer that is about to be written for the first time.
void expect_first_write(void* data, Index bytes);

}  // namespace recurra
