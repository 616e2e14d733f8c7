#include "runtime/call.h"

#include <cstdio>

namespace millpond {

const char*& current_operator() {
  thread_local const char* name = "";
  return name;
}

Status status_of(const Error& error) {
  if (dynamic_cast<const cuda::DeferredError*>(&error) != nullptr) return {error.code, error.what()};
  return {error.code, std::string(current_operator()) + ": " + error.what()};
}

void print_trace(const DryRun& plan) {
  for (const auto& [kernel, reason] : plan.kernels) std::fprintf(stderr, "millpond: kernel %s: %s\n", kernel, reason);
  std::fprintf(stderr, "millpond: %s takes %zu bytes of workspace", current_operator(), plan.workspace_bytes);
  std::fprintf(stderr, plan.launches > 0 ? " and %d launches\n" : "\n", plan.launches);
}

bool built_with_cuda() { return kWithCuda; }

const char* cuda::obstacle_in_this_build([[maybe_unused]] int device) {
  if constexpr (kWithCuda) return obstacle_on(device);
  return "it was built without nvcc. Install the CUDA toolkit, and build millpond again";
}

Status check_errors() {
  return public_call({}, "check_errors", [] {
    if constexpr (kWithCuda) cuda::check_all_devices();
  });
}

}  // namespace millpond
