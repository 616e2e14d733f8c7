// The portable kernels, built for the CPU.
#include "roi/cpu/jobs.h"
#include "roi/launches.h"
#include "runtime/cpu/launcher.h"

namespace millpond::roi::tuned {

const Kernel<Problem> kPortable = {"portable", always, run_portable<cpu::Launcher>};

}  // namespace millpond::roi::tuned
