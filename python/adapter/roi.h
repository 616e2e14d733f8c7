// ROI operators: our own, and those of torchvision.
#pragma once

#include <ATen/ops/arange.h>

#include "adapter/derivative.h"
#include "adapter/request.h"

namespace millpond::adapter::roi {

struct Crops {
  Tensor values, winners;
};

inline Crops crop(const Request& request, at::ArrayRef<Tensor> maps, const Tensor& boxes, const Dims& size,
                  bool records_winners, const RoiParams& params) {
  const bool trains = request.trains(boxes) ||
                      std::any_of(maps.begin(), maps.end(), [&](const Tensor& map) { return request.trains(map); });
  expect(!maps.empty() && (records_winners || !trains || !operators::has_winners(params.method)));
  Call call(maps[0]);
  std::vector<ConstTensorView> views;
  for (const Tensor& map : maps) views.push_back(call.view(map));
  host.core->roi_forward(call, views, call.view(boxes), size, records_winners, params);
  if (trains) {
    static const auto operation = own_operator("roi_backward");
    c10::List<std::int64_t> shapes;
    shapes.reserve(maps.size() * maps[0].dim());
    for (const Tensor& map : maps)
      for (const std::int64_t length : map.sizes()) shapes.push_back(length);
    const History history("MillpondRoiBackward", maps, boxes);
    history.add(
        {&operation,
         stack_of(std::move(shapes), host.core->roi_gradient_is_channels_last(views[0], params.method),
                  operators::kMethodNames[static_cast<int>(params.method)].data(), params.spatial_scales,
                  params.sampling_ratio, params.aligned, params.clockwise, params.canonical_size, params.canonical_map),
         0, static_cast<int>(maps.size())});
    history.made(call.output());
    history.save(boxes);
    history.save(call.record);
    history.announce();
  }
  return {call.output(), call.record};
}

inline c10::SmallVector<Tensor, 1> map_gradients(const Request& request, const Tensor& grad, const Tensor& boxes,
                                                 const Tensor& winners, const std::vector<operators::InputForm>& maps,
                                                 const RoiParams& params) {
  expect(!request.trains(grad));
  Call call(grad);
  const Tensor dense = winners.defined() ? winners.contiguous() : winners;
  host.core->roi_backward(call, call.view(grad), call.view(boxes), call.view_if_defined(dense), maps, params);
  return std::move(call.outputs);
}

namespace own {

inline RoiParams read_params(Request& request) {
  return {request.one_of<RoiMethod>(operators::kMethodNames),
          request.any().toDoubleVector(),
          operators::saturated(request.integer()),
          request.flag(),
          request.flag(),
          request.real(),
          operators::saturated(request.integer())};
}

inline void roi_forward(Request& request) {
  const Tensor& boxes = request.tensor();
  const Dims size = request.integers();
  const bool records_winners = request.flag();
  const RoiParams params = read_params(request);
  const Crops crops = crop(request, request.any().toTensorVector(), boxes, size, records_winners, params);
  request.reply(crops.values, or_absent(crops.winners, boxes));
}

inline void roi_backward(Request& request) {
  const Tensor& grad = request.tensor();
  const Tensor& boxes = request.tensor();
  const Tensor winners = request.tensor_if_given();
  const at::DimVector shapes = request.any().toDimVector();
  const bool channels_last = request.flag();
  expect(grad.dim() > 0 && shapes.size() % grad.dim() == 0);
  std::vector<operators::InputForm> maps;
  for (std::size_t first = 0; first < shapes.size(); first += grad.dim())
    maps.push_back({dims_of(at::IntArrayRef(shapes).slice(first, grad.dim())), channels_last});
  request.reply(at::ArrayRef<Tensor>(map_gradients(request, grad, boxes, winners, maps, read_params(request))));
}

}  // namespace own

template <RoiMethod kMethod>
struct Torchvision {
  static constexpr bool kSamples = kMethod == RoiMethod::kAlign || kMethod == RoiMethod::kPsAlign;

  static RoiParams read_params(Request& request, double scale) {
    RoiParams params{kMethod, {scale}};
    if (kSamples) params.sampling_ratio = operators::saturated(request.integer());
    if (kMethod == RoiMethod::kAlign) params.aligned = request.flag();
    expect(params.sampling_ratio <= kMaxSamplingRatio);
    return params;
  }

  struct Forward {
    const Tensor &input, &boxes;
    double scale;
    Dims size;
    RoiParams params;

    explicit Forward(Request& request)
        : input(request.tensor()),
          boxes(request.tensor()),
          scale(request.real()),
          size{request.integer(), request.integer()},
          params(read_params(request, scale)) {
      expect(input.is_floating_point());
    }
  };

  static void forward(Request& request) {
    const Forward given(request);
    const Crops crops = crop(request, given.input, given.boxes, given.size, kMethod == RoiMethod::kPool, given.params);
    request.reply(crops.values);
    if (kMethod == RoiMethod::kPool) request.reply(crops.winners);
    if (operators::is_position_sensitive(kMethod)) {
      const Tensor channels = at::arange(given.input.size(1), given.input.options().dtype(at::kInt));
      request.reply(channels.view(crops.values.sizes().slice(1)).expand(crops.values.sizes()));
    }
  }

  // Only checks that `forward` would take the call.
  static void check(Request& request) { const Forward given(request); }

  static void backward(Request& request) {
    const Tensor& grad = request.tensor();
    const Tensor& boxes = request.tensor();
    const Tensor second = kMethod == RoiMethod::kAlign ? Tensor() : request.tensor();
    const double scale = request.real();
    request.skip(2);  // The bins, which the gradient's shape gives.
    const auto read_shape = [&] {
      return Dims{request.integer(), request.integer(), request.integer(), request.integer()};
    };
    Dims shape;
    if (kMethod != RoiMethod::kPsAlign) shape = read_shape();
    const RoiParams params = read_params(request, scale);
    if (kMethod == RoiMethod::kPsAlign) shape = read_shape();
    const Tensor winners = kMethod == RoiMethod::kPool ? second : Tensor();
    request.reply(map_gradients(request, grad, boxes, winners, {{shape}}, params).front());
  }

  static void add_routes(std::vector<Route>& routes) {
    const std::string name(operators::kMethodNames[static_cast<int>(kMethod)]);
    routes.push_back({"torchvision::" + name, forward, check});
    routes.push_back({"torchvision::_" + name + "_backward", backward});
  }
};

inline void add_routes(std::vector<Route>& routes) {
  routes.push_back({"millpond::roi_forward", own::roi_forward});
  routes.push_back({"millpond::roi_backward", own::roi_backward});
  Torchvision<RoiMethod::kAlign>::add_routes(routes);
  Torchvision<RoiMethod::kPool>::add_routes(routes);
  Torchvision<RoiMethod::kPsAlign>::add_routes(routes);
  Torchvision<RoiMethod::kPsPool>::add_routes(routes);
}

}  // namespace millpond::adapter::roi
