// Entry points of message passing. Not yet run on Apple hardware.
#include "runtime/metal/entry.h"

#include "graph/portable/products.h"
#include "graph/portable/sorting.h"

// For: int32
template <class T>
kernel void run_graph_keys(device const int* owners32, device const Long* owners64, device const int* neighbours32,
                           device const Long* neighbours64, device unsigned* keys, device unsigned* numbers,
                           device Long* faults, MP_LAUNCH(graph::SortParams)) {
  MP_RUN(graph::graph_keys, owners32, owners64, neighbours32, neighbours64, keys, numbers, faults);
}

// For: int32
template <class T>
kernel void run_graph_neighbours(device const int* neighbours32, device const Long* neighbours64,
                                 device const unsigned* earlier_numbers, device unsigned* sorted,
                                 MP_LAUNCH(graph::SortParams)) {
  MP_RUN(graph::graph_neighbours, neighbours32, neighbours64, earlier_numbers, sorted);
}

// For: floats
template <class T>
kernel void run_graph_to_nodes(device const T* at_neighbours, device const T* at_edges, device const unsigned* sorted,
                               device const unsigned* target_starts, device const T* saved_x,
                               device const T* saved_weight, device const T* saved_out,
                               device const unsigned* saved_ties, device scatter::Partial<Wide<T>>* chunks,
                               device T* result, device unsigned* ties, MP_LAUNCH(graph::Params)) {
  MP_RUN(graph::graph_to_nodes, at_neighbours, at_edges, sorted, target_starts, saved_x, saved_weight, saved_out,
         saved_ties, chunks, result, ties);
}

// For: floats
template <class T>
kernel void run_graph_to_edges(device const T* at_neighbours, device const T* at_owners, device const unsigned* sorted,
                               device const T* saved_x, device const T* saved_weight, device const T* saved_out,
                               device const unsigned* saved_ties, device T* result, device float* parts,
                               MP_LAUNCH(WithSharing<graph::Params>)) {
  MP_RUN_GROUP(graph::graph_to_edges, Meeting<float>, at_neighbours, at_owners, sorted, saved_x, saved_weight,
               saved_out, saved_ties, result, parts);
}
