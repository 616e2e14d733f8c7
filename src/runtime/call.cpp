#include "runtime/call.h"

namespace millpond {

const char*& current_operator() {
  thread_local const char* name = "";
  return name;
}

Status status_of(const Error& error) {
  if (dynamic_cast<const cuda::DeferredError*>(&error) != nullptr) return {error.code, error.what()};
  return {error.code, std::string(current_operator()) + ": " + error.what()};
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
