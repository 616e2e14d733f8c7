// Where an operator runs, and what the caller lends it.
//
// Every operator gives the same bits for the same arguments, build and kind of device; sums 16-bit values in float32
// and rounds once; and writes nothing if it refuses its arguments. On CUDA, the first call that takes an index
// allocates a few bytes for reporting bad ones, and a call waits for the device only to report one.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "millpond/status.h"

namespace millpond {

enum class DeviceType { kCpu, kCuda, kMetal };

/// Calls `body` on disjoint ranges that cover [begin, end), and returns when all are done. A range should hold at
/// least `grain` items. How the work is divided never changes a result.
using ParallelFor = void (*)(std::int64_t begin, std::int64_t end, std::int64_t grain,
                             void (*body)(std::int64_t begin, std::int64_t end, void* state), void* state);

/// One Metal dispatch. `buffers` fill the first argument slots, in order, and `params` the next.
struct MetalLaunch {
  std::string kernel;
  std::vector<const void*> buffers;  ///< Addresses within the call's tensors and workspace; null if unused.
  std::vector<std::int64_t> params;
  std::int64_t threads = 0;
  std::int64_t group_size = 0;  ///< The threads that each threadgroup must have, or 0 if any number will do.
};

/// Metal operators run nothing themselves: they hand their dispatches to the caller, in order.
struct MetalQueue {
  std::function<void(const MetalLaunch&)> submit;
  void* faults = nullptr;  ///< Four zeroed int64 on the device, where a kernel reports a bad index.
};

/// What a call would do.
struct DryRun {
  struct Choice {
    const char* kernel;
    const char* reason;
  };
  std::vector<Choice> kernels;  ///< A kernel comes before those to which it hands a part. Metal has none to choose.
  std::size_t workspace_bytes = 0;
  int launches = 0;  ///< On a GPU. A call of another library's sort counts as one.
};

struct Context {
  DeviceType device = DeviceType::kCpu;
  int device_index = 0;
  void* stream = nullptr;  ///< A cudaStream_t.
  /// Asked at most once per call, before anything is written, for scratch memory on the device. The memory is aligned
  /// to 16 bytes and stays valid until the call's work is done. Returning null refuses the call.
  std::function<void*(std::size_t bytes)> workspace;
  ParallelFor parallel_for = nullptr;  ///< CPU threads. Null uses millpond's own.
  const MetalQueue* metal = nullptr;
  const char* operator_name = nullptr;  ///< Replaces the function's own name in error messages.
  /// If set, a call checks its arguments and fills this in. It then touches no tensor, and needs no device.
  DryRun* dry_run = nullptr;
};

/// Whether this build has the CUDA kernels. It needs no GPU or driver until one of them is called.
[[nodiscard]] bool built_with_cuda();

/// Waits for each CUDA device in use, and reports and clears a bad index that a kernel met. Without this call, the
/// next operator on that device reports it.
Status check_errors();

}  // namespace millpond
