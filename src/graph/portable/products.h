// The sums of graph/products.h, and the extremes of messages.
// Owner:      one thread per element of the result. Several may share the columns of an edge's.
// Repeatable: the sort is stable, and a group is combined in an order that depends only on where it lies in it.
// Cost:       long groups are reduced in chunks first, as in scatter/portable/forward.h.
#ifndef MILLPOND_GRAPH_PORTABLE_PRODUCTS_H
#define MILLPOND_GRAPH_PORTABLE_PRODUCTS_H

#include "graph/portable/params.h"
#include "runtime/portable/sharing.h"
#include "scatter/portable/forward.h"

namespace millpond {
namespace graph {

// What an edge passes on of a product that is part of an extreme's derivative.
template <class T, class I, class P>
MP_FN Wide<T> share_if_tied(I in, P p, Edge edge, Column column, Wide<T> product) {
  Wide<T> message = widen(T(in.saved_x[node_offset(p, edge.source, column)]));
  if (p->has_saved_weight != 0)
    message = message_of<T>(message, widen(T(in.saved_weight[weight_offset(p, p->saved_weight, edge.number, column)])));
  const Long at = node_offset(p, edge.target, column);
  return extreme_share(p->reduce, product, message, widen(T(in.saved_out[at])), in.saved_ties[at]);
}

template <class T, class I, class P>
MP_FN Wide<T> term_of(I in, P p, Long position, Column column) {
  const Long neighbour = in.sorted[neighbours_begin(p) + position];
  const Edge edge = edge_between(p, in.sorted[numbers_begin(p) + position], in.sorted[position], neighbour);
  const Wide<T> value = widen(T(in.at_neighbours[node_offset(p, neighbour, column)]));
  const Wide<T> weight =
      p->has_weight != 0 ? widen(T(in.at_edges[weight_offset(p, p->at_edges, edge.number, column)])) : Wide<T>(1);
  if (p->finds_extremes != 0) return message_of<T>(value, weight);
  if (scatter::shares_ties(p->reduce)) return share_if_tied<T>(in, p, edge, column, value * weight);
  return divides_each_term(p) ? scatter::mean_of(value * weight, edges_into(in.target_starts, edge.target))
                              : value * weight;
}

// The sorted positions of an owner: at level 0 a node, and above it a chunk.
template <class Keys, class P>
MP_FN Range<Long> members_of(Keys sorted, P p, Long owner) {
  if (p->level > 0) return scatter::chunk_members(sorted, p, owner);
  return {Long(sorted[starts_begin(p) + owner]), Long(sorted[starts_begin(p) + owner + 1])};
}

template <class P>
MP_FN scatter::Stretch next_stretch(P p, Long begin, Long end) {
  return scatter::next_stretch(unsigned(begin), unsigned(end), p->level == 0 ? p->levels : p->level - 1, p->chunk_bits);
}

template <class T, class In, class Keys, class Chunks, class Out, class Ties, class P>
MP_FN void graph_to_nodes(In at_neighbours, In at_edges, Keys sorted, Keys target_starts, In saved_x, In saved_weight,
                          In saved_out, Keys saved_ties, Chunks chunks, Out result, Ties ties, P p, Long id) {
  const Inputs<In, Keys> in = {at_neighbours, at_edges,     at_neighbours, sorted,    target_starts,
                               saved_x,       saved_weight, saved_out,     saved_ties};
  const int reduce = p->finds_extremes != 0 ? p->reduce : int(scatter::kSum);
  const Division<Long> row = divide(id, p->depth);
  const Division<Long> head = divide(row.quotient, p->heads);
  const Long owner = head.quotient;
  const Column column = {head.remainder, row.remainder};
  const Range<Long> members = members_of(sorted, p, owner);
  scatter::Partial<Wide<T>> total = scatter::no_members<Wide<T>>(reduce);
  for (Long at = members.begin; at < members.end;) {
    const scatter::Stretch stretch = next_stretch(p, at, members.end);
    for (Long item = stretch.first; item < stretch.first + stretch.count; ++item) {
      scatter::Partial<Wide<T>> next = {0, 0, 0};
      if (stretch.level > 0) {
        next = chunks[node_offset(p, scatter::first_chunk_at(p, stretch.level) + item, column)];
      } else {
        next = scatter::partial_of(reduce, term_of<T>(in, p, item, column), 0);
      }
      total = scatter::combine(reduce, total, next);
    }
    at += stretch.count << (stretch.level * p->chunk_bits);
  }
  if (p->level > 0) {
    chunks[node_offset(p, scatter::first_chunk_at(p, p->level) + owner, column)] = total;
    return;
  }
  result[id] = narrow<T>(conclude(p, total.value, members.end - members.begin));
  if (p->has_ties != 0) ties[id] = total.tally;
}

template <class P>
MP_FN Long weights_per_edge(P p) {
  return p->weighs_columns != 0 ? p->depth : p->heads;
}

template <class T, class In, class Keys, class Out, class Parts, class Shared, class Given>
MP_FN void graph_to_edges(In at_neighbours, In at_owners, Keys sorted, In saved_x, In saved_weight, In saved_out,
                          Keys saved_ties, Out result, Parts parts, Shared shared, Given given, Long id) {
  const auto p = &given->params;
  const Member me = member_of(&given->sharing, id);
  const Inputs<In, Keys> in = {at_neighbours, at_neighbours, at_owners, sorted,    sorted + starts_begin(p),
                               saved_x,       saved_weight,  saved_out, saved_ties};
  const Division<Long> owned = divide(me.result, weights_per_edge(p));
  const Long position = owned.quotient, weight = owned.remainder;
  const Edge edge =
      edge_between(p, sorted[numbers_begin(p) + position], sorted[position], sorted[neighbours_begin(p) + position]);
  const Column first = p->weighs_columns != 0 ? Column{0, weight} : Column{weight, 0};
  const Range<Long> columns = {first.within, !me.gathers || edge.target >= p->slots ? 0
                                             : p->weighs_columns != 0               ? weight + 1
                                                                                    : p->depth};
  Array<Wide<T>, 1> total = {};
  MP_FOR_SHARE(Long, within, columns, me.share.along[0]) {
    const Column column = {first.head, within};
    const Wide<T> product = widen(T(at_neighbours[node_offset(p, edge.source, column)])) *
                            widen(T(at_owners[node_offset(p, edge.target, column)]));
    total.at[0] += scatter::shares_ties(p->reduce) ? share_if_tied<T>(in, p, edge, column, product) : product;
  }
  total = meet(total, parts, shared, &given->sharing, me);
  if (!me.writes) return;
  result[weight_offset(p, p->at_edges, edge.number, first)] =
      narrow<T>(conclude(p, total.at[0], edge.target < p->slots ? edges_into(in.target_starts, edge.target) : 0));
}

}  // namespace graph
}  // namespace millpond

#endif
