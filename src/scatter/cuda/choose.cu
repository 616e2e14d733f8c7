// Which scatter kernel runs on CUDA. First match wins.
#include "scatter/cuda/kernels.cuh"
#include "scatter/cuda/tuning.h"

namespace millpond::scatter {
namespace {

Long row_bytes(const Problem& problem) { return problem.params.inner * static_cast<Long>(size_of(problem.dtype)); }
bool has_narrow_rows(const Problem& problem) { return row_bytes(problem) <= tuning.most_bytes_of_a_narrow_row; }

// A float64 takes two cells of a table.
Long limbs(const Problem& problem) { return problem.dtype == DType::kFloat64 ? 2 : 1; }

// A few hundred entries are quicker in the one launch of the next rule.
bool suits_bins(const Problem& problem) {
  const Params& p = problem.params;
  const bool fills_blocks =
      independent_batches(p) == 1 ||
      p.options.dim_length >= greater<double>(tuning.least_entries_of_a_batch_for_bins, 2 * p.keying.limit);
  return fills_blocks && has_narrow_rows(problem) &&
         (p.entries >= tuning.least_entries_for_bins || !kSearchIndex.applies(problem));
}

// A sort and its sums take several launches, and atomics on one target take turns.
bool is_small_and_uncrowded(const Problem& problem) {
  const Params& p = problem.params;
  const Long cells = target_count(&p) * limbs(problem), terms = p.entries * problem.lanes() * limbs(problem);
  const bool is_small =
      greater(cells, terms) <=
          (p.inner <= 2 * cuda::kWarp ? tuning.most_cells_of_a_small_table : tuning.most_cells_of_a_small_wide_table) ||
      (cells <= tuning.most_cells_of_a_tiny_table && terms <= tuning.most_terms_for_a_tiny_table);
  return is_small && p.entries <= tuning.most_load_for_atomics * p.slots;
}

// Every block reads the whole index. A busy slot is slow there, and a table is one launch too.
bool suits_search(const Problem& problem) {
  const Params& p = problem.params;
  if (index_reads_of_a_search(problem) > tuning.most_index_reads_to_search) return false;
  if (!is_small_and_uncrowded(problem)) return true;
  if (kAtomicIntegers.applies(problem)) return p.entries <= tuning.most_extremes_to_search;
  const double most_entries = p.inner >= tuning.least_width_to_search_more
                                  ? tuning.most_wide_entries_to_search
                                  : lesser(tuning.most_entries_to_search, tuning.most_load_to_search * p.slots);
  return p.entries <= most_entries || !kAtomicFixedPoint.applies(problem);
}

// A table costs a pass over all targets, or if it is sparse four bytes for each.
bool fills_its_table(const Problem& problem) {
  const Params& p = problem.params;
  if (is_sparse(problem)) {
    return p.entries >= tuning.least_entries_for_a_sparse_table &&
           target_count(&p) <= tuning.most_targets_for_a_sparse_table &&
           p.entries * problem.lanes() <= tuning.most_members_for_a_sparse_table;
  }
  const bool is_in_cache = target_count(&p) <= tuning.most_targets_in_cache;
  return p.slots <= (is_in_cache ? tuning.most_slots_per_entry_in_cache : tuning.most_slots_per_entry) * p.entries;
}

// Integers have no tuned kernel that sorts.
bool suits_integers(const Problem& problem) {
  const bool is_narrow = has_narrow_rows(problem) ||
                         (!is_float(problem.dtype) && problem.params.inner <= tuning.most_width_of_narrow_integers);
  return (is_narrow && fills_its_table(problem)) || is_small_and_uncrowded(problem);
}

// In place, a table is visited whole for the sake of a few rows. That is cheap if they are narrow and not too few.
bool would_visit_idle_rows(const Problem& problem) {
  const Params& p = problem.params;
  const bool is_wide = problem.lanes() >= tuning.least_width_for_claims;
  return is_sparse(problem) ||
         (p.in_place != 0 && p.slots > (is_wide ? 1 : tuning.most_slots_per_narrow_entry_in_place) * p.entries);
}

// An entry takes several scattered steps, which a sort of many does better.
bool suits_claims(const Problem& problem) {
  const Params& p = problem.params;
  const bool has_many_idle_cells = problem.lanes() >= tuning.least_width_for_claims &&
                                   p.slots >= (is_small_and_uncrowded(problem) ? 1 : 2) * p.entries &&
                                   target_count(&p) >= tuning.least_half_idle_targets_for_claims;
  return (would_visit_idle_rows(problem) || has_many_idle_cells) && p.entries <= tuning.most_entries_for_claims &&
         p.entries * problem.lanes() <= tuning.most_members_for_claims;
}

// A table costs far more for each target, and buckets more for each member. But the members of a row share the sectors
// of their atomics, and the steps of a sort.
bool suits_buckets(const Problem& problem) {
  const Params& p = problem.params;
  const Long targets = target_count(&p);
  const bool is_vast_and_thin = targets > tuning.most_thinly_filled_targets_for_buckets && p.slots > p.entries;
  if (problem.lanes() > tuning.most_lanes_for_buckets || is_vast_and_thin) return false;
  if (p.inner == 1)
    return targets >= tuning.least_lone_targets_for_buckets && p.slots <= tuning.most_slots_per_lone_member * p.entries;
  if (limbs(problem) > 1 && targets > tuning.most_float64_targets_of_rows_for_buckets) return false;
  return targets * limbs(problem) >= tuning.least_cells_of_rows_for_buckets &&
         p.slots <= tuning.most_slots_per_dealt_row * p.entries;
}

bool suits_fixed_point(const Problem& problem) {
  const Params& p = problem.params;
  const bool is_narrow = p.inner * limbs(problem) <= tuning.most_limbs_of_a_row;
  const bool is_in_cache = target_count(&p) * limbs(problem) <= tuning.most_cells_of_a_table_of_sums;
  return (is_narrow && is_in_cache && !would_visit_idle_rows(problem)) ||
         (is_small_and_uncrowded(problem) && !is_sparse(problem));
}

constexpr Rule<Problem> kReduce[] = {
    {kPushBins, suits_bins, "all targets fit in shared memory"},
    {kSearchIndex, suits_search, "entries are few, and it is one launch"},
    {kAtomicIntegers, suits_integers,
     "the order cannot show in an extreme or an integer, and a sort would not be repaid"},
    {kAtomicBuckets, suits_buckets, "rows are narrow, and their targets too many for a table in the cache"},
    {kAtomicClaims, suits_claims, "most entries have their slots to themselves"},
    {kAtomicFixedPoint, suits_fixed_point, "rows are narrow or few, and a sort would not be repaid"},
    {kSortGroups, always, "each row is read once, in vectors"},
    last_resort(kPortable),
};

constexpr Rule<Problem> kSrcGradient[] = {
    {kSelectRows, always, "it is one pass, in vectors"},
    last_resort(kPortable),
};

constexpr Rule<Problem> kOthers[] = {last_resort(kPortable)};

const Listing kListing =
    Listing("scatter", "cuda").with("forward", kReduce).with("backward", kSrcGradient).tuned_by(tuning);

}  // namespace

void run_on(OnCuda /*device*/, const Context& context, const Problem& problem) {
  if (problem.operation == Operation::kReduce) return choose_and_run(kReduce, context, problem);
  if (problem.operation == Operation::kSrcGradient) return choose_and_run(kSrcGradient, context, problem);
  choose_and_run(kOthers, context, problem);
}

bool sorts_on(OnCuda /*device*/, const Problem& problem) {
  const Kernel<Problem>* chosen = &choose(kReduce, problem).kernel;
  return chosen == &kSortGroups || (chosen == &kPortable && portable_kernels_sort(problem));
}

}  // namespace millpond::scatter
