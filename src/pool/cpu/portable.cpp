// The portable kernels, built for the CPU.
#include "pool/cpu/jobs.h"
#include "pool/launches.h"
#include "runtime/cpu/launcher.h"

namespace millpond::pool::tuned {

const Kernel<Problem> kPortable = {"portable", always, run_portable<cpu::Launcher>};

}  // namespace millpond::pool::tuned
