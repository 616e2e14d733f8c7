#include "millpond/graph.h"

#include "agree.h"

namespace millpond::fuzz {
namespace {

constexpr std::string_view kFamily = "graph";

Dims with_rows(Long rows, const Dims& row, int axes) {
  Dims shape{rows};
  for (int axis = 0; axis < axes; ++axis) shape.push_back(row[axis]);
  return shape;
}

void fill_nodes(Draw& draw, Tensor& end, Long nodes) {
  end.fill(draw, 0, greater<Long>(nodes - 1, 0) / draw.pick({1, 1, 50}));
  if (end.stored() > 0 && draw.one_in(32))
    end.set(draw.between(0, end.stored() - 1), draw.pick<double>({-1, static_cast<double>(nodes), 0x1p32, -0x1p63}));
}

void fuzz_products(Draw& draw, const Edges& edges, Long count, const Dims& row) {
  const DType dtype = draw.dtype();
  const Dims at_sources = with_rows(edges.sources, row, row.size());
  const Dims at_targets = with_rows(edges.targets, row, row.size());
  const Dims at_edges = with_rows(count, row, static_cast<int>(draw.between(0, row.size())));
  Tensor x(draw, at_sources, dtype, true);
  Tensor weight(draw, at_edges, dtype, true);
  Tensor grad(draw, at_targets, dtype, true);
  for (Tensor* input : {&x, &weight, &grad}) input->fill(draw, -3, 3, true);
  Tensor out(draw, at_targets, dtype);
  Tensor ties(at_targets, DType::kInt32);
  Tensor grad_x(draw, at_sources, dtype);
  Tensor per_edge(draw, at_edges, dtype);
  const AggregateParams params{static_cast<Reduce>(draw.between(0, 4)),
                               draw.one_in(3) ? std::nullopt : std::optional<ConstTensorView>(weight.view)};
  const AggregateSaved saved{x.view, out.view, ties.view};
  const auto scale = static_cast<double>(count + volume(row));
  agrees(draw, kFamily, {&per_edge}, scale,
         [&](const Context& context) { return edge_dot(context, x.view, grad.view, edges, per_edge.view); });
  if (!agrees(draw, kFamily, {&out}, scale,
              [&](const Context& context) { return aggregate(context, x.view, edges, params, out.view, ties.view); }))
    return;
  agrees(draw, kFamily, {&grad_x}, scale, [&](const Context& context) {
    return aggregate_x_backward(context, grad.view, edges, params, saved, grad_x.view);
  });
  agrees(draw, kFamily, {&per_edge}, scale, [&](const Context& context) {
    return aggregate_weight_backward(context, grad.view, edges, params, saved, per_edge.view);
  });
}

}  // namespace

void fuzz_graph(Draw& draw) {
  const Long count = draw.one_in(8) ? draw.between(0, 3000) : draw.between(0, 60);
  const Long sources = draw.between(0, draw.pick({3, 40, 400}));
  const Long targets = draw.between(0, draw.pick({3, 40, 400}));
  Dims row;
  if (draw.one_in(3)) row.push_back(draw.between(0, 3));
  if (!draw.one_in(8)) row.push_back(draw.channels());
  if (greater(count, greater(sources, targets)) * volume(row) > kMostElements) return;
  Tensor source(draw, {count}, draw.one_in(3) ? DType::kInt32 : DType::kInt64, true);
  Tensor target(draw, {count}, draw.one_in(3) ? DType::kInt32 : DType::kInt64, true);
  fill_nodes(draw, source, sources);
  fill_nodes(draw, target, targets);

  Tensor by_target({sorted_edges_length(count, targets)}, DType::kInt32);
  Tensor by_source({sorted_edges_length(count, sources)}, DType::kInt32);
  const Edges edges{sources, targets, by_target.view, by_source.view};
  const auto sort = [&](const Context& context) {
    return sort_edges(context, source.view, target.view, sources, targets, by_target.view);
  };
  const auto reverse = [&](const Context& context) { return reverse_edges(context, edges, by_source.view); };
  if (agrees(draw, kFamily, {&by_target}, 0, sort) && agrees(draw, kFamily, {&by_source}, 0, reverse))
    fuzz_products(draw, edges, count, row);
}

}  // namespace millpond::fuzz
