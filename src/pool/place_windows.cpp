// From the caller's description of the windows to checked axes.
#include <array>

#include "core/checks.h"
#include "pool/problem.h"
#include "pool/window_counts.h"

namespace millpond::pool {
namespace {

Long value_for(const char* name, const Dims& values, int rank, int axis, Long least, Long if_empty = -1) {
  if (values.size() == 0 && if_empty >= 0) return if_empty;
  require(values.size() == 1 || values.size() == rank, name, " is ", values, ", but must be one integer or ", rank);
  const int at = values.size() == 1 ? 0 : axis;
  require(values[at] >= least && values[at] <= kMaxInt, name, "[", at, "] is ", values[at], ", but must be from ",
          least, " to 2^31 - 1");
  return values[at];
}

void pad(Axis<Long>& axis, const PoolWindows& windows, int number, Long extent) {
  if (windows.rule == WindowRule::kSame) {
    const Long total =
        greater<Long>((count_same_windows(axis.length, axis.stride) - 1) * axis.stride + extent - axis.length, 0);
    axis.before = total / 2;
    axis.after = total - axis.before;
  } else if (windows.rule == WindowRule::kPadded) {
    axis.before = value_for("padding", windows.padding, 2 * windows.rank, 2 * number, 0, 0);
    axis.after = value_for("padding", windows.padding, 2 * windows.rank, 2 * number + 1, 0, 0);
  } else {
    axis.before = axis.after = value_for("padding", windows.padding, windows.rank, number, 0, 0);
    require(axis.before <= axis.taps / 2, "padding[", number, "] is ", axis.before, ", but must be at most ",
            axis.taps / 2, " (half of kernel_size[", number, "] = ", axis.taps, ", rounded down)");
  }
}

Axis<Long> sliding_axis(Long length, const PoolWindows& windows, int number) {
  Axis<Long> axis{length, 0, 0, 0, 0, 0, 0};
  axis.taps = value_for("kernel_size", windows.kernel_size, windows.rank, number, 1);
  axis.stride = value_for("stride", windows.stride, windows.rank, number, 1, axis.taps);
  axis.dilation = value_for("dilation", windows.dilation, windows.rank, number, 1, 1);
  const Long extent = window_extent(axis.taps, axis.dilation);
  pad(axis, windows, number, extent);

  const Long slack = length + axis.before + axis.after - extent + (windows.ceil_mode ? axis.stride - 1 : 0);
  require(slack >= 0, "the output would be empty: kernel_size[", number, "] = ", axis.taps, " with dilation ",
          axis.dilation, " spans ", extent, " elements, but the padded input has only ",
          length + axis.before + axis.after);
  axis.outputs = count_windows(length, extent, axis.stride, axis.before, axis.after, windows.ceil_mode);
  // Values that no window uses would only overflow offsets, and keep tuned kernels from applying.
  if (axis.taps == 1) axis.dilation = 1;
  if (axis.outputs == 1) axis.stride = lesser(axis.stride, extent);
  return axis;
}

Axis<Long> counted_axis(Long length, const PoolWindows& windows, int number) {
  require(length <= kMaxInt, "pooled axis ", number, " has length ", length, ", but may have at most 2^31 - 1");
  const Long outputs = value_for("output_size", windows.output_size, windows.rank, number, 0);
  if (windows.rule == WindowRule::kAdaptive) {
    const Long longest = longest_adaptive_window(length, outputs);
    return {length, outputs, longest, longest, 1, 0, 0};
  }
  const Long kernel = value_for("kernel_size", windows.kernel_size, windows.rank, number, 1);
  require(outputs + kernel - 1 <= length && kernel <= length, "output_size[", number, "] = ", outputs,
          " windows of kernel_size ", kernel, " do not fit an input of length ", length);
  return {length, outputs, kernel, 1, 1, 0, 0};
}

}  // namespace

void check_rank(const char* name, const Dims& shape, int rank) {
  require(rank >= 1 && rank <= 3, "the number of pooled axes is ", rank, ", but must be 1, 2 or 3");
  require(shape.size() == rank + 1 || shape.size() == rank + 2, name, " has shape ", shape, ", but must have ",
          rank + 1, " axes, or ", rank + 2, " with a batch");
  count_elements(name, shape);
}

Five as_five(const Dims& values, int rank, Long fill) {
  const int last = values.size() - 1;
  return {last > rank ? values[0] : fill, values[last - rank], rank > 2 ? values[last - 2] : fill,
          rank > 1 ? values[last - 1] : fill, values[last]};
}

Params place_windows(const Dims& input_shape, const PoolWindows& windows) {
  check_rank("input", input_shape, windows.rank);
  const Five shape = as_five(input_shape, windows.rank, 1);
  const bool adaptive = windows.rule == WindowRule::kAdaptive;
  require(shape.z * shape.y * shape.x > 0 && (shape.c > 0 || adaptive), "input has shape ", input_shape,
          ", but only its batch may be empty");
  require(windows.rule != WindowRule::kFractional || windows.rank > 1, "fractional windows need 2 or 3 pooled axes");

  Params params{};
  params.batch = shape.n;
  params.channels = shape.c;
  params.rank = windows.rank;
  params.placement = windows.rule == WindowRule::kFractional ? kFractional : adaptive ? kAdaptive : kSliding;
  params.z = params.y = {1, 1, 1, 1, 1, 0, 0};
  const std::array axes = {&params.z, &params.y, &params.x};
  bool divides_evenly = adaptive;
  for (int number = 0; number < windows.rank; ++number) {
    const Long length = input_shape[input_shape.size() - windows.rank + number];
    Axis<Long>& axis = *axes[3 - windows.rank + number];
    axis = params.placement == kSliding ? sliding_axis(length, windows, number) : counted_axis(length, windows, number);
    divides_evenly = divides_evenly && axis.outputs > 0 && length % axis.outputs == 0;
  }
  if (divides_evenly) params.placement = kSliding;
  count_elements("the output", output_shape_of(input_shape, params));
  return params;
}

Dims output_shape_of(const Dims& input_shape, const Params& params) {
  Dims shape = input_shape;
  const std::array outputs = {params.x.outputs, params.y.outputs, params.z.outputs};
  for (int back = 0; back < params.rank; ++back) shape[shape.size() - 1 - back] = outputs[back];
  return shape;
}

bool places_fit_a_byte(const Params& params) {
  return params.placement != kFractional && params.z.taps * params.y.taps <= kPlacesInByte &&
         params.z.taps * params.y.taps * params.x.taps <= kPlacesInByte;
}

}  // namespace millpond::pool
