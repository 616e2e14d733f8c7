// What the drop-in needs for x[i, j], beyond the public scatter functions.
#pragma once

#include <vector>

#include "runtime/call.h"
#include "runtime/copy.h"
#include "scatter/portable/params.h"
#include "scatter/portable/subscripts.h"

namespace millpond::scatter {

// Writes the row-major place in an array of shape `lengths` that the indices name. They are int32 or int64 and of one
// shape, of fewer than 2^31 elements. A negative value counts from the end, and a bad one gives the place -1.
struct Subscripts {
  std::vector<ConstTensorView> indices;
  Dims lengths;
  bool reports_faults;
  Long* places;
};

void find_places(const Context& context, const Subscripts& subscripts);

MP_KERNEL(JoinSubscripts, scatter_subscripts);

template <class Launcher>
void join_subscripts(const Context& context, const Subscripts& subscripts) {
  Launcher launcher(context);
  const int count = subscripts.lengths.size();
  for (int at = 0; at < count; at += 2) {
    const ConstTensorView& first = subscripts.indices[at];
    const ConstTensorView& second = subscripts.indices[lesser(at + 1, count - 1)];
    const SubscriptParams params{walk_over(first.shape, first.strides, second.strides, 0, first.shape.size()),
                                 {subscripts.lengths[at], first.dtype == DType::kInt32},
                                 {at + 1 < count ? subscripts.lengths[at + 1] : -1, second.dtype == DType::kInt32},
                                 at > 0,
                                 subscripts.reports_faults};
    launcher.template launch<JoinSubscripts, int>(count_elements("index", first.shape), params, typed<int>(first.data),
                                                  typed<Long>(first.data), typed<int>(second.data),
                                                  typed<Long>(second.data), subscripts.places, launcher.faults());
  }
  launcher.raise_faults();
}

void run_on(OnCpu, const Context& context, const Subscripts& subscripts);
void run_on(OnCuda, const Context& context, const Subscripts& subscripts);
void run_on(OnMetal, const Context& context, const Subscripts& subscripts);

// out[outer, entry, :] = table[outer, index[entry], :], where the last axis is adjacent bytes and `out` is contiguous.
// For CUDA alone. A bad index fails an assertion on the device, as in PyTorch.
struct RowGather {
  const void* table;
  Three shape, strides;  // In bytes.
  ConstTensorView index;
  bool wraps;
  void* out;

  // The most bytes that a thread can move at once.
  [[nodiscard]] Long word_bytes() const {
    const auto all =
        static_cast<Long>(reinterpret_cast<std::uintptr_t>(table) | reinterpret_cast<std::uintptr_t>(out)) |
        shape.inner | strides.outer | strides.row | 16;
    return all & -all;
  }
};

// Such a gather may have this many words.
inline constexpr Long kMostGatheredWords = Long{1} << 30;

void gather_rows(const Context& context, const RowGather& gather);

void run_on(OnCuda, const Context& context, const RowGather& gather);

template <class Device>
void run_on(Device /*device*/, const Context& /*context*/, const RowGather& /*gather*/) {
  fail(StatusCode::kDeviceError, "only CUDA has a kernel for this");
}

}  // namespace millpond::scatter
