#include <string>

#include "operators/frame.h"
#include "operators/roi_shape.h"

namespace millpond::operators {
namespace {

const char* name_for(RoiMethod method) { return kMethodNames[static_cast<int>(method)].data(); }

Dims output_shape(const Dims& map, const Dims& boxes, const Dims& size, RoiMethod method) {
  require(map.size() == size.size() + 2, "input has ", map.size(), " axes and output_size has ", size.size(),
          " values, but input must have two more");
  return with_output_size({boxes.size() > 0 ? boxes[0] : 0, roi_output_channels(map[1], size, method)}, size);
}

}  // namespace

// Stock's is always contiguous, which would cost us a copy and the layer before another. But position-sensitive bins
// of one pixel are far apart among the channels.
bool roi_gradient_is_channels_last(const ConstTensorView& map, RoiMethod method) {
  return !is_position_sensitive(method) && looks_channels_last(map);
}

void roi_forward(Caller& caller, const std::vector<ConstTensorView>& maps, const ConstTensorView& boxes,
                 const Dims& size, bool records_winners, const RoiParams& params) {
  as_operator(caller, name_for(params.method), [&] {
    require(!maps.empty(), "there is no feature map, but must be at least one");
    const Dims shape = output_shape(maps[0].shape, boxes.shape, size, params.method);
    check_before_allocating(caller, shape, maps[0].dtype, [&](const Context& dry, const TensorView& result) {
      return roi_forward(dry, maps, boxes, params, result);
    });
    const TensorView output = allocate(caller, Result::kOutput, shape, maps[0].dtype);
    std::optional<TensorView> winners;
    if (records_winners) winners = allocate(caller, Result::kRecord, shape, DType::kInt32);
    accept(caller, roi_forward(caller.context, maps, boxes, params, output, winners));
  });
}

void roi_backward(Caller& caller, const ConstTensorView& grad, const ConstTensorView& boxes,
                  const OptionalView& winners, const std::vector<InputForm>& maps, const RoiParams& params) {
  const std::string name = std::string(name_for(params.method)) + "_backward";
  as_operator(caller, name.c_str(), [&] {
    std::vector<TensorView> results;
    for (const InputForm& map : maps) {
      const Dims strides = map.channels_last ? channels_last_strides(map.shape) : contiguous_strides(map.shape);
      results.push_back(allocate(caller, Result::kOutput, map.shape, strides, grad.dtype));
    }
    accept(caller, roi_backward(caller.context, grad, boxes, params, results, winners));
  });
}

}  // namespace millpond::operators
