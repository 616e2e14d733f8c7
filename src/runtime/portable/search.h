// Binary search in sorted keys.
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

}  // namespace millpond

#endif
