// On Metal every problem goes to the portable kernels, through the entry points in scatter.metal.
#include "scatter/launches.h"
#include "runtime/metal/launcher.h"

namespace millpond::scatter {

void run_on(OnMetal /*device*/, const Context& context, const Problem& problem) {
  run_portable<metal_plan::Launcher>(context, problem);
}

}  // namespace millpond::scatter
