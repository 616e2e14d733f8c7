// On Metal every problem goes to the portable kernels, through the entry points in pool.metal.
#include "pool/launches.h"
#include "runtime/metal/launcher.h"

namespace millpond::pool {

void run_on(OnMetal /*device*/, const Context& context, const Problem& problem) {
  run_portable<metal_plan::Launcher>(context, problem);
}

}  // namespace millpond::pool
