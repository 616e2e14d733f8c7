// Which scatter kernel runs on CUDA. First match wins.
#include "core/choice.h"
#include "scatter/cuda/kernels.cuh"

namespace millpond::scatter {
namespace {

Long row_bytes(const Problem& problem) { return problem.params.inner * static_cast<Long>(size_of(problem.dtype)); }

// Each block of 16 slots and 32 vectors reads the whole index.
bool is_mini_batch(const Problem& problem) {
  const Params& p = problem.params;
  const Long warps_per_row =
      rows_are_vectors(problem) ? ceil_div<Long>(row_bytes(problem), 512) : ceil_div<Long>(p.inner, 32);
  return ceil_div<Long>(p.slots, 16) * warps_per_row * (p.entries + 2048) <= Long{1} << 22;
}

bool has_narrow_rows(const Problem& problem) { return row_bytes(problem) <= 32; }

// The table costs a pass over all targets. Integers have no tuned kernel that sorts.
bool fills_its_targets(const Problem& problem) {
  const Params& p = problem.params;
  const bool visits_all_anyway = p.in_place == 0 && p.slots <= 16 * p.entries;
  return (has_narrow_rows(problem) || (!is_float(problem.dtype) && p.inner < 32)) &&
         (visits_all_anyway || p.slots <= 4 * p.entries);
}

constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable_on_cuda, "handles every valid problem"};

constexpr Rule<Problem> kReduce[] = {
    {"bins", bins_applies, has_narrow_rows, run_bins, "all targets fit in shared memory"},
    {"scan", scan_applies, is_mini_batch, run_scan, "one launch"},
    {"atomics", atomics_applies, fills_its_targets, run_atomics,
     "the order cannot show, and narrow rows do not repay a sort"},
    {"sorted", sorted_applies, always, run_sorted, "each row is read once, in vectors"},
    kPortable,
};

constexpr Rule<Problem> kSrcGradient[] = {
    {"spread", spread_applies, always, run_spread, "one pass, in vectors"},
    kPortable,
};

constexpr Rule<Problem> kOthers[] = {kPortable};

}  // namespace

void run_on(OnCuda /*device*/, const Context& context, const Problem& problem) {
  if (problem.operation == Operation::kReduce) return choose_and_run(kReduce, context, problem);
  if (problem.operation == Operation::kSrcGradient) return choose_and_run(kSrcGradient, context, problem);
  choose_and_run(kOthers, context, problem);
}

bool sorts_on(OnCuda /*device*/, const Problem& problem) {
  const auto run = choose(kReduce, problem).run;
  return run == run_sorted || run == run_portable_on_cuda;
}

}  // namespace millpond::scatter
