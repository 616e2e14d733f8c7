// Message passing over the edges of a graph, with no tensor of messages.
//
// Nodes have rows of any shape, along the first axis of a float tensor of any strides. What belongs to edges has the
// first axes of the messages' shape: beside rows of [N, H, D] it is [E], [E, H] or [E, H, D].
#pragma once

#include <cstdint>
#include <optional>

#include "millpond/scatter.h"

namespace millpond {

/// A graph's edges, in contiguous int32 vectors whose contents hold for this build only.
struct Edges {
  std::int64_t sources = 0, targets = 0;                    ///< The numbers of nodes.
  ConstTensorView by_target;                                ///< From sort_edges.
  std::optional<ConstTensorView> by_source = std::nullopt;  ///< From reverse_edges. Only a gradient by `x` needs it.
};

/// The length of a vector of edges that are sorted by one of their ends, where there are `nodes`.
[[nodiscard]] constexpr std::int64_t sorted_edges_length(std::int64_t edges, std::int64_t nodes) {
  return 3 * edges + nodes + 1;
}

/// `source` and `target` are int32 or int64 vectors. On the CPU a bad node number is refused before anything is
/// written; a GPU leaves its edge out and reports it later (see check_errors).
Status sort_edges(const Context& context, const ConstTensorView& source, const ConstTensorView& target,
                  std::int64_t sources, std::int64_t targets, const TensorView& by_target);

Status reverse_edges(const Context& context, const Edges& edges, const TensorView& by_source);

struct AggregateParams {
  Reduce reduce = Reduce::kSum;  ///< kSum, kMean, kMax or kMin. A mean divides by the number of edges.
  std::optional<ConstTensorView> weight = std::nullopt;
};

/// out[t] = the reduction of weight[e] * x[source[e]] over the edges into t, or 0 if there are none.
/// @param ties  What the gradients of kMax and kMin need: a contiguous int32 tensor in the shape of `out`.
Status aggregate(const Context& context, const ConstTensorView& x, const Edges& edges, const AggregateParams& params,
                 const TensorView& out, const std::optional<TensorView>& ties = std::nullopt);

/// What a backward pass reads of its forward pass.
struct AggregateSaved {
  std::optional<ConstTensorView> x = std::nullopt;  ///< For kMax and kMin, and for every gradient by the weight.
  std::optional<ConstTensorView> out = std::nullopt, ties = std::nullopt;  ///< For kMax and kMin.
};

Status aggregate_x_backward(const Context& context, const ConstTensorView& grad_out, const Edges& edges,
                            const AggregateParams& params, const AggregateSaved& saved, const TensorView& grad_x);

Status aggregate_weight_backward(const Context& context, const ConstTensorView& grad_out, const Edges& edges,
                                 const AggregateParams& params, const AggregateSaved& saved,
                                 const TensorView& grad_weight);

/// out[e] = a[source[e]] * b[target[e]], summed over the axes that `out` lacks. Its gradient by `b` is `aggregate` of
/// `a`, and by `a` it is aggregate_x_backward of `b`, each with the gradient as the weight.
Status edge_dot(const Context& context, const ConstTensorView& a, const ConstTensorView& b, const Edges& edges,
                const TensorView& out);

}  // namespace millpond
