// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::pool::tuned {

struct Tuning {
  double least_taps_to_split = 384;
  double least_run_to_split = 32;
  double least_planes_to_fill_a_tile = 8;
  double least_row_to_split_pixels = 128;
  double most_taps_along_rows = 9;
  double most_taps_along_rows_of_few_planes = 49;
  // For each that meets padding, and one more.
  double least_outputs_of_a_row = 64;
  double most_channels_to_slide_backward = 16;
  // In the time of one tap.
  double steps_to_start_a_line = 3;
  double steps_to_move_a_pixel = 3;

  double least_bytes_of_a_wide_pixel = 1024;
  double least_taps_for_strips = 32;
  // How many of a vector's taps take as long as one output's step to its winner.
  double channel_taps_per_push = 2;
  double row_taps_per_push = 0.75;
};

inline Tuning tuning;

}  // namespace millpond::pool::tuned
