// The portable kernels' launches for scatter reductions, on any back end. Tuned kernels start from the same groups.
#pragma once

#include "runtime/sorting.h"
#include "scatter/keep_self.h"
#include "scatter/portable/backward.h"
#include "scatter/portable/extremes.h"
#include "scatter/portable/forward.h"

namespace millpond::scatter {

MP_KERNEL(Keys, scatter_keys);
MP_KERNEL(Starts, scatter_starts);
MP_KERNEL(Chunks, scatter_chunks);
MP_KERNEL(Groups, scatter_groups);
MP_KERNEL(ClearExtremes, scatter_clear_extremes);
MP_KERNEL(RaiseExtremes, scatter_raise_extremes);
MP_KERNEL(ClaimExtremes, scatter_claim_extremes);
MP_KERNEL(WriteExtremes, scatter_write_extremes);
MP_KERNEL(SrcGradient, scatter_src_gradient);
MP_KERNEL(SelfGradient, scatter_self_gradient);

// Also finds where each slot's group starts, unless `starts` is null.
template <class Launcher>
void sort_entries(Launcher& launcher, const Problem& problem, const SortJob& sort, unsigned* starts = nullptr) {
  const Params& p = problem.params;
  const auto fill = [&](unsigned* keys, unsigned* numbers) {
    return deferred<Keys>(sort.count, p.keying, problem.index32(), problem.index64(), keys, numbers, launcher.faults());
  };
  sort_between(
      launcher, sort, fill,
      deferred<Starts>(starts != nullptr ? p.slots + 1 : 0, p, static_cast<const unsigned*>(sort.sorted_keys), starts));
}

// A sort whose results are the caller's plan.
template <class Launcher>
SortJob carve_plan(const Launcher& launcher, const Problem& problem) {
  SortJob sort;
  carve_workspace(launcher.context(), [&](Carver& carver) {
    sort = carve_sort<Launcher>(carver, problem.params.entries, problem.params.slots, problem.plan);
  });
  return sort;
}

// A record is written for every target. Otherwise, visiting every slot only pays if it replaces a copy of wide rows.
inline bool skips_empty_slots(const Params& p) {
  return p.has_record == 0 && p.slots > p.entries && (p.in_place != 0 || p.inner < 32);
}

// The entries in order of their keys, from the caller's plan or a sort, and how their groups are shared out.
struct SortedEntries {
  Params params;
  SortJob sort;
  const unsigned* keys = nullptr;
  const unsigned* order = nullptr;
  unsigned* starts = nullptr;

  SortedEntries(const Problem& problem, int chunk_bits, bool by_entries) : params(problem.params) {
    plan_chunks(&params, chunk_bits);
    params.by_entries = by_entries;
  }
  SortedEntries(const Problem& problem, int chunk_bits)
      : SortedEntries(problem, chunk_bits, skips_empty_slots(problem.params)) {}

  [[nodiscard]] Long chunk_count() const { return first_chunk_at(&params, params.levels + 1); }

  template <class Launcher>
  void carve(Carver& carver) {
    if (params.has_plan == 0) sort = carve_sort<Launcher>(carver, params.entries, params.slots);
    if (params.by_entries == 0) starts = carver.take<unsigned>(params.slots + 1);
  }

  template <class Launcher>
  void fill(Launcher& launcher, const Problem& problem) {
    if (params.has_plan == 0) sort_entries(launcher, problem, sort, starts);
    keys = params.has_plan != 0 ? problem.plan : sort.sorted_keys;
    order = params.has_plan != 0 ? problem.plan + params.entries : sort.order;
    if (params.by_entries != 0) return copy_self_to_out(launcher, problem);
    if (params.has_plan != 0) launcher.template launch<Starts, int>(params.slots + 1, params, keys, starts);
  }
};

template <class T, class Launcher>
void launch_reduce(Launcher& launcher, const Problem& given) {
  constexpr int kChunkBits = 8;
  SortedEntries sorted(given, kChunkBits);
  Partial<Wide<T>>* chunks = nullptr;
  const auto carve = [&](Carver& carver) {
    sorted.carve<Launcher>(carver);
    chunks = carver.take<Partial<Wide<T>>>(sorted.chunk_count() * given.lanes());
  };
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    sorted.fill(launcher, problem);
    Params& params = sorted.params;
    const T* src = problem.input<T>(kSrc);
    const Long runs = runs_per_row<T>(&params);
    for (params.level = 1; params.level <= params.levels; ++params.level) {
      launcher.template launch<Chunks, T>(chunks_at(&params, params.level) * runs, params, src, sorted.keys,
                                          sorted.order, chunks);
    }
    launcher.template launch<Groups, T>(owner_count(&params) * runs, params, problem.input<T>(kSelf), src, sorted.keys,
                                        sorted.order, static_cast<const unsigned*>(sorted.starts), chunks,
                                        problem.written<T>(), problem.tallies, typed<Wide<T>>(problem.factors));
  });
}

template <class T, class Launcher>
void launch_extremes(Launcher& launcher, const Problem& given) {
  const Params& params = given.params;
  const Long targets = target_count(&params), members = params.entries * given.lanes();
  unsigned* table = nullptr;
  const auto carve = [&](Carver& carver) { table = carver.take<unsigned>(kWordsPerTarget * targets); };
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    const T* src = problem.input<T>(kSrc);
    launcher.template launch<ClearExtremes, int>(targets, params, table);
    launcher.template launch<RaiseExtremes, T>(members, params, src, problem.index32(), problem.index64(), table,
                                               launcher.faults());
    launcher.raise_faults();
    launcher.template launch<ClaimExtremes, T>(members, params, src, problem.index32(), problem.index64(), table,
                                               launcher.faults());
    launcher.template launch<WriteExtremes, T>(targets, params, problem.input<T>(kSelf), src, table,
                                               problem.written<T>(), problem.tallies, typed<Wide<T>>(problem.factors));
  });
}

template <class T, class Launcher>
void launch_gradient(Launcher& launcher, const Problem& problem) {
  const Params& params = problem.params;
  const T* grad_out = problem.input<T>(kGradOut);
  auto* factors = typed<Wide<T>>(problem.factors);
  if (problem.operation == Operation::kSrcGradient) {
    launcher.template launch<SrcGradient, T>(params.entries * runs_per_row<T>(&params), params, grad_out,
                                             problem.input<T>(kSrc), problem.input<T>(kOut), problem.index32(),
                                             problem.index64(), problem.plan, problem.tallies, factors,
                                             problem.written<T>(), launcher.faults());
    launcher.raise_faults();
  } else if constexpr (Scalar<T>::kIsFloat) {
    launcher.template launch<SelfGradient, T>(target_count(&params), params, grad_out, problem.input<T>(kSelf),
                                              problem.input<T>(kOut), problem.tallies, factors, problem.written<T>());
  }
}

template <class Launcher>
void run_portable(const Context& context, const Problem& problem) {
  Launcher launcher(context);
  if (problem.operation == Operation::kPlan) return sort_entries(launcher, problem, carve_plan(launcher, problem));
  with_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (problem.operation == Operation::kReduce) {
      if constexpr (!std::is_same_v<T, double>) {
        if (!portable_kernels_sort(problem)) return launch_extremes<T>(launcher, problem);
      }
      return launch_reduce<T>(launcher, problem);
    }
    run_with_stand_ins(launcher, problem, [&](const Problem& direct) { launch_gradient<T>(launcher, direct); });
  });
}

}  // namespace millpond::scatter
