#include "millpond/roi.h"

#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <algorithm>
#include <array>

#include "call.h"

namespace millpond::binding {
namespace {

// In the order of RoiMethod.
constexpr std::array<std::string_view, 6> kMethods = {"roi_align", "roi_align_max", "roi_align_rotated",
                                                      "roi_pool",  "ps_roi_align",  "ps_roi_pool"};

// Reads the tuple that Python calls RoiOptions.
RoiParams params_from(const nb::tuple& options) {
  const auto* method = std::find(kMethods.begin(), kMethods.end(), nb::cast<std::string_view>(options[0]));
  const auto ratio = std::clamp<std::int64_t>(nb::cast<std::int64_t>(options[2]), 0, INT32_MAX);
  return {static_cast<RoiMethod>(method - kMethods.begin()),
          nb::cast<std::vector<double>>(options[1]),
          static_cast<int>(ratio),
          nb::cast<bool>(options[3]),
          nb::cast<bool>(options[4]),
          nb::cast<double>(options[5]),
          nb::cast<int>(options[6])};
}

Dims output_shape(const Call& call, const Dims& map, const Dims& boxes, const Dims& size, RoiMethod method) {
  if (map.size() != size.size() + 2) {
    call.refuse(PyExc_RuntimeError, "input has " + std::to_string(map.size()) + " axes and output_size has " +
                                        std::to_string(size.size()) + " values, but input must have two more");
  }
  const bool position_sensitive = method == RoiMethod::kPsAlign || method == RoiMethod::kPsPool;
  Dims shape{boxes.size() > 0 ? boxes[0] : 0, map[1]};
  for (const std::int64_t bins : size) {
    if (bins < 0)
      call.refuse(PyExc_RuntimeError, "output_size holds " + std::to_string(bins) + ", but may not be negative");
    if (position_sensitive && bins > 0) shape[1] /= bins;
    shape.push_back(bins);
  }
  return shape;
}

nb::tuple forward(const Runtime& runtime, nb::handle inputs, nb::handle boxes, nb::handle size, bool record,
                  const nb::tuple& options) {
  Call call(runtime, std::string(nb::cast<std::string_view>(options[0])));
  const RoiParams params = params_from(options);
  std::vector<ConstTensorView> maps;
  for (const nb::handle map : inputs) maps.emplace_back(call.view("input", map));
  if (maps.empty()) call.refuse(PyExc_ValueError, "there is no feature map, but must be at least one");
  const TensorView rows = call.view("boxes", boxes);
  const Dims shape = output_shape(call, maps[0].shape, rows.shape, call.integers("output_size", size), params.method);
  call.rehearse(shape, maps[0].dtype, [&](const Context& context, const TensorView& result) {
    return roi_forward(context, maps, rows, params, result);
  });
  const Allocated output = call.allocate(shape, maps[0].dtype);
  const Allocated winners = record ? call.allocate(shape, DType::kInt32) : Allocated{};
  call.run(
      [&](const Context& context) { return roi_forward(context, maps, rows, params, *output.view, winners.view); });
  return nb::make_tuple(output.array, winners.array);
}

nb::list backward(const Runtime& runtime, nb::handle grad, nb::handle boxes, nb::handle winners, nb::handle shapes,
                  bool channels_last, const nb::tuple& options) {
  Call call(runtime, std::string(nb::cast<std::string_view>(options[0])) + "_backward");
  const RoiParams params = params_from(options);
  const TensorView g = call.view("grad_output", grad);
  const TensorView rows = call.view("boxes", boxes);
  const std::optional<ConstTensorView> recorded = call.view_if_given("argmax", winners);
  nb::list results;
  std::vector<TensorView> maps;
  for (const nb::handle shape : shapes) {
    const Allocated map = call.allocate(call.integers("shape", shape), g.dtype, channels_last);
    results.append(map.array);
    maps.push_back(*map.view);
  }
  call.run([&](const Context& context) { return roi_backward(context, g, rows, params, maps, recorded); });
  return results;
}

}  // namespace

void bind_roi(nb::module_& module) {
  const nb::arg any;
  module.def("roi_forward", forward);
  module.def("roi_backward", backward, any, any, any, nb::arg().none(), any, any, any);
}

}  // namespace millpond::binding
