// Which ROI kernel runs on the CPU. First match wins.
#include "core/kernel_names.h"
#include "roi/cpu/jobs.h"
#include "roi/launches.h"
#include "runtime/cpu/launcher.h"

namespace millpond::roi {
namespace {

using tuned::Lanes;

template <Lanes kLanes>
constexpr Rule<Problem> rule(const char* kernel, bool (*wins)(const Problem&), const char* reason) {
  return {kernel, [](const Problem& problem) { return tuned::lanes_apply(problem, kLanes); }, wins,
          [](const Context& context, const Problem& problem) { tuned::run_lanes(context, problem, kLanes); }, reason};
}

// A bin of ps_roi_align lists its taps for itself alone. The portable backward pass is slower still.
bool repays_lists(const Problem& problem) {
  return problem.backward || problem.params.method != kPsAlign || problem.params.channels > 2;
}

constexpr auto kStaged = rule<Lanes::kStaged>("staged", tuned::repays_staging, "a tile holds vectors of channels");
constexpr auto kStrided = rule<Lanes::kStrided>("strided", repays_lists, "a box's channels share its geometry");
constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable<cpu::Launcher>,
                                     "handles every valid problem"};

constexpr Rule<Problem> kForward[] = {
    rule<Lanes::kAdjacent>("vectors", always, "vectors lie along the channels"),
    kStaged,
    kStrided,
    kPortable,
};

constexpr Rule<Problem> kBackward[] = {kStaged, kStrided, kPortable};

const KernelNames kNames(kForward, kBackward);

}  // namespace

void run_on(OnCpu /*device*/, const Context& context, const Problem& problem) {
  problem.backward ? choose_and_run(kBackward, context, problem) : choose_and_run(kForward, context, problem);
}

}  // namespace millpond::roi
