// Entry points of the sort and the copy. Not yet run on Apple hardware.
#include "runtime/metal/entry.h"

#include "runtime/portable/sort.h"
#include "runtime/portable/strided.h"

// For: int32
template <class T>
kernel void run_sort_rank_pairs(device const unsigned* keys, device const unsigned* numbers,
                                device unsigned* sorted_keys, device unsigned* sorted_numbers, MP_LAUNCH(SortPass)) {
  MP_RUN(sort_rank_pairs, keys, numbers, sorted_keys, sorted_numbers);
}

// For: int32
template <class T>
kernel void run_sort_count_digits(device const unsigned* keys, device unsigned* counts, MP_LAUNCH(SortPass)) {
  MP_RUN_GROUP(sort_count_digits, DigitCounts, keys, counts);
}

// For: int32
template <class T>
kernel void run_sort_place_pairs(device const unsigned* keys, device const unsigned* numbers,
                                 device const unsigned* counts, device unsigned* placed_keys,
                                 device unsigned* placed_numbers, MP_LAUNCH(SortPass)) {
  MP_RUN_GROUP(sort_place_pairs, DigitPlaces, keys, numbers, counts, placed_keys, placed_numbers);
}

// For: sizes
template <class T>
kernel void run_copy_strided(device const T* from, device T* to, MP_LAUNCH(Walk)) {
  MP_RUN(copy_strided, from, to);
}
