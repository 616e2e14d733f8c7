// Which scatter kernel runs on the CPU. First match wins.
#include "core/kernel_names.h"
#include "scatter/cpu/jobs.h"
#include "scatter/launches.h"
#include "scatter/subscripts.h"

namespace millpond::scatter {
namespace {

using namespace tuned;

// A table costs a pass over all targets, and memory for each.
bool fills_its_targets(const Problem& problem) {
  const Params& p = problem.params;
  const bool is_narrow = p.inner < 8 || !rows_are_adjacent(problem);
  return is_narrow && (p.slots <= 2 * p.entries || table_needs_no_memory(problem));
}

constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable<cpu::Launcher>,
                                     "handles every valid problem"};

constexpr Rule<Problem> kReduce[] = {
    {"table", table_applies, fills_its_targets, run_table, "narrow rows do not repay a sort"},
    {"sorted", sorted_applies, always, run_sorted, "each row is read once, in vectors"},
    kPortable,
};

constexpr Rule<Problem> kSrcGradient[] = {
    {"spread", spread_applies, always, run_spread, "one pass, in vectors"},
    kPortable,
};

constexpr Rule<Problem> kPlan[] = {
    {"sorted", always, always, run_plan, "keys are read in vectors"},
    kPortable,
};

constexpr Rule<Problem> kOthers[] = {kPortable};

const KernelNames kNames(kReduce, kSrcGradient, kPlan, kOthers);

// Both axes are lanes, but the kernels' inner loops go along the last. A record is laid out in the order of the axes.
bool is_better_transposed(const Problem& problem) {
  const Params& p = problem.params;
  return p.inner == 1 && p.outer >= 64 && greater(p.entries, p.in_place != 0 ? 0 : p.slots) <= 16 && p.has_record == 0;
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

void run_on(OnCpu /*device*/, const Context& context, const Subscripts& subscripts) {
  if (last_stage() == Stage::kRun) join_subscripts<cpu::Launcher>(context, subscripts);
}

}  // namespace millpond::scatter
