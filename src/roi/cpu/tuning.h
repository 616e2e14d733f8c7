// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::roi::tuned {

struct Tuning {
  double least_channels_to_stage = 2;             // Halved 74 at 1.23, doubled 121 at 1.32.
  double least_channels_to_stage_rectangles = 8;  // Halved 13 at 1.38, doubled 2 at 0.98.
  // Of each element of the map, whose pixels are adjacent or not.
  double least_reads_to_stage_rows = 0.25;        // Halved 46 at 0.97, doubled 57 at 1.28.
  double least_reads_to_stage = 0.5;              // Halved 20 at 1.21, doubled 20 at 0.80.
  double least_sensitive_channels_for_lists = 2;  // Halved 16 at 0.96, doubled 8 at 1.40.
};

inline Tuning tuning;

}  // namespace millpond::roi::tuned
