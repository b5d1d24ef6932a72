#include "launch/driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace recurra::launch {
namespace {

// The driver's binary interface, as of CUDA 11.8: CUlaunchAttribute and CUlaunchConfig.
struct Attribute {
  int id;
  alignas(8) int value[16];
};
constexpr int kCooperativeAttribute = 2;

struct Config {
  Grid grid, block;
  unsigned shared_bytes;
  void* stream;
  Attribute* attributes;
  unsigned attribute_count;
};
static_assert(sizeof(Attribute) == 72 && sizeof(Config) == 56);

struct Driver {
  int (*launch)(const Config*, void* function, void** parameters, void** extra);
  int (*get_context)(void**);
  int (*set_context)(void*);
  int (*get_device)(int*);
  int (*retain_context)(void**, int device);
  int (*describe_error)(int, const char**);
};

template <class Function>
void find(void* library, const char* name, Function& function) {
  function = reinterpret_cast<Function>(dlsym(library, name));
  if (!function) throw std::runtime_error(std::string("the CUDA driver lacks ") + name);
}

const Driver& driver() {
  static const Driver found = [] {
    void* library = dlopen("libcuda.so.1", RTLD_NOW);
    if (!library) throw std::runtime_error(std::string("no CUDA driver: ") + dlerror());
    Driver driver;
    find(library, "cuLaunchKernelEx", driver.launch);
    find(library, "cuCtxGetCurrent", driver.get_context);
    find(library, "cuCtxSetCurrent", driver.set_context);
    find(library, "cuCtxGetDevice", driver.get_device);
    find(library, "cuDevicePrimaryCtxRetain", driver.retain_context);
    find(library, "cuGetErrorString", driver.describe_error);
    return driver;
  }();
  return found;
}

void check(int code) {
  if (code == 0) return;
  const char* text = nullptr;
  driver().describe_error(code, &text);
  throw std::runtime_error("CUDA error " + std::to_string(code) +
                           " in a launch of recurra's: " + (text ? text : "unknown"));
}

void* current_context() {
  void* context = nullptr;
  check(driver().get_context(&context));
  return context;
}

}  // namespace

void* primary_context(int device) {
  void* context = nullptr;
  check(driver().retain_context(&context, device));
  return context;
}

CurrentContext::CurrentContext(const Binary& binary) {
  void* current = current_context();
  if (current == binary.context) return;
  int device = 0;  // of a thread without a context, for the runtime
  if (current) check(driver().get_device(&device));
  if (!current || device != binary.device) check(driver().set_context(binary.context));
  // Otherwise a new context stays, as after a call of the runtime. cuBLAS warns if it finds none.
  if (device != binary.device) previous_ = current;
}

CurrentContext::~CurrentContext() {
  if (previous_) driver().set_context(*previous_);
}

void launch(const Binary& binary, const Grid& grid, void** parameters, void* stream) {
  Attribute cooperative{kCooperativeAttribute, {1}};
  const Config config{grid,   {binary.threads, 1, 1}, binary.shared_bytes,
                      stream, &cooperative,           binary.cooperative};
  check(driver().launch(&config, binary.function, parameters, nullptr));
}

}  // namespace recurra::launch
