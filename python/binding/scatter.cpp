#include "millpond/scatter.h"

#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>

#include <algorithm>
#include <array>

#include "call.h"

namespace millpond::binding {
namespace {

// In the order of Reduce.
constexpr std::array<std::string_view, 8> kReductions = {"sum",  "mean",      "prod",      "amax",
                                                         "amin", "first_max", "first_min", "logsumexp"};

// Reads the tuple that Python calls ScatterOptions: (operator name, dim, reduce, include_self, alpha).
class ScatterCall : public Call {
 public:
  ScatterCall(const Runtime& runtime, const nb::tuple& options) : Call(runtime, nb::cast<std::string>(options[0])) {
    const auto* reduce = std::find(kReductions.begin(), kReductions.end(), nb::cast<std::string_view>(options[2]));
    params.dim = nb::cast<int>(options[1]);
    params.reduce = static_cast<Reduce>(reduce - kReductions.begin());
    params.include_self = nb::cast<bool>(options[3]);
    const nb::object alpha = options[4];
    params.alpha = nb::cast<double>(nb::float_(alpha));
    if (!nb::try_cast(alpha, params.integer_alpha, false)) {
      constexpr double kLimit = 0x1p62;
      params.integer_alpha =
          params.alpha > -kLimit && params.alpha < kLimit ? static_cast<std::int64_t>(params.alpha) : 0;
    }
  }

  Allocated sort(const Dims& self_shape, const TensorView& index, const Dims& src_shape, std::int64_t length) {
    Allocated plan = allocate({length}, DType::kInt32);
    run([&](const Context& context) {
      return scatter_plan(context, self_shape, index, src_shape, params.dim, *plan.view);
    });
    return plan;
  }

  ScatterParams params;
};

// Returns (out, record, plan). With `keep`, the last two are what the backward pass can use.
nb::tuple forward(const Runtime& runtime, nb::handle self, nb::handle index, nb::handle src, nb::handle out,
                  nb::handle given_plan, bool keep, const nb::tuple& options) {
  ScatterCall call(runtime, options);
  const TensorView base = call.view("self", self);
  const TensorView targets = call.view("index", index);
  const TensorView members = call.view("src", src);
  call.params.plan = call.view_if_given("plan", given_plan);
  call.rehearse(base.shape, base.dtype, [&](const Context& context, const TensorView& result) {
    return scatter_reduce(context, base, targets, members, call.params, result);
  });
  Allocated record;
  nb::object plan = nb::borrow(given_plan);
  if (keep) {
    ScatterSizes sizes;
    raise_unless_ok(scatter_sizes(call.context(), base, targets, members, call.params, sizes));
    if (sizes.record > 0) record = call.allocate({sizes.record}, DType::kInt32);
    if (sizes.sorts && plan.is_none()) {
      const Allocated sorted = call.sort(base.shape, targets, members.shape, sizes.plan);
      plan = sorted.array;
      call.params.plan = sorted.view;
    }
  }
  const Allocated result =
      out.is_none() ? call.allocate(base.shape, base.dtype) : Allocated{nb::borrow(out), call.view("out", out)};
  call.run([&](const Context& context) {
    return scatter_reduce(context, base, targets, members, call.params, *result.view, record.view);
  });
  return nb::make_tuple(result.array, record.array, plan);
}

// A gradient that follows a plan writes its rows in sorted order, which is slow unless they are whole cache lines.
bool has_long_rows(const TensorView& index, const Dims& src_shape, int dim, DType dtype) {
  auto bytes = static_cast<double>(size_of(dtype));
  for (int axis = std::min(index.shape.size(), src_shape.size()) - 1; axis > dim && axis >= 0; --axis) {
    if (index.shape[axis] > 1 && index.strides[axis] != 0) break;
    bytes *= static_cast<double>(src_shape[axis]);
  }
  return bytes >= 128;
}

// `saved` is (record, src, out, self), each of which may be None.
nb::object backward(const Runtime& runtime, nb::handle grad, nb::handle index, nb::handle src_shape, nb::handle plan,
                    const nb::tuple& saved, bool of_self, const nb::tuple& options) {
  ScatterCall call(runtime, options);
  const TensorView g = call.view("input", grad);
  const TensorView targets = call.view("index", index);
  const Dims shape = call.integers("shape", src_shape);
  if (has_long_rows(targets, shape, call.params.dim, g.dtype)) call.params.plan = call.view_if_given("plan", plan);
  const ScatterSaved views{call.view_if_given("record", saved[0]), call.view_if_given("src", saved[1]),
                           call.view_if_given("out", saved[2]), call.view_if_given("self", saved[3])};
  const Allocated result = call.allocate(of_self ? g.shape : shape, g.dtype);
  call.run([&](const Context& context) {
    return of_self ? scatter_self_backward(context, g, targets, shape, views, call.params, *result.view)
                   : scatter_src_backward(context, g, targets, views, call.params, *result.view);
  });
  return result.array;
}

// The plan for a 1-D index, which serves every call that spreads it along other axes.
nb::object plan_for(const Runtime& runtime, nb::handle index, std::int64_t size) {
  ScatterCall call(runtime, nb::make_tuple("ScatterPlan", 0, "sum", true, 1));
  const TensorView targets = call.view("index", index);
  return call.sort({size}, targets, targets.shape, 2 * targets.shape[0]).array;
}

}  // namespace

void bind_scatter(nb::module_& module) {
  const nb::arg any;
  const auto optional = nb::arg().none();
  module.def("scatter_reduce", forward, any, any, any, any, optional, optional, any, any);
  module.def("scatter_backward", backward, any, any, any, any, optional, any, any, any);
  module.def("scatter_plan", plan_for);
}

}  // namespace millpond::binding
