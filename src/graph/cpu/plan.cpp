// How a graph problem is cut into tasks for each CPU kernel.
#include "graph/cpu/jobs.h"
#include "graph/launches.h"
#include "runtime/cpu/launcher.h"
#include "runtime/cpu/workers.h"

namespace millpond::graph::tuned {
namespace {

cpu::Isa isa_for(const Problem& problem) { return cpu::isa_within(problem.params.depth * wide_bytes(problem.dtype)); }

double cycles_for(const Problem& problem, Long rows) {
  return static_cast<double>(rows) * (6 + static_cast<double>(problem.columns()) / 2);
}

bool goes_to_nodes(const Problem& problem) { return problem.to != kEdges; }
bool goes_to_edges(const Problem& problem) { return problem.to == kEdges && problem.params.depth > 0; }

void run_neighbours(const Context& context, const Problem& given) {
  constexpr int kChunkBits = 8;
  constexpr double kCyclesPerTask = 20e3;
  GatherNeighboursJob job{nullptr, given.params, nullptr, 1};
  Params& p = job.params;
  const Long chunks = scatter::plan_chunks(&p, kChunkBits);
  const Long totals_bytes = (p.finds_extremes != 0 ? 2 : 1) * given.columns() * wide_bytes(given.dtype);
  const double cycles = cycles_for(given, p.entries + p.slots);
  job.stretches = static_cast<Long>(clamped<double>(cycles / kCyclesPerTask, 1, 1 << 16));
  cpu::Workers workers(cycles, totals_bytes);
  const auto carve = [&](Carver& carver) {
    workers.carve(carver);
    job.chunks = carver.take<char>(chunks * totals_bytes);
  };
  cpu::Launcher launcher(context);
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    job.problem = &problem;
    for_each_level(
        p, [&](Long owners) { workers.run(context, isa_for(problem), job, p.level > 0 ? owners : job.stretches); });
  });
}

void run_edge_ends(const Context& context, const Problem& given) {
  cpu::Launcher launcher(context);
  run_with_stand_ins(launcher, given, [&](const Problem& problem) {
    const Long edges = problem.params.entries;
    cpu::Workers(cycles_for(problem, edges)).run(context, isa_for(problem), GatherEdgeEndsJob{&problem}, edges);
  });
}

}  // namespace

const Kernel<Problem> kGatherNeighbours = {"gather_neighbours", goes_to_nodes, run_neighbours};
const Kernel<Problem> kGatherEdgeEnds = {"gather_edge_ends", goes_to_edges, run_edge_ends};

}  // namespace millpond::graph::tuned
