// The launches of portable/sort.h, which is Metal's sort: one for a short list, and otherwise two for each digit.
#pragma once

#include <utility>

#include "runtime/launcher.h"
#include "runtime/portable/sort.h"

namespace millpond {

MP_KERNEL(RankPairs, sort_rank_pairs);
MP_GROUP_KERNEL(CountDigits, sort_count_digits, DigitCounts);
MP_GROUP_KERNEL(PlacePairs, sort_place_pairs, DigitPlaces);

struct CountingSort {
  static constexpr Long kMostRanked = 2048;
  static constexpr Long kLeastStretch = 2048;
  static constexpr Long kMostGroups = 256;

  int passes, digit_bits;
  Long stretch, groups;
  unsigned* counts;
  std::pair<unsigned*, unsigned*> spare;  // Lets an even number of passes end in the job's results.

  CountingSort(const SortJob& job, Carver& carver)
      : passes(job.count <= kMostRanked ? 0 : ceil_div<int>(job.key_bits(), kMostDigitBits)),
        digit_bits(ceil_div(job.key_bits(), greater(passes, 1))),
        stretch(greater(kLeastStretch, ceil_div(job.count, kMostGroups * kGroupThreads) * kGroupThreads)),
        groups(passes == 0 ? 0 : ceil_div(job.count, stretch)),
        counts(carver.take<unsigned>(groups << digit_bits)) {
    if (passes > 0 && passes % 2 == 0) spare = {carver.take<unsigned>(job.count), carver.take<unsigned>(job.count)};
  }
};

inline std::size_t counting_sort_scratch_bytes(const SortJob& job) {
  Carver measure;
  [[maybe_unused]] const CountingSort sort(job, measure);
  return measure.used();
}

template <class Launcher>
void counting_sort(Launcher& launcher, const SortJob& job) {
  Carver carver(job.scratch);
  const CountingSort sort(job, carver);
  SortPass pass{
      static_cast<unsigned>(job.count), static_cast<unsigned>(sort.stretch), static_cast<int>(sort.groups), 0, 0, 0};
  const std::pair results{job.sorted_keys, job.order};
  std::pair from{job.keys, job.numbers};
  if (sort.passes == 0)
    return launcher.template launch<RankPairs, int>(job.count, pass, from.first, from.second, results.first,
                                                    results.second);
  std::pair other = sort.passes % 2 == 0 ? sort.spare : results;
  pass.digits = 1 << sort.digit_bits;
  for (int left = sort.passes; left > 0; --left, pass.shift += sort.digit_bits) {
    const std::pair to = left == 1 ? results : other;
    launcher.template launch_groups<CountDigits, int>(sort.groups, pass, from.first, sort.counts);
    launcher.template launch_groups<PlacePairs, int>(sort.groups, pass, from.first, from.second, sort.counts, to.first,
                                                     to.second);
    std::swap(from, other);
  }
}

}  // namespace millpond
