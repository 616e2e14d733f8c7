// The launches before and after a sort of edges.
#ifndef MILLPOND_GRAPH_PORTABLE_SORTING_H
#define MILLPOND_GRAPH_PORTABLE_SORTING_H

#include "runtime/portable/search.h"

namespace millpond {
namespace graph {

// A vector of node numbers. It is passed under both of its types.
struct End {
  Long stride, nodes, is_int32;
};

struct SortParams {
  Long entries;
  End owner, neighbour;
  Long is_reversal;  // The edges come from a sort, which has reported the bad ones and numbered them all.
};

template <class Narrow, class Broad>
MP_FN Long node_at(Narrow nodes32, Broad nodes64, End end, Long edge) {
  return end.is_int32 != 0 ? Long(nodes32[edge * end.stride]) : Long(nodes64[edge * end.stride]);
}

MP_FN bool is_node(End end, Long node) {
  return static_cast<unsigned long>(node) < static_cast<unsigned long>(end.nodes);
}

template <class T, class Narrow, class Broad, class Keys, class Faults, class P>
MP_FN void graph_keys(Narrow owners32, Broad owners64, Narrow neighbours32, Broad neighbours64, Keys keys, Keys numbers,
                      Faults faults, P p, Long id) {
  const Long owner = node_at(owners32, owners64, p->owner, id);
  const Long neighbour = node_at(neighbours32, neighbours64, p->neighbour, id);
  const bool is_good = is_node(p->owner, owner) && is_node(p->neighbour, neighbour);
  if (!is_good && p->is_reversal == 0) {
    const bool blames_owner = is_node(p->neighbour, neighbour);
    report_fault(
        faults, Fault{blames_owner ? owner : neighbour, blames_owner ? p->owner.nodes : p->neighbour.nodes, id, false});
  }
  keys[id] = static_cast<unsigned>(is_good ? owner : p->owner.nodes);
  numbers[id] = static_cast<unsigned>(id);
}

// Writes the last two arrays of `sorted`. A bad edge gets the neighbour 0, so that a kernel may fetch it ahead.
template <class T, class Narrow, class Broad, class Keys, class Out, class P>
MP_FN void graph_neighbours(Narrow neighbours32, Broad neighbours64, Keys earlier_numbers, Out sorted, P p, Long id) {
  if (id <= p->owner.nodes)
    sorted[3 * p->entries + id] = static_cast<unsigned>(first_at_least(sorted, 0, p->entries, id));
  if (id >= p->entries) return;
  const Long place = sorted[p->entries + id];
  const Long neighbour = node_at(neighbours32, neighbours64, p->neighbour, place);
  sorted[2 * p->entries + id] = static_cast<unsigned>(is_node(p->neighbour, neighbour) ? neighbour : 0);
  if (p->is_reversal != 0) sorted[p->entries + id] = earlier_numbers[place];
}

}  // namespace graph
}  // namespace millpond

#endif
