#include "core/checks.h"
#include "graph/products.h"
#include "operators/frame.h"

namespace millpond::operators {
namespace {

static_assert(static_cast<int>(Place::kTargets) == graph::kTargets);

TensorView allocate_sorted(Caller& caller, Result result, Long edges, Long nodes) {
  // The core refuses the numbers that this leaves out.
  const auto within_limit = [](Long count) { return count >= 0 && count < kMaxInt ? count : 0; };
  return allocate(caller, result, {sorted_edges_length(within_limit(edges), within_limit(nodes))}, DType::kInt32);
}

TensorView reversed(Caller& caller, Result result, const ConstTensorView& by_target, const GraphCounts& counts) {
  const TensorView by_source = allocate_sorted(caller, result, counts.edges, counts.sources);
  accept(caller, reverse_edges(caller.context, {counts.sources, counts.targets, by_target}, by_source));
  return by_source;
}

// `rows` of the first `rank` axes of `like`.
Dims shape_of_result(const OptionalView& like, Long rows, int rank = kMaxRank) {
  Dims shape = {rows};
  for (int axis = 1; like && axis < lesser(rank, like->shape.size()); ++axis) shape.push_back(like->shape[axis]);
  return shape;
}

}  // namespace

void sort_edges(Caller& caller, const ConstTensorView& source, const ConstTensorView& target, std::int64_t sources,
                std::int64_t targets) {
  as_operator(caller, "Edges", [&] {
    const TensorView by_target =
        allocate_sorted(caller, Result::kOutput, count_elements("source", source.shape), targets);
    accept(caller, sort_edges(caller.context, source, target, sources, targets, by_target));
  });
}

void reverse_edges(Caller& caller, const ConstTensorView& by_target, const GraphCounts& counts) {
  as_operator(caller, "Edges", [&] { reversed(caller, Result::kOutput, by_target, counts); });
}

void aggregate(Caller& caller, const GraphTensors& tensors, const GraphOptions& options) {
  as_operator(caller, options.to == Place::kEdges ? "edge_dot" : "aggregate", [&] {
    const GraphCounts& counts = options.counts;
    Edges edges{counts.sources, counts.targets, tensors.by_target, tensors.by_source};
    if (options.to == Place::kSources && !edges.by_source)
      edges.by_source = reversed(caller, Result::kPlan, edges.by_target, counts);
    const Dims shape = options.to == Place::kSources ? shape_of_result(tensors.at_targets, counts.sources)
                       : options.to == Place::kEdges
                           ? shape_of_result(tensors.at_sources, counts.edges, options.edge_rank)
                           : shape_of_result(tensors.at_sources, counts.targets);
    const graph::Product product{{tensors.at_sources, tensors.at_edges, tensors.at_targets},
                                 static_cast<graph::Place>(options.to),
                                 {options.reduce, tensors.weight},
                                 {tensors.x, tensors.out, tensors.ties}};
    const OptionalView& given = options.to == Place::kSources ? tensors.at_targets : tensors.at_sources;
    const TensorView result = allocate(caller, Result::kOutput, shape, given ? given->dtype : DType::kFloat32);
    accept(caller, graph::sum_products(caller.context, edges, product, result));
  });
}

void aggregate_extremes(Caller& caller, const ConstTensorView& x, const OptionalView& weight,
                        const ConstTensorView& by_target, const GraphCounts& counts, Reduce reduce) {
  as_operator(caller, "aggregate", [&] {
    require(reduce == Reduce::kMax || reduce == Reduce::kMin, "the reduction must be amax or amin");
    const TensorView out = allocate(caller, Result::kOutput, shape_of_result(x, counts.targets), x.dtype);
    const TensorView ties = allocate(caller, Result::kRecord, out.shape, DType::kInt32);
    accept(caller,
           aggregate(caller.context, x, {counts.sources, counts.targets, by_target}, {reduce, weight}, out, ties));
  });
}

}  // namespace millpond::operators
