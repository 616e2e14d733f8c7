// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::scatter::tuned {

struct Tuning {
  // Load is the number of entries for one slot.
  double most_load_of_short_groups = 1;  // Halved 8 at 1.12, doubled none.
  double most_load_to_copy_first = 0.5;  // Halved 6 at 0.86, doubled 6 at 2.11.
  double most_width_to_copy_first = 64;  // Halved none, doubled none.
  double most_width_for_a_table = 7;     // Halved 28 at 1.06, doubled 42 at 1.24.
  double most_slots_per_entry = 2;       // Halved 4 at 0.94, doubled 4 at 2.59.
  double most_slots_per_short_sum = 16;  // Halved 6 at 1.57, doubled 2 at 1.58.
  double least_lanes_to_transpose = 64;  // Halved none, doubled none.
  double most_rows_to_transpose = 16;    // Halved none, doubled none.
};

inline Tuning tuning;

}  // namespace millpond::scatter::tuned
