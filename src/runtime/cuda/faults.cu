#include "runtime/cuda/faults.cuh"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "core/choice.h"
#include "core/environment.h"
#include "runtime/call.h"
#include "runtime/cuda/launch.cuh"

namespace millpond::cuda {
namespace {

__device__ int claimed;

struct DeviceState {
  std::atomic<bool> is_used{false};
  std::atomic<FaultRecord*> record{nullptr};
  int* claimed = nullptr;
};

std::mutex mutex;
std::array<DeviceState, kMaxDevices> devices;
std::vector<std::string> operator_names;  // Operator id - 1 to name.

bool is_capturing(const Context& context) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  check(cudaStreamIsCapturing(stream_of(context), &status));
  return status != cudaStreamCaptureStatusNone;
}

bool has_fault(int device) {
  const volatile FaultRecord* record = devices[device].record.load(std::memory_order_acquire);
  return record != nullptr && record->operator_id != 0;
}

// Waits first, so that the kernel at fault cannot report again after the flag is cleared.
void wait_and_raise(int device) {
  check(cudaDeviceSynchronize());
  const std::lock_guard lock(mutex);
  if (!has_fault(device)) return;
  const FaultRecord record = std::exchange(*devices[device].record, {});
  check(cudaMemset(devices[device].claimed, 0, sizeof(int)));
  check(cudaDeviceSynchronize());
  throw DeferredError(StatusCode::kIndexOutOfRange,
                      operator_names[record.operator_id - 1] + ": " + describe(record.fault) +
                          " (met on cuda:" + std::to_string(device) + ", which skipped it)");
}

}  // namespace

FaultFlag fault_flag(const Context& context) {
  if (context.dry_run != nullptr || is_capturing(context)) return {};
  const std::lock_guard lock(mutex);
  DeviceState& device = devices[context.device_index];
  if (device.record == nullptr) {
    FaultRecord* record = nullptr;
    check(cudaGetSymbolAddress(reinterpret_cast<void**>(&device.claimed), claimed));
    check(cudaHostAlloc(&record, sizeof *record, cudaHostAllocMapped | cudaHostAllocPortable));
    *record = {};
    device.record.store(record, std::memory_order_release);
  }
  auto name = std::find(operator_names.begin(), operator_names.end(), current_operator());
  if (name == operator_names.end()) name = operator_names.emplace(name, current_operator());
  return {device.record, device.claimed, static_cast<int>(name - operator_names.begin()) + 1};
}

void raise_earlier_fault(const Context& context) {
  devices[context.device_index].is_used.store(true, std::memory_order_relaxed);
  if (has_fault(context.device_index) && !is_capturing(context)) wait_and_raise(context.device_index);
}

void finish_call(const Context& context) {
  static const bool synchronous = switch_is_on("MILLPOND_SYNC");
  check(cudaGetLastError());
  if (synchronous && !is_capturing(context)) wait_and_raise(context.device_index);
}

void check_all_devices() {
  Context context;
  for (context.device_index = 0; context.device_index < kMaxDevices; ++context.device_index) {
    if (!devices[context.device_index].is_used) continue;
    const DeviceScope scope(context);
    wait_and_raise(context.device_index);
  }
}

}  // namespace millpond::cuda
