// On Metal every problem goes to the portable kernels, through the entry points in scatter.metal.
#include "runtime/metal/launcher.h"
#include "scatter/launches.h"
#include "scatter/subscripts.h"

namespace millpond::scatter {

void run_on(OnMetal /*device*/, const Context& context, const Problem& problem) {
  run_portable<metal_plan::Launcher>(context, problem);
}

void run_on(OnMetal /*device*/, const Context& context, const Subscripts& subscripts) {
  join_subscripts<metal_plan::Launcher>(context, subscripts);
}

}  // namespace millpond::scatter
