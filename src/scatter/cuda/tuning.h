// The thresholds of choose.cu. Beside each is what scripts/crossovers.py measures on an H100 when it is halved and when
// it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present one.
#pragma once

namespace millpond::scatter {

struct Tuning {
  // A member is one element of src, and load is the number of entries for one slot.
  double most_bytes_of_a_narrow_row = 32;          // Halved 6 at 0.96, doubled 4 at 1.12.
  double most_width_of_narrow_integers = 31;       // Halved none, doubled none.
  double least_entries_of_a_batch_for_bins = 256;  // Halved none, doubled none.
  double least_entries_for_bins = 257;             // Halved none, doubled none.

  double most_index_reads_to_search = 4 << 20;  // Halved 2 at 1.38, doubled 2 at 0.94.
  double most_entries_to_search = 2048;         // Doubled 2 at 5.0.
  double most_load_to_search = 64;              // Halved 2 at 1.49, doubled 2 at 0.89.
  // In 34 random sums of such rows a search takes 0.82 of a table's time on average, and at worst 1.4.
  double least_width_to_search_more = 100;
  double most_wide_entries_to_search = 5120;
  double most_extremes_to_search = 256;  // Beyond, a table mostly takes 0.5 to 1 of the time.

  double most_cells_of_a_small_table = 4 << 20;       // Halved none, doubled 12 at 1.04.
  double most_cells_of_a_small_wide_table = 3 << 20;  // Halved 4 at 1.30, doubled 6 at 1.21.
  // In 41 random problems beyond those limits and within these, a table takes 0.77 of a sort's time, and at worst 1.3.
  double most_cells_of_a_tiny_table = 1 << 20;
  double most_terms_for_a_tiny_table = 8 << 20;

  double most_load_for_atomics = 1024;                // Halved none, doubled none.
  double least_entries_for_a_sparse_table = 4097;     // Not measured by itself.
  double most_members_for_a_sparse_table = 1 << 20;   // At twice as many a sort takes half the time.
  double most_targets_for_a_sparse_table = 64 << 20;  // Halved none, doubled none.
  double most_targets_in_cache = 16 << 20;            // Halved none, doubled none.
  double most_slots_per_entry_in_cache = 16;          // Halved none, doubled none.
  double most_slots_per_entry = 2;                    // Halved none, doubled none.

  // These three are near the best for 800 random sums with few terms for each slot, of uniform, skewed and padded
  // indices.
  double least_width_for_claims = 8;
  double most_entries_for_claims = 600 << 10;
  double most_members_for_claims = 12 << 20;

  // At 1 to 4 million, claims take 0.4 to 1.1 of a table's time.
  double least_half_idle_targets_for_claims = 1 << 20;

  // At 3 and 4 slots for an entry, claims take 0.6 to 0.8 of a table's time in place.
  double most_slots_per_narrow_entry_in_place = 2;

  // These are the best for 800 random sums of narrow rows. A lone member is a row of one element.
  double most_lanes_for_buckets = 4;
  double least_lone_targets_for_buckets = 750e3;
  double least_cells_of_rows_for_buckets = 3e6;
  double most_thinly_filled_targets_for_buckets = 48 << 20;
  double most_float64_targets_of_rows_for_buckets = 16 << 20;
  double most_slots_per_lone_member = 32;
  double most_slots_per_dealt_row = 8;

  double most_limbs_of_a_row = 8;  // Halved 10 at 1.34, doubled 10 at 1.00.
  double most_cells_of_a_table_of_sums = 4 << 20;
};

inline Tuning tuning;

}  // namespace millpond::scatter
