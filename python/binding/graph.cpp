#include "call.h"

namespace millpond::binding {
namespace {

operators::GraphCounts counts_of(nb::handle given) {
  const auto count = [&](int place) { return nb::cast<std::int64_t>(given[place]); };
  return {count(0), count(1), count(2)};
}

nb::object sort_edges(const Runtime& runtime, nb::handle source, nb::handle target, std::int64_t sources,
                      std::int64_t targets) {
  Call call(runtime, "Edges");
  const TensorView first = call.view("source", source);
  return call.run(operators::sort_edges, first, call.view("target", target), sources, targets).output();
}

nb::object reverse_edges(const Runtime& runtime, nb::handle by_target, nb::handle counts) {
  Call call(runtime, "Edges");
  return call.run(operators::reverse_edges, call.view("edges", by_target), counts_of(counts)).output();
}

// These are Python's GraphTensors and GraphOptions.
nb::object aggregate(const Runtime& runtime, nb::handle tensors, nb::handle given) {
  const operators::GraphOptions options{counts_of(given.attr("counts")),
                                        operators::saturated(nb::cast<std::int64_t>(given.attr("edge_rank"))),
                                        enumerator<Reduce>(operators::kReduceNames, "reduce", given.attr("reduce")),
                                        enumerator<operators::Place>(operators::kPlaceNames, "to", given.attr("to"))};
  const bool is_dot = options.to == operators::Place::kEdges;
  Call call(runtime, is_dot ? "edge_dot" : "aggregate");
  const auto view = [&](const char* field, const char* name) { return call.view_if_given(name, tensors.attr(field)); };
  const operators::GraphTensors views{view("at_sources", is_dot ? "a" : "x"),
                                      view("at_edges", "weight"),
                                      view("at_targets", is_dot ? "b" : "the gradient"),
                                      call.view("edges", tensors.attr("by_target")),
                                      view("by_source", "edges"),
                                      view("x", "x"),
                                      view("weight", "weight"),
                                      view("out", "out"),
                                      view("ties", "ties")};
  return call.run(operators::aggregate, views, options).output();
}

nb::tuple aggregate_extremes(const Runtime& runtime, nb::handle x, nb::handle weight, nb::handle by_target,
                             nb::handle counts, nb::handle reduce) {
  Call call(runtime, "aggregate");
  const TensorView rows = call.view("x", x);
  call.run(operators::aggregate_extremes, rows, call.view_if_given("weight", weight), call.view("edges", by_target),
           counts_of(counts), enumerator<Reduce>(operators::kReduceNames, "reduce", reduce));
  return nb::make_tuple(call.output(), call.record);
}

}  // namespace

void bind_graph(nb::module_& module) {
  const nb::arg any;
  module.def("sort_edges", sort_edges);
  module.def("reverse_edges", reverse_edges);
  module.def("aggregate", aggregate);
  module.def("aggregate_extremes", aggregate_extremes, any, any, nb::arg().none(), any, any, any);
}

}  // namespace millpond::binding
