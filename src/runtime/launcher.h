// How portable kernels are launched. A family writes each sequence of launches once, as a template over a Launcher;
// cpu::Launcher, cuda::Launcher and metal_plan::Launcher each provide:
//
//   context()                                          the call's Context
//   launch<Kernel, T>(count, params, buffers)          calls the kernel for each id in [0, count)
//   launch_groups<Kernel, T>(groups, params, buffers)  likewise, for so many whole groups; see portable/group.h
//   kHasGroups                                         if not, a kernel must be told to use no barrier or group memory
//   faults()                                           the buffer to pass to report_fault
//   raise_faults()                                     raises now if this device can, before any output is written
//   sort_scratch_bytes(job), sort(job)
#pragma once

#include <cstddef>

#include "core/workspace.h"
#include "runtime/portable/group.h"

// Wraps the portable kernel `function<T>(buffers..., params, id)` in a type that a launcher can take.
#define MP_KERNEL(Name, function)                   \
  struct Name {                                     \
    static constexpr const char* kName = #function; \
    template <class T, class... Arguments>          \
    MP_FN static void run(Arguments... arguments) { \
      function<T>(arguments...);                    \
    }                                               \
  }

// The same for `function<T>(buffers..., shared, params, id)`. The last argument is the type of a group's memory.
#define MP_GROUP_KERNEL(Name, function, ...) \
  MP_KERNEL(Name##Function, function);       \
  struct Name : Name##Function {             \
    template <class T>                       \
    using Shared = __VA_ARGS__;              \
  }

namespace millpond {

// A stable sort of the numbers [0, count) by key. The caller fills `keys`, and `numbers` with 0, 1, 2, ...
struct SortJob {
  Long count = 0;
  Long key_limit = 0;  // No key is larger.
  unsigned* keys = nullptr;
  unsigned* numbers = nullptr;
  unsigned* sorted_keys = nullptr;
  unsigned* order = nullptr;
  void* scratch = nullptr;
  std::size_t scratch_bytes = 0;

  [[nodiscard]] int key_bits() const { return 64 - __builtin_clzl(static_cast<unsigned long>(key_limit) | 1); }
};

// `results`, if given, is room for the sorted keys and then the order.
template <class Launcher>
SortJob carve_sort(Carver& carver, Long count, Long key_limit, unsigned* results = nullptr) {
  SortJob job{count, key_limit};
  job.keys = carver.take<unsigned>(count);
  job.numbers = carver.take<unsigned>(count);
  job.sorted_keys = results != nullptr ? results : carver.take<unsigned>(count);
  job.order = results != nullptr ? results + count : carver.take<unsigned>(count);
  job.scratch_bytes = Launcher::sort_scratch_bytes(job);
  job.scratch = carver.take<char>(static_cast<Long>(job.scratch_bytes));
  return job;
}

}  // namespace millpond
