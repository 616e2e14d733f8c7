// Making a device current, whether our kernels can run on it, and starting them there.
#include <cuda.h>
#include <dlfcn.h>

#include <array>
#include <atomic>
#include <mutex>
#include <sstream>
#include <string>

#include "runtime/call.h"
#include "runtime/cuda/launch.cuh"

namespace millpond::cuda {
namespace {

// Only for after a call into the runtime has succeeded, and so has opened the driver.
template <class Function>
Function* from_driver(const char* name) {
  return reinterpret_cast<Function*>(dlsym(dlopen("libcuda.so.1", RTLD_LAZY), name));
}

void check_device_index(int device) {
  require(device >= 0 && device < kMaxDevices, "the device index is ", device,
          ", but must be at least 0 and less than ", kMaxDevices);
}

// Every file is built for the same GPUs, so if this kernel loads, all do.
__global__ void probe() {}

std::string find_obstacle(int device) {
  std::ostringstream text;
  int major = 0;
  int minor = 0;
  if (const cudaError_t error = cudaDeviceGetAttribute(&major, cudaDevAttrComputeCapabilityMajor, device)) {
    cudaGetLastError();
    text << "its CUDA " << CUDART_VERSION / 1000 << " runtime cannot start (" << cudaGetErrorString(error)
         << "). Update the NVIDIA driver, or build millpond with an nvcc that the driver supports";
    return text.str();
  }
  check(cudaDeviceGetAttribute(&minor, cudaDevAttrComputeCapabilityMinor, device));
  Context context;
  context.device_index = device;
  const DeviceScope scope(context);
  cudaFuncAttributes attributes;
  const cudaError_t error = cudaFuncGetAttributes(&attributes, probe);
  if (error == cudaSuccess) return "";
  if (error == cudaErrorMemoryAllocation) check(error);  // This may pass.
  cudaGetLastError();
  text << "it has no code that loads on compute capability " << major << '.' << minor << " ("
       << cudaGetErrorString(error) << "). Build millpond again with CUDAARCHS=" << major << minor;
  return text.str();
}

// A GPU may run code that was built for an earlier one, in which await_turn is empty.
bool kernels_await_their_turn(int device) {
  static std::array<std::atomic<int>, kMaxDevices> versions{};
  if (versions[device] == 0) {
    cudaFuncAttributes attributes;
    check(cudaFuncGetAttributes(&attributes, probe));
    versions[device] = attributes.ptxVersion;
  }
  return versions[device] >= 90;
}

}  // namespace

cudaError_t try_launch(const Context& context, const void* kernel, Grid grid, void** arguments, bool is_cooperative) {
  cudaLaunchAttribute attribute{};
  if (is_cooperative) {
    attribute.id = cudaLaunchAttributeCooperative;
    attribute.val.cooperative = 1;
  } else {
    attribute.id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attribute.val.programmaticStreamSerializationAllowed = kernels_await_their_turn(context.device_index);
  }
  const cudaLaunchConfig_t config = {
      dim3(grid.blocks, grid.layers), dim3(grid.threads), grid.shared_bytes, stream_of(context), &attribute, 1};
  return cudaLaunchKernelExC(&config, kernel, arguments);
}

// Going back by cudaSetDevice would make a context on the previous device, which is GPU 0 in a thread that has none.
DeviceScope::DeviceScope(const Context& context) {
  check_device_index(context.device_index);
  int current = 0;
  check(cudaGetDevice(&current));
  static auto* const get_context = from_driver<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  CUcontext previous = nullptr;
  get_context(&previous);
  if (previous != nullptr && current == context.device_index) return;
  check(cudaSetDevice(context.device_index));
  has_switched_ = true;
  previous_context_ = previous;
}

DeviceScope::~DeviceScope() {
  if (!has_switched_) return;
  static auto* const set_context = from_driver<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
  set_context(static_cast<CUcontext>(previous_context_));
}

const char* obstacle_on(int device) {
  struct Finding {
    std::once_flag once;
    std::string obstacle;
  };
  static auto& findings = *new std::array<Finding, kMaxDevices>;  // Threads may still ask while the process exits.
  check_device_index(device);
  Finding& finding = findings[device];
  std::call_once(finding.once, [&] { finding.obstacle = find_obstacle(device); });
  return finding.obstacle.empty() ? nullptr : finding.obstacle.c_str();
}

}  // namespace millpond::cuda
