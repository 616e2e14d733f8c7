// Which scatter kernel runs on the CPU. First match wins.
#include "scatter/cpu/jobs.h"
#include "scatter/cpu/tuning.h"

namespace millpond::scatter {
namespace {

using namespace tuned;

// A table costs a pass over all targets, and memory for each.
bool fills_its_targets(const Problem& problem) {
  const Params& p = problem.params;
  const Cell cell = cell_for(problem);
  // A product in place may be taken in a contiguous copy, so its bits must not follow the layout.
  const bool is_narrow =
      p.inner <= tuning.most_width_for_a_table || (!rows_are_adjacent(problem) && cell != Cell::kProduct);
  const double most_slots = cell == Cell::kShortSum ? tuning.most_slots_per_short_sum : tuning.most_slots_per_entry;
  return is_narrow && (p.slots <= most_slots * p.entries || cell == Cell::kOutput);
}

// Out of place, wide rows are better written once than copied and then added to. Narrow ones that may be summed in
// the output itself need no sort.
bool has_short_groups(const Problem& problem) {
  const Params& p = problem.params;
  if (p.entries > tuning.most_load_of_short_groups * p.slots) return false;
  if (p.inner <= tuning.most_width_for_a_table) return !fills_its_targets(problem);
  if (!rows_are_adjacent(problem)) return true;
  return p.options.reduce == kSum && (p.in_place != 0 || p.inner <= tuning.most_width_to_copy_first ||
                                      p.entries <= tuning.most_load_to_copy_first * p.slots);
}

constexpr Rule<Problem> kReduce[] = {
    {kSortShortGroups, has_short_groups, "most targets get one term or none"},
    {kPushTable, fills_its_targets, "narrow rows do not repay a sort"},
    {kSortGroups, always, "each row is read once, in vectors"},
    last_resort(kPortable),
};

constexpr Rule<Problem> kSrcGradient[] = {
    {kSelectRows, always, "it is one pass, in vectors"},
    last_resort(kPortable),
};

constexpr Rule<Problem> kPlan[] = {
    {kSortKeys, always, "keys are read in vectors"},
    last_resort(kPortable),
};

constexpr Rule<Problem> kOthers[] = {last_resort(kPortable)};

const Listing kListing = Listing("scatter", "cpu")
                             .with("forward", kReduce)
                             .with("backward", kSrcGradient)
                             .with("plan", kPlan)
                             .tuned_by(tuning);

// Both axes are lanes, but the kernels' inner loops go along the last. A record is laid out in the order of the axes.
bool is_better_transposed(const Problem& problem) {
  const Params& p = problem.params;
  return p.inner == 1 && p.outer >= tuning.least_lanes_to_transpose &&
         greater(p.entries, p.in_place != 0 ? 0 : p.slots) <= tuning.most_rows_to_transpose && p.has_record == 0;
}

Problem transposed(Problem problem) {
  Params& p = problem.params;
  std::swap(p.outer, p.inner);
  for (Three* strides : {&p.src, &p.self, &p.out, &p.grad_out, &p.result}) std::swap(strides->outer, strides->inner);
  return problem;
}

void run_as_given(const Context& context, const Problem& problem) {
  if (problem.operation == Operation::kReduce) return choose_and_run(kReduce, context, problem);
  if (problem.operation == Operation::kSrcGradient) return choose_and_run(kSrcGradient, context, problem);
  if (problem.operation == Operation::kPlan) return choose_and_run(kPlan, context, problem);
  choose_and_run(kOthers, context, problem);
}

}  // namespace

void run_on(OnCpu /*device*/, const Context& context, const Problem& problem) {
  is_better_transposed(problem) ? run_as_given(context, transposed(problem)) : run_as_given(context, problem);
}

// The backward pass is faster in the index's own order, so a plan is never worth keeping for it.
bool sorts_on(OnCpu /*device*/, const Problem& /*problem*/) { return false; }

}  // namespace millpond::scatter
