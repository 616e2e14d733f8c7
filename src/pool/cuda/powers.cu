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

}  // namespace

bool powers_applies(const Problem& problem) {
  const Problem pass = finding_factors(problem, nullptr);
  return fits_32_bits(pass) && (teams_applies(pass) || kAnyForward.applies(pass));
}

void run_powers(const Context& context, const Problem& problem) {
  Problem pass = finding_factors(problem, nullptr);
  const bool uses_teams = teams_applies(pass) && (windows_need_teams(pass) || !kAnyForward.applies(pass));
  const Context inner = carve_and_lend(context, uses_teams ? teams_scratch_bytes(pass) : 0, [&](Carver& carver) {
    pass.result = carver.take<char>(problem.outputs() * static_cast<Long>(size_of(wide_dtype(problem.dtype))));
  });
  uses_teams ? run_teams(inner, pass) : kAnyForward.run_direct(inner, pass);

  Problem sharing = problem;
  sharing.source = pass.result;
  sharing.params.output = pass.params.output;
  slabs_applies(sharing) && has_many_slabs(sharing) ? run_slabs(inner, sharing)
                                                    : kAnyBackward.run_direct(inner, sharing);
}

}  // namespace millpond::pool
