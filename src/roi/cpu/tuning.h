// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::roi::tuned {

struct Tuning {
  double least_channels_to_stage = 3;
  // Of each element of the map, whose pixels are adjacent or not.
  double least_reads_to_stage_rows = 0.25;
  double least_reads_to_stage = 0.5;
  double least_sensitive_channels_for_lists = 3;
};

inline Tuning tuning;

}  // namespace millpond::roi::tuned
