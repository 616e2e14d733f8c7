// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::roi::tuned {

struct Tuning {
  double least_channels_to_stage = 2;             // Halved 52 at 1.14, doubled 77 at 1.40.
  double least_channels_to_stage_rectangles = 8;  // Halved 11 at 1.41, doubled 2 at 0.88.
  // Of each element of the map, whose pixels are adjacent or not.
  double least_reads_to_stage_rows = 0.25;        // Halved 36 at 0.98, doubled 38 at 1.25.
  double least_reads_to_stage = 0.5;              // Halved 12 at 1.30, doubled 16 at 1.00.
  double least_sensitive_channels_for_lists = 2;  // Halved 12 at 0.87, doubled 6 at 1.70.
};

inline Tuning tuning;

}  // namespace millpond::roi::tuned
