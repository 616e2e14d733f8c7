// Max unpooling by the portable kernels, but for the clearing, which is left to the driver.
// Owner:      a thread owns one unpooled element.
// Repeatable: pooled elements first claim their targets with an atomic maximum of their number, in any order.
// Cost:       four bytes of workspace for each unpooled element, cleared first.
#include "pool/cuda/kernels.cuh"
#include "pool/unpooling.h"
#include "runtime/cuda/launcher.cuh"

namespace millpond::pool {
namespace {

void run(const Context& context, const Problem& problem) {
  cuda::Launcher launcher(context);
  launch_unpool(launcher, problem,
                [&](unsigned* claims) { cuda::clear(context, claims, problem.inputs() * sizeof *claims); });
}

}  // namespace

const Kernel<Problem> kAtomicClaims = {"atomic_claims", always, run};

}  // namespace millpond::pool
