// bin_weight, for all the pixels of a stretch at once.
#pragma once

#include "roi/portable/geometry.h"

namespace millpond::roi {

// Calls `visit(pixel, weight)` for what a bin adds to each of `pixels`, counted from their first. A pixel may be
// visited several times, and never with a weight of 0.
template <class Real, class Visit>
__device__ void for_each_weight(int method, BoxAxis<Real> axis, int bin, int size, Range<int> pixels, Visit visit) {
  if (is_rounded(method)) {
    const Range<int> own = rounded_bin(method, axis, bin, size);
    const Real share = 1 / static_cast<Real>(own.end - own.begin);
    for (int pixel = max(own.begin, pixels.begin); pixel < min(own.end, pixels.end); ++pixel)
      visit(pixel - pixels.begin, share);
    return;
  }
  const Real share = 1 / static_cast<Real>(axis.samples);
  const Range<int> near = samples_near(axis, bin, static_cast<Real>(pixels.begin - 1), static_cast<Real>(pixels.end));
  for (int sample = near.begin; sample < near.end; ++sample) {
    const Tap<Real> tap = tap_at(sample_position(axis, bin, sample), size);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const int pixel = tap.low + side;
      if (tap.weights[side] != 0 && pixel >= pixels.begin && pixel < pixels.end)
        visit(pixel - pixels.begin, tap.weights[side] * share);
    }
  }
}

// The same for the whole axis, with the samples that share a pixel merged.
template <class Real, class Visit>
__device__ void for_each_merged_weight(BoxAxis<Real> axis, int bin, int size, Visit visit) {
  const auto [first, end] = samples_on_map(axis, bin, size);
  if (first >= end) return;
  const Real share = 1 / static_cast<Real>(axis.samples);
  Tap<Real> held = tap_at(sample_position(axis, bin, first), size);
  for (int sample = first + 1;;) {
    Tap<Real> next{};
    for (; sample < end && (next = tap_at(sample_position(axis, bin, sample), size)).low == held.low; ++sample)
      held.weights[0] += next.weights[0], held.weights[1] += next.weights[1];
    if (held.weights[0] != 0) visit(held.low, held.weights[0] * share);
    if (held.weights[1] != 0) {
      held = {held.low + 1, {held.weights[1], 0}};
    } else if (sample++ < end) {
      held = next;
    } else {
      return;
    }
  }
}

// For up to 32 pixels from `first`. Adds to `weights`, and returns a bit for each that it changed.
template <class Real>
__device__ unsigned weigh_pixels(int method, BoxAxis<Real> axis, int bin, int size, int first, int count,
                                 Real* weights) {
  unsigned touched = 0;
  for_each_weight(method, axis, bin, size, {first, first + count}, [&](int pixel, Real weight) {
    weights[pixel] += weight;
    touched |= 1u << pixel;
  });
  return touched;
}

}  // namespace millpond::roi
