#include <nanobind/stl/optional.h>

#include "call.h"

namespace millpond::binding {
namespace {

using operators::Pooling;
using operators::Positions;

PoolWindows kind_of(nb::handle windows) {
  PoolWindows kind;
  kind.rank = nb::cast<int>(windows.attr("rank"));
  kind.rule = enumerator<WindowRule>(operators::kRuleNames, "rule", windows.attr("rule"));
  return kind;
}

// A call, with the Windows that Python gave it.
struct PoolCall {
  PoolWindows windows;
  Call call;

  PoolCall(const Runtime& runtime, Pooling pooling, nb::handle given)
      : windows(kind_of(given)), call(runtime, operators::pool_name(pooling, windows)) {
    const auto list = [&](const char* name) { return call.integers(name, given.attr(name)); };
    windows.kernel_size = list("kernel_size");
    windows.stride = list("stride");
    windows.padding = list("padding");
    windows.dilation = list("dilation");
    windows.output_size = list("output_size");
    windows.ceil_mode = nb::cast<bool>(given.attr("ceil_mode"));
  }

  [[nodiscard]] operators::InputForm form(nb::handle input) const {
    return {call.integers("shape", input.attr("shape")), nb::cast<bool>(input.attr("channels_last"))};
  }
};

AverageDivisor divisor_from(nb::handle divisor) {
  return {nb::cast<bool>(divisor.attr("count_include_pad")),
          nb::cast<std::optional<std::int64_t>>(divisor.attr("override"))};
}

Pooling pooling_from(nb::handle name) { return enumerator<Pooling>(operators::kPoolingNames, "pooling", name); }
Positions positions_from(nb::handle name) { return enumerator<Positions>(operators::kPositionsNames, "record", name); }

nb::tuple max_forward(const Runtime& runtime, nb::handle input, nb::handle samples, nb::handle record,
                      nb::handle windows) {
  PoolCall pool(runtime, Pooling::kMax, windows);
  const TensorView x = pool.call.view("input", input);
  pool.call.run(operators::max_pool, x, pool.call.view_if_given("_random_samples", samples), positions_from(record),
                pool.windows);
  return nb::make_tuple(pool.call.output(), pool.call.record);
}

nb::object max_backward(const Runtime& runtime, nb::handle grad, nb::handle positions, nb::handle input,
                        nb::handle windows) {
  PoolCall pool(runtime, Pooling::kMax, windows);
  const TensorView g = pool.call.view("grad_output", grad);
  const TensorView winners = pool.call.view("indices", positions);
  return pool.call.run(operators::max_pool_backward, g, winners, pool.form(input), pool.windows).output();
}

nb::object max_select(const Runtime& runtime, nb::handle input, nb::handle positions, nb::handle windows) {
  PoolCall pool(runtime, Pooling::kMax, windows);
  const TensorView x = pool.call.view("input", input);
  return pool.call.run(operators::max_pool_select, x, pool.call.view("indices", positions), pool.windows).output();
}

nb::object average_forward(const Runtime& runtime, nb::handle input, nb::handle divisor, nb::handle windows) {
  PoolCall pool(runtime, Pooling::kAverage, windows);
  return pool.call.run(operators::avg_pool, pool.call.view("input", input), divisor_from(divisor), pool.windows)
      .output();
}

nb::object average_backward(const Runtime& runtime, nb::handle grad, nb::handle divisor, nb::handle input,
                            nb::handle windows) {
  PoolCall pool(runtime, Pooling::kAverage, windows);
  const TensorView g = pool.call.view("grad_output", grad);
  return pool.call.run(operators::avg_pool_backward, g, divisor_from(divisor), pool.form(input), pool.windows).output();
}

nb::object lp_forward(const Runtime& runtime, nb::handle input, double norm, nb::handle windows) {
  PoolCall pool(runtime, Pooling::kLp, windows);
  return pool.call.run(operators::lp_pool, pool.call.view("input", input), norm, pool.windows).output();
}

nb::object lp_backward(const Runtime& runtime, nb::handle grad, nb::handle input, double norm, nb::handle windows) {
  PoolCall pool(runtime, Pooling::kLp, windows);
  const TensorView g = pool.call.view("grad_output", grad);
  return pool.call.run(operators::lp_pool_backward, g, pool.call.view("input", input), norm, pool.windows).output();
}

nb::object unpool(const Runtime& runtime, nb::handle input, nb::handle indices, nb::handle size, bool backward) {
  Call call(runtime, "max_unpool" + std::to_string(nb::len(size)) + "d");
  const TensorView x = call.view("input", input);
  const TensorView targets = call.view("indices", indices);
  return call.run(operators::max_unpool, x, targets, call.integers("output_size", size), backward).output();
}

}  // namespace

void bind_pool(nb::module_& module) {
  const nb::arg any;
  module.def("max_pool", max_forward, any, any, nb::arg().none(), any, any);
  module.def("max_pool_backward", max_backward);
  module.def("max_pool_select", max_select);
  module.def("avg_pool", average_forward);
  module.def("avg_pool_backward", average_backward);
  module.def("lp_pool", lp_forward);
  module.def("lp_pool_backward", lp_backward);
  module.def("max_unpool", unpool);
  module.def("pool_output_is_channels_last",
             [](nb::handle pooling, const Outline& input, nb::handle windows, nb::handle record) {
               return operators::pool_output_is_channels_last(pooling_from(pooling), input.device, input.layout(),
                                                              kind_of(windows), positions_from(record));
             });
  module.def("pool_gradient_is_channels_last", [](nb::handle pooling, const Outline& input, nb::handle windows) {
    return operators::pool_gradient_is_channels_last(pooling_from(pooling), input.layout(), kind_of(windows));
  });
  module.def("unpool_output_is_channels_last", [](const Outline& input, int rank) {
    return operators::unpool_output_is_channels_last(input.device, input.layout(), rank);
  });
}

}  // namespace millpond::binding
