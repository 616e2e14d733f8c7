// Where pooling windows lie along one axis. Every pooling kernel, on every back end, asks these functions.
// `Int` is int where the sizes allow it, and otherwise Long.
#ifndef MILLPOND_POOL_PORTABLE_WINDOWS_H
#define MILLPOND_POOL_PORTABLE_WINDOWS_H

#include "core/portable/scalar.h"

namespace millpond {
namespace pool {

enum Placement : int { kSliding, kAdaptive, kFractional };

template <class Int>
struct Axis {
  Int length, outputs;
  Int taps;  // For adaptive windows, no less than the longest.
  Int stride, dilation, before, after;
};

MP_FN Axis<int> narrowed(Axis<Long> axis) {
  return {int(axis.length),   int(axis.outputs), int(axis.taps), int(axis.stride),
          int(axis.dilation), int(axis.before),  int(axis.after)};
}

// A window's taps are `origin + t * dilation`. Those with t in `real` fall on the input, and `padded` of them fall on
// the input or its padding.
template <class Int>
struct Window {
  Int origin;
  Range<Int> real;
  Int padded;
};

// How many taps lie less than `distance` past the origin.
template <class Int>
MP_FN Int taps_within(Axis<Int> axis, Int distance) {
  if (distance <= 0) return 0;
  return lesser(axis.taps, axis.dilation == 1 ? distance : ceil_div(distance, axis.dilation));
}

template <class Int>
MP_FN Window<Int> sliding_window(Axis<Int> axis, Int output) {
  const Int origin = output * axis.stride - axis.before;
  return {origin,
          {taps_within(axis, -origin), taps_within(axis, axis.length - origin)},
          taps_within(axis, axis.length + axis.after - origin)};
}

template <class Int>
MP_FN Window<Int> window_at(int placement, Axis<Int> axis, Int output) {
  if (placement == kSliding) return sliding_window(axis, output);
  const Int origin = output * axis.length / axis.outputs;
  const Int taps = ceil_div((output + 1) * axis.length, axis.outputs) - origin;
  return {origin, {0, taps}, taps};
}

// Whatever the sample, a fractional window starts at its even share of the axis, or one later. Rounding may move it
// one more; beyond that it is held, so that the backward pass can find it without the sample.
enum { kEarliestShift = -1, kLatestShift = 2 };

template <class Real>
MP_FN Window<Long> fractional_window(Axis<Long> axis, Long output, Real sample) {
  const Long last = axis.length - axis.taps;
  if (output == axis.outputs - 1) return {last, {0, axis.taps}, axis.taps};
  const Real step = static_cast<Real>(last) / static_cast<Real>(axis.outputs - 1);
  const Real u = sample > 0 ? lesser(sample, Real(1)) : Real(0);
  const Long drawn = static_cast<Long>((static_cast<Real>(output) + u) * step) - static_cast<Long>(u * step);
  const Long even = output * last / (axis.outputs - 1);
  const Long origin = clamped<Long>(clamped<Long>(drawn, even + kEarliestShift, even + kLatestShift), 0, last);
  return {origin, {0, axis.taps}, axis.taps};
}

// For a distance that is not negative. Most strides are 1 or 2, and need no division.
template <class Int>
MP_FN Int strides_in(Axis<Int> axis, Int distance) {
  return axis.stride <= 2 ? distance >> (axis.stride - 1) : distance / axis.stride;
}

// The outputs whose windows may hold input `x`. It is exact but for dilated and fractional windows.
template <class Int>
MP_FN Range<Int> outputs_near(int placement, Axis<Int> axis, Int x) {
  if (placement == kAdaptive) return {x * axis.outputs / axis.length, ceil_div((x + 1) * axis.outputs, axis.length)};
  if (placement == kFractional) {
    if (axis.outputs <= 1) return {0, axis.outputs};
    const Int last = axis.length - axis.taps;
    const Int earliest = greater<Int>(x - axis.taps + 1 - kLatestShift, 0);
    return {earliest * (axis.outputs - 1) / last,
            lesser<Int>((x + 1 - kEarliestShift) * (axis.outputs - 1) / last + 1, axis.outputs)};
  }
  const Int earliest = x + axis.before - (axis.taps - 1) * axis.dilation;
  return {earliest > 0 ? strides_in(axis, earliest + axis.stride - 1) : 0,
          lesser<Int>(strides_in(axis, x + axis.before) + 1, axis.outputs)};
}

// Which tap of a window from outputs_near falls on `x`, or -1.
template <class Int>
MP_FN Int tap_on(Axis<Int> axis, Window<Int> window, Int x) {
  const Int distance = x - window.origin;
  if (axis.dilation == 1) return distance;
  return distance % axis.dilation == 0 ? distance / axis.dilation : -1;
}

struct Divisor {
  Long fixed;  // 0 if there is none.
  Long counts_padding;
};

// One axis's factor of an average's divisor. A window of padding alone sums to 0, and stays 0.
template <class Int>
MP_FN Int counted_taps(Divisor divisor, Window<Int> window) {
  return greater<Int>(divisor.counts_padding != 0 ? window.padded : window.real.end - window.real.begin, 1);
}

template <class Real, class Int>
MP_FN Real divisor_of(Divisor divisor, Window<Int> z, Window<Int> y, Window<Int> x) {
  if (divisor.fixed != 0) return static_cast<Real>(divisor.fixed);
  return static_cast<Real>(counted_taps(divisor, z)) * static_cast<Real>(counted_taps(divisor, y)) *
         static_cast<Real>(counted_taps(divisor, x));
}

}  // namespace pool
}  // namespace millpond

#endif
