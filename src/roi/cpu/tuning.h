// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::roi::tuned {

struct Tuning {
  double least_channels_to_stage = 2;             // Halved 34 at 1.23, doubled 57 at 1.52.
  double least_channels_to_stage_rectangles = 8;  // Halved 6 at 1.33, doubled none.
  // Of each element of the map, whose pixels are adjacent or not.
  double least_reads_to_stage_rows = 0.25;        // Halved 25 at 1.01, doubled 20 at 1.21.
  double least_reads_to_stage = 0.5;              // Halved 6 at 1.64, doubled 14 at 1.00.
  double least_sensitive_channels_for_lists = 2;  // Halved 4 at 1.06, doubled 4 at 2.62.
};

inline Tuning tuning;

}  // namespace millpond::roi::tuned
