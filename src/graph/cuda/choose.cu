// Which graph kernel runs on CUDA. First match wins.
#include "core/catalogue.h"
#include "graph/cuda/kernels.cuh"
#include "graph/launches.h"
#include "runtime/cuda/radix_sort.cuh"

namespace millpond::graph {
namespace {

constexpr Kernel<Problem> kPortable = {"portable", always, run_portable<cuda::Launcher>};
constexpr Kernel<SortProblem> kPortableSort = {"portable", always, run_sort<cuda::Launcher>};

constexpr Rule<Problem> kProducts[] = {
    {kGatherNeighbours, always, "each neighbour's row is read in vectors"},
    {kGatherEdgeEnds, always, "both rows of an edge are read in vectors"},
    last_resort(kPortable),
};

constexpr Rule<SortProblem> kSorts[] = {last_resort(kPortableSort)};

const Listing kListing = Listing("graph", "cuda").with("products", kProducts);

}  // namespace

void run_on(OnCuda /*device*/, const Context& context, const SortProblem& problem) {
  choose_and_run(kSorts, context, problem);
}

void run_on(OnCuda /*device*/, const Context& context, const Problem& problem) {
  choose_and_run(kProducts, context, problem);
}

}  // namespace millpond::graph
