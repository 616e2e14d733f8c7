// The public graph functions: check the tensors, then hand a problem to the device's back end.
#include "millpond/graph.h"

#include "core/checks.h"
#include "graph/problem.h"
#include "runtime/copy.h"

namespace millpond {
namespace graph {
namespace {

void check_counts(Long edges, Long sources, Long targets) {
  require(lesser(sources, targets) >= 0 && greater(sources, targets) < kMaxInt, "there are ", sources, " sources and ",
          targets, " targets, but each number must be from 0 to 2^31 - 2");
  // The CUDA sort rounds its stretches up.
  require(edges <= kMaxInt - (1 << 20), "there are ", edges, " edges, but the limit is 2^31 - 2^20");
}

unsigned* sorted_vector(const char* name, const ConstTensorView& sorted, Long edges, Long nodes) {
  check_input(name, sorted, DType::kInt32, {sorted_edges_length(edges, nodes)});
  require(sorted.shape[0] < 2 || sorted.strides[0] == 1, name, " has strides ", sorted.strides,
          ", but must be contiguous");
  return static_cast<unsigned*>(const_cast<void*>(sorted.data));
}

Long count_edges(const Edges& edges) {
  check_counts(0, edges.sources, edges.targets);
  const Long count =
      greater<Long>(count_elements("the sorted edges", edges.by_target.shape) - edges.targets - 1, 0) / 3;
  check_counts(count, edges.sources, edges.targets);
  return count;
}

End end_of(const char* name, const ConstTensorView& nodes, Long edges, Long limit) {
  check_input(name, nodes);
  require(nodes.dtype == DType::kInt32 || nodes.dtype == DType::kInt64, name, " has dtype ", nodes.dtype,
          ", but must be int32 or int64");
  require(nodes.shape == Dims{edges}, name, " has shape ", nodes.shape,
          ", but source and target must be vectors of one length");
  return {nodes.strides[0], limit, nodes.dtype == DType::kInt32};
}

Dims with_first(Dims shape, Long length) {
  shape[0] = length;
  return shape;
}

bool is_contiguous(const ConstTensorView& tensor) {
  const Walk walk = walk_over(tensor.shape, tensor.strides, tensor.strides, 0, tensor.shape.size());
  return walk.rank == 0 || (walk.rank == 1 && walk.from[0] == 1) || count_elements("tensor", tensor.shape) == 0;
}

// Builds a Problem, tensor by tensor.
class Binder {
 public:
  // `nodes` is any tensor with a row for each node, and `per_edge` any that belongs to the edges.
  Binder(const Edges& edges, Reduce reduce, Place to, const char* name, const ConstTensorView& nodes,
         const std::optional<ConstTensorView>& per_edge)
      : edges_(edges), node_shape_(nodes.shape) {
    require(reduce == Reduce::kSum || reduce == Reduce::kMean || reduce == Reduce::kMax || reduce == Reduce::kMin,
            "the reduction must be sum, mean, amax or amin");
    check_float(name, nodes.dtype);
    check_input(name, nodes);
    require(nodes.shape.size() > 0, name, " has no axes, but must have a row for each node");
    problem.to = to;
    problem.dtype = nodes.dtype;
    Params& p = problem.params;
    p.reduce = static_cast<int>(reduce);
    bind_edges(to == kSources);

    const int edge_rank = per_edge ? clamped(per_edge->shape.size(), 1, nodes.shape.size()) : 1;
    edge_shape_ = with_first(Dims(nodes.shape.begin(), edge_rank), p.entries);
    p.heads = count_elements(name, with_first(edge_shape_, 1));
    p.depth = count_elements(name, Dims(nodes.shape.begin() + edge_rank, nodes.shape.size() - edge_rank));
    p.weighs_columns = p.depth == 1 && p.heads > 1;
    if (p.weighs_columns != 0) std::swap(p.heads, p.depth);
  }

  void bind_rows(int role, const char* name, const std::optional<ConstTensorView>& tensor, Place place) {
    const ConstTensorView& rows = checked(name, tensor, with_first(node_shape_, nodes_at(place)), role);
    if (!is_contiguous(rows)) stage(role, rows);
  }

  EdgeStrides bind_weights(int role, const char* name, const ConstTensorView& tensor) {
    const ConstTensorView& weights = checked(name, tensor, edge_shape_, role);
    const Walk walk = walk_over(weights.shape, weights.strides, weights.strides, 1, weights.shape.size());
    if (walk.rank <= 1) return {weights.strides[0], walk.from[0]};
    stage(role, weights);
    return {contiguous_strides(edge_shape_)[0], 1};
  }

  void bind_ties(const std::optional<ConstTensorView>& ties) {
    if (!ties) fail(StatusCode::kInvalidArgument, "this reduction's gradient needs the forward pass's ties");
    check_input("ties", *ties, DType::kInt32, with_first(node_shape_, edges_.targets));
    require(is_contiguous(*ties), "ties has strides ", ties->strides, ", but must be contiguous");
    problem.ties = static_cast<unsigned*>(const_cast<void*>(ties->data));
  }

  void run_into(const Context& context, const TensorView& result) {
    const Place to = problem.to;
    check_output("the result", result, problem.dtype,
                 to == kEdges ? edge_shape_ : with_first(node_shape_, nodes_at(to)));
    for (int input = 0; input < inputs_; ++input) check_disjoint("the result", result, names_[input], *views_[input]);
    const ConstTensorView written = result;
    if (to == kEdges) {
      problem.params.at_edges = bind_weights(kEdges, "the result", written);
    } else {
      bind_rows(to, "the result", written, to);
    }
    if (count_elements("the result", result.shape) > 0) run(context, problem);
  }

  Problem problem;

 private:
  [[nodiscard]] Long nodes_at(Place place) const { return place == kSources ? edges_.sources : edges_.targets; }

  void bind_edges(bool by_source) {
    Params& p = problem.params;
    p.entries = count_edges(edges_);
    p.owns_sources = by_source;
    p.slots = nodes_at(by_source ? kSources : kTargets);
    problem.neighbours = nodes_at(by_source ? kTargets : kSources);
    problem.sorted = sorted_vector("the sorted edges", edges_.by_target, p.entries, edges_.targets);
    problem.target_starts = problem.sorted + starts_begin(&p);
    if (!by_source) return;
    if (!edges_.by_source) fail(StatusCode::kInvalidArgument, "this gradient needs the edges sorted by source");
    problem.sorted = sorted_vector("the reversed edges", *edges_.by_source, p.entries, edges_.sources);
  }

  const ConstTensorView& checked(const char* name, const std::optional<ConstTensorView>& tensor, const Dims& shape,
                                 int role) {
    if (!tensor) fail(StatusCode::kInvalidArgument, "this call needs ", name);
    return checked(name, *tensor, shape, role);
  }

  const ConstTensorView& checked(const char* name, const ConstTensorView& tensor, const Dims& shape, int role) {
    check_input(name, tensor, problem.dtype, shape);
    problem.data[role] = const_cast<void*>(tensor.data);
    names_[inputs_] = name;
    views_[inputs_++] = &tensor;
    return tensor;
  }

  void stage(int role, const ConstTensorView& tensor) {
    problem.staged.push_back({role, {problem.data[role], tensor.dtype, tensor.shape, tensor.strides}});
  }

  const Edges& edges_;
  Dims node_shape_, edge_shape_;
  std::array<const char*, kRoles> names_{};
  std::array<const ConstTensorView*, kRoles> views_{};
  int inputs_ = 0;
};

void run_product(const Context& context, const Edges& edges, const Product& product, const TensorView& result,
                 const std::array<const char*, 3>& names) {
  const Place given = product.to == kSources ? kTargets : kSources;
  const std::optional<ConstTensorView>& nodes = product.factors[given];
  if (!nodes) fail(StatusCode::kInvalidArgument, "this call needs ", names[given]);
  const bool has_ties = scatter::shares_ties(static_cast<int>(product.params.reduce));
  const std::optional<ConstTensorView>& weight = product.factors[kEdges];
  const std::optional<ConstTensorView> saved_weight = has_ties ? product.params.weight : std::nullopt;
  Binder binder(edges, product.params.reduce, product.to, names[given], *nodes,
                product.to == kEdges ? result
                : weight             ? weight
                                     : saved_weight);
  Params& p = binder.problem.params;
  for (const Place place : {kSources, kTargets}) {
    if (place != product.to) binder.bind_rows(place, names[place], product.factors[place], place);
  }
  p.has_weight = weight && product.to != kEdges;
  if (weight && product.to != kEdges) p.at_edges = binder.bind_weights(kEdges, names[kEdges], *weight);
  if (has_ties) {
    binder.bind_rows(kSavedX, "the forward pass's x", product.saved.x, kSources);
    binder.bind_rows(kSavedOut, "the forward pass's out", product.saved.out, kTargets);
    binder.bind_ties(product.saved.ties);
  }
  p.has_saved_weight = saved_weight.has_value();
  if (saved_weight) p.saved_weight = binder.bind_weights(kSavedWeight, "weight", *saved_weight);
  binder.run_into(context, result);
}

constexpr std::array<const char*, 3> kAggregateNames = {"x", "weight", "the gradient"};
constexpr std::array<const char*, 3> kDotNames = {"a", "the gradient", "b"};

}  // namespace

Status sum_products(const Context& context, const Edges& edges, const Product& product, const TensorView& result) {
  return public_call(context, "aggregate", [&] {
    const bool is_dot = product.to == kEdges && product.params.reduce == Reduce::kSum;
    run_product(context, edges, product, result, is_dot ? kDotNames : kAggregateNames);
  });
}

}  // namespace graph

Status sort_edges(const Context& context, const ConstTensorView& source, const ConstTensorView& target,
                  std::int64_t sources, std::int64_t targets, const TensorView& by_target) {
  return public_call(context, "sort_edges", [&] {
    const Long count = count_elements("source", source.shape);
    graph::check_counts(count, sources, targets);
    const graph::End neighbour = graph::end_of("source", source, count, sources);
    const graph::SortParams params{count, graph::end_of("target", target, count, targets), neighbour, 0};
    check_disjoint("the result", by_target, "source", source);
    check_disjoint("the result", by_target, "target", target);
    run(context, graph::SortProblem{params, target.data, source.data, nullptr,
                                    graph::sorted_vector("the result", by_target, count, targets)});
  });
}

Status reverse_edges(const Context& context, const Edges& edges, const TensorView& by_source) {
  return public_call(context, "reverse_edges", [&] {
    const graph::SortParams params{graph::count_edges(edges), {1, edges.sources, 1}, {1, edges.targets, 1}, 1};
    const unsigned* sorted = graph::sorted_vector("the sorted edges", edges.by_target, params.entries, edges.targets);
    check_disjoint("the result", by_source, "the sorted edges", edges.by_target);
    run(context, graph::SortProblem{params, sorted + graph::neighbours_begin(&params), sorted,
                                    sorted + graph::numbers_begin(&params),
                                    graph::sorted_vector("the result", by_source, params.entries, edges.sources)});
  });
}

Status aggregate(const Context& context, const ConstTensorView& x, const Edges& edges, const AggregateParams& params,
                 const TensorView& out, const std::optional<TensorView>& ties) {
  return public_call(context, "aggregate", [&] {
    graph::Binder binder(edges, params.reduce, graph::kTargets, "x", x, params.weight);
    graph::Params& p = binder.problem.params;
    const std::optional<ConstTensorView> rows = x;
    binder.bind_rows(graph::kSources, "x", rows, graph::kSources);
    p.has_weight = params.weight.has_value();
    if (params.weight) p.at_edges = binder.bind_weights(graph::kEdges, "weight", *params.weight);
    p.finds_extremes = scatter::shares_ties(p.reduce);
    p.has_ties = p.finds_extremes != 0 && ties;
    if (p.has_ties != 0) binder.bind_ties(ties);
    binder.run_into(context, out);
  });
}

Status aggregate_x_backward(const Context& context, const ConstTensorView& grad_out, const Edges& edges,
                            const AggregateParams& params, const AggregateSaved& saved, const TensorView& grad_x) {
  return public_call(context, "aggregate_x_backward", [&] {
    graph::run_product(context, edges, {{std::nullopt, params.weight, grad_out}, graph::kSources, params, saved},
                       grad_x, graph::kAggregateNames);
  });
}

Status aggregate_weight_backward(const Context& context, const ConstTensorView& grad_out, const Edges& edges,
                                 const AggregateParams& params, const AggregateSaved& saved,
                                 const TensorView& grad_weight) {
  return public_call(context, "aggregate_weight_backward", [&] {
    graph::run_product(context, edges, {{saved.x, std::nullopt, grad_out}, graph::kEdges, params, saved}, grad_weight,
                       graph::kAggregateNames);
  });
}

Status edge_dot(const Context& context, const ConstTensorView& a, const ConstTensorView& b, const Edges& edges,
                const TensorView& out) {
  return public_call(context, "edge_dot", [&] {
    graph::run_product(context, edges, {{a, std::nullopt, b}, graph::kEdges, {}, {}}, out, graph::kDotNames);
  });
}

}  // namespace millpond
