// A stable sort of (key, number) pairs, one digit at a time from the lowest.
// Owner:      a group owns a stretch of the pairs. One launch counts its digits. In the next it scans the counts of all
//             groups for itself, so that it waits for none, and places its pairs.
// Repeatable: the only atomic operations are integer sums.
// Cost:       the scans grow as the square of the groups, so there are few groups, and each takes many rounds.
#ifndef MILLPOND_RUNTIME_PORTABLE_SORT_H
#define MILLPOND_RUNTIME_PORTABLE_SORT_H

#include "runtime/portable/group.h"

namespace millpond {

enum { kMostDigitBits = 9, kMostDigits = 1 << kMostDigitBits };

// Counts are under 2^31, so a position plus a round does not wrap.
struct SortPass {
  unsigned count, stretch;
  int groups, shift, digits, unused;
};

// The whole sort of a short list: each pair counts those that go before it.
template <class T, class In, class Out, class P>
MP_FN void sort_rank_pairs(In keys, In numbers, Out sorted_keys, Out sorted_numbers, P p, Long id) {
  const unsigned key = keys[id];
  unsigned before = 0;
  for (unsigned other = 0; other < p->count; ++other)
    before += keys[other] < key + (other < unsigned(id) ? 1u : 0u) ? 1u : 0u;
  sorted_keys[before] = key;
  sorted_numbers[before] = numbers[id];
}

template <class P>
MP_FN int digit_of(P p, unsigned key) {
  return static_cast<int>(key >> p->shift) & (p->digits - 1);
}

template <class P>
MP_FN Range<unsigned> stretch_of_group(P p, Long id) {
  const unsigned begin = static_cast<unsigned>(group_number(id)) * p->stretch;
  return {begin, lesser<unsigned>(begin + p->stretch, p->count)};
}

struct DigitCounts {
  unsigned of[kMostDigits];
};

// `counts` is [groups, digits].
template <class T, class In, class Out, class Shared, class P>
MP_FN void sort_count_digits(In keys, Out counts, Shared shared, P p, Long id) {
  const int place = place_in_group(id);
  const Range<unsigned> own = stretch_of_group(p, id);
  for (int digit = place; digit < p->digits; digit += kGroupThreads) shared->of[digit] = 0;
  MP_BARRIER();
  for (unsigned at = own.begin + place; at < own.end; at += kGroupThreads)
    add_in_group(&shared->of[digit_of(p, keys[at])], 1);
  MP_BARRIER();
  for (int digit = place; digit < p->digits; digit += kGroupThreads)
    counts[group_number(id) * p->digits + digit] = shared->of[digit];
}

enum { kMarkBits = 32, kMarkWords = kGroupThreads / kMarkBits, kDigitsPerSubtotal = 16 };

struct DigitPlaces {
  unsigned next[kMostDigits];               // Where the group's next pair with this digit goes.
  unsigned marks[kMarkWords][kMostDigits];  // A bit for each thread that holds the digit in this round.
  unsigned totals[kMostDigits], subtotals[kMostDigits / kDigitsPerSubtotal];
};

// A digit's first place is after all lower digits, and after its own pairs in earlier groups.
template <class In, class Shared, class P>
MP_FN void scan_digit_counts(In counts, Shared shared, P p, Long id) {
  const int place = place_in_group(id);
  const auto own_group = static_cast<int>(group_number(id));
  for (int digit = place; digit < p->digits; digit += kGroupThreads) {
    unsigned earlier = 0, others = 0;
    for (int group = 0; group < own_group; ++group) earlier += counts[group * p->digits + digit];
    for (int group = own_group; group < p->groups; ++group) others += counts[group * p->digits + digit];
    shared->next[digit] = earlier;
    shared->totals[digit] = earlier + others;
    for (int word = 0; word < kMarkWords; ++word) shared->marks[word][digit] = 0;
  }
  MP_BARRIER();
  if (place < p->digits / kDigitsPerSubtotal) {
    unsigned subtotal = 0;
    for (int n = 0; n < kDigitsPerSubtotal; ++n) subtotal += shared->totals[place * kDigitsPerSubtotal + n];
    shared->subtotals[place] = subtotal;
  }
  MP_BARRIER();
  for (int digit = place; digit < p->digits; digit += kGroupThreads) {
    unsigned lower = 0;
    for (int n = 0; n < digit / kDigitsPerSubtotal; ++n) lower += shared->subtotals[n];
    for (int n = digit - digit % kDigitsPerSubtotal; n < digit; ++n) lower += shared->totals[n];
    shared->next[digit] += lower;
  }
}

// In each round a thread marks its digit, and then counts the marks before its own.
template <class T, class In, class Out, class Shared, class P>
MP_FN void sort_place_pairs(In keys, In numbers, In counts, Out placed_keys, Out placed_numbers, Shared shared, P p,
                            Long id) {
  scan_digit_counts(counts, shared, p, id);
  const int place = place_in_group(id);
  const int own_word = place / kMarkBits;
  const unsigned own_bit = 1u << place % kMarkBits;
  const Range<unsigned> own = stretch_of_group(p, id);
  for (unsigned first = own.begin; first < own.end; first += kGroupThreads) {
    const bool has_pair = first + place < own.end;
    const unsigned key = keys[has_pair ? first + place : first];
    const unsigned number = numbers[has_pair ? first + place : first];
    const int digit = digit_of(p, key);
    if (has_pair) add_in_group(&shared->marks[own_word][digit], own_bit);
    MP_BARRIER();  // All have marked.
    int before = 0, all = 0;
    MP_UNROLL
    for (int word = 0; word < kMarkWords; ++word) {
      const unsigned marks = shared->marks[word][digit];
      if (word == own_word) before = all + ones_in(marks & (own_bit - 1));
      all += ones_in(marks);
    }
    const unsigned to = shared->next[digit] + before;
    if (has_pair) {
      placed_keys[to] = key;
      placed_numbers[to] = number;
    }
    MP_BARRIER();  // All have counted, so the last with each digit may tidy up.
    if (has_pair && before == all - 1) {
      shared->next[digit] = to + 1;
      for (int word = 0; word < kMarkWords; ++word) shared->marks[word][digit] = 0;
    }
    MP_BARRIER();
  }
}

}  // namespace millpond

#endif
