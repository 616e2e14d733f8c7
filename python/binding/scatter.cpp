#include <nanobind/stl/string.h>

#include "call.h"

namespace millpond::binding {
namespace {

// A call, with the ScatterOptions that Python gave it.
struct ScatterCall {
  std::string name;
  Call call;
  operators::ScatterOptions options;

  ScatterCall(const Runtime& runtime, nb::handle given)
      : name(nb::cast<std::string>(given.attr("name"))), call(runtime, name) {
    options.name = name.c_str();
    options.dim = operators::saturated(nb::cast<std::int64_t>(given.attr("dim")));
    options.reduce = enumerator<Reduce>(operators::kReduceNames, "reduce", given.attr("reduce"));
    options.include_self = nb::cast<bool>(given.attr("include_self"));
    const nb::object alpha = given.attr("alpha");
    options.alpha = nb::cast<double>(nb::float_(alpha));
    if (std::int64_t exact = 0; nb::try_cast(alpha, exact, false)) options.exact_alpha = exact;
  }
};

// Returns (out, record, plan). With `keep`, the last two are what the backward pass can use.
nb::tuple forward(const Runtime& runtime, nb::handle self, nb::handle index, nb::handle src, nb::handle plan,
                  nb::handle out, bool keep, nb::handle options) {
  ScatterCall scatter(runtime, options);
  Call& call = scatter.call;
  const TensorView base = call.view("self", self);
  const TensorView targets = call.view("index", index);
  const TensorView members = call.view("src", src);
  const std::optional<TensorView> result = out.is_none() ? std::nullopt : std::optional(call.view("out", out));
  call.run(operators::scatter_reduce, base, targets, members, call.view_if_given("plan", plan), result, keep,
           scatter.options);
  return nb::make_tuple(out.is_none() ? call.output() : out, call.record, plan.is_none() ? call.plan : plan);
}

// `saved` is Python's ScatterSaved.
nb::object backward(const Runtime& runtime, nb::handle grad, nb::handle saved, nb::handle src_shape, bool of_self,
                    nb::handle options) {
  ScatterCall scatter(runtime, options);
  Call& call = scatter.call;
  const TensorView g = call.view("input", grad);
  const auto kept = [&](const char* name) { return call.view_if_given(name, saved.attr(name)); };
  const ScatterSaved views{kept("record"), kept("src"), kept("out"), kept("self")};
  return call
      .run(operators::scatter_backward, g, call.view("index", saved.attr("indices")), kept("plan"), views,
           call.integers("shape", src_shape), of_self, scatter.options)
      .output();
}

nb::object plan_for(const Runtime& runtime, nb::handle index, std::int64_t size) {
  Call call(runtime, "ScatterPlan");
  return call.run(operators::scatter_plan, call.view("index", index), size).plan;
}

bool accumulate_at(const Runtime& runtime, nb::handle self, int first_axis, const nb::list& indices,
                   nb::handle values) {
  Call call(runtime, "index_put");
  const TensorView out = call.view("self", self);
  operators::Subscript subscript{first_axis, {}};
  for (const nb::handle index : indices) subscript.indices.emplace_back(call.view("index", index));
  const TensorView terms = call.view("values", values);
  bool fits = false;
  call.run([&](Call& caller) { fits = operators::accumulate_at(caller, out, subscript, terms); });
  return fits;
}

}  // namespace

void bind_scatter(nb::module_& module) {
  const nb::arg any;
  const auto optional = nb::arg().none();
  module.def("scatter_reduce", forward, any, any, any, any, optional, optional, any, any);
  module.def("scatter_backward", backward);
  module.def("scatter_plan", plan_for);
  module.def("accumulate_at", accumulate_at);
}

}  // namespace millpond::binding
