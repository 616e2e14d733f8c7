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

// The divisions by an axis's sizes, of numbers that are not negative. The functions below take any type of axis, `A`,
// so that a back end can overload these for one that divides sooner.
template <class Int>
MP_FN Int per_output(Axis<Int> axis, Int number) {
  return number / axis.outputs;
}
template <class Int>
MP_FN Int per_input(Axis<Int> axis, Int number) {
  return number / axis.length;
}
template <class Int>
MP_FN Int dilations_in(Axis<Int> axis, Int distance) {
  return axis.dilation == 1 ? distance : distance / axis.dilation;
}
template <class Int>
MP_FN Int strides_in(Axis<Int> axis, Int distance) {
  return axis.stride <= 2 ? distance >> (axis.stride - 1) : distance / axis.stride;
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
template <class Int, class A>
MP_FN Int taps_within(A axis, Int distance) {
  if (distance <= 0) return 0;
  return lesser(axis.taps, dilations_in(axis, distance + axis.dilation - 1));
}

template <class Int, class A>
MP_FN Window<Int> sliding_window(A axis, Int output) {
  const Int origin = output * axis.stride - axis.before;
  return {origin,
          {taps_within(axis, -origin), taps_within(axis, axis.length - origin)},
          taps_within(axis, axis.length + axis.after - origin)};
}

template <class Int, class A>
MP_FN Window<Int> window_at(int placement, A axis, Int output) {
  if (placement == kSliding) return sliding_window(axis, output);
  const Int origin = per_output(axis, output * axis.length);
  const Int taps = per_output(axis, (output + 1) * axis.length + axis.outputs - 1) - origin;
  return {origin, {0, taps}, taps};
}

// Whatever the sample, a fractional window starts at its even share of the axis, or one later. Rounding may move it
// one more; beyond that it is held, so that the backward pass can find it without the sample.
enum { kEarliestShift = -1, kLatestShift = 2 };

template <class Int, class Real>
MP_FN Window<Int> fractional_window(Axis<Int> axis, Int output, Real sample) {
  const Int last = axis.length - axis.taps;
  if (output == axis.outputs - 1) return {last, {0, axis.taps}, axis.taps};
  const Real step = static_cast<Real>(last) / static_cast<Real>(axis.outputs - 1);
  const Real u = sample > 0 ? lesser(sample, Real(1)) : Real(0);
  const Int drawn = static_cast<Int>((static_cast<Real>(output) + u) * step) - static_cast<Int>(u * step);
  const Int even = output * last / (axis.outputs - 1);
  const Int origin = clamped<Int>(clamped<Int>(drawn, even + kEarliestShift, even + kLatestShift), 0, last);
  return {origin, {0, axis.taps}, axis.taps};
}

// The outputs whose windows may hold input `x`. It is exact but for dilated and fractional windows.
template <class Int, class A>
MP_FN Range<Int> outputs_near(int placement, A axis, Int x) {
  if (placement == kAdaptive)
    return {per_input(axis, x * axis.outputs), per_input(axis, (x + 1) * axis.outputs + axis.length - 1)};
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

// Which tap of a window falls on `x`, which is not before it; or -1 if a dilated window steps over it.
template <class Int, class A>
MP_FN Int tap_on(A axis, Window<Int> window, Int x) {
  const Int tap = dilations_in(axis, x - window.origin);
  return tap * axis.dilation == x - window.origin ? tap : -1;
}

template <class Int, class A>
MP_FN Int tap_in(int placement, A axis, Int output, Int x) {
  return tap_on<Int>(axis, window_at<Int>(placement, axis, output), x);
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
