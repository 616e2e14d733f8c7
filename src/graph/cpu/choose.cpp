// Which graph kernel runs on the CPU, and how it is cut into tasks. First match wins.
#include "core/kernel_names.h"
#include "graph/cpu/jobs.h"
#include "graph/launches.h"
#include "runtime/cpu/launcher.h"
#include "runtime/cpu/workers.h"

namespace millpond::graph {
namespace {

Long cell_bytes(const Problem& problem) { return static_cast<Long>(size_of(wide_dtype(problem.dtype))); }

cpu::Isa isa_for(const Problem& problem) { return cpu::isa_within(problem.params.depth * cell_bytes(problem)); }

double cycles_for(const Problem& problem, Long rows) {
  return static_cast<double>(rows) * (6 + static_cast<double>(problem.columns()) / 2);
}

bool goes_to_nodes(const Problem& problem) { return problem.to != kEdges; }
bool goes_to_edges(const Problem& problem) { return problem.to == kEdges && problem.params.depth > 0; }

void run_node_vectors(const Context& context, const Problem& given) {
  constexpr int kChunkBits = 8;
  constexpr double kCyclesPerTask = 20e3;
  tuned::NodeVectorsJob job{nullptr, given.params, nullptr, 1};
  Params& p = job.params;
  const Long chunks = scatter::plan_chunks(&p, kChunkBits);
  const Long totals_bytes = (p.finds_extremes != 0 ? 2 : 1) * given.columns() * cell_bytes(given);
  const double cycles = cycles_for(given, p.entries + p.slots);
  job.stretches = static_cast<Long>(clamped<double>(cycles / kCyclesPerTask, 1, 1 << 16));
  cpu::Workers workers(cycles, totals_bytes);
  const auto carve = [&](Carver& carver) {
    workers.carve(carver);
    job.chunks = carver.take<char>(chunks * totals_bytes);
  };
  cpu::Launcher launcher(context);
  run_staged(launcher, given, carve, [&](const Problem& problem) {
    job.problem = &problem;
    for_each_level(
        p, [&](Long owners) { workers.run(context, isa_for(problem), job, p.level > 0 ? owners : job.stretches); });
  });
}

void run_edge_vectors(const Context& context, const Problem& given) {
  cpu::Launcher launcher(context);
  run_staged(launcher, given, [&](const Problem& problem) {
    const Long edges = problem.params.entries;
    cpu::Workers(cycles_for(problem, edges)).run(context, isa_for(problem), tuned::EdgeVectorsJob{&problem}, edges);
  });
}

constexpr Rule<Problem> kProducts[] = {
    {"node_vectors", goes_to_nodes, always, run_node_vectors, "each neighbour's row is read in vectors"},
    {"edge_vectors", goes_to_edges, always, run_edge_vectors, "both rows are read in vectors"},
    {"portable", always, always, run_portable<cpu::Launcher>, "handles every valid problem"},
};

constexpr Rule<SortProblem> kSorts[] = {
    {"portable", always, always, run_sort<cpu::Launcher>, "handles every valid problem"},
};

const KernelNames kNames(kProducts, kSorts);

}  // namespace

void run_on(OnCpu /*device*/, const Context& context, const SortProblem& problem) {
  choose_and_run(kSorts, context, problem);
}

void run_on(OnCpu /*device*/, const Context& context, const Problem& problem) {
  choose_and_run(kProducts, context, problem);
}

}  // namespace millpond::graph
