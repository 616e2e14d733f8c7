// Which pooling kernel runs on CUDA. First match wins.
#include "core/kernel_names.h"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/layout.cuh"

namespace millpond::pool {
namespace {

Long windows_per_input(const Problem& problem) {
  return ceil_div(kernel_volume(problem) * output_plane(&problem.params), input_plane(&problem.params));
}

bool overlaps_widely(const Problem& problem) { return windows_per_input(problem) >= 8; }
bool overlaps_along_a_line(const Problem& problem) { return windows_per_input(problem) >= 4; }

// A thread to a window either leaves the GPU idle, or has neighbouring threads read far apart.
bool windows_need_teams(const Problem& problem) {
  const Params& p = problem.params;
  const Long volume = kernel_volume(problem);
  const bool planar = p.channels == 1 || p.input.c > p.input.x;
  const Long threads = problem.outputs() / (planar ? 4 : 8);
  return volume > 1024 ||
         (volume >= 32 && (threads < cuda::kBusyThreads / 2 || (planar && p.x.length >= 9 * p.x.outputs)));
}

// A brick of many interleaved channels has few pixels, and then most windows only graze it.
bool has_general_windows(const Problem& problem) {
  const Params& p = problem.params;
  const bool is_planar = p.input.c > p.input.x || (p.channels <= 32 && !input_is_packed(problem));
  const bool is_separable = separable_max_backward_applies(problem) && windows_per_input(problem) > 16;
  return is_planar && !is_separable && !runs_backward_applies(problem);
}

// Lanes that are dealt out of a few interleaved channels store single elements far apart.
bool stores_side_by_side(const Problem& problem) {
  const Params& p = problem.params;
  return p.input.c > p.input.x || p.channels > 16 || input_is_packed(problem) || !phases_applies(problem);
}

template <const Bodies& kBodies>
constexpr Rule<Problem> direct_rule(const char* kernel, const char* reason, bool (*wins)(const Problem&) = always) {
  return {kernel, [](const Problem& problem) { return kBodies.applies(problem); }, wins,
          [](const Context& context, const Problem& problem) { kBodies.run_direct(context, problem); }, reason};
}

// Staging only pays if it gives a block's threads enough to do, and does not copy each slice for several depths.
// float32 has only two lanes there, too few to share the cost of a long window, or going forward of any general one.
template <const Bodies& kBodies, int kMostFloat32Taps = 25>
constexpr Rule<Problem> staged_rule(const char* kernel) {
  return {kernel, [](const Problem& problem) { return kBodies.applies(problem) && kBodies.staged_sites(problem) > 0; },
          [](const Problem& problem) {
            const Params& p = problem.params;
            return kBodies.staged_sites(problem) >= 48 && p.z.taps <= p.z.stride && p.placement == kSliding &&
                   (problem.dtype != DType::kFloat32 || kernel_volume(problem) <= kMostFloat32Taps);
          },
          [](const Context& context, const Problem& problem) { kBodies.run_staged(context, problem); },
          "planar rows move as vectors through shared memory"};
}

constexpr Rule<Problem> kLines = {"lines", lines_applies, overlaps_along_a_line, run_lines,
                                  "neighbouring windows share their work"};
constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable_on_cuda, "handles every valid problem"};

constexpr Rule<Problem> kForward[] = {
    staged_rule<kSmallForward>("small_staged"),
    direct_rule<kSmallForward>("small", "window sizes are constants"),
    kLines,
    {"separable", separable_applies, overlaps_widely, run_separable, "neighbouring windows share their work"},
    {"teams", teams_applies, windows_need_teams, run_teams, "several threads share each large window"},
    staged_rule<kAnyForward, 0>("any_staged"),
    direct_rule<kAnyForward>("any", "several channels share the window arithmetic"),
    kPortable,
};

constexpr Rule<Problem> kBackward[] = {
    staged_rule<kSmallBackward>("small_staged"),
    direct_rule<kSmallBackward>("small", "window sizes are constants", stores_side_by_side),
    kLines,
    {"phases", phases_applies, has_general_windows, run_phases, "one step per output, whatever the window"},
    {"teams", runs_backward_applies, always, run_runs_backward, "each vector of the gradient has one window"},
    {"separable", separable_applies, overlaps_widely, run_separable, "neighbouring windows share their work"},
    {"separable", separable_max_backward_applies, overlaps_widely, run_separable_max_backward,
     "two steps per element, whatever the window"},
    staged_rule<kAnyBackward>("any_staged"),
    direct_rule<kAnyBackward>("any", "several channels share the window arithmetic"),
    kPortable,
};

constexpr Rule<Problem> kUnpool[] = {
    {"claims", always, always, run_unpool, "an integer maximum needs no sort"},
    kPortable,
};

constexpr Rule<Problem> kOthers[] = {kPortable};

const KernelNames kNames(kForward, kBackward, kUnpool, kOthers);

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
