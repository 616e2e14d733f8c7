// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::pool::tuned {

struct Tuning {
  double least_taps_to_split = 384;                // Halved 2 at 1.24, doubled 2 at 1.31.
  double least_run_to_split = 32;                  // Halved none, doubled none.
  double least_planes_to_fill_a_tile = 8;          // Halved none, doubled none.
  double least_row_to_split_pixels = 128;          // Halved none, doubled none.
  double most_taps_along_rows = 9;                 // Halved none, doubled none.
  double most_taps_along_rows_of_few_planes = 49;  // Halved none, doubled none.
  // For each that meets padding, and one more.
  double least_outputs_of_a_row = 64;           // Halved 6 at 1.22, doubled 2 at 1.14.
  double most_channels_to_slide_backward = 16;  // Halved none, doubled 4 at 1.38.
  // In the time of one tap.
  double steps_to_start_a_line = 3;  // Halved 6 at 1.46, doubled 12 at 1.17.
  double steps_to_move_a_pixel = 3;  // Halved 18 at 1.14, doubled 6 at 1.54.

  double least_bytes_of_a_wide_pixel = 1024;  // Halved 2 at 1.48, doubled 4 at 0.99.
  double least_taps_for_strips = 32;          // Halved none, doubled 4 at 0.99.
  // How many of a vector's taps take as long as one output's step to its winner.
  double channel_taps_per_push = 2;  // Halved 6 at 1.02, doubled 1 at 1.75.
  double row_taps_per_push = 0.75;   // Halved 2 at 0.83, doubled 7 at 1.50.
};

inline Tuning tuning;

}  // namespace millpond::pool::tuned
