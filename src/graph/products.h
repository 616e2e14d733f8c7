// Every function of millpond/graph.h, and each of their derivatives, is one sum:
//
//   over edges e and columns c:  share(e, c) * at_sources[source[e], c] * at_edges[e, c] * at_targets[target[e], c]
//
// with one of the three factors left out, in whose place the result stands. The share is 1 for a sum, and one over the
// target's edges for a mean. For an extreme it is one over the ties if the edge's message was among them, and else 0.
#pragma once

#include <array>

#include "millpond/graph.h"

namespace millpond::graph {

enum Place : int { kSources, kEdges, kTargets };

struct Product {
  std::array<std::optional<ConstTensorView>, 3> factors;  // By Place. Without one at the edges, that is 1.
  Place to = kTargets;
  AggregateParams params;  // These two are of the call of `aggregate` that set the shares.
  AggregateSaved saved;
};

Status sum_products(const Context& context, const Edges& edges, const Product& product, const TensorView& result);

}  // namespace millpond::graph
