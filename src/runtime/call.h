// The frame around every public operator: names it, turns refusals into a Status, and finds its back end.
#pragma once

#include <string>

#include "core/choice.h"
#include "core/dry_run.h"
#include "core/environment.h"
#include "core/error.h"
#include "millpond/context.h"

namespace millpond {

#ifdef MILLPOND_WITH_CUDA
inline constexpr bool kWithCuda = true;
#else
inline constexpr bool kWithCuda = false;
#endif

// The name of the operator that this thread is running, for errors that surface later.
const char*& current_operator();

Status status_of(const Error& error);

template <class Body>
Status public_call(const Context& context, const char* name, Body&& body) {
  current_operator() = context.operator_name != nullptr ? context.operator_name : name;
  try {
    body();
    return {};
  } catch (const Error& error) {
    return status_of(error);
  }
}

namespace cuda {

// A bad index from an earlier call. Its message already names that operator.
struct DeferredError : Error {
  using Error::Error;
};

inline constexpr int kMaxDevices = 64;

// Makes the context's device current while it lives.
class DeviceScope {
 public:
  explicit DeviceScope(const Context& context);
  ~DeviceScope();
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;

 private:
  bool has_switched_ = false;
  void* previous_context_ = nullptr;
};

// Why this build's kernels cannot run on a device and what would mend that, or null if they can.
const char* obstacle_on(int device);
// The same, also in a build without nvcc.
const char* obstacle_in_this_build(int device);

void raise_earlier_fault(const Context& context);
// Raises a failed launch and, under MILLPOND_SYNC, this call's own bad index.
void finish_call(const Context& context);
void check_all_devices();

}  // namespace cuda

// Each family overloads run_on for its problems, in its cpu/, cuda/ and metal/ folders.
struct OnCpu {};
struct OnCuda {};
struct OnMetal {};

template <class Problem>
void run_on_its_device(const Context& context, const Problem& problem) {
  if (context.device == DeviceType::kCpu) return run_on(OnCpu{}, context, problem);
  if (context.device == DeviceType::kMetal) return run_on(OnMetal{}, context, problem);
  if constexpr (kWithCuda) {
    if (context.dry_run != nullptr) return run_on(OnCuda{}, context, problem);
    if (const char* obstacle = cuda::obstacle_on(context.device_index))
      fail(StatusCode::kDeviceError, "millpond cannot run on cuda:", context.device_index, ", as ", obstacle);
    const cuda::DeviceScope scope(context);
    cuda::raise_earlier_fault(context);
    run_on(OnCuda{}, context, problem);
    cuda::finish_call(context);
  } else if (context.dry_run == nullptr) {
    fail(StatusCode::kDeviceError, "the tensors are on a CUDA device, but millpond was built without nvcc");
  }
}

void print_trace(const DryRun& plan);

template <class Problem>
void run(const Context& context, const Problem& problem) {
  static const bool traces = switch_is_on("MILLPOND_TRACE");
  const auto call = [&](const Context& where) { run_on_its_device(where, problem); };
  if (traces && context.dry_run == nullptr) print_trace(dry_run_of(context, call));
  call(context);
}

}  // namespace millpond
