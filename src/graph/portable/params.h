// A graph problem as the kernels see it: nodes have dense rows of [heads, depth], and edges are grouped by one of their
// ends, the owner. The other end is the neighbour.
#ifndef MILLPOND_GRAPH_PORTABLE_PARAMS_H
#define MILLPOND_GRAPH_PORTABLE_PARAMS_H

#include "scatter/portable/reduction.h"

namespace millpond {
namespace graph {

struct EdgeStrides {
  Long edge, weight;
};

struct Params {
  Long entries, slots;  // Edges and owners.
  Long heads, depth;
  EdgeStrides at_edges, saved_weight;
  int reduce;
  int weighs_columns;  // An edge has a weight for each column of the one head, and not one for each head.
  int has_weight, has_saved_weight;
  int owns_sources;
  int finds_extremes, has_ties;   // The messages are compared, not summed; and their ties are wanted.
  int levels, level, chunk_bits;  // See scatter/portable/forward.h.
};

// Where each array of sorted edges begins, after the owners' numbers. An edge with a bad end has the owner `slots`.
template <class P>
MP_FN Long numbers_begin(P p) {
  return p->entries;
}
template <class P>
MP_FN Long neighbours_begin(P p) {
  return 2 * p->entries;
}
template <class P>
MP_FN Long starts_begin(P p) {
  return 3 * p->entries;
}

template <class In, class Keys>
struct Inputs {
  In at_neighbours, at_edges;
  In at_owners;  // Only where the result belongs to the edges.
  Keys sorted, target_starts;
  In saved_x, saved_weight, saved_out;
  Keys saved_ties;
};

struct Edge {
  Long number, source, target;
};

template <class P>
MP_FN Edge edge_between(P p, Long number, Long owner, Long neighbour) {
  return {number, p->owns_sources != 0 ? owner : neighbour, p->owns_sources != 0 ? neighbour : owner};
}

struct Column {
  Long head, within;
};

template <class P>
MP_FN Long node_offset(P p, Long node, Column column) {
  return (node * p->heads + column.head) * p->depth + column.within;
}

template <class P>
MP_FN Long weight_offset(P p, EdgeStrides strides, Long edge, Column column) {
  return edge * strides.edge + (p->weighs_columns != 0 ? column.within : column.head) * strides.weight;
}

template <class Keys>
MP_FN unsigned edges_into(Keys target_starts, Long target) {
  return target_starts[target + 1] - target_starts[target];
}

// Messages are compared as the element type holds them, so that an extreme equals the message that gave it.
template <class T>
MP_FN Wide<T> message_of(Wide<T> value, Wide<T> weight) {
  return widen(narrow<T>(value * weight));
}

template <class W>
MP_FN W extreme_share(int reduce, W product, W message, W extreme, unsigned ties) {
  return scatter::tie_share(product, scatter::Outcome<W>{extreme, 2 * ties, 0, 0},
                            scatter::reaches(reduce, message, extreme));
}

template <class P>
MP_FN bool divides_each_term(P p) {
  return p->reduce == scatter::kMean && p->owns_sources != 0;
}

template <class P>
MP_FN bool divides_the_total(P p) {
  return p->reduce == scatter::kMean && p->owns_sources == 0;
}

template <class P, class W>
MP_FN W conclude(P p, W total, Long count) {
  if (count == 0) return 0;
  return divides_the_total(p) ? scatter::mean_of(total, count) : total;
}

}  // namespace graph
}  // namespace millpond

#endif
