#include "millpond/pool.h"

#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include "call.h"

namespace millpond::binding {
namespace {

// Reads the tuple that Python calls Windows: (rank, rule, kernel_size, stride, padding, dilation, output_size,
// ceil_mode).
class PoolCall : public Call {
 public:
  PoolCall(const Runtime& runtime, const char* kind, const nb::tuple& given, const char* suffix = "")
      : Call(runtime, name_for(kind, given) + suffix), windows{nb::cast<int>(given[0]),
                                                               rule_of(given),
                                                               integers("kernel_size", given[2]),
                                                               integers("stride", given[3]),
                                                               integers("padding", given[4]),
                                                               integers("dilation", given[5]),
                                                               integers("output_size", given[6]),
                                                               nb::cast<bool>(given[7])} {}

  [[nodiscard]] PoolShape shape_for(const TensorView& input) const {
    PoolShape shape;
    raise_unless_ok(pool_shape(context(), input.shape, windows, shape));
    return shape;
  }

  const PoolWindows windows;

 private:
  static WindowRule rule_of(const nb::tuple& given) {
    const auto rule = nb::cast<std::string_view>(given[1]);
    if (rule == "padded") return WindowRule::kPadded;
    if (rule == "same") return WindowRule::kSame;
    if (rule == "adaptive") return WindowRule::kAdaptive;
    return rule == "fractional" ? WindowRule::kFractional : WindowRule::kSliding;
  }

  static std::string name_for(const char* kind, const nb::tuple& given) {
    const std::string prefix = rule_of(given) >= WindowRule::kAdaptive ? nb::cast<std::string>(given[1]) + "_" : "";
    return prefix + kind + "_pool" + std::to_string(nb::cast<int>(given[0])) + "d";
  }
};

// As PyTorch judges it: from the channels outwards, each stride spans the axes before it. Ties go to contiguous.
bool looks_channels_last(const TensorView& input, int rank) {
  if (input.shape.size() != rank + 2 || input.strides[1] == 0) return false;
  std::int64_t spanned = input.strides[1] * input.shape[1];
  for (int axis = rank + 1; axis > 1; --axis) {
    if (input.strides[axis] < spanned) return false;
    spanned = input.strides[axis] * input.shape[axis];
  }
  return input.shape[0] > 0 && input.strides[0] >= spanned && spanned != input.strides[1];
}

Allocated allocate_output(PoolCall& call, const TensorView& input, const Dims& shape, DType dtype, bool keep_layout) {
  return call.allocate(shape, dtype, keep_layout && looks_channels_last(input, call.windows.rank));
}

nb::tuple max_forward(const Runtime& runtime, nb::handle input, nb::handle samples, std::string_view record,
                      bool keep_layout, const nb::tuple& windows) {
  PoolCall call(runtime, "max", windows);
  const TensorView x = call.view("input", input);
  const std::optional<ConstTensorView> drawn = call.view_if_given("_random_samples", samples);
  const PoolShape shape = call.shape_for(x);
  const Allocated output = allocate_output(call, x, shape.output, x.dtype, keep_layout);
  const DType recorded = record == "winners" && shape.byte_positions ? DType::kUInt8 : DType::kInt64;
  const Allocated positions =
      record == "none" ? Allocated{} : allocate_output(call, x, shape.output, recorded, keep_layout);
  call.run(
      [&](const Context& context) { return max_pool(context, x, call.windows, *output.view, positions.view, drawn); });
  return nb::make_tuple(output.array, positions.array);
}

nb::object max_backward(const Runtime& runtime, nb::handle grad, nb::handle positions, nb::handle shape,
                        bool channels_last, const nb::tuple& windows) {
  PoolCall call(runtime, "max", windows, "_backward");
  const TensorView g = call.view("grad_output", grad);
  const TensorView winners = call.view("indices", positions);
  const Allocated result = call.allocate(call.integers("shape", shape), g.dtype, channels_last);
  call.run([&](const Context& context) { return max_pool_backward(context, g, winners, call.windows, *result.view); });
  return result.array;
}

nb::object max_select(const Runtime& runtime, nb::handle input, nb::handle positions, const nb::tuple& windows) {
  PoolCall call(runtime, "max", windows, "_select");
  const TensorView x = call.view("input", input);
  const TensorView winners = call.view("indices", positions);
  const Allocated result = call.allocate(winners.shape, x.dtype);
  call.run([&](const Context& context) { return max_pool_select(context, x, winners, call.windows, *result.view); });
  return result.array;
}

nb::object average_forward(const Runtime& runtime, nb::handle input, bool count_include_pad,
                           std::optional<std::int64_t> divisor, bool keep_layout, const nb::tuple& windows) {
  PoolCall call(runtime, "avg", windows);
  const TensorView x = call.view("input", input);
  const Allocated result = allocate_output(call, x, call.shape_for(x).output, x.dtype, keep_layout);
  call.run([&](const Context& context) {
    return avg_pool(context, x, call.windows, {count_include_pad, divisor}, *result.view);
  });
  return result.array;
}

nb::object average_backward(const Runtime& runtime, nb::handle grad, bool count_include_pad,
                            std::optional<std::int64_t> divisor, nb::handle shape, bool channels_last,
                            const nb::tuple& windows) {
  PoolCall call(runtime, "avg", windows, "_backward");
  const TensorView g = call.view("grad_output", grad);
  const Allocated result = call.allocate(call.integers("shape", shape), g.dtype, channels_last);
  call.run([&](const Context& context) {
    return avg_pool_backward(context, g, call.windows, {count_include_pad, divisor}, *result.view);
  });
  return result.array;
}

nb::object lp_forward(const Runtime& runtime, nb::handle input, double norm, bool keep_layout,
                      const nb::tuple& windows) {
  PoolCall call(runtime, "lp", windows);
  const TensorView x = call.view("input", input);
  const Allocated result = allocate_output(call, x, call.shape_for(x).output, x.dtype, keep_layout);
  call.run([&](const Context& context) { return lp_pool(context, x, call.windows, norm, *result.view); });
  return result.array;
}

nb::object lp_backward(const Runtime& runtime, nb::handle grad, nb::handle input, double norm,
                       const nb::tuple& windows) {
  PoolCall call(runtime, "lp", windows, "_backward");
  const TensorView g = call.view("grad_output", grad);
  const TensorView x = call.view("input", input);
  const Allocated result = allocate_output(call, x, x.shape, x.dtype, true);
  call.run([&](const Context& context) { return lp_pool_backward(context, g, x, call.windows, norm, *result.view); });
  return result.array;
}

// `size` is that of the result's pooled axes.
nb::object unpool(const Runtime& runtime, nb::handle input, nb::handle indices, nb::handle size, bool backward) {
  const auto rank = static_cast<int>(nb::len(size));
  Call call(runtime, "max_unpool" + std::to_string(rank) + (backward ? "d_backward" : "d"));
  const TensorView x = call.view("input", input);
  const TensorView targets = call.view("indices", indices);
  Dims shape(x.shape.begin(), x.shape.size() - rank);
  for (const std::int64_t length : call.integers("output_size", size)) {
    if (length < 0)
      call.refuse(PyExc_RuntimeError, "output_size holds " + std::to_string(length) + ", but may not be negative");
    shape.push_back(length);
  }
  const auto operation = [&](const Context& context, const TensorView& result) {
    return (backward ? max_unpool_backward : max_unpool)(context, x, targets, rank, result);
  };
  call.rehearse(shape, x.dtype, operation);
  const Allocated result = call.allocate(shape, x.dtype, rank == 2 && looks_channels_last(x, rank));
  call.run([&](const Context& context) { return operation(context, *result.view); });
  return result.array;
}

}  // namespace

void bind_pool(nb::module_& module) {
  const nb::arg any;
  const auto optional = nb::arg().none();
  module.def("max_pool", max_forward, any, any, optional, any, any, any);
  module.def("max_pool_backward", max_backward);
  module.def("max_pool_select", max_select);
  module.def("avg_pool", average_forward, any, any, any, optional, any, any);
  module.def("avg_pool_backward", average_backward, any, any, any, optional, any, any, any);
  module.def("lp_pool", lp_forward);
  module.def("lp_pool_backward", lp_backward);
  module.def("max_unpool", unpool);
}

}  // namespace millpond::binding
