#include "core/choice.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace millpond {
namespace {

std::string& forced() {
  static std::string kernel = environment("MILLPOND_KERNEL");
  return kernel;
}

std::atomic<const char*> last_choice{""};

}  // namespace

std::string environment(const char* variable) {
  const char* value = std::getenv(variable);
  return value != nullptr ? value : "";
}

bool switch_is_on(const char* variable) {
  const std::string value = environment(variable);
  return !value.empty() && value != "0";
}

std::string_view forced_kernel() { return forced(); }
void force_kernel(std::string_view kernel) { forced() = kernel; }

Stage& last_stage() {
  thread_local Stage stage = Stage::kRun;
  return stage;
}

void note_choice(const char* kernel, const char* reason) {
  static const bool trace = switch_is_on("MILLPOND_TRACE");
  last_choice.store(kernel, std::memory_order_relaxed);
  if (trace) std::fprintf(stderr, "millpond: kernel %s: %s\n", kernel, reason);
}

const char* last_kernel() { return last_choice.load(std::memory_order_relaxed); }

}  // namespace millpond
