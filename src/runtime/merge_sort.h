// A stable sort made only of portable launches. It costs n log^2 n, so only Metal relies on it.
#pragma once

#include <utility>

#include "runtime/launcher.h"
#include "runtime/portable/search.h"

namespace millpond {

MP_KERNEL(MergeRuns, merge_runs);

template <class Launcher>
void merge_sort(Launcher& launcher, const SortJob& job) {
  std::pair from{job.keys, job.numbers};
  std::pair to{job.sorted_keys, job.order};
  // A pass over one whole run is a copy, which brings an even number of passes to the right buffers.
  for (Long run = 1; run < job.count || from.first != job.sorted_keys; run *= 2) {
    launcher.template launch<MergeRuns, int>(job.count, MergeParams{job.count, run}, from.first, from.second, to.first,
                                             to.second);
    std::swap(from, to);
  }
}

}  // namespace millpond
