// Message passing. The operators are described in millpond/_torch/graph.py.
#pragma once

#include "adapter/scatter.h"

namespace millpond::adapter::graph {

using operators::GraphCounts;
using operators::GraphOptions;
using operators::Place;

inline GraphCounts read_counts(Request& request) {
  const Dims counts = request.integers();
  expect(counts.size() == 3);
  return {counts[0], counts[1], counts[2]};
}

inline GraphOptions read_options(Request& request) {
  return {read_counts(request), operators::saturated(request.integer()),
          request.one_of<Reduce>(operators::kReduceNames), request.one_of<Place>(operators::kPlaceNames)};
}

struct Tensors {
  std::array<Tensor, 3> factors;  // By Place.
  Tensor by_target, by_source, x, weight, out, ties;

  static Tensors read(Request& request) {
    const auto next = [&] { return request.tensor_if_given(); };
    return {{next(), next(), next()}, scatter::dense(next()), scatter::dense(next()), next(), next(), next(),
            scatter::dense(next())};
  }

  Tensor& at(Place place) { return factors[static_cast<int>(place)]; }
};

// Saves what the general path does: each factor for the sake of the others' gradients.
inline void record_if_training(const Request& request, const Tensors& tensors, const GraphOptions& options,
                               const Tensor& result) {
  const auto& factors = tensors.factors;
  const auto trains = [&](const Tensor& factor) { return request.trains(factor); };
  const auto training = std::count_if(factors.begin(), factors.end(), trains);
  if (training == 0) return;
  static const auto operation = own_operator("aggregate_backward");
  const std::array counts = {options.counts.sources, options.counts.edges, options.counts.targets};
  const History history("MillpondAggregateBackward", factors[0], factors[1], factors[2]);
  for (const std::string_view place : operators::kPlaceNames) {
    history.add({&operation,
                 stack_of(at::IntArrayRef(counts), options.edge_rank,
                          operators::kReduceNames[static_cast<int>(options.reduce)].data(), place.data(),
                          operators::kPlaceNames[static_cast<int>(options.to)].data()),
                 0});
  }
  history.made(result);
  for (const Tensor& factor : factors) history.save(training > int{trains(factor)} ? factor : Tensor());
  for (const Tensor& tensor : {tensors.by_target, tensors.by_source, tensors.x, tensors.weight}) history.save(tensor);
  tensors.out.is_same(result) ? history.save_result(result) : history.save(tensors.out);
  history.save(tensors.ties);
  history.announce();
}

inline void sum_products(Request& request, const Tensors& tensors, const GraphOptions& options) {
  Call call(tensors.by_target);
  const auto view = [&](const Tensor& tensor) { return call.view_if_defined(tensor); };
  host.core->aggregate(
      call,
      {view(tensors.factors[0]), view(tensors.factors[1]), view(tensors.factors[2]), call.view(tensors.by_target),
       view(tensors.by_source), view(tensors.x), view(tensors.weight), view(tensors.out), view(tensors.ties)},
      options);
  record_if_training(request, tensors, options, call.output());
  request.reply(call.output());
}

inline void aggregate(Request& request) {
  Tensors tensors = Tensors::read(request);
  const GraphOptions options = read_options(request);
  tensors.at(options.to).reset();
  sum_products(request, tensors, options);
}

inline void aggregate_backward(Request& request) {
  const Tensor& grad = request.tensor();
  Tensors tensors = Tensors::read(request);
  const GraphOptions options = read_options(request);
  tensors.at(request.one_of<Place>(operators::kPlaceNames)) = grad;
  tensors.at(options.to).reset();
  if (options.to == Place::kSources && !tensors.by_source.defined()) {
    Call call(tensors.by_target);
    host.core->reverse_edges(call, call.view(tensors.by_target), options.counts);
    tensors.by_source = call.output();
  }
  sum_products(request, tensors, options);
}

inline void aggregate_extremes(Request& request) {
  Tensors tensors;
  tensors.at(Place::kSources) = tensors.x = request.tensor();
  tensors.at(Place::kEdges) = tensors.weight = request.tensor_if_given();
  tensors.by_target = request.tensor();
  tensors.by_source = request.tensor_if_given();
  const GraphOptions options{read_counts(request),
                             tensors.weight.defined() ? static_cast<int>(tensors.weight.dim()) : 1,
                             request.one_of<Reduce>(operators::kReduceNames), Place::kTargets};
  Call call(tensors.x);
  host.core->aggregate_extremes(call, call.view(tensors.x), call.view_if_defined(tensors.weight),
                                call.view(tensors.by_target), options.counts, options.reduce);
  tensors.out = call.output();
  tensors.ties = call.record;
  record_if_training(request, tensors, options, tensors.out);
  request.reply(tensors.out, tensors.ties);
}

inline void sort_edges(Request& request) {
  const Tensor& source = request.tensor();
  const Tensor& target = request.tensor();
  const std::int64_t sources = request.integer();
  Call call(source);
  host.core->sort_edges(call, call.view(source), call.view(target), sources, request.integer());
  request.reply(call.output());
}

inline void reverse_edges(Request& request) {
  const Tensor by_target = scatter::dense(request.tensor());
  Call call(by_target);
  host.core->reverse_edges(call, call.view(by_target), read_counts(request));
  request.reply(call.output());
}

inline void add_routes(std::vector<Route>& routes) {
  routes.insert(routes.end(), {{"millpond::aggregate", aggregate},
                               {"millpond::aggregate_backward", aggregate_backward},
                               {"millpond::aggregate_extremes", aggregate_extremes},
                               {"millpond::sort_edges", sort_edges},
                               {"millpond::reverse_edges", reverse_edges}});
}

}  // namespace millpond::adapter::graph
