// For the gradients that are written as a gather: the windows that hold an input, along one axis.
#pragma once

#include "pool/cuda/layout.cuh"

namespace millpond::pool {

// Outputs. Dilation leaves only every few.
struct Covering {
  int begin, end, step;
};

__device__ inline Covering covering(int placement, const QuickAxis& axis, int input) {
  if (!has_extent(axis)) return {0, 1, 1};
  Range<int> near = outputs_near(placement, axis, input);
  if (axis.dilation > 1) {
    while (near.begin < near.end && tap_on(axis, sliding_window(axis, near.begin), input) < 0) ++near.begin;
  }
  return {near.begin, near.end, axis.period};
}

inline Long most_covering(int placement, const QuickAxis& axis) {
  if (placement == kAdaptive) return lesser(axis.outputs, ceil_div(axis.outputs, axis.length) + 1);
  return lesser(axis.outputs, (axis.taps - 1) * axis.dilation / (axis.stride * axis.period) + 1);
}

}  // namespace millpond::pool
