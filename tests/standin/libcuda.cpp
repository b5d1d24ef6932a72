// libcuda.so.1, with as much of the driver as Triton and recurra's launcher call.
//
// It keeps each thread's current context, and hands every launch to card.py. If that has not asked
// for them, a launch does nothing.
#include <cuda.h>

#include <cstdint>

// driver.py has the same fields. A module has one function, and the two share a handle.
struct CUfunc_st {
  CUcontext context;
  bool loaded;
};

namespace {

struct Launch {
  CUfunction function;
  CUstream stream;
  unsigned grid[3], threads, shared_bytes;
  bool cooperative;
  void** parameters;
};

constexpr int kDevices = 2;

// A context's handle is its device's number plus one, and then plus kDevices for a green one.
thread_local CUcontext current_context = nullptr;
CUresult (*on_launch)(const Launch*) = nullptr;

template <class T, class Value>
CUresult answer(T* place, Value value) {
  *place = value;
  return CUDA_SUCCESS;
}

int attribute_of_an_h100(CUdevice_attribute attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR:
      return 9;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT:
      return 132;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE:
      return 32;
    case CU_DEVICE_ATTRIBUTE_MAX_REGISTERS_PER_BLOCK:
      return 1 << 16;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
      return 227 << 10;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR:
      return 228 << 10;
    default:
      return 0;
  }
}

}  // namespace

extern "C" {

void standin_on_launch(CUresult (*function)(const Launch*)) { on_launch = function; }

// -1 if the thread has no context.
int standin_current_device() {
  return (reinterpret_cast<std::intptr_t>(current_context) - 1) % kDevices;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  if (!on_launch) return CUDA_SUCCESS;
  Launch launch{function,
                config->hStream,
                {config->gridDimX, config->gridDimY, config->gridDimZ},
                config->blockDimX * config->blockDimY * config->blockDimZ,
                config->sharedMemBytes,
                false,
                parameters};
  for (unsigned i = 0; i < config->numAttrs; ++i) {
    const CUlaunchAttribute& each = config->attrs[i];
    launch.cooperative |= each.id == CU_LAUNCH_ATTRIBUTE_COOPERATIVE && each.value.cooperative;
  }
  return on_launch(&launch);
}

CUresult cuGetErrorString(CUresult error, const char** text) {
  switch (error) {
    case CUDA_ERROR_INVALID_VALUE:
      return answer(text, "invalid argument");
    case CUDA_ERROR_INVALID_CONTEXT:
      return answer(text, "invalid device context");
    case CUDA_ERROR_INVALID_HANDLE:
      return answer(text, "invalid resource handle");
    case CUDA_ERROR_COOPERATIVE_LAUNCH_TOO_LARGE:
      return answer(text, "too many blocks in cooperative launch");
    case CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES:
      return answer(text, "too many resources requested for launch");
    default:
      return answer(text, "unspecified launch failure");
  }
}

CUresult cuInit(unsigned) { return CUDA_SUCCESS; }
CUresult cuDriverGetVersion(int* version) { return answer(version, 13000); }
CUresult cuDeviceGetCount(int* count) { return answer(count, kDevices); }

CUresult cuDeviceGet(CUdevice* device, int number) {
  return number >= 0 && number < kDevices ? answer(device, number) : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  return answer(value, attribute_of_an_h100(attribute));
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  if (device < 0 || device >= kDevices) return CUDA_ERROR_INVALID_DEVICE;
  return answer(context, reinterpret_cast<CUcontext>(std::intptr_t{device} + 1));
}

CUresult cuCtxGetCurrent(CUcontext* context) { return answer(context, current_context); }
CUresult cuCtxSetCurrent(CUcontext context) { return answer(&current_context, context); }

CUresult cuCtxGetDevice(CUdevice* device) {
  return current_context ? answer(device, standin_current_device()) : CUDA_ERROR_INVALID_CONTEXT;
}

CUresult cuCtxGetLimit(size_t* value, CUlimit) { return answer(value, 0); }
CUresult cuCtxSetLimit(CUlimit, size_t) { return CUDA_SUCCESS; }

// A handle is never freed, so that no later one equals it.
CUresult cuModuleLoadData(CUmodule* module, const void*) {
  if (!current_context) return CUDA_ERROR_INVALID_CONTEXT;
  return answer(module, reinterpret_cast<CUmodule>(new CUfunc_st{current_context, true}));
}

CUresult cuModuleUnload(CUmodule module) {
  return answer(&reinterpret_cast<CUfunction>(module)->loaded, false);
}

CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return answer(function, reinterpret_cast<CUfunction>(module));
}

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute attribute, CUfunction) {
  return answer(value, attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}

CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return CUDA_SUCCESS; }
CUresult cuFuncSetCacheConfig(CUfunction, CUfunc_cache) { return CUDA_SUCCESS; }

// A device's pointers are the host's own. card.py checks them at the launch.
CUresult cuPointerGetAttribute(void* value, CUpointer_attribute attribute, CUdeviceptr pointer) {
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_INVALID_VALUE;
  return answer(static_cast<CUdeviceptr*>(value), pointer);
}

// Triton asks only for its own sanitizer and profiler.
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return answer(status, CU_STREAM_CAPTURE_STATUS_NONE);
}

}  // extern "C"
