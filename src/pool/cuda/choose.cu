// Which pooling kernel runs on CUDA. First match wins.
#include "core/choice.h"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/layout.cuh"

namespace millpond::pool {
namespace {

Long windows_per_input(const Problem& problem) {
  return ceil_div(kernel_volume(problem) * output_plane(&problem.params), input_plane(&problem.params));
}

bool overlaps_widely(const Problem& problem) { return windows_per_input(problem) >= 8; }

// A thread to a window either leaves the GPU idle, or has neighbouring threads read far apart.
bool windows_need_teams(const Problem& problem) {
  const Params& p = problem.params;
  const Long volume = kernel_volume(problem);
  const bool planar = p.channels == 1 || p.input.c > p.input.x;
  const Long threads = problem.outputs() / (planar ? 4 : 8);
  return volume > 1024 || (volume >= 32 && (threads < cuda::kBusyThreads / 2 || (planar && p.x.length >= 7 * p.x.outputs)));
}

constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable_on_cuda, "handles every valid problem"};

constexpr Rule<Problem> kForward[] = {
    {"small", small_forward_applies, always, run_small_forward, "window sizes are constants"},
    {"separable", separable_applies, overlaps_widely, run_separable, "neighbouring windows share their work"},
    {"teams", teams_applies, windows_need_teams, run_teams, "several threads share each large window"},
    {"any", any_forward_applies, always, run_any_forward, "several channels share the window arithmetic"},
    kPortable,
};

constexpr Rule<Problem> kBackward[] = {
    {"small", small_backward_applies, always, run_small_backward, "window sizes are constants"},
    {"teams", runs_backward_applies, always, run_runs_backward, "each vector of the gradient has one window"},
    {"separable", separable_applies, overlaps_widely, run_separable, "neighbouring windows share their work"},
    {"separable", separable_max_backward_applies, overlaps_widely, run_separable_max_backward,
     "two steps per element, whatever the window"},
    {"any", always, always, run_any_backward, "several channels share the window arithmetic"},
    kPortable,
};

constexpr Rule<Problem> kUnpool[] = {
    {"claims", always, always, run_unpool, "an integer maximum needs no sort"},
    kPortable,
};

constexpr Rule<Problem> kOthers[] = {kPortable};

}  // namespace

void run_on(OnCuda /*device*/, const Context& context, const Problem& problem) {
  const Operation operation = problem.operation;
  if (operation == Operation::kUnpool) return choose_and_run(kUnpool, context, problem);
  if (is_float(problem.dtype) && fits_32_bits(problem)) {
    if (operation == Operation::kMaxBackward || operation == Operation::kAverageBackward) {
      return choose_and_run(kBackward, context, problem);
    }
    if ((operation == Operation::kMax || operation == Operation::kAverage) && problem.params.placement != kFractional) {
      return choose_and_run(kForward, context, problem);
    }
  }
  choose_and_run(kOthers, context, problem);
}

}  // namespace millpond::pool
