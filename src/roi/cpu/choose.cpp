// Which ROI kernel runs on the CPU. First match wins.
#include "roi/cpu/jobs.h"
#include "roi/cpu/tuning.h"

namespace millpond::roi::tuned {
namespace {

bool repays_staging(const Problem& problem) {
  const Params& p = problem.params;
  if (p.channels < (p.method == kPsPool ? tuning.least_channels_to_stage_rectangles : tuning.least_channels_to_stage))
    return false;
  if (problem.backward && p.maps[0].c == 1 && !is_position_sensitive(p.method)) return true;
  return level_repays_staging(problem, p.levels - 1) &&
         !(problem.backward && (p.method == kPool || p.method == kAlignMax));
}

// A bin of ps_roi_align lists its taps for itself alone.
bool repays_lists(const Problem& problem) {
  return problem.params.method != kPsAlign || problem.params.channels >= tuning.least_sensitive_channels_for_lists;
}

constexpr Rule<Problem> kForward[] = {
    {kGatherChannels, always, "vectors lie along the channels"},
    {kGatherChannelsStaged, repays_staging, "boxes repay a copy into tiles of adjacent channels"},
    {kGatherChannelsStrided, repays_lists, "a box's channels share its geometry"},
    last_resort(kPortable),
};

constexpr Rule<Problem> kBackward[] = {
    {kPushBandsStaged, repays_staging, "a band is summed in a tile, as vectors of channels, whatever the layout"},
    {kPushBandsStrided, always, "a box's channels share its geometry"},
    last_resort(kPortable),
};

const Listing kListing = Listing("roi", "cpu").with("forward", kForward).with("backward", kBackward).tuned_by(tuning);

}  // namespace
}  // namespace millpond::roi::tuned

namespace millpond::roi {

void run_on(OnCpu /*device*/, const Context& context, const Problem& problem) {
  problem.backward ? choose_and_run(tuned::kBackward, context, problem)
                   : choose_and_run(tuned::kForward, context, problem);
}

}  // namespace millpond::roi
