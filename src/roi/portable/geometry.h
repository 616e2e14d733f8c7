// Where a box's bins and samples lie along one axis, and what each pixel weighs. Every ROI kernel, forward and
// backward, asks these functions, so a backward pass is the transpose of its forward pass by construction.
#ifndef MILLPOND_ROI_PORTABLE_GEOMETRY_H
#define MILLPOND_ROI_PORTABLE_GEOMETRY_H

#include "core/portable/scalar.h"

namespace millpond {
namespace roi {

enum Method : int { kAlign, kAlignMax, kAlignRotated, kPool, kPsAlign, kPsPool };

MP_FN bool is_rounded(int method) { return method == kPool || method == kPsPool; }
MP_FN bool is_position_sensitive(int method) { return method == kPsAlign || method == kPsPool; }
// Whether a pixel's weight in a bin is a product of one for each axis.
MP_FN bool separates(int method) { return method != kAlignMax && method != kAlignRotated; }

template <class Real>
struct BoxAxis {
  Real start, bin;
  int samples;  // Per bin.
};

// Any real, NaN included, as an integer within [low, high], which are not negative.
template <class Real>
MP_FN int held(Real value, int low, int high) {
#ifdef __CUDA_ARCH__  // Its conversions saturate, and make nothing positive of NaN.
  return clamped(sizeof(Real) == 4 ? __float2int_rz(value) : __double2int_rz(value), low, high);
#else
  if (value >= static_cast<Real>(high)) return high;
  return value > static_cast<Real>(low) ? static_cast<int>(value) : low;
#endif
}

enum { kMostSamples = 1 << 30, kMostFixedSamples = 256 };

template <class Real>
MP_FN BoxAxis<Real> sampled_axis(Real start, Real length, int bins, int sampling_ratio, bool aligned) {
  const Real bin = (aligned ? length : greater(length, Real(1))) / static_cast<Real>(bins);
  return {start, bin, sampling_ratio > 0 ? sampling_ratio : held(ceil(bin), 0, kMostSamples)};
}

template <class Real>
MP_FN BoxAxis<Real> rounded_axis(int method, Real low, Real high, int bins) {
  const Real length = round(high) - round(low) + Real(method == kPool ? 1 : 0);
  return {round(low), greater(length, Real(1)) / static_cast<Real>(bins), 1};
}

// The pixels of a rounded bin. ps_roi_pool never reads the last one of an axis.
template <class Real>
MP_FN Range<int> rounded_bin(int method, BoxAxis<Real> axis, int bin, int size) {
  const int limit = method == kPsPool ? size - 1 : size;
  return {held(axis.start + floor(static_cast<Real>(bin) * axis.bin), 0, limit),
          held(axis.start + ceil(static_cast<Real>(bin + 1) * axis.bin), 0, limit)};
}

template <class Real>
MP_FN Real sample_position(BoxAxis<Real> axis, int bin, int sample) {
  return axis.start + static_cast<Real>(bin) * axis.bin +
         (static_cast<Real>(sample) + Real(0.5f)) * axis.bin / static_cast<Real>(axis.samples);
}

// Of `count` cells of width `step` from `origin`, at least those that meet [low, high].
template <class Real>
MP_FN Range<int> cells_near(Real origin, Real step, int count, Real low, Real high) {
  if (!(step > 0 || step < 0)) return {0, count};
  const Real a = (low - origin) / step;
  const Real b = (high - origin) / step;
  return {held(floor(lesser(a, b) - Real(0.125f)), 0, count), held(floor(greater(a, b) + Real(1.125f)), 0, count)};
}

template <class Real>
MP_FN Range<int> bins_near(BoxAxis<Real> axis, int bins, Real low, Real high) {
  return cells_near(axis.start, axis.bin, bins, low, high);
}

// A huge box has more samples than any loop could visit; only these can land in [low, high].
template <class Real>
MP_FN Range<int> samples_near(BoxAxis<Real> axis, int bin, Real low, Real high) {
  if (axis.samples <= 4) return {0, axis.samples};
  Range<int> near = cells_near(axis.start + static_cast<Real>(bin) * axis.bin,
                               axis.bin / static_cast<Real>(axis.samples), axis.samples, low, high);
  // Adaptive samples are over half a pixel apart. More than that allows is rounding error from far away.
  near.end = lesser(near.end, near.begin + held(2 * (high - low) + 4, kMostFixedSamples, kMostSamples - 1));
  return near;
}

template <class Real>
MP_FN Range<int> samples_on_map(BoxAxis<Real> axis, int bin, int size) {
  return samples_near(axis, bin, Real(-1), static_cast<Real>(size));
}

// A sample reads pixel `low` and the next. A pixel of weight 0 is not read.
template <class Real>
struct Tap {
  int low;
  Real weights[2];
};

template <class Real>
MP_FN Tap<Real> tap_at(Real position, int size) {
  if (!(position >= -1 && position <= static_cast<Real>(size))) return {0, {0, 0}};
  const int low = held(position, 0, size - 1);
  const Real fraction = low < size - 1 ? greater(position, Real(0)) - static_cast<Real>(low) : Real(0);
  return {low, {1 - fraction, fraction}};
}

template <class Real>
MP_FN Real weight_on(Tap<Real> tap, int pixel) {
  if (pixel == tap.low) return tap.weights[0];
  return pixel == tap.low + 1 ? tap.weights[1] : Real(0);
}

// A pixel's share of a bin's mean, along one axis.
template <class Real>
MP_FN Real bin_weight(int method, BoxAxis<Real> axis, int bin, int pixel, int size) {
  if (is_rounded(method)) {
    const Range<int> pixels = rounded_bin(method, axis, bin, size);
    return pixel >= pixels.begin && pixel < pixels.end ? 1 / static_cast<Real>(pixels.end - pixels.begin) : Real(0);
  }
  const Range<int> near = samples_near(axis, bin, static_cast<Real>(pixel - 1), static_cast<Real>(pixel + 1));
  Real sum = 0;
  for (int sample = near.begin; sample < near.end; ++sample) {
    sum += weight_on(tap_at(sample_position(axis, bin, sample), size), pixel);
  }
  return sum > 0 ? sum / static_cast<Real>(axis.samples) : Real(0);
}

// At least the pixels that positions in [low, high] can read.
template <class Real>
MP_FN Range<int> pixels_reached(Real low, Real high, int size) {
  if (high < Real(-1.5f) || low > static_cast<Real>(size) + Real(0.5f)) return {0, 0};
  return {held(low - Real(0.0625f), 0, size - 1), held(high + Real(2.0625f), 1, size)};
}

// Whether a bin may read any of `count` pixels from `first`.
template <class Real>
MP_FN bool may_reach(BoxAxis<Real> axis, int bin, int first, int count) {
  const Real start = axis.start + static_cast<Real>(bin) * axis.bin;
  const Real end = axis.start + static_cast<Real>(bin + 1) * axis.bin;
  return bool(int(greater(start, end) >= static_cast<Real>(first) - Real(1.125f)) &
              int(lesser(start, end) <= static_cast<Real>(first + count) + Real(0.125f)));
}

}  // namespace roi
}  // namespace millpond

#endif
