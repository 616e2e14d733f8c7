// Which scatter kernel runs on CUDA. First match wins.
#include "core/kernel_names.h"
#include "scatter/cuda/kernels.cuh"

namespace millpond::scatter {
namespace {

Long row_bytes(const Problem& problem) { return problem.params.inner * static_cast<Long>(size_of(problem.dtype)); }

// Each block of a few slots and 32 vectors reads the whole index.
bool is_mini_batch(const Problem& problem) {
  const Params& p = problem.params;
  const Long warps_per_row =
      rows_are_vectors(problem) ? ceil_div<Long>(row_bytes(problem), 512) : ceil_div<Long>(p.inner, 32);
  return ceil_div<Long>(p.slots, 1 << slot_bits_per_block(p)) * warps_per_row * (p.entries + 2048) <= Long{1} << 22;
}

bool has_narrow_rows(const Problem& problem) { return row_bytes(problem) <= 32; }

// A few hundred entries are quicker in the one launch of the next rule.
bool suits_bins(const Problem& problem) {
  return has_narrow_rows(problem) && !(problem.params.entries <= 256 && scan_applies(problem));
}

// A sort and its sums take several launches, and atomics on one target take turns.
bool is_small_and_uncrowded(const Problem& problem) {
  const Params& p = problem.params;
  return greater(p.entries, p.slots) * problem.lanes() <= 3 << 20 && p.entries <= 1024 * p.slots;
}

// A table costs a pass over all targets, or if it is sparse four bytes for each.
bool fills_its_table(const Problem& problem) {
  const Params& p = problem.params;
  return is_sparse(problem) ? p.entries > 4096 && target_count(&p) <= 1 << 26 && p.entries * problem.lanes() <= 1 << 21
                            : p.slots <= 16 * p.entries;
}

// Integers have no tuned kernel that sorts.
bool suits_atomics(const Problem& problem) {
  const bool is_narrow = has_narrow_rows(problem) || (!is_float(problem.dtype) && problem.params.inner < 32);
  return (is_narrow && fills_its_table(problem)) || is_small_and_uncrowded(problem);
}

bool suits_fixed_point(const Problem& problem) {
  const Params& p = problem.params;
  // Atomics beyond the L2 cache are slow, and a row of several columns shares the cost of a sort.
  const bool is_cached = p.inner < 4 || target_count(&p) <= 1 << 22;
  const bool repays_cells = is_sparse(problem) ? fills_its_table(problem) : p.slots <= 4 * p.entries && is_cached;
  return (p.inner <= 8 && repays_cells) || is_small_and_uncrowded(problem);
}

// With more entries a busy slot is slow, 45 us against 19 on an H100, and a table is one launch too.
bool suits_scan(const Problem& problem) {
  const bool has_table = (atomics_applies(problem) || fixed_point_applies(problem)) && is_small_and_uncrowded(problem);
  return is_mini_batch(problem) && (problem.params.entries <= 4096 || !has_table);
}

constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable_on_cuda, "handles every valid problem"};

constexpr Rule<Problem> kReduce[] = {
    {"bins", bins_applies, suits_bins, run_bins, "all targets fit in shared memory"},
    {"scan", scan_applies, suits_scan, run_scan, "one launch"},
    {"atomics", atomics_applies, suits_atomics, run_atomics, "the order cannot show, and a sort would not be repaid"},
    {"fixed_point", fixed_point_applies, suits_fixed_point, run_fixed_point, "integers add the same in any order"},
    {"sorted", sorted_applies, always, run_sorted, "each row is read once, in vectors"},
    kPortable,
};

constexpr Rule<Problem> kSrcGradient[] = {
    {"spread", spread_applies, always, run_spread, "one pass, in vectors"},
    kPortable,
};

constexpr Rule<Problem> kOthers[] = {kPortable};

const KernelNames kNames(kReduce, kSrcGradient, kOthers);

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
