// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::scatter::tuned {

struct Tuning {
  // Load is the number of entries for one slot.
  double most_load_of_short_groups = 1;
  double most_load_to_copy_first = 0.5;
  double most_width_to_copy_first = 64;
  double most_width_for_a_table = 7;
  double most_slots_per_entry = 2;
  double least_lanes_to_transpose = 64;
  double most_rows_to_transpose = 16;
};

inline Tuning tuning;

}  // namespace millpond::scatter::tuned
