// The portable kernels, built for the CPU.
#include "scatter/cpu/jobs.h"
#include "scatter/launches.h"
#include "scatter/subscripts.h"

namespace millpond::scatter {

const Kernel<Problem> tuned::kPortable = {"portable", always, run_portable<cpu::Launcher>};

void run_on(OnCpu /*device*/, const Context& context, const Subscripts& subscripts) {
  join_subscripts<cpu::Launcher>(context, subscripts);
}

}  // namespace millpond::scatter
