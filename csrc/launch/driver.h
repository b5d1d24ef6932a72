// Launching a loaded kernel through the CUDA driver, which is looked up when it is first needed.
// A failure throws std::runtime_error with the driver's message.
#pragma once

#include <array>
#include <optional>

namespace recurra::launch {

// A kernel that Triton has compiled, and loaded into a context.
struct Binary {
  void *function, *context;
  unsigned threads, shared_bytes;
  bool cooperative;
};

using Grid = std::array<unsigned, 3>;

// Makes a context current on this thread, and then puts back the one that was. A thread that has
// only had memory from torch's cache has none.
class CurrentContext {
 public:
  explicit CurrentContext(void* context);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;

 private:
  std::optional<void*> previous_;  // if it was another; null for none
};

// The context that Triton loads into: the current one, or else the device's primary one.
void* context_of(int device);

void launch(const Binary& binary, const Grid& grid, void** parameters, void* stream);

}  // namespace recurra::launch
