// What a problem's strides allow.
#include <algorithm>

#include "pool/problem.h"

namespace millpond::pool {

Five dense_strides(Five shape, bool channels_last) {
  const Dims dims{shape.n, shape.c, shape.z, shape.y, shape.x};
  return as_five(channels_last ? channels_last_strides(dims) : contiguous_strides(dims), 3, 0);
}

bool is_dense(Five shape, Five strides, bool channels_last) {
  const Five dense = dense_strides(shape, channels_last);
  const auto axes = {&Five::n, &Five::c, &Five::z, &Five::y, &Five::x};
  return std::all_of(axes.begin(), axes.end(),
                     [&](auto axis) { return shape.*axis <= 1 || strides.*axis == dense.*axis; });
}

bool offsets_fit_int(const Problem& problem) {
  const Params& p = problem.params;
  const auto reach = [](Five shape, Five strides) {
    return offset_of({shape.n - 1, shape.c - 1, shape.z - 1, shape.y - 1, shape.x - 1}, strides);
  };
  // A row's offset is taken at its window's origin, which may lie in the padding.
  const auto input_fits = [&](Five strides) {
    return reach(problem.input_shape(), strides) <= kMaxCoordinate &&
           (p.x.before + p.x.after + p.x.stride) * static_cast<double>(strides.x) < kMaxCoordinate;
  };
  const Five outputs = problem.output_shape();
  const bool extra_fits = problem.operation == Operation::kLpBackward
                              ? input_fits(p.extra)
                              : reach({p.batch, p.channels, 1, 1, 3}, p.extra) <= kMaxCoordinate;
  return coordinates_fit_int(p) && input_fits(p.input) && extra_fits &&
         std::max({problem.inputs(), problem.outputs(), reach(outputs, p.output), reach(outputs, p.positions)}) <=
             kMaxCoordinate;
}

}  // namespace millpond::pool
