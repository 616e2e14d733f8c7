// Reads src in its own order, an element at a time, for the kernels that do not sort.
#pragma once

#include "scatter/cuda/targets.cuh"

namespace millpond::scatter {

inline bool has_countable_members(const Problem& problem) {
  const Params& p = problem.params;
  return p.has_plan == 0 && p.entries > 0 && p.slots > 0 && greater(p.entries, p.slots) * problem.lanes() < kMaxInt / 2;
}

inline constexpr unsigned kNoTarget = ~0u;

// Members are numbered in row-major order over [outer, entries, inner], and targets over [outer, slots, inner].
template <class T>
struct Members {
  const T* src;
  const void* index;
  cuda::FaultFlag faults;
  cuda::Divider inner, entries, slots;
  int count;

  Members(const Context& context, const Problem& problem)
      : src(problem.input<T>(kSrc)),
        index(problem.index),
        faults(cuda::fault_flag(context)),
        inner(problem.params.inner),
        entries(problem.params.entries),
        slots(problem.params.slots),
        count(static_cast<int>(problem.params.entries * problem.lanes())) {}

  // Members first, first + step, ..., as far as `end`.
  template <int N>
  __device__ void read(const Params& p, int first, int step, int end, T (&values)[N], unsigned (&targets)[N],
                       unsigned (&numbers)[N]) const {
    unsigned lanes[N];
#pragma unroll
    for (int n = 0; n < N; ++n) {
      int outer = min(first + n * step, count - 1);
      const int column = inner.peel(outer);
      numbers[n] = entries.peel(outer);
      values[n] = src[offset_of({outer, numbers[n], column}, p.src)];
      lanes[n] = outer * slots.divisor * inner.divisor + column;
    }
    read_keys(
        index, faults, p.keying, [&](int n) { return numbers[n]; }, [&](int n) { return first + n * step < end; },
        targets);
#pragma unroll
    for (int n = 0; n < N; ++n)
      targets[n] = targets[n] < slots.divisor ? targets[n] * inner.divisor + lanes[n] : kNoTarget;
  }

  __device__ T value_at(const Params& p, int number) const {
    const int column = inner.peel(number);
    const int entry = entries.peel(number);
    return src[offset_of({number, entry, column}, p.src)];
  }

  __device__ Three target_at(int number) const {
    const int column = inner.peel(number);
    const int slot = slots.peel(number);
    return {number, slot, column};
  }
};

}  // namespace millpond::scatter
