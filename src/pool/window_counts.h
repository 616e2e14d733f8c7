// How many windows lie along an axis. `Int` is Long, or a symbolic size while a framework traces a graph, so these
// compare nothing with the length unless they must. No numerator is negative.
#pragma once

namespace millpond::pool {

template <class Int>
Int window_extent(const Int& taps, const Int& dilation) {
  return (taps - Int{1}) * dilation + Int{1};
}

template <class Int>
Int count_same_windows(const Int& length, const Int& stride) {
  return (length + stride - Int{1}) / stride;
}

// `ceil_mode` adds a window that hangs over the end, unless it would start in the padding there.
template <class Int>
Int count_windows(const Int& length, const Int& extent, const Int& stride, const Int& before, const Int& after,
                  bool ceil_mode) {
  const Int reach = length + before + after - extent;
  if (!ceil_mode) return reach / stride + Int{1};
  if (extent < after) return count_same_windows(reach, stride);
  if (extent < after + stride) return count_same_windows(length + before, stride);
  return count_same_windows(reach + stride, stride);
}

// A bound, which is exact if the windows divide the axis.
template <class Int>
Int longest_adaptive_window(const Int& length, const Int& outputs) {
  if (outputs < Int{2}) return length;
  if (length % outputs == Int{0}) return length / outputs;
  const Int whole = length / outputs;
  return whole + Int{2} < length ? whole + Int{2} : length;
}

}  // namespace millpond::pool
