// The thresholds of choose.cu. Beside each is what scripts/crossovers.py measures on an H100 when it is halved and when
// it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present one.
#pragma once

namespace millpond::pool {

struct Tuning {
  // Overlap is the number of windows over one input, and shrinkage the number of inputs for one output.
  double least_overlap_to_slide_lines = 2;      // Doubled 4 at 1.18.
  double least_overlap_to_slide_tiles = 8;      // Halved 11 at 1.35, doubled 3 at 1.38.
  double least_window_rows_to_slide_axes = 24;  // Halved none, doubled none.
  double least_overlap_to_slide_axes = 16;      // Halved 8 at 1.08, doubled 8 at 1.05.
  double least_taps_to_slide_axes = 96;         // Halved 2 at 1.89.
  // From there to 96 taps, sliding takes 0.8 of the time of gathering on average on an H200, and at worst 1.5.
  double least_overlap_and_taps_to_slide_axes = 64;
  // At 31 to 90 taps and strides of 2 and 4, sliding takes 0.3 to 0.9 of the time of gathering; at 16 they are level.
  double least_taps_to_slide_one_axis = 24;
  double most_stride_to_slide_one_axis = 4;

  double least_taps_to_split = 64;           // Halved 6 at 1.16.
  double least_taps_to_always_split = 1025;  // Halved none, doubled none.
  double busy_threads_per_tap = 100;         // Doubled 6 at 1.15.
  double busy_threads = 32 << 10;            // Doubled 4 at 1.12.
  // Low enough for PSPNet's bins, which the sweep lacks.
  double least_planar_stride_to_split = 9;  // Halved 8 at 1.50, doubled 4 at 0.68.
  // Against a thread to a window, a team is level at about 54 bytes, takes 0.7 of the time at 76, and 0.2 at 180.
  double least_bytes_of_a_run_to_split = 62;
  // Of 800 random poolings of runs, the 70 that only this splits take 0.76 of the time on average, and at worst 1.18.
  double least_run_and_shrinkage_to_split = 40;

  // These are near the best for 850 random problems. Where they give one lane, it takes 0.85 of the time on average.
  double most_outputs_for_one_lane = 96 << 10;
  double most_taps_for_one_lane = 144;
  double least_outputs_to_leave_unsplit = 16 << 10;
  double most_outputs_of_a_row_for_one_lane = 3;
  double least_row_bytes_per_output_for_one_lane = 32;
  double least_float32_taps_for_one_lane = 20;

  double most_shrinkage_for_columns = 2.25;          // Halved 18 at 1.06, doubled 14 at 1.16.
  double least_shrinkage_for_staged_columns = 0.51;  // Halved none, doubled none.
  double least_outputs_for_columns = 1 << 20;        // Halved none, doubled 2 at 1.03.
  double least_sites_to_stage = 48;                  // Halved none, doubled none.
  double least_inputs_to_stage = 16 << 20;           // Halved 12 at 0.98, doubled 6 at 1.05.
  double least_inputs_to_stage_backward = 8 << 20;   // Halved 2 at 0.94, doubled 2 at 1.13.

  double least_channels_for_small_backward = 34;  // Halved 2 at 1.25.
  double least_overlap_for_warp_bricks = 12;      // Doubled 6 at 1.16.
  // Spread is the product of the axes' dilations. This is the best for 1,000 random dilated maxima.
  double least_spread_of_wide_dilation = 7;
  // At 8 a brick takes 0.84 of a gather's time, and at 125 it takes 1.8.
  double most_spread_of_a_volume_for_warp_bricks = 27;
  double least_shrinkage_for_phases = 3.5;                 // Halved 1 at 1.10, doubled 4 at 1.11.
  double least_taps_for_phases = 9;                        // Halved 1 at 0.95, doubled 7 at 0.99.
  double most_channels_for_phases = 32;                    // Halved 1 at 0.76, doubled 2 at 1.16.
  double least_shrinkage_for_phases_of_any_channels = 16;  // Halved 2 at 1.84, doubled none.
  double least_slabs = 12;                                 // Halved 3 at 1.08, doubled 2 at 1.02.
  double least_pixels_to_copy_gradient = 8;                // Halved 1 at 0.76, doubled 3 at 0.86.
  double most_planes_to_copy_gradient = 3;                 // Halved 2 at 0.96, doubled none.
};

inline Tuning tuning;

}  // namespace millpond::pool
