// The thresholds of choose.cu. Beside each is what scripts/crossovers.py measures on an H100 when it is halved and when
// it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present one.
#pragma once

namespace millpond::pool {

struct Tuning {
  // Overlap is the number of windows over one input, and shrinkage the number of inputs for one output.
  double least_overlap_to_slide_lines = 4;
  double least_overlap_to_slide_planar_tiles = 4;
  double least_overlap_to_slide_tiles = 8;
  double least_window_rows_to_slide_axes = 24;
  double least_overlap_to_slide_axes = 16;
  double least_taps_to_slide_axes = 48;

  double least_taps_to_split = 32;
  double least_taps_to_always_split = 1025;
  double busy_threads_per_tap = 200;
  double busy_threads = 64 << 10;
  double least_planar_stride_to_split = 9;

  double most_shrinkage_for_columns = 2.25;
  double least_shrinkage_for_staged_columns = 0.51;
  double least_outputs_for_columns = 1 << 20;
  double least_sites_to_stage = 48;
  double least_inputs_to_stage = 16 << 20;
  double least_inputs_to_stage_backward = 8 << 20;

  double least_channels_for_small_backward = 17;
  double least_overlap_for_warp_bricks = 24;
  double least_shrinkage_for_phases = 3.5;
  double least_taps_for_phases = 9;
  double most_channels_for_phases = 32;
  double least_shrinkage_for_phases_of_any_channels = 16;
  double least_slabs = 12;
  double least_pixels_to_copy_gradient = 8;
  double most_planes_to_copy_gradient = 3;
};

inline Tuning tuning;

}  // namespace millpond::pool
