// Minima and maxima of narrow rows, without a sort: four launches.
// Owner:      none while members arrive: they meet in a table of 32-bit words. Then one thread owns each target.
// Repeatable: integer sums and maxima are the same in any order. The first of equal members wins, as after a sort.
// Cost:       the members are read twice. One that cannot improve the table, as most cannot, only reads it.
#ifndef MILLPOND_SCATTER_PORTABLE_EXTREMES_H
#define MILLPOND_SCATTER_PORTABLE_EXTREMES_H

#include "runtime/portable/group.h"
#include "scatter/portable/forward.h"

namespace millpond {
namespace scatter {

// The table has each of these words for every target. The best standing's upper half comes first. The members that
// have it then give the rest: the complement of their first entry, and their count, or for an int64 its lower half.
enum { kUpperHalves, kFirstEntries, kTiesOrLowerHalves, kWordsPerTarget };

// A number that grows as a value gets more extreme. Only an int64 needs its lower half.
template <class T>
MP_FN unsigned long standing_of(int reduce, T value) {
  const Rank<T> rank = rank_of(value);
  const unsigned long rising = (static_cast<unsigned long>(rank) << (sizeof(T) == 8 ? 0 : 32)) ^ 1ul << 63;
  return seeks_least(reduce) && !is_nan_rank<T>(rank) ? ~rising : rising;
}

MP_FN Long int64_of_standing(int reduce, unsigned long standing) {
  return static_cast<Long>((seeks_least(reduce) ? ~standing : standing) ^ 1ul << 63);
}

struct Arrival {
  Long entry, target;  // The target is -1 for a bad index.
  unsigned upper_half, lower_half;
};

template <class T, class In, class Narrow, class Broad, class Faults, class P>
MP_FN Arrival arrival_of(In src, Narrow index32, Broad index64, Faults faults, P p, Long id) {
  const Three at = element_at(p, p->entries, id);
  const Long slot = key_of(index32, index64, faults, &p->keying, at.row);
  const unsigned long standing = standing_of(p->options.reduce, T(src[offset_of(at, p->src)]));
  return {at.row, slot < p->slots ? (at.outer * p->slots + slot) * p->inner + at.inner : -1,
          static_cast<unsigned>(standing >> 32), static_cast<unsigned>(standing)};
}

template <class T, class Table, class P>
MP_FN void scatter_clear_extremes(Table table, P p, Long id) {
  for (int word = 0; word < kWordsPerTarget; ++word) table[word * target_count(p) + id] = 0;
}

template <class T, class In, class Narrow, class Broad, class Table, class Faults, class P>
MP_FN void scatter_raise_extremes(In src, Narrow index32, Broad index64, Table table, Faults faults, P p, Long id) {
  const Arrival member = arrival_of<T>(src, index32, index64, faults, p, id);
  if (member.target >= 0) raise_if_lower(table + member.target, member.upper_half);
}

template <class T, class In, class Narrow, class Broad, class Table, class Faults, class P>
MP_FN void scatter_claim_extremes(In src, Narrow index32, Broad index64, Table table, Faults faults, P p, Long id) {
  const Arrival member = arrival_of<T>(src, index32, index64, faults, p, id);
  if (member.target < 0 || table[member.target] != member.upper_half) return;
  raise_if_lower(table + kFirstEntries * target_count(p) + member.target, ~static_cast<unsigned>(member.entry));
  const Table last_word = table + kTiesOrLowerHalves * target_count(p) + member.target;
  if (sizeof(T) == 8) {
    raise_if_lower(last_word, member.lower_half);
  } else if (p->has_record != 0) {
    add_on_device(last_word, 1);
  }
}

template <class T, class In, class Table, class Out, class Tallies, class Factors, class P>
MP_FN void scatter_write_extremes(In self, In src, Table table, Out out, Tallies tallies, Factors factors, P p,
                                  Long id) {
  const int reduce = seeks_least(p->options.reduce) ? kMin : kMax;
  const Three at = element_at(p, p->slots, id);
  const unsigned claim = table[kFirstEntries * target_count(p) + id];
  const unsigned last_word = table[kTiesOrLowerHalves * target_count(p) + id];
  Partial<Wide<T>> members = {0, 0, sizeof(T) == 8 ? 0 : last_word};
  if (sizeof(T) == 8) {
    const unsigned long upper_half = table[id];
    members.value = static_cast<Wide<T>>(int64_of_standing(reduce, upper_half << 32 | last_word));
  } else if (claim != 0) {
    members.value = widen(T(src[offset_of({at.outer, Long(~claim), at.inner}, p->src)]));
  }
  write_target<T>(reduce, self, out, tallies, factors, p, at, members, claim != 0 ? 1 : 0);
}

}  // namespace scatter
}  // namespace millpond

#endif
