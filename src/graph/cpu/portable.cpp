// The portable kernels, built for the CPU.
#include "graph/cpu/jobs.h"
#include "graph/launches.h"
#include "runtime/cpu/launcher.h"

namespace millpond::graph::tuned {

const Kernel<Problem> kPortable = {"portable", always, run_portable<cpu::Launcher>};
const Kernel<SortProblem> kPortableSort = {"portable", always, run_sort<cpu::Launcher>};

}  // namespace millpond::graph::tuned
