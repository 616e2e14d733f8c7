#include "pool/cuda/layout.cuh"

#include <numeric>

namespace millpond::pool {
namespace {

bool is_packed(const void* data, std::size_t element_bytes, Five shape, Five strides, Long lanes) {
  const auto whole = [&](Long length, Long stride) { return length == 1 || stride % lanes == 0; };
  return strides.c == 1 && shape.c % lanes == 0 && whole(shape.n, strides.n) && whole(shape.z, strides.z) &&
         whole(shape.y, strides.y) && whole(shape.x, strides.x) &&
         cuda::is_aligned(data, lesser<std::size_t>(lanes * element_bytes, cuda::kVectorBytes));
}

Long vector_length(const Problem& problem) { return cuda::kVectorBytes / size_of(problem.dtype); }

bool strides_fit(Five shape, Five strides) {
  return offset_of({0, 0, shape.z - 1, shape.y - 1, shape.x - 1}, strides) < kMaxCoordinate &&
         (shape.n == 1 || strides.n < kMaxInt) && strides.c < kMaxInt / cuda::kVectorBytes;
}

Strides used_strides(Five shape, Five strides) {
  const auto used = [](Long length, Long stride) { return length > 1 ? static_cast<int>(stride) : 0; };
  return {used(shape.n, strides.n), static_cast<int>(strides.c), used(shape.z, strides.z), used(shape.y, strides.y),
          used(shape.x, strides.x)};
}

// An Lp gradient reads the input too, and its first pass the output's gradient.
Five extra_shape(const Problem& problem) {
  if (problem.operation == Operation::kLpBackward) return problem.input_shape();
  return problem.operation == Operation::kLp ? problem.output_shape() : Five{1, 1, 1, 1, 1};
}

}  // namespace

bool input_is_packed(const Problem& problem) {
  const auto packed = [&](const void* data, Five strides) {
    return is_packed(data, size_of(problem.dtype), problem.input_shape(), strides, vector_length(problem));
  };
  return packed(problem.writes_input_side() ? problem.result : problem.source, problem.params.input) &&
         (problem.operation != Operation::kLpBackward || packed(problem.extra, problem.params.extra));
}

bool output_is_packed(const Problem& problem) {
  const Params& p = problem.params;
  const Long lanes = vector_length(problem);
  return is_packed(problem.writes_input_side() ? problem.source : problem.result, size_of(problem.dtype),
                   problem.output_shape(), p.output, lanes) &&
         (p.recorded == kNoPositions || is_packed(problem.positions, p.recorded == kPlaces ? 1 : sizeof(Long),
                                                  problem.output_shape(), p.positions, lanes));
}

bool fits_32_bits(const Problem& problem) {
  const Params& p = problem.params;
  if (!coordinates_fit_int(p)) return false;
  const Long pixels = greater(input_plane(&p), output_plane(&p));
  return problem.outputs() > 0 && pixels < kMaxCoordinate && p.batch * p.channels < kMaxCoordinate &&
         p.batch * ceil_div<Long>(p.channels, 2) * pixels < kMaxInt - kMaxCoordinate / 2 &&
         strides_fit(problem.input_shape(), p.input) && strides_fit(problem.output_shape(), p.output) &&
         strides_fit(problem.output_shape(), p.positions) && strides_fit(extra_shape(problem), p.extra);
}

bool pads_less_than_kernel(const Params& params) {
  for (const Axis<Long>& axis : {params.z, params.y, params.x}) {
    if (axis.dilation != 1 || axis.before >= axis.taps || axis.after >= axis.taps) return false;
  }
  return params.placement == kSliding;
}

Geometry geometry_of(const Problem& problem) {
  const Params& p = problem.params;
  const auto quick = [](Axis<Long> axis) {
    return QuickAxis{narrowed(axis),
                     Divider(axis.length),
                     Divider(axis.outputs),
                     Divider(axis.taps),
                     Divider(axis.stride),
                     Divider(axis.dilation),
                     static_cast<int>(axis.dilation / std::gcd(axis.dilation, axis.stride))};
  };
  return {p.placement, p.recorded, quick(p.z), quick(p.y), quick(p.x), p.divisor, p.norm};
}

Layout layout_of(const Problem& problem, int lanes, bool adjacent) {
  const Params& p = problem.params;
  Layout layout{geometry_of(problem)};
  layout.input = used_strides(problem.input_shape(), p.input);
  layout.output = used_strides(problem.output_shape(), p.output);
  layout.positions = used_strides(problem.output_shape(), p.positions);
  layout.extra = used_strides(extra_shape(problem), p.extra);
  layout.channels_inner = adjacent || (p.channels > 1 && p.input.c < p.input.x);
  layout.packed_output = output_is_packed(problem);
  const Strides& s = layout.input;
  layout.paired_input =
      s.x == 1 && (layout.x.length | s.n | s.c | s.z | s.y) % 2 == 0 &&
      cuda::is_aligned(problem.writes_input_side() ? problem.result : problem.source, 2 * size_of(problem.dtype));

  // Planar images are one long row of channels, which fills the lanes however few each image has.
  const auto continues = [&](Five strides) { return strides.n == strides.c * p.channels; };
  const bool merged = !layout.channels_inner && continues(p.input) && continues(p.output) && continues(p.positions) &&
                      continues(p.extra);
  layout.batch = merged ? 1 : p.batch;
  layout.channels = static_cast<int>(merged ? p.batch * p.channels : p.channels);
  layout.groups = Divider(ceil_div(layout.channels, lanes));
  // Interleaved channels that are not vectors are dealt out, so that neighbouring threads read neighbouring elements.
  const bool dealt = layout.channels_inner && !adjacent;
  layout.group_step = dealt ? 1 : lanes;
  layout.lane_step = dealt ? layout.groups.divisor : 1;
  return layout;
}

}  // namespace millpond::pool
