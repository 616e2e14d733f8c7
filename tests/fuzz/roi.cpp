#include "millpond/roi.h"

#include <cmath>
#include <deque>

#include "agree.h"

namespace millpond::fuzz {
namespace {

constexpr std::string_view kFamily = "roi";

RoiParams draw_params(Draw& draw) {
  RoiParams params;
  params.method = draw.one_in(2) ? static_cast<RoiMethod>(draw.between(1, 5)) : RoiMethod::kAlign;
  params.sampling_ratio = draw.one_in(64) ? draw.pick({-1, 9, 257, INT32_MAX}) : static_cast<int>(draw.between(0, 3));
  params.aligned = draw.one_in(2);
  params.clockwise = draw.one_in(2);
  params.spatial_scales = {draw.one_in(32) ? draw.pick<double>({0, -1, 1e30, NAN}) : draw.pick({1.0, 0.5, 0.3})};
  params.canonical_size = draw.pick<double>({8, 20, 8, 0, NAN});
  params.canonical_map = draw.pick({1, 0, 1, INT32_MAX, INT32_MIN});
  while (params.method == RoiMethod::kAlign && params.spatial_scales.size() < 4 && draw.one_in(4))
    params.spatial_scales.push_back(params.spatial_scales.back() / 2);
  return params;
}

void fill_boxes(Draw& draw, Tensor& boxes, Long images) {
  const Long first =
      (static_cast<char*>(boxes.view.data) - boxes.memory.data()) / static_cast<Long>(size_of(boxes.view.dtype));
  const Dims& strides = boxes.view.strides;
  if (strides[0] < 0 || strides[0] > kMostElements) return;
  for (Long row = 0; row < boxes.view.shape[0]; ++row) {
    for (Long column = 0; column < boxes.view.shape[1]; ++column) {
      const double usual = column == 0 ? static_cast<double>(draw.between(0, greater<Long>(images - 1, 0)))
                                       : static_cast<double>(draw.between(-20, 200)) / 7;
      const bool is_wild = draw.one_in(column == 0 ? 256 : 48);
      boxes.set(first + row * strides[0] + column * strides[1],
                is_wild ? draw.pick<double>({-1, NAN, INFINITY, -INFINITY, 3e38, -3e38, 1e9, -1e9, 1e5, -3e3, 1e-40})
                        : usual);
    }
  }
}

}  // namespace

void fuzz_roi(Draw& draw) {
  const RoiParams params = draw_params(draw);
  const bool is_3d = params.method == RoiMethod::kAlign && params.spatial_scales.size() == 1 && draw.one_in(6);
  const bool is_sensitive = params.method == RoiMethod::kPsAlign || params.method == RoiMethod::kPsPool;
  const DType dtype = draw.one_in(64) ? DType::kInt32 : static_cast<DType>(draw.between(6, 9));
  const Long images = draw.one_in(64) ? 0 : draw.between(1, 2);
  Dims pooled = {draw.between(0, 9), draw.channels()};
  for (int axis = 0; axis < (is_3d ? 3 : 2); ++axis) pooled.push_back(draw.one_in(128) ? 0 : draw.between(1, 5));
  Dims shape = {images, pooled[1] * (is_sensitive ? pooled[2] * pooled[3] : 1)};
  for (int axis = 2; axis < pooled.size(); ++axis) shape.push_back(draw.between(1, is_3d ? 8 : 24));
  if (greater(volume(shape), volume(pooled)) > kMostElements) return;

  std::deque<Tensor> tensors;
  std::vector<ConstTensorView> maps;
  std::vector<TensorView> grad_maps;
  std::vector<Tensor*> written;
  for (std::size_t level = 0; level < params.spatial_scales.size(); ++level, shape[2] = ceil_div<Long>(shape[2], 2)) {
    tensors.emplace_back(draw, shape, dtype, true).fill(draw, -9, 9, params.method == RoiMethod::kPool);
    maps.emplace_back(tensors.back().view);
    written.push_back(&tensors.emplace_back(draw, shape, dtype));
    grad_maps.push_back(tensors.back().view);
  }
  const Long columns = is_3d ? 7 : params.method == RoiMethod::kAlignRotated ? 6 : 5;
  Tensor boxes(draw, {pooled[0], columns}, draw.one_in(4) ? dtype : wide_dtype(dtype));
  if (is_float(dtype)) fill_boxes(draw, boxes, images);

  Tensor output(pooled, dtype);
  Tensor winners(pooled, DType::kInt32);
  const bool has_winners = params.method == RoiMethod::kPool || params.method == RoiMethod::kAlignMax;
  const std::optional<TensorView> record = has_winners ? std::optional(winners.view) : std::nullopt;
  if (!agrees(draw, kFamily, {&output, &winners}, 50, [&](const Context& context) {
        return roi_forward(context, maps, boxes.view, params, output.view, record);
      }))
    return;

  Tensor grad(draw, pooled, dtype, true);
  grad.fill(draw, -3, 3);
  const auto backward = [&](const Context& context) {
    return roi_backward(context, grad.view, boxes.view, params, grad_maps, record);
  };
  agrees(draw, kFamily, written, 100, backward);
  if (!has_winners) return;
  // Winners from elsewhere must be safe, but one outside its bin has no one meaning.
  winners.fill(draw, -3, draw.pick<Long>({40, 1 << 26}));
  agrees(draw, kFamily, {}, 0, backward);
}

}  // namespace millpond::fuzz
