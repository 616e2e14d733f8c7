// A bin of so few samples that listing them would cost more than it saves.
#pragma once

#include "roi/tap_lists.h"
#include "runtime/cuda/pack.cuh"

namespace millpond::roi {

// A Map, as far as a bin needs it.
struct NearMap {
  int c, y, x, height, width;
};

// The mean of sum_samples for a constant ratio, a row at a time and without branches. A pixel of weight 0 is not added.
template <int kSamples, class Real, class Load>
__device__ Real mean_of_few(NearMap map, BoxAxis<Real> rows, BoxAxis<Real> columns, int row, int column, Load load) {
  WeightedTap<Real> down[2 * kSamples], across[2 * kSamples];
  const auto list = [](BoxAxis<Real> axis, int bin, int size, int stride, WeightedTap<Real>* taps) {
#pragma unroll
    for (int sample = 0; sample < kSamples; ++sample) {
      const Tap<Real> tap = tap_at(sample_position<Real>({axis.start, axis.bin, kSamples}, bin, sample), size);
      taps[2 * sample] = {tap.low * stride, tap.weights[0]};
      taps[2 * sample + 1] = {min(tap.low + 1, size - 1) * stride, tap.weights[1]};
    }
  };
  list(rows, row, map.height, map.y, down);
  list(columns, column, map.width, map.x, across);
  Real sum = 0;
#pragma unroll
  for (const auto y : down) {
    Real line = 0;
#pragma unroll
    for (const auto x : across) {
      const Real value = widen(load(y.offset + x.offset));
      line = x.weight != 0 ? fma(x.weight, value, line) : line;
    }
    sum = y.weight != 0 ? fma(y.weight, line, sum) : sum;
  }
  return sum / (kSamples * kSamples);
}

}  // namespace millpond::roi
