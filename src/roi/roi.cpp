// The public ROI functions: check the tensors, then hand a Problem to the device's back end.
#include "millpond/roi.h"

#include "core/checks.h"
#include "roi/problem.h"

namespace millpond {
namespace {

using roi::Problem;

static_assert(kMaxPyramidLevels == roi::kMostLevels && kMaxSamplingRatio == roi::kMostFixedSamples);
static_assert(static_cast<int>(RoiMethod::kPsPool) == roi::kPsPool);

// Pixel positions are exact in float32 up to here, and a winner's number fits in an int32.
constexpr Long kMaxSide = Long{1} << 24;
constexpr Long kMaxPixels = kMaxInt;
constexpr Long kMaxBins = Long{1} << 24;

void bind_options(roi::Params& p, const RoiParams& params, std::size_t levels) {
  require(levels >= 1 && levels <= kMaxPyramidLevels && levels == params.spatial_scales.size(), "there are ", levels,
          " maps and ", params.spatial_scales.size(), " scales, but must be as many of each, from 1 to ",
          kMaxPyramidLevels);
  require(params.method <= RoiMethod::kPsPool && params.method >= RoiMethod::kAlign, "the method is unknown");
  require(params.sampling_ratio <= kMaxSamplingRatio, "sampling_ratio is ", params.sampling_ratio,
          ", but must be at most ", kMaxSamplingRatio);
  p.method = static_cast<int>(params.method);
  p.sampling_ratio = params.sampling_ratio;
  p.aligned = params.aligned || params.method == RoiMethod::kPsAlign;
  p.clockwise = params.clockwise;
  p.levels = static_cast<int>(levels);
  p.canonical_level = params.canonical_map;
  p.canonical_size = number_of(params.canonical_size);
}

roi::Map describe_map(const ConstTensorView& map, double scale, int method) {
  const int last = map.shape.size() - 1;
  const bool is_3d = last == 4;
  const Long depth = is_3d ? map.shape[2] : 1;
  const Long height = map.shape[last - 1];
  const Long width = map.shape[last];
  // The max mode numbers samples, of which there may be two per pixel along each axis.
  const Long numbered = method == roi::kAlignMax ? (2 * height + 512) * (2 * width + 512) : depth * height * width;
  require(lesser(depth, lesser(height, width)) > 0 && greater(depth, greater(height, width)) <= kMaxSide &&
              numbered <= kMaxPixels && map.shape[0] <= kMaxSide,
          "input has shape ", map.shape,
          ", but needs at most 2^24 images, sides from 1 to 2^24, and under 2^31 pixels (2^28 in max mode)");
  return {
      map.strides[0],   map.strides[1],          is_3d ? map.strides[2] : 0, map.strides[last - 1],   map.strides[last],
      number_of(scale), static_cast<int>(depth), static_cast<int>(height),   static_cast<int>(width), 0};
}

void bind_maps(Problem& problem, const std::vector<ConstTensorView>& maps, const RoiParams& params) {
  roi::Params& p = problem.params;
  const Dims& first = maps[0].shape;
  const bool plain_align = params.method == RoiMethod::kAlign;
  require(first.size() == 4 || (first.size() == 5 && plain_align && p.levels == 1), "input has shape ", first,
          ", but must be [N, C, H, W]");
  require(p.levels == 1 || plain_align, "there are ", p.levels, " maps, but only roi_align takes a pyramid");
  check_float("input", maps[0].dtype);
  problem.dtype = maps[0].dtype;
  p.images = first[0];
  p.is_3d = first.size() == 5;
  for (int level = 0; level < p.levels; ++level) {
    const ConstTensorView& map = maps[level];
    require(map.shape.size() == first.size() && map.shape[0] == first[0] && map.shape[1] == first[1], "map ", level,
            " has shape ", map.shape, ", but must have the batch and channels of map 0, ", first);
    check_input("input", map, problem.dtype, map.shape);
    p.maps[level] = describe_map(map, params.spatial_scales[level], p.method);
    problem.maps[level] = const_cast<void*>(map.data);
  }
}

void bind_boxes(Problem& problem, const ConstTensorView& boxes) {
  roi::Params& p = problem.params;
  const int columns = p.is_3d != 0 ? 7 : p.method == roi::kAlignRotated ? 6 : 5;
  require(boxes.shape.size() == 2 && boxes.shape[1] == columns && boxes.shape[0] <= kMaxInt, "boxes has shape ",
          boxes.shape, ", but must be [K, ", columns, "] with K under 2^31");
  require(boxes.dtype == problem.dtype || boxes.dtype == wide_dtype(problem.dtype), "boxes has dtype ", boxes.dtype,
          ", but must have the dtype of input, ", problem.dtype, ", or float32 if that has 16 bits");
  check_input("boxes", boxes);
  problem.rows = boxes.data;
  problem.box_dtype = boxes.dtype;
  p.boxes = boxes.shape[0];
  p.box_row = boxes.strides[0];
  p.box_column = boxes.strides[1];
}

void bind_pooled(Problem& problem, const char* name, const ConstTensorView& pooled, const Dims& map_shape) {
  roi::Params& p = problem.params;
  const int last = map_shape.size() - 1;
  require(pooled.shape.size() == map_shape.size(), name, " has shape ", pooled.shape, ", but must have ",
          map_shape.size(), " axes");
  const Dims size(pooled.shape.begin() + 2, last - 1);
  const Long bins = count_elements("output_size", size);
  require(*std::max_element(size.begin(), size.end()) <= kMaxBins && bins <= kMaxBins, "output_size is ", size,
          ", but may have at most 2^24 bins");
  p.channels = map_shape[1];
  if (roi::is_position_sensitive(p.method)) {
    require(bins > 0 && p.channels % bins == 0, "input has ", p.channels,
            " channels, but they must be a multiple of the number of bins, and output_size is ", size);
    p.channels /= bins;
  }
  Dims shape = pooled.shape;
  shape[0] = p.boxes;
  shape[1] = p.channels;
  check_input(name, pooled, problem.dtype, shape);
  problem.pooled = const_cast<void*>(pooled.data);
  p.bins_z = p.is_3d != 0 ? static_cast<int>(shape[2]) : 1;
  p.bins_y = static_cast<int>(shape[last - 1]);
  p.bins_x = static_cast<int>(shape[last]);
  p.k = pooled.strides[0];
  p.c = pooled.strides[1];
  p.z = p.is_3d != 0 ? pooled.strides[2] : 0;
  p.y = pooled.strides[last - 1];
  p.x = pooled.strides[last];
}

void check_contiguous(const char* name, const ConstTensorView& tensor) {
  const ConstTensorView packed(tensor.data, tensor.dtype, tensor.shape, contiguous_strides(tensor.shape));
  require(extent_of(tensor) == 0 || same_view(tensor, packed), name, " has strides ", tensor.strides,
          ", but must be contiguous");
}

void bind_winners(Problem& problem, const std::optional<ConstTensorView>& winners, const Dims& shape) {
  const bool has_winners = problem.params.method == roi::kPool || problem.params.method == roi::kAlignMax;
  require(has_winners || !winners, "winners were given, but this method has none");
  require(winners || !has_winners || !problem.backward, "this method's gradient needs the forward pass's winners");
  if (!winners) return;
  check_input("winners", *winners, DType::kInt32, shape);
  check_contiguous("winners", *winners);
  problem.winners = static_cast<int*>(const_cast<void*>(winners->data));
  problem.params.has_winners = 1;
}

Problem describe(bool backward, const std::vector<ConstTensorView>& maps, const ConstTensorView& boxes,
                 const RoiParams& params, const ConstTensorView& pooled,
                 const std::optional<ConstTensorView>& winners) {
  Problem problem;
  problem.backward = backward;
  bind_options(problem.params, params, maps.size());
  bind_maps(problem, maps, params);
  bind_boxes(problem, boxes);
  bind_pooled(problem, backward ? "grad_output" : "output", pooled, maps[0].shape);
  bind_winners(problem, winners, pooled.shape);
  return problem;
}

}  // namespace

Status roi_forward(const Context& context, const std::vector<ConstTensorView>& maps, const ConstTensorView& boxes,
                   const RoiParams& params, const TensorView& output, const std::optional<TensorView>& winners) {
  return public_call(context, "roi_forward", [&] {
    const Problem problem = describe(false, maps, boxes, params, output, winners);
    check_contiguous("output", output);
    for (const ConstTensorView& map : maps) check_disjoint("output", output, "input", map);
    if (problem.outputs() > 0) run(context, problem);
  });
}

Status roi_backward(const Context& context, const ConstTensorView& grad_output, const ConstTensorView& boxes,
                    const RoiParams& params, const std::vector<TensorView>& grad_maps,
                    const std::optional<ConstTensorView>& winners) {
  return public_call(context, "roi_backward", [&] {
    Problem problem = describe(true, {grad_maps.begin(), grad_maps.end()}, boxes, params, grad_output, winners);
    for (const TensorView& map : grad_maps) {
      check_output("grad_input", map, map.dtype, map.shape);
      check_disjoint("grad_input", map, "grad_output", grad_output);
    }
    if (problem.bins() == 0) problem.params.boxes = 0;
    if (problem.map_elements(0) > 0) run(context, problem);
  });
}

}  // namespace millpond
