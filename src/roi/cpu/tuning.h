// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::roi::tuned {

struct Tuning {
  double least_channels_to_stage = 3;             // Halved 23 at 0.88, doubled 33 at 1.34.
  double least_channels_to_stage_rectangles = 8;  // Halved 6 at 1.35.
  // Of each element of the map, whose pixels are adjacent or not.
  double least_reads_to_stage_rows = 0.25;        // Halved 23 at 0.96, doubled 13 at 1.32.
  double least_reads_to_stage = 0.5;              // Halved 2 at 0.98, doubled 10 at 0.94.
  double least_sensitive_channels_for_lists = 3;  // Halved none, doubled 6 at 1.49.
};

inline Tuning tuning;

}  // namespace millpond::roi::tuned
