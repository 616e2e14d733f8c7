// On Metal every problem goes to the portable kernels, through the entry points in graph.metal.
#include "graph/launches.h"
#include "runtime/metal/launcher.h"

namespace millpond::graph {

void run_on(OnMetal /*device*/, const Context& context, const SortProblem& problem) {
  run_sort<metal_plan::Launcher>(context, problem);
}

void run_on(OnMetal /*device*/, const Context& context, const Problem& problem) {
  run_portable<metal_plan::Launcher>(context, problem);
}

}  // namespace millpond::graph
