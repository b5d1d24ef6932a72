// Launching a loaded kernel through the CUDA driver, which is looked up when it is first needed.
// A failure throws std::runtime_error with the driver's message.
#pragma once

#include <array>
#include <optional>

namespace recurra::launch {

// A kernel that Triton has compiled, and loaded into a context.
struct Binary {
  void *function, *context;  // the device's primary context
  int device;
  unsigned threads, shared_bytes;
  bool cooperative;
};

using Grid = std::array<unsigned, 3>;

// Puts this thread on the binary's device, and then back on the one that it had. Any context of
// that device stays, such as a green one, because the default stream is the current context's. A
// thread that has only had memory from torch's cache has none.
class CurrentContext {
 public:
  explicit CurrentContext(const Binary& binary);
  ~CurrentContext();
  CurrentContext(const CurrentContext&) = delete;
  CurrentContext& operator=(const CurrentContext&) = delete;

 private:
  std::optional<void*> previous_;  // if it was another; null for none
};

void* primary_context(int device);

void launch(const Binary& binary, const Grid& grid, void** parameters, void* stream);

}  // namespace recurra::launch
