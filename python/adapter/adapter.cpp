// The native PyTorch adapter: kernels and autograd nodes for plain CPU and CUDA tensors, so that no call needs Python.
// It is compiled on the user's machine, as one file, since torch's headers are most of the time that takes.
// millpond/_torch/adapter.py calls the functions below, one thread at a time. Each may be repeated to no effect.
#include <pthread.h>

#include <map>

#include "adapter/gather.h"
#include "adapter/graph.h"
#include "adapter/kernel.h"
#include "adapter/pool.h"
#include "adapter/roi.h"
#include "adapter/scatter.h"

namespace millpond::adapter {
namespace {

// None of these is ever destroyed: a static destructor would run after torch's, or beside a thread's last call.
std::map<std::pair<std::string, std::string>, Slot>& slots() {
  static auto& all = *new std::map<std::pair<std::string, std::string>, Slot>;
  return all;
}

// Compiled graphs call our operators through this overload, so that their calls can be counted.
constexpr std::string_view kCompiled = ".compiled";

const Route* find_route(const std::string& name) {
  static const auto& routes = *[] {
    auto* all = new std::vector<Route>;
    gather::add_routes(*all);
    graph::add_routes(*all);
    pool::add_routes(*all);
    roi::add_routes(*all);
    scatter::add_routes(*all);
    return all;
  }();
  const auto found = std::find_if(routes.begin(), routes.end(), [&](const Route& route) { return route.name == name; });
  return found != routes.end() ? &*found : nullptr;
}

c10::OperatorHandle handle_of(const std::string& name) {
  const std::size_t dot = name.find('.');
  const std::string overload = dot == std::string::npos ? "" : name.substr(dot + 1);
  return c10::Dispatcher::singleton().findSchemaOrThrow(name.substr(0, dot).c_str(), overload.c_str());
}

// Torch warns that a kernel was overridden, which is the intent.
struct IgnoreWarnings : c10::WarningHandler {
  void process(const c10::Warning& /*warning*/) override {}
};

// No exception may reach ctypes. Returns its message, or null.
template <class Body>
const char* reporting(Body&& body) {
  static auto& message = *new std::string;
  try {
    body();
    return nullptr;
  } catch (const c10::Error& error) {
    message = error.what_without_backtrace();
    return message.c_str();
  }
}

}  // namespace

#pragma GCC visibility push(default)
extern "C" {

void millpond_start(const operators::Table* core, ParallelFor parallel_for,
                    decltype(Host::current_cuda_stream) current_cuda_stream) {
  host.core = core;
  host.parallel_for = parallel_for;
  host.current_cuda_stream = current_cuda_stream;
  // OpenMP's threads do not survive a fork, and a child that asks for them hangs.
  pthread_atfork(nullptr, nullptr, [] { host.parallel_for = nullptr; });
}

// Notes a stock operator's kernel, if it has one, before the general path covers it.
const char* millpond_remember_stock(const char* name, const char* key, unsigned family, bool has_kernel) {
  return reporting([&] {
    Slot& slot = slots()[{name, key}];
    if (has_kernel && slot.family == 0) {
      slot.stock = handle_of(name).getComputedKernelForDispatchKey(c10::parseDispatchKey(key));
    }
    slot.family = family;
  });
}

// Notes the general path's kernel. Covering one key can change what another resolves to, so all are noted first.
const char* millpond_remember_general(const char* name, const char* key) {
  return reporting([&] {
    Slot& slot = slots()[{name, key}];
    if (slot.general) return;
    const Route* route = find_route(std::string(name).substr(0, std::string_view(name).find(kCompiled)));
    TORCH_CHECK(route != nullptr, "the adapter has no route for ", name);
    slot.route = *route;
    slot.route.name = name;
    slot.key = c10::parseDispatchKey(key);
    slot.general = handle_of(name).getComputedKernelForDispatchKey(slot.key);
  });
}

// Covers every kernel of the general path that was noted.
const char* millpond_cover() {
  return reporting([] {
    IgnoreWarnings ignore;
    const c10::WarningUtils::WarningHandlerGuard guard(&ignore);
    for (auto& [where, slot] : slots()) {
      if (!slot.general || slot.registration) continue;
      auto kernel = c10::KernelFunction::makeFromBoxedFunctor(std::make_unique<Kernel>(slot));
      slot.registration = c10::Dispatcher::singleton().registerImpl(
          handle_of(slot.route.name).operator_name(), slot.key, std::move(kernel), {}, nullptr, "millpond's adapter");
    }
  });
}

void millpond_enable(unsigned families) { enabled_families = families; }
void millpond_stand_aside(bool aside) { stands_aside = aside; }

void millpond_count(void (*report)(const char* name, std::int64_t served, std::int64_t passed_on)) {
  for (const auto& [where, slot] : slots()) {
    const bool is_counted = slot.family != 0 || where.first.find(kCompiled) != std::string::npos;
    if (is_counted && slot.served + slot.passed_on > 0) report(where.first.c_str(), slot.served, slot.passed_on);
  }
}

}  // extern "C"
#pragma GCC visibility pop

}  // namespace millpond::adapter
