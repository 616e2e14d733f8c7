// Which pooling kernel runs on CUDA. First match wins.
#include "core/kernel_names.h"
#include "core/lent_workspace.h"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/layout.cuh"
#include "runtime/cuda/launcher.cuh"

namespace millpond::pool {
namespace {

Long windows_per_input(const Problem& problem) {
  return ceil_div(kernel_volume(problem) * output_plane(&problem.params), input_plane(&problem.params));
}

double inputs_per_output(const Problem& problem) {
  return static_cast<double>(input_plane(&problem.params)) / static_cast<double>(output_plane(&problem.params));
}

Long inputs(const Problem& problem) {
  return problem.params.batch * problem.params.channels * input_plane(&problem.params);
}
bool is_planar(const Problem& problem) {
  return problem.params.channels == 1 || problem.params.input.c > problem.params.input.x;
}

bool overlaps_along_a_line(const Problem& problem) { return windows_per_input(problem) >= 4; }

// A strip of rows reads a tall window's height again, which is more than two passes cost.
bool suits_separable(const Problem& problem) {
  const bool is_tall = problem.params.y.taps >= 24 && axes_applies(problem);
  return !is_tall && windows_per_input(problem) >= (is_planar(problem) && !problem.writes_input_side() ? 4 : 8);
}

// Going forward, small windows overlap widely only where they enlarge the input, and then there is nothing to share.
bool suits_axes(const Problem& problem) {
  return windows_per_input(problem) >= 16 && (problem.writes_input_side() || kernel_volume(problem) >= 48);
}

bool suits_winners(const Problem& problem) { return windows_per_input(problem) >= 24; }

bool has_many_outputs(const Problem& problem) { return inputs_per_output(problem) <= 2.25; }

bool fills_columns(const Problem& problem) {
  return has_many_outputs(problem) && problem.params.y.outputs >= 3 && problem.outputs() >= 8 * cuda::kBusyThreads;
}

// A step for each output is cheaper than a load for each input where outputs are few. But a brick of many interleaved
// channels has few pixels, and then most windows only graze it.
bool suits_phases(const Problem& problem) {
  const bool has_wide_bricks = is_planar(problem) || (problem.params.channels <= 32 && !input_is_packed(problem));
  const bool has_few_outputs = inputs_per_output(problem) >= 3.5 && kernel_volume(problem) >= 9;
  return has_wide_bricks && (has_few_outputs || !slabs_applies(problem) || !has_many_slabs(problem));
}

// Lanes that are dealt out of a few interleaved channels store single elements far apart, and so do patches two
// columns wide in rows of an odd length.
bool stores_side_by_side(const Problem& problem) {
  const Params& p = problem.params;
  return (is_planar(problem) ? p.x.stride == 1 || p.x.length % 2 == 0 : p.channels > 16 || input_is_packed(problem)) ||
         !phases_applies(problem);
}

// Staging only pays for a large tensor, if it gives a block's threads enough to do. It copies a slice for each window
// that is deeper than its stride, which only the narrow stores of a 16-bit gradient are worth.
template <const Bodies& kBodies>
bool repays_staging(const Problem& problem) {
  const Params& p = problem.params;
  const bool backward = problem.writes_input_side();
  return kBodies.staged_sites(problem) >= 48 && inputs(problem) >= (backward ? 8 : 16) << 20 &&
         (p.z.taps <= p.z.stride || (backward && size_of(problem.dtype) == 2));
}

// float32 has only two lanes there, too few to share the cost of a general window.
bool repays_staged_columns(const Problem& problem) {
  return repays_staging<kColumnForward>(problem) && size_of(problem.dtype) == 2 && has_many_outputs(problem) &&
         inputs_per_output(problem) > 0.5;
}

template <const Bodies& kBodies>
constexpr Rule<Problem> direct_rule(const char* kernel, const char* reason, bool (*wins)(const Problem&) = always) {
  return {kernel, [](const Problem& problem) { return kBodies.applies(problem); }, wins,
          [](const Context& context, const Problem& problem) { kBodies.run_direct(context, problem); }, reason};
}

template <const Bodies& kBodies>
constexpr Rule<Problem> staged_rule(const char* kernel, bool (*wins)(const Problem&) = repays_staging<kBodies>) {
  return {kernel, [](const Problem& problem) { return kBodies.applies(problem) && kBodies.staged_sites(problem) > 0; },
          wins, [](const Context& context, const Problem& problem) { kBodies.run_staged(context, problem); },
          "planar rows move as vectors through shared memory"};
}

constexpr Rule<Problem> kLines = {"lines", lines_applies, overlaps_along_a_line, run_lines,
                                  "neighbouring windows share their work"};
constexpr Rule<Problem> kSeparable = {"separable", separable_applies, suits_separable, run_separable,
                                      "neighbouring windows share their work"};
constexpr Rule<Problem> kAxes = {"axes", axes_applies, suits_axes, run_axes,
                                 "a few steps for each axis, whatever the window"};
constexpr Rule<Problem> kTeams = {"teams", teams_applies, windows_need_teams, run_teams,
                                  "several threads share each large window"};
constexpr Rule<Problem> kAny = direct_rule<kAnyForward>("any", "several channels share the window arithmetic");
constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable_on_cuda, "handles every valid problem"};

constexpr Rule<Problem> kForward[] = {
    staged_rule<kSmallForward>("small_staged"),
    direct_rule<kSmallForward>("small", "window sizes are constants"),
    kLines,
    kSeparable,
    kAxes,
    kTeams,
    staged_rule<kColumnForward>("columns_staged", repays_staged_columns),
    direct_rule<kColumnForward>("columns", "a column of outputs shares its window arithmetic", fills_columns),
    kAny,
    kPortable,
};

constexpr Rule<Problem> kBackward[] = {
    staged_rule<kSmallBackward>("small_staged"),
    direct_rule<kSmallBackward>("small", "window sizes are constants", stores_side_by_side),
    kLines,
    {"teams", runs_backward_applies, always, run_runs_backward, "each vector of the gradient has one window"},
    kSeparable,
    {"separable", separable_max_backward_applies, suits_separable, run_separable_max_backward,
     "two steps per element, whatever the window"},
    {"winners", winners_applies, suits_winners, run_winners, "a few steps per output, whatever the window"},
    {"phases", phases_applies, suits_phases, run_phases, "one step per output, whatever the window"},
    {"slabs", slabs_applies, has_many_slabs, run_slabs, "many slabs share the window arithmetic"},
    kAxes,
    direct_rule<kAnyBackward>("any", "several channels share the window arithmetic"),
    kPortable,
};

constexpr Rule<Problem> kLpForward[] = {kTeams, kAny, kPortable};

constexpr Rule<Problem> kLpBackward[] = {
    {"powers", powers_applies, always, run_powers, "the average's kernels take powers as they read"},
    kPortable,
};

constexpr Rule<Problem> kFractionalForward[] = {
    {"fractional", fractional_applies, always, run_fractional, "a column of outputs shares its samples"},
    kPortable,
};

constexpr Rule<Problem> kUnpool[] = {
    {"claims", always, always, run_unpool, "an integer maximum needs no sort"},
    kPortable,
};

constexpr Rule<Problem> kOthers[] = {kPortable};

const KernelNames kNames(kForward, kBackward, kLpForward, kLpBackward, kFractionalForward, kUnpool, kOthers);

// Read where it lies, a gradient in the other layout would waste most of every sector. A slice of a few planes, or of
// pixels that are not whole vectors, would waste most lanes.
bool repays_dense_gradient(const Problem& problem, const Problem& dense) {
  const Params& p = problem.params;
  if (is_dense(problem.output_shape(), p.output, p.channels_last != 0) || output_plane(&p) < 8) return false;
  if (p.channels > 1 && (p.output.c == 1) != (p.channels_last != 0) && p.output.x != 0) return true;
  return choose(kBackward, dense).run == run_axes ||
         (p.channels_last != 0 ? input_is_packed(problem) && !output_is_packed(problem) : p.channels < 4);
}

void run_backward(const Context& context, const Problem& problem) {
  const Five shape = problem.output_shape();
  Problem dense = problem;
  dense.source = nullptr;
  dense.params.output = dense_strides(shape, problem.params.channels_last != 0);
  if (!repays_dense_gradient(problem, dense)) return choose_and_run(kBackward, context, problem);
  if (last_stage() != Stage::kRun) return choose_and_run(kBackward, context, dense);

  void* copy = nullptr;
  const std::size_t lent_bytes = choose(kBackward, dense).run == run_axes ? axes_scratch_bytes(dense) : 0;
  const Context inner = carve_and_lend(context, lent_bytes, [&](Carver& carver) {
    dense.source = copy = carver.take<char>(problem.outputs() * static_cast<Long>(size_of(problem.dtype)));
  });
  const auto dims = [](Five five) { return Dims{five.n, five.c, five.z, five.y, five.x}; };
  cuda::Launcher launcher(context);
  copy_tensor(launcher, {problem.source, problem.dtype, dims(shape), dims(problem.params.output)},
              {copy, problem.dtype, dims(shape), dims(dense.params.output)});
  choose_and_run(kBackward, inner, dense);
}

}  // namespace

void run_on(OnCuda /*device*/, const Context& context, const Problem& problem) {
  if (problem.operation == Operation::kUnpool) return choose_and_run(kUnpool, context, problem);
  if (!is_float(problem.dtype) || !fits_32_bits(problem)) return choose_and_run(kOthers, context, problem);
  switch (problem.operation) {
    case Operation::kMax:
    case Operation::kAverage:
      if (problem.params.placement == kFractional) return choose_and_run(kFractionalForward, context, problem);
      return choose_and_run(kForward, context, problem);
    case Operation::kMaxBackward:
    case Operation::kAverageBackward: return run_backward(context, problem);
    case Operation::kLp: return choose_and_run(kLpForward, context, problem);
    case Operation::kLpBackward: return choose_and_run(kLpBackward, context, problem);
    default: return choose_and_run(kOthers, context, problem);
  }
}

}  // namespace millpond::pool
