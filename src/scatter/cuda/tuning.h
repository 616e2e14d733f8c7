// The thresholds of choose.cu. Beside each is what scripts/crossovers.py measures on an H100 when it is halved and when
// it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present one.
#pragma once

namespace millpond::scatter {

struct Tuning {
  // A member is one element of src, and load is the number of entries for one slot.
  double most_bytes_of_a_narrow_row = 32;
  double most_width_of_narrow_integers = 31;
  double least_entries_of_a_batch_for_bins = 256;
  double least_entries_for_bins = 257;

  double most_index_reads_to_search = 4 << 20;
  double most_entries_to_search = 4096;
  double most_load_to_search = 64;

  double most_cells_of_a_small_table = 4 << 20;
  double most_cells_of_a_small_wide_table = 3 << 20;
  double most_load_for_atomics = 1024;
  double most_members_for_a_sparse_table = 2 << 20;
  double most_targets_for_a_sparse_table = 64 << 20;
  double most_targets_in_cache = 16 << 20;
  double most_slots_per_entry_in_cache = 16;
  double most_slots_per_entry = 2;

  double most_width_for_claims = 48;
  double most_entries_for_claims = 640 << 10;
  double most_limbs_of_a_row = 8;
  double most_slices_of_a_batch = 6;
  double most_slices_of_wider_rows = 2;
};

inline Tuning tuning;

}  // namespace millpond::scatter
