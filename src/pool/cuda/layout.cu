#include "pool/cuda/layout.cuh"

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

}  // namespace

bool input_is_packed(const Problem& problem) {
  return is_packed(problem.writes_input_side() ? problem.result : problem.source, size_of(problem.dtype),
                   problem.input_shape(), problem.params.input, vector_length(problem));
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
         strides_fit(problem.output_shape(), p.positions);
}

bool pads_less_than_kernel(const Params& params) {
  for (const Axis<Long>& axis : {params.z, params.y, params.x}) {
    if (axis.dilation != 1 || axis.before >= axis.taps || axis.after >= axis.taps) return false;
  }
  return params.placement == kSliding;
}

Geometry geometry_of(const Problem& problem) {
  const Params& p = problem.params;
  return {p.placement, p.recorded,        narrowed(p.z),     narrowed(p.y),         narrowed(p.x),
          p.divisor,   Divider(p.x.taps), Divider(p.y.taps), Divider(p.x.dilation), Divider(p.y.dilation)};
}

Layout layout_of(const Problem& problem, int lanes, bool adjacent) {
  const Params& p = problem.params;
  Layout layout{geometry_of(problem)};
  layout.input = used_strides(problem.input_shape(), p.input);
  layout.output = used_strides(problem.output_shape(), p.output);
  layout.positions = used_strides(problem.output_shape(), p.positions);
  layout.channels_first = adjacent || (p.channels > 1 && p.input.c < p.input.x);
  layout.packed_output = output_is_packed(problem);
  const Strides& s = layout.input;
  layout.paired_input =
      s.x == 1 && (layout.x.length | s.n | s.c | s.z | s.y) % 2 == 0 &&
      cuda::is_aligned(problem.writes_input_side() ? problem.result : problem.source, 2 * size_of(problem.dtype));

  // Planar images are one long row of channels, which fills the lanes however few each image has.
  const auto continues = [&](Five strides) { return strides.n == strides.c * p.channels; };
  const bool merged = !layout.channels_first && continues(p.input) && continues(p.output) && continues(p.positions);
  layout.batch = merged ? 1 : p.batch;
  layout.channels = static_cast<int>(merged ? p.batch * p.channels : p.channels);
  layout.groups = Divider(ceil_div(layout.channels, lanes));
  // Interleaved channels that are not vectors are dealt out, so that neighbouring threads read neighbouring elements.
  const bool dealt = layout.channels_first && !adjacent;
  layout.group_step = dealt ? 1 : lanes;
  layout.lane_step = dealt ? layout.groups.divisor : 1;
  return layout;
}

}  // namespace millpond::pool
