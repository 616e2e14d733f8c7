// Turns portable launches into dispatches for the caller's Metal queue. Not yet run on Apple hardware.
#pragma once

#include <cstring>
#include <string>

#include "core/checks.h"
#include "core/dry_run.h"
#include "core/dtype.h"
#include "runtime/launcher.h"
#include "runtime/merge_sort.h"

namespace millpond::metal_plan {

class Launcher {
 public:
  explicit Launcher(const Context& context) : context_(context) {
    require(context.dry_run != nullptr || (context.metal != nullptr && context.metal->submit),
            "the device is Metal, but the context has no queue");
  }

  [[nodiscard]] const Context& context() const { return context_; }

  // Metal grids are 32-bit, so a long launch goes in pieces. Each piece's parameters start with its Grid.
  template <class Kernel, class T, class Params, class... Buffers>
  void launch(Long count, const Params& params, Buffers... buffers) const {
    if (dtype_of<T>() == DType::kFloat64) {
      fail(StatusCode::kUnsupportedType, "the dtype is float64, which Metal does not have; use float32 or the CPU");
    }
    MetalLaunch piece{std::string(Kernel::kName) + "_" + name_of(dtype_of<T>()), {buffers...}, {}, 0};
    piece.params.resize(kGridWords + ceil_div(sizeof params, sizeof(Long)));
    std::memcpy(&piece.params[kGridWords], &params, sizeof params);
    for (Long first = 0; first < count; first += kMaxThreads) {
      piece.threads = lesser(count - first, kMaxThreads);
      piece.params[0] = first;
      piece.params[1] = piece.threads;
      if (!only_counts_launch(context_)) context_.metal->submit(piece);
    }
  }

  [[nodiscard]] Long* faults() const {
    return context_.metal != nullptr ? static_cast<Long*>(context_.metal->faults) : nullptr;
  }
  void raise_faults() const {}

  static std::size_t sort_scratch_bytes(const SortJob& /*job*/) { return 0; }
  void sort(const SortJob& job) const { merge_sort(*this, job); }

 private:
  static constexpr int kGridWords = 2;
  static constexpr Long kMaxThreads = Long{1} << 30;
  const Context& context_;
};

}  // namespace millpond::metal_plan
