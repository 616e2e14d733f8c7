// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::scatter::tuned {

struct Tuning {
  // Load is the number of entries for one slot.
  double most_load_of_short_groups = 1;  // Halved 4 at 1.13, doubled none.
  double most_load_to_copy_first = 0.5;  // Halved 4 at 1.06, doubled 4 at 2.79.
  double most_width_to_copy_first = 64;  // Halved none, doubled none.
  double most_width_for_a_table = 7;     // Halved 18 at 1.02, doubled 26 at 1.23.
  double most_slots_per_entry = 2;       // Halved none, doubled 2 at 2.14.
  double most_slots_per_short_sum = 16;  // Halved 4 at 1.48, doubled 2 at 2.02.
  double least_lanes_to_transpose = 64;  // Halved none, doubled none.
  double most_rows_to_transpose = 16;    // Halved none, doubled none.
};

inline Tuning tuning;

}  // namespace millpond::scatter::tuned
