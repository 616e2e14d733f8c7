#include "core/choice.h"

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <set>

#include "core/kernel_names.h"

namespace millpond {
namespace {

std::set<std::string_view>& kernel_names() {
  static std::set<std::string_view> names;
  return names;
}

std::string kernel_in_environment() {
  std::string kernel = environment("MILLPOND_KERNEL");
  if (kernel.empty() || kernel_names().count(kernel) > 0) return kernel;
  std::string names;
  for (const std::string_view name : kernel_names()) names.append(" ").append(name);
  std::fprintf(stderr, "millpond: MILLPOND_KERNEL is '%s', which is ignored. This build has:%s\n", kernel.c_str(),
               names.c_str());
  return "";
}

std::string& forced() {
  static std::string kernel = kernel_in_environment();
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

void add_kernel_name(const char* kernel) { kernel_names().insert(kernel); }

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
