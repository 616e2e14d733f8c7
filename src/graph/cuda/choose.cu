// Which graph kernel runs on CUDA. First match wins.
#include "core/kernel_names.h"
#include "graph/cuda/kernels.cuh"
#include "graph/launches.h"
#include "runtime/cuda/radix_sort.cuh"

namespace millpond::graph {
namespace {

constexpr Rule<Problem> kProducts[] = {
    {"node_vectors", node_vectors_applies, always, run_node_vectors, "each neighbour's row is read in vectors"},
    {"edge_vectors", edge_vectors_applies, always, run_edge_vectors, "both rows are read in vectors"},
    {"portable", always, always, run_portable<cuda::Launcher>, "handles every valid problem"},
};

constexpr Rule<SortProblem> kSorts[] = {
    {"portable", always, always, run_sort<cuda::Launcher>, "handles every valid problem"},
};

const KernelNames kNames(kProducts, kSorts);

}  // namespace

void run_on(OnCuda /*device*/, const Context& context, const SortProblem& problem) {
  choose_and_run(kSorts, context, problem);
}

void run_on(OnCuda /*device*/, const Context& context, const Problem& problem) {
  choose_and_run(kProducts, context, problem);
}

}  // namespace millpond::graph
