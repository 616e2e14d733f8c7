// The pixels that each bin reads along one axis, with their weights, worked out once per box by the tuned kernels.
// Samples that share a pixel are merged, so a bin reads about half as often as it would sample by sample.
#pragma once

#include "roi/portable/geometry.h"

namespace millpond::roi {

template <class Real>
struct alignas(2 * sizeof(Real)) WeightedTap {
  int offset;  // The pixel times its stride.
  Real weight;
};

// The most taps that a bin of this box can have.
template <class Real>
MP_FN int taps_per_bin(int method, BoxAxis<Real> axis, int sampling_ratio, int size) {
  if (is_rounded(method)) return held(axis.bin + 3, 1, size);
  return sampling_ratio > 0 ? 2 * sampling_ratio : lesser(axis.samples + 3, size);
}

// Fills `taps`, which has room for `capacity`, and returns their number.
template <class Real>
MP_FN int list_taps(int method, BoxAxis<Real> axis, int bin, int size, int stride, int capacity,
                    WeightedTap<Real>* taps) {
  int count = 0;
  if (is_rounded(method)) {
    const Range<int> pixels = rounded_bin(method, axis, bin, size);
    const Real weight = 1 / static_cast<Real>(pixels.end - pixels.begin);
    for (; count < lesser(pixels.end - pixels.begin, capacity); ++count)
      taps[count] = {(pixels.begin + count) * stride, weight};
    return count;
  }
  const Real share = 1 / static_cast<Real>(axis.samples);
  const Range<int> near = samples_on_map(axis, bin, size);
  for (int sample = near.begin; sample < near.end; ++sample) {
    const Tap<Real> tap = tap_at(sample_position(axis, bin, sample), size);
    for (int side = 0; side < 2; ++side) {
      if (tap.weights[side] == 0) continue;
      const int offset = (tap.low + side) * stride;
      const int known = count > 0 && taps[count - 1].offset == offset   ? count - 1
                        : count > 1 && taps[count - 2].offset == offset ? count - 2
                                                                        : -1;
      if (known >= 0) {
        taps[known].weight += tap.weights[side] * share;
      } else if (count < capacity) {
        taps[count++] = {offset, tap.weights[side] * share};
      }
    }
  }
  return count;
}

}  // namespace millpond::roi
