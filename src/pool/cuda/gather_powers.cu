// The gradient of Lp pooling, from the average's kernels. A forward pass leaves each window's factor in the workspace;
// an average's gradient sums the factors over each element, and multiplies by that element's own slope.
#include "core/lent_workspace.h"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/layout.cuh"

namespace millpond::pool {
namespace {

Problem finding_factors(const Problem& problem, void* factors) {
  Problem pass{Operation::kLp, problem.dtype, problem.params, problem.extra, problem.source, nullptr, factors};
  pass.params.input = problem.params.extra;
  pass.params.extra = problem.params.output;
  pass.params.output = dense_strides(problem.output_shape(), problem.params.channels_last != 0);
  return pass;
}

bool applies(const Problem& problem) {
  const Problem pass = finding_factors(problem, nullptr);
  return fits_32_bits(pass) && &kernel_for_powers(pass) != &kPortable;
}

void run(const Context& context, const Problem& problem) {
  Problem pass = finding_factors(problem, nullptr);
  const auto find_factors = [&](const Context& inner) { kernel_for_powers(pass).run(inner, pass); };
  const Context inner = carve_and_lend(context, find_factors, [&](Carver& carver) {
    pass.result = carver.take<char>(problem.outputs() * wide_bytes(problem.dtype));
  });
  find_factors(inner);

  Problem sharing = problem;
  sharing.source = pass.result;
  sharing.params.output = pass.params.output;
  kernel_for_powers(sharing).run(inner, sharing);
}

}  // namespace

const Kernel<Problem> kGatherPowers = {"gather_powers", applies, run};

}  // namespace millpond::pool
