// Turns portable launches into dispatches for the caller's Metal queue. Not yet run on Apple hardware.
#pragma once

#include <cstring>
#include <string>
#include <utility>

#include "core/checks.h"
#include "core/dry_run.h"
#include "core/dtype.h"
#include "runtime/counting_sort.h"
#include "runtime/launcher.h"

namespace millpond::metal_plan {

class Launcher {
 public:
  explicit Launcher(const Context& context) : context_(context) {
    require(context.dry_run != nullptr || (context.metal != nullptr && context.metal->submit),
            "the device is Metal, but the context has no queue");
  }

  [[nodiscard]] const Context& context() const { return context_; }

  template <class Kernel, class T, class Params, class... Buffers>
  void launch(Long count, const Params& params, Buffers... buffers) const {
    dispatch(described<Kernel, T>(params, buffers...), count);
  }

  static constexpr bool kHasGroups = true;
  template <class Kernel, class T, class Params, class... Buffers>
  void launch_groups(Long groups, const Params& params, Buffers... buffers) const {
    MetalLaunch launch = described<Kernel, T>(params, buffers...);
    launch.group_size = kGroupThreads;
    dispatch(std::move(launch), groups * kGroupThreads);
  }

  [[nodiscard]] Long* faults() const {
    return context_.metal != nullptr ? static_cast<Long*>(context_.metal->faults) : nullptr;
  }
  void raise_faults() const {}

  static std::size_t sort_scratch_bytes(const SortJob& job) { return counting_sort_scratch_bytes(job); }
  void sort(const SortJob& job) const { counting_sort(*this, job); }

 private:
  static constexpr int kGridWords = 2;
  static constexpr Long kMaxThreads = Long{1} << 30;

  static void bind(MetalLaunch& launch, const void* buffer) { launch.buffers.push_back(buffer); }
  template <class Buffer, int kCount>
  static void bind(MetalLaunch& launch, const Array<Buffer, kCount>& buffers) {
    for (const void* buffer : buffers.at) bind(launch, buffer);
  }

  template <class Kernel, class T, class Params, class... Buffers>
  static MetalLaunch described(const Params& params, Buffers... buffers) {
    if (dtype_of<T>() == DType::kFloat64) {
      fail(StatusCode::kUnsupportedType, "the dtype is float64, which Metal does not have; use float32 or the CPU");
    }
    MetalLaunch launch;
    launch.kernel = std::string(Kernel::kName) + "_" + name_of(dtype_of<T>());
    (bind(launch, buffers), ...);
    launch.params.resize(kGridWords + ceil_div(sizeof params, sizeof(Long)));
    std::memcpy(&launch.params[kGridWords], &params, sizeof params);
    return launch;
  }

  // Metal grids are 32-bit, so a long launch goes in pieces. Each piece's parameters start with its first id and count.
  void dispatch(MetalLaunch piece, Long count) const {
    for (Long first = 0; first < count; first += kMaxThreads) {
      piece.threads = lesser(count - first, kMaxThreads);
      piece.params[0] = first;
      piece.params[1] = piece.threads;
      if (!only_counts_launch(context_)) context_.metal->submit(piece);
    }
  }

  const Context& context_;
};

}  // namespace millpond::metal_plan
