// Binary search in sorted keys, and the merge sort that Metal builds from it.
#ifndef MILLPOND_RUNTIME_PORTABLE_SEARCH_H
#define MILLPOND_RUNTIME_PORTABLE_SEARCH_H

#include "core/portable/dialect.h"

namespace millpond {

// The first position in [begin, end) whose key is at least `key`, or `end`.
template <class Keys>
MP_FN Long first_at_least(Keys keys, Long begin, Long end, Long key) {
  while (begin < end) {
    const Long middle = (begin + end) >> 1;
    // NOLINTNEXTLINE(clang-analyzer-core.NullDereference): the keys are only null if there are none.
    if (static_cast<Long>(keys[middle]) < key) {
      begin = middle + 1;
    } else {
      end = middle;
    }
  }
  return begin;
}

struct MergeParams {
  Long count, run;
};

// Merges neighbouring sorted runs. Each element finds its own place; equal keys keep their order.
template <class T, class In, class Out, class Params>
MP_FN void merge_runs(In keys, In numbers, Out merged_keys, Out merged_numbers, Params p, Long id) {
  const Long left = id & ~(2 * p->run - 1);
  const Long right = lesser<Long>(left + p->run, p->count);
  const Long end = lesser<Long>(right + p->run, p->count);
  const Long key = keys[id];
  const Long other = id < right ? first_at_least(keys, right, end, key) : first_at_least(keys, left, right, key + 1);
  merged_keys[id + other - right] = keys[id];
  merged_numbers[id + other - right] = numbers[id];
}

}  // namespace millpond

#endif
