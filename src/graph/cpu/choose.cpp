// Which graph kernel runs on the CPU. First match wins.
#include "graph/cpu/jobs.h"

namespace millpond::graph {
namespace {

using namespace tuned;

constexpr Rule<Problem> kProducts[] = {
    {kGatherNeighbours, always, "each neighbour's row is read in vectors"},
    {kGatherEdgeEnds, always, "both rows of an edge are read in vectors"},
    last_resort(kPortable),
};

constexpr Rule<SortProblem> kSorts[] = {last_resort(kPortableSort)};

const Listing kListing = Listing("graph", "cpu").with("products", kProducts);

}  // namespace

void run_on(OnCpu /*device*/, const Context& context, const SortProblem& problem) {
  choose_and_run(kSorts, context, problem);
}

void run_on(OnCpu /*device*/, const Context& context, const Problem& problem) {
  choose_and_run(kProducts, context, problem);
}

}  // namespace millpond::graph
