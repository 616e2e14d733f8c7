// The gradient of Lp pooling, from the average's kernels. A forward pass leaves each window's factor in the workspace;
// an average's gradient sums the factors over each element, and multiplies by that element's own slope.
#pragma once

#include "core/lent_workspace.h"
#include "pool/problem.h"

namespace millpond::pool {

// The first pass is one of kLp, with the gradient as its `extra` and a wide result.
inline Problem finding_factors(const Problem& problem) {
  Problem pass{Operation::kLp, problem.dtype, problem.params, problem.extra, problem.source};
  pass.params.input = problem.params.extra;
  pass.params.extra = problem.params.output;
  pass.params.output = dense_strides(problem.output_shape(), problem.params.channels_last != 0);
  return pass;
}

inline Problem sharing_factors(Problem problem) {
  problem.params.output = finding_factors(problem).params.output;
  return problem;
}

// `kernel_for(pass)` gives the kernel for either.
template <class KernelFor>
void run_both_passes(const Context& context, const Problem& problem, KernelFor kernel_for) {
  Problem finding = finding_factors(problem);
  Problem sharing = sharing_factors(problem);
  const auto run_both = [&](const Context& inner) {
    kernel_for(finding).run(inner, finding);
    kernel_for(sharing).run(inner, sharing);
  };
  run_both(carve_and_lend(context, run_both, [&](Carver& carver) {
    sharing.source = finding.result = carver.take<char>(problem.outputs() * wide_bytes(problem.dtype));
  }));
}

}  // namespace millpond::pool
