// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::pool::tuned {

struct Tuning {
  double least_taps_to_split = 384;                // Halved 2 at 1.08, doubled 4 at 1.18.
  double least_run_to_split = 32;                  // Halved 2 at 1.05, doubled none.
  double least_run_to_fill = 64;                   // Halved none, doubled none.
  double least_planes_to_fill_a_tile = 8;          // Halved 1 at 1.14, doubled none.
  double least_row_to_split_pixels = 128;          // Halved none, doubled none.
  double most_taps_along_rows = 9;                 // Halved none, doubled none.
  double most_taps_along_rows_of_few_planes = 49;  // Halved none, doubled none.
  // For each that meets padding, and one more.
  double least_outputs_of_a_row = 64;           // Halved 8 at 1.19, doubled 2 at 1.10.
  double most_channels_to_slide_backward = 16;  // Halved 1 at 0.91, doubled 4 at 1.58.
  double least_row_to_spread = 8;               // Halved none, doubled 1 at 1.66.
  double least_plane_to_spread = 8192;          // Halved 2 at 1.07, doubled 2 at 1.38.
  double least_taps_to_spread = 256;            // Halved 1 at 0.91, doubled none.
  // In the time of one tap.
  double steps_to_start_a_line = 3;  // Halved 6 at 1.47, doubled 16 at 1.13.
  double steps_to_move_a_pixel = 3;  // Halved 24 at 1.12, doubled 6 at 1.48.

  double least_bytes_of_a_wide_pixel = 1024;    // Halved 2 at 1.06, doubled 4 at 0.89.
  double least_taps_for_strips = 32;            // Halved 2 at 1.03, doubled 4 at 0.89.
  double least_channels_to_gather_winners = 8;  // Halved none, doubled 1 at 1.02.
  // How many of a vector's taps take as long as one output's step to its winner.
  double channel_taps_per_push = 1;  // Halved 4 at 1.25, doubled 7 at 0.96.
  double row_taps_per_push = 0.5;    // Halved 7 at 1.22, doubled 3 at 1.28.
};

inline Tuning tuning;

}  // namespace millpond::pool::tuned
