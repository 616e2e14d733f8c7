// Which pooling kernel runs on the CPU. First match wins.
#include "core/kernel_names.h"
#include "pool/cpu/planning.h"
#include "pool/launches.h"
#include "runtime/cpu/launcher.h"

namespace millpond::pool {
namespace {

using namespace tuned;

// Each window ends with a reduction across the lanes, which takes as long as some two hundred elements. With few
// planes, though, a staged tile leaves lanes idle.
bool has_long_runs(const Problem& problem) {
  const Params& p = problem.params;
  const Long run = shortest_run(problem);
  const bool is_large = kernel_volume(problem) >= 192;
  if (p.batch * p.channels >= 8) return is_large && run >= 32;
  return is_large ? run >= 16 : run >= 32 && p.x.stride >= p.x.taps;
}

// Steps per output: a pass costs its taps and some three more, for each line that it has per line of outputs.
bool shares_taps(const Problem& problem) {
  const Params& p = problem.params;
  if (p.rank == 1) return p.input.c != 1;
  // A pixel of one vector is mostly loop overhead, which a pass across rows does not have.
  const bool overlaps = p.placement == kSliding && p.x.taps > p.x.stride && p.y.taps > p.y.stride;
  if (problem.writes_input_side() && overlaps && p.input.c == 1 && p.channels <= 16) return true;
  const auto lines = [](const Axis<Long>& axis) {
    return static_cast<double>(axis.length) / static_cast<double>(axis.outputs);
  };
  const auto steps = [](const Axis<Long>& axis) { return static_cast<double>(axis.taps) + 3; };
  const double passes = (steps(p.x) * lines(p.y) + steps(p.y)) * lines(p.z) + (p.rank > 2 ? steps(p.z) : 0);
  const double moves = p.input.c == 1 ? 3 * (1 + lines(p.x) * lines(p.y) * lines(p.z)) : 0;
  return passes + moves < static_cast<double>(kernel_volume(problem) + 3 * p.z.taps * p.y.taps);
}

// The direct kernel reads a window once for each group of channels, which is slow if it lies in many pages.
bool spans_many_pages(const Problem& problem) {
  const Params& p = problem.params;
  const bool has_long_rows = pixel_bytes(problem) >= 1024 ? p.x.taps >= 4 : p.x.taps >= 16 && p.channels >= 32;
  return has_long_rows && kernel_volume(problem) >= 32 && reads_little_twice(problem);
}

bool writes_vectors(const Problem& problem) { return !problem.writes_input_side() || problem.params.input.c == 1; }

Long lanes_within(Long adjacent) { return cpu::vector_bytes(cpu::isa_within(4 * adjacent)) / 4; }

// A vector's step over a tap takes about half as long as one output's step to its winner.
bool gathers_channels(const Problem& problem) {
  return writes_vectors(problem) && kernel_volume(problem) < 2 * lanes_within(problem.params.channels);
}

// Along a row it takes two thirds as long, as the vector straddles cache lines.
bool gathers_rows(const Problem& problem) {
  const Long outputs = shortest_phase(problem);
  return 2 * kernel_volume(problem) * ceil_div(outputs, lanes_within(outputs)) <= 3 * outputs;
}

constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable<cpu::Launcher>,
                                     "handles every valid problem"};

constexpr Rule<Problem> kWindows[] = {
    {"runs", runs_applies, has_long_runs, run_runs, "vectors lie along a window's rows"},
    {"separable", separable_applies, shares_taps, run_separable, "overlapping windows share their rows' results"},
    {"strips", strips_applies, spans_many_pages, run_strips, "a large window is read in the order of memory"},
    {"direct", direct_applies, writes_vectors, run_direct, "vectors lie along the channels"},
    {"staged", staged_applies, always, run_staged, "a tile turns planes into vectors of channels"},
    kPortable,
};

// For a C++ caller who lends no workspace. These need less of it, and mostly none.
constexpr Rule<Problem> kWindowsWithoutWorkspace[] = {
    kWindows[0],
    {"direct", direct_applies, always, run_direct, "vectors lie along the channels, and there is no workspace"},
    {"staged", staged_applies, always, run_staged, "a tile turns planes into vectors, and there is no workspace"},
    kPortable,
};

constexpr Rule<Problem> kMaxBackward[] = {
    {"disjoint", disjoint_applies, always, run_disjoint, "an input has one window, so nothing is summed"},
    {"direct", direct_applies, gathers_channels, run_direct, "vectors lie along the channels"},
    {"phases", phases_applies, gathers_rows, run_phases, "vectors lie along the rows"},
    {"winners", winners_applies, always, run_winners, "one step per output, whatever the window"},
    kPortable,
};

bool repays_workspace(const Problem& problem) { return problem.inputs() >= 512; }

constexpr Rule<Problem> kLp[] = {
    {"powers", powers_applies, repays_workspace, run_powers, "each power is taken once, and then averaged"},
    kPortable,
};

constexpr Rule<Problem> kUnpool[] = {
    {"by_index", by_index_applies, always, run_by_index, "one step per pooled element"},
    kPortable,
};

constexpr Rule<Problem> kOthers[] = {kPortable};

const KernelNames kNames(kWindows, kWindowsWithoutWorkspace, kMaxBackward, kLp, kUnpool, kOthers);

}  // namespace

void run_on(OnCpu /*device*/, const Context& context, const Problem& problem) {
  const Operation operation = problem.operation;
  if (operation == Operation::kMaxBackward) return choose_and_run(kMaxBackward, context, problem);
  if (operation == Operation::kUnpool || operation == Operation::kMaxSelect)
    return choose_and_run(kUnpool, context, problem);
  if ((operation == Operation::kLp || operation == Operation::kLpBackward) && context.workspace)
    return choose_and_run(kLp, context, problem);
  const bool is_tuned =
      operation == Operation::kMax || operation == Operation::kAverage || operation == Operation::kAverageBackward;
  if (is_tuned && is_float(problem.dtype) && problem.params.placement != kFractional) {
    if (!context.workspace) return choose_and_run(kWindowsWithoutWorkspace, context, problem);
    return choose_and_run(kWindows, context, problem);
  }
  choose_and_run(kOthers, context, problem);
}

}  // namespace millpond::pool
