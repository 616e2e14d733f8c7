// The gradient of Lp pooling, in the two passes of pool/powers.h. The average's kernels take powers as they read.
// Owner:      that of each pass's kernel.
// Repeatable: as they are.
// Cost:       the input is read twice, and a factor for each window passes through the workspace.
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/layout.cuh"
#include "pool/powers.h"

namespace millpond::pool {
namespace {

bool applies(const Problem& problem) {
  const Problem pass = finding_factors(problem);
  return fits_32_bits(pass) && &kernel_for_powers(pass) != &kPortable;
}

void run(const Context& context, const Problem& problem) { run_both_passes(context, problem, kernel_for_powers); }

}  // namespace

const Kernel<Problem> kGatherPowers = {"gather_powers", applies, run};

}  // namespace millpond::pool
