#include <nanobind/stl/vector.h>

#include "call.h"

namespace millpond::binding {
namespace {

RoiMethod method_of(nb::handle options) {
  return enumerator<RoiMethod>(operators::kMethodNames, "method", options.attr("method"));
}

RoiParams params_from(nb::handle options) {
  return {method_of(options),
          nb::cast<std::vector<double>>(options.attr("scales")),
          operators::saturated(nb::cast<std::int64_t>(options.attr("sampling_ratio"))),
          nb::cast<bool>(options.attr("aligned")),
          nb::cast<bool>(options.attr("clockwise")),
          nb::cast<double>(options.attr("canonical_size")),
          nb::cast<int>(options.attr("canonical_map"))};
}

std::string name_in(nb::handle options) { return std::string(nb::cast<std::string_view>(options.attr("method"))); }

nb::tuple forward(const Runtime& runtime, nb::handle inputs, nb::handle boxes, nb::handle size, bool record,
                  nb::handle options) {
  Call call(runtime, name_in(options));
  std::vector<ConstTensorView> maps;
  for (const nb::handle map : inputs) maps.emplace_back(call.view("input", map));
  const TensorView rows = call.view("boxes", boxes);
  call.run(operators::roi_forward, maps, rows, call.integers("output_size", size), record, params_from(options));
  return nb::make_tuple(call.output(), call.record);
}

nb::list backward(const Runtime& runtime, nb::handle grad, nb::handle boxes, nb::handle winners, nb::handle shapes,
                  bool channels_last, nb::handle options) {
  Call call(runtime, name_in(options));
  const TensorView g = call.view("grad_output", grad);
  const TensorView rows = call.view("boxes", boxes);
  std::vector<operators::InputForm> maps;
  for (const nb::handle shape : shapes) maps.push_back({call.integers("shape", shape), channels_last});
  return call.run(operators::roi_backward, g, rows, call.view_if_given("argmax", winners), maps, params_from(options))
      .outputs;
}

}  // namespace

void bind_roi(nb::module_& module) {
  const nb::arg any;
  module.def("roi_forward", forward);
  module.def("roi_backward", backward, any, any, any, nb::arg().none(), any, any, any);
  module.def("roi_gradient_is_channels_last", [](const Outline& map, nb::handle options) {
    return operators::roi_gradient_is_channels_last(map.layout(), method_of(options));
  });
}

}  // namespace millpond::binding
