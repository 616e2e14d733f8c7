// Entry points of the sort and the copy. Not yet run on Apple hardware.
#include "runtime/metal/entry.h"

#include "runtime/portable/search.h"
#include "runtime/portable/strided.h"

// For: int32
template <class T>
kernel void run_merge_runs(device const unsigned* keys, device const unsigned* numbers, device unsigned* merged_keys,
                           device unsigned* merged_numbers, MP_LAUNCH(MergeParams)) {
  MP_RUN(merge_runs, keys, numbers, merged_keys, merged_numbers);
}

// For: sizes
template <class T>
kernel void run_copy_strided(device const T* from, device T* to, MP_LAUNCH(Walk)) {
  MP_RUN(copy_strided, from, to);
}
