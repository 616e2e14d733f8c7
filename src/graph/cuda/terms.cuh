// What each edge adds to its node, in two steps, so that the loads of several edges are in flight at once.
#pragma once

#include "graph/cuda/rows.cuh"

namespace millpond::graph {

enum class Terms {
  kPlain,     // The neighbour's row.
  kScaled,    // That times one number.
  kByHead,    // That times a number for each head.
  kByColumn,  // That times a number for each column.
  kExtremes,  // Any of those, compared and not summed.
  kTied,      // Any of those, where the edge's message was an extreme.
};

inline Terms terms_of(const Problem& problem) {
  const Params& p = problem.params;
  if (p.finds_extremes != 0) return Terms::kExtremes;
  if (problem.shares_by_ties()) return Terms::kTied;
  if (p.has_weight != 0 && p.weighs_columns != 0) return Terms::kByColumn;
  if (p.has_weight != 0 && p.heads > 1) return Terms::kByHead;
  return p.has_weight != 0 || divides_each_term(&p) ? Terms::kScaled : Terms::kPlain;
}

// One vector's result so far. A minimum is held as the maximum of the negated messages.
template <class T, bool kCompares>
struct Totals {
  static constexpr int V = cuda::kVectorLength<T>;
  static constexpr int kReduce = kCompares ? scatter::kMax : scatter::kSum;
  WideVector<T> values;
  Pack<unsigned, kCompares ? V : 1> tallies;  // The ties of each lane, or the edges of all.

  __device__ static Totals none() {
    Totals totals{};
#pragma unroll
    for (int v = 0; v < V; ++v) totals.values[v] = scatter::no_members<Wide<T>>(kReduce).value;
    return totals;
  }

  __device__ void compare(int v, Wide<T> value, unsigned ties) {
    const auto joined = scatter::combine<Wide<T>>(kReduce, {values[v], 0, tallies[v]}, {value, 0, ties});
    values[v] = joined.value;
    tallies[v] = joined.tally;
  }

  __device__ void join(const Totals& later) {
    if constexpr (kCompares) {
#pragma unroll
      for (int v = 0; v < V; ++v) compare(v, later.values[v], later.tallies[v]);
    } else {
      cuda::add_to(values, later.values);
      cuda::add_to(tallies, later.tallies);
    }
  }
};

template <class T>
__device__ Wide<T> sign_of_extremes(const Params& p) {
  return p.reduce == scatter::kMin ? -1 : 1;
}

template <class T, Terms kTerms>
struct Term {
  static constexpr bool kCompares = kTerms == Terms::kExtremes;
  static constexpr bool kHasWeights = kTerms == Terms::kByColumn || kCompares;
  static constexpr bool kHasScale = kTerms != Terms::kPlain && !kCompares && kTerms != Terms::kTied;
  static constexpr bool kNeedsNumber = kTerms != Terms::kPlain && kTerms != Terms::kScaled;
  static constexpr int kInFlight = kTerms == Terms::kTied ? 2 : kHasWeights ? 4 : 8;

  Vector<T> row, weights;
  T weight_of_head;
  TiedEdge<T> tied;

  // The factor that all columns share.
  __device__ static Wide<T> scale_of(const Params& p, const VectorInputs<T>& in, unsigned number, unsigned neighbour) {
    const Wide<T> weight =
        kTerms == Terms::kScaled && p.has_weight != 0 ? widen(in.at_edges[number * p.at_edges.edge]) : 1;
    return divides_each_term(&p) ? scatter::mean_of(weight, edges_into(in.target_starts, neighbour)) : weight;
  }

  __device__ void fetch(const Params& p, const VectorInputs<T>& in, const Lanes<T>& lanes, unsigned number,
                        unsigned owner, unsigned neighbour) {
    row = lanes.load_row(in.at_neighbours, neighbour);
    if constexpr (kTerms == Terms::kByHead)
      weight_of_head = in.at_edges[number * p.at_edges.edge + lanes.column.head * p.at_edges.weight];
    if constexpr (kHasWeights || kTerms == Terms::kTied)
      weights = lanes.load_weights(p, p.has_weight, in.at_edges, p.at_edges, number);
    if constexpr (kTerms == Terms::kTied)
      tied.fetch(p, in, lanes, edge_between(&p, number, owner < p.slots ? owner : 0, neighbour));
  }

  __device__ void add_to(Totals<T, kCompares>& totals, const Params& p, Wide<T> scale) const {
    if constexpr (kCompares) {
      const auto messages = p.has_weight != 0 ? messages_of(row, weights) : cuda::widen_pack(row);
#pragma unroll
      for (int v = 0; v < cuda::kVectorLength<T>; ++v) totals.compare(v, messages[v] * sign_of_extremes<T>(p), 1);
    } else {
      ++totals.tallies[0];
      if (kTerms == Terms::kByHead) scale *= widen(weight_of_head);
      if constexpr (kTerms == Terms::kTied) {
        cuda::add_to(totals.values, tied.shares_of(p, wide_product(row, weights)));
      } else {
        cuda::add_scaled(totals.values, scale, kHasWeights ? wide_product(row, weights) : cuda::widen_pack(row));
      }
    }
  }
};

}  // namespace millpond::graph
