// The tuned graph kernels for the CPU, as jobs (see runtime/cpu/workers.h). The file in simd/ of each job's name
// describes it.
#pragma once

#include "graph/problem.h"
#include "runtime/cpu/isa.h"

namespace millpond::graph::tuned {

struct GatherNeighboursJob {
  const Problem* problem;
  Params params;  // At level 0 a task is a stretch of the nodes; above it, a chunk.
  void* chunks;   // For each, a row of values and one of ties.
  Long stretches;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// A task is one sorted edge.
struct GatherEdgeEndsJob {
  const Problem* problem;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

extern const Kernel<Problem> kGatherNeighbours, kGatherEdgeEnds, kPortable;
extern const Kernel<SortProblem> kPortableSort;

}  // namespace millpond::graph::tuned
