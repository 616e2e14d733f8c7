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
  const Params& p = problem.params;
  const bool fills_blocks =
      independent_batches(p) == 1 || p.options.dim_length >= greater<Long>(256, 2 * p.keying.limit);
  return fills_blocks && has_narrow_rows(problem) && !(problem.params.entries <= 256 && scan_applies(problem));
}

// A sort and its sums take several launches, and atomics on one target take turns.
bool is_small_and_uncrowded(const Problem& problem) {
  const Params& p = problem.params;
  return greater(p.entries, p.slots) * problem.lanes() <= (p.inner <= 64 ? 4 << 20 : 3 << 20) &&
         p.entries <= 1024 * p.slots;
}

// A table costs a pass over all targets, or if it is sparse four bytes for each.
bool fills_its_table(const Problem& problem) {
  const Params& p = problem.params;
  return is_sparse(problem) ? p.entries > 4096 && target_count(&p) <= 1 << 26 && p.entries * problem.lanes() <= 1 << 21
                            : p.slots <= (target_count(&p) <= 1 << 24 ? 16 : 2) * p.entries;
}

// Integers have no tuned kernel that sorts.
bool suits_atomics(const Problem& problem) {
  const bool is_narrow = has_narrow_rows(problem) || (!is_float(problem.dtype) && problem.params.inner < 32);
  return (is_narrow && fills_its_table(problem)) || is_small_and_uncrowded(problem);
}

// Beyond the L2 cache its table costs more than a sort.
bool suits_claims(const Problem& problem) {
  const Params& p = problem.params;
  return (is_sparse(problem) || (p.in_place != 0 && p.slots > p.entries)) && problem.lanes() <= 48 &&
         p.entries <= 5 << 17;
}

// Unless they are of independent batches, each slice of a large table reads all members again.
bool suits_fixed_point(const Problem& problem) {
  const Params& p = problem.params;
  const Long slices = fixed_point_slices(problem);
  const bool has_few_slices = slices <= (p.inner < 4 ? 6 * independent_batches(p) : 2);
  return !is_sparse(problem) &&
         ((p.inner <= 8 && p.slots <= 4 * p.entries && has_few_slices) || is_small_and_uncrowded(problem));
}

// With more entries a busy slot is slow, 45 us against 19 on an H100, and a table is one launch too.
bool suits_scan(const Problem& problem) {
  const bool has_table = (atomics_applies(problem) || fixed_point_applies(problem)) && is_small_and_uncrowded(problem);
  const Params& p = problem.params;
  return is_mini_batch(problem) && (p.entries <= lesser<Long>(4096, 64 * p.slots) || !has_table);
}

constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable_on_cuda, "handles every valid problem"};

constexpr Rule<Problem> kReduce[] = {
    {"bins", bins_applies, suits_bins, run_bins, "all targets fit in shared memory"},
    {"scan", scan_applies, suits_scan, run_scan, "one launch"},
    {"atomics", atomics_applies, suits_atomics, run_atomics, "the order cannot show, and a sort would not be repaid"},
    {"claims", claims_applies, suits_claims, run_claims, "most entries have their slots to themselves"},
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
