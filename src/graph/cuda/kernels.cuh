// The tuned graph kernels. Each file has a test of whether its kernel gives the right result, and its launch.
#pragma once

#include "graph/problem.h"

namespace millpond::graph {

// node_vectors.cu
bool node_vectors_applies(const Problem& problem);
void run_node_vectors(const Context& context, const Problem& problem);

// edge_vectors.cu
bool edge_vectors_applies(const Problem& problem);
void run_edge_vectors(const Context& context, const Problem& problem);

}  // namespace millpond::graph
