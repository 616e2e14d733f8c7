// Runs portable kernels on CPU threads.
#pragma once

#include <mutex>
#include <optional>

#include "runtime/cpu/threads.h"
#include "runtime/launcher.h"

namespace millpond::cpu {

struct FaultLog {
  std::mutex mutex;
  std::optional<Fault> first;
};

// Keeps the fault at the lowest position, so the message does not depend on the threads.
void report_fault(FaultLog* log, Fault fault);

class Launcher {
 public:
  explicit Launcher(const Context& context) : context_(context) {}

  [[nodiscard]] const Context& context() const { return context_; }

  template <class Kernel, class T, class Params, class... Buffers>
  void launch(Long count, const Params& params, Buffers... buffers) const {
    parallel_for(context_, count, kGrain, [&](Long begin, Long end) {
      const Params local = params;  // No store can alias a copy, so its fields stay in registers.
      for (Long id = begin; id < end; ++id) Kernel::template run<T>(buffers..., &local, id);
    });
  }

  static constexpr bool kHasGroups = false;
  template <class Kernel, class T, class Params, class... Buffers>
  void launch_groups(Long groups, const Params& params, Buffers... buffers) const {
    launch<Kernel, T>(groups * kGroupThreads, params, buffers...,
                      static_cast<typename Kernel::template Shared<T>*>(nullptr));
  }

  FaultLog* faults() { return &faults_; }
  void raise_faults() const;

  static std::size_t sort_scratch_bytes(const SortJob& job);
  void sort(const SortJob& job) const;

 private:
  static constexpr Long kGrain = 2048;
  const Context& context_;
  FaultLog faults_;
};

}  // namespace millpond::cpu
