// The windows that most models use, 2x2 with stride 2 and 3x3 with stride 1 or 2, over any depth.
// With these sizes as constants, a thread issues all its loads before it waits for one.
#pragma once

#include "pool/cuda/staged.cuh"

namespace millpond::pool {

template <int K, int S>
struct Small {
  static constexpr int kKernel = K;
  static constexpr int kStride = S;
  static constexpr bool kIsDilated = false;

  static constexpr Slots slots(bool has_places) {
    return S > 1 ? kShrinkingSlots : has_places ? kEqualSlots : kEqualSlotsWithoutPlaces;
  }

  // Lets the compiler fold the window arithmetic.
  __device__ static Axis<int> fixed(Axis<int> axis) {
    return {axis.length, axis.outputs, K, S, 1, axis.before, axis.after};
  }

  // The tap of a window from `origin`, or if that is padding the nearest real one.
  __device__ static int nearest_tap(const QuickAxis& axis, int origin, int tap) {
    return clamped(origin + tap, 0, axis.length - 1) - origin;
  }
};

// At a stride of 1, outputs that are a dilation apart share their taps as neighbours otherwise do.
template <int K>
struct Dilated : Small<K, 1> {
  static constexpr bool kIsDilated = true;

  __device__ static QuickAxis fixed(QuickAxis axis) {
    axis.taps = K, axis.stride = 1;
    return axis;
  }

  __device__ static int nearest_tap(const QuickAxis& axis, int origin, int tap) {
    return clamped(tap, dilations_in(axis, max(axis.dilation - 1 - origin, 0)),
                   dilations_in(axis, axis.length - 1 - origin));
  }
};

inline bool is_small(const Problem& problem, int kernel, int stride) {
  const Params& p = problem.params;
  return p.y.taps == kernel && p.x.taps == kernel && p.y.stride == stride && p.x.stride == stride;
}

inline bool has_small_windows(const Problem& problem) {
  return problem.dtype != DType::kFloat64 && pads_less_than_kernel(problem.params) &&
         kernel_volume(problem) <= kPlacesInByte &&
         (is_small(problem, 2, 2) || is_small(problem, 3, 2) || is_small(problem, 3, 1));
}

template <class Visit>
void with_small_windows(const Problem& problem, Visit&& visit) {
  if (is_small(problem, 2, 2)) return visit(Small<2, 2>{});
  if (is_small(problem, 3, 2)) return visit(Small<3, 2>{});
  visit(Small<3, 1>{});
}

}  // namespace millpond::pool
