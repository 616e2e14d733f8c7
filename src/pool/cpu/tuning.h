// The thresholds of choose.cpp. Beside each is what scripts/crossovers.py measures on two cores when it is halved and
// when it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present
// one.
#pragma once

namespace millpond::pool::tuned {

struct Tuning {
  double least_taps_to_split = 384;                // Halved 2 at 1.01, doubled 4 at 1.28.
  double least_taps_to_split_a_maximum = 96;       // Halved 2 at 2.35, doubled none.
  double least_run_to_split = 32;                  // Halved 2 at 0.95, doubled none.
  double least_run_to_fill = 64;                   // Halved none, doubled 1 at 1.32.
  double least_planes_to_fill_a_tile = 8;          // Halved 1 at 1.13, doubled none.
  double least_sequences_to_stage = 32;            // Halved none, doubled 2 at 1.04.
  double least_row_to_split_pixels = 128;          // Halved none, doubled none.
  double most_taps_along_rows = 9;                 // Halved none, doubled none.
  double most_taps_along_rows_of_few_planes = 49;  // Halved none, doubled none.
  // At 15 channels a copy and its rows take 0.4 to 1 of a tile's time, and at 2 channels 0.2 to 0.3.
  double most_channels_to_copy = 15;
  // For each that meets padding, and one more.
  double least_outputs_of_a_row = 64;           // Halved 12 at 1.12, doubled 6 at 0.97.
  double most_channels_to_slide_backward = 16;  // Halved 1 at 0.96, doubled 5 at 1.34.
  double least_row_to_spread = 8;               // Halved none, doubled 2 at 1.35.
  double least_plane_to_spread = 8192;          // Halved 4 at 0.98, doubled 2 at 1.42.
  double least_taps_to_spread = 256;            // Halved 1 at 0.94, doubled 1 at 1.06.
  // In the time of one tap.
  double steps_to_start_a_line = 3;  // Halved 13 at 1.24, doubled 30 at 1.22.
  double steps_to_move_a_pixel = 3;  // Halved 42 at 1.19, doubled 12 at 1.26.

  double least_bytes_of_a_wide_pixel = 1024;    // Halved 4 at 1.10, doubled 4 at 0.87.
  double least_taps_for_strips = 32;            // Halved 8 at 1.14, doubled 4 at 0.87.
  double least_channels_to_gather_winners = 8;  // Halved none, doubled 2 at 1.05.
  // How many of a vector's taps take as long as one output's step to its winner.
  double channel_taps_per_push = 2;  // Halved 11 at 1.10, doubled 4 at 1.25.
  double row_taps_per_push = 0.5;    // Halved 8 at 1.18, doubled 4 at 1.41.
};

inline Tuning tuning;

}  // namespace millpond::pool::tuned
