// The graph kernels for CUDA, each in the file of its name.
#pragma once

#include "graph/problem.h"

namespace millpond::graph {

extern const Kernel<Problem> kGatherNeighbours, kGatherEdgeEnds;

}  // namespace millpond::graph
