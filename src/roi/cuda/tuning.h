// The thresholds of choose.cu. Beside each is what scripts/crossovers.py measures on an H100 when it is halved and when
// it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present one.
#pragma once

namespace millpond::roi {

struct Tuning {
  // Below these a thread for each output takes 0.6 to 0.9 of the time on average, on an H200.
  double most_taps_without_lists = 2e6;
  double most_unshared_taps_without_lists = 6e6;
  double few_interleaved_channels = 16;
  // Of 797 random problems of roi_align on an H100, this speeds up four by over a tenth, and slows down none.
  double most_outputs_per_box_without_lists = 150;

  // These are near the best for 600 random problems on an H200, and for those 797.
  double least_channels_to_copy_maps = 6;
  double least_channels_to_copy_pooled_maps = 4;
  double most_bins_to_copy_maps = 400;
  double launch_bytes = 4 << 20;  // A copy's launch takes as long as its moving of this many bytes.
  double copied_bytes_per_output_and_bin_side = 2;
  double most_bin_rows_to_repay_a_copy = 2.5;
  double most_elements_per_output_to_stage = 40;
  double least_outputs_to_stage_planes = 200e3;
  double least_outputs_to_stage_pixels = 4e6;

  // For gather_channels.cu. Taller bins, in pixels, share too few rows. Longer runs leave too few threads for the
  // shared memory of their results.
  double tallest_mean_in_runs = 1.5;
  double tallest_maximum_in_runs = 2;
  double most_result_bytes_in_a_run = 224;

  // For gather_bins.cu, if a box spans the map. One lane then takes 0.92 of the time on average, and at worst 1.19.
  double least_bin_side_to_waste_quads = 8;

  // Density is the number of outputs for one element of the map.
  double least_channels_for_quads = 64;                // Halved 1 at 1.04, doubled 8 at 1.02.
  double least_channels_for_quads_of_many_bins = 128;  // Halved 1 at 0.89, doubled 1 at 0.84.
  double least_channels_for_dense_quads = 24;          // Halved 4 at 1.13, doubled 6 at 1.11.
  double least_channels_for_crowded_quads = 10;        // Halved 1 at 1.17, doubled 3 at 1.11.
  double many_bins = 1600;                             // Halved none, doubled none.
  double dense = 0.5;                                  // Halved 1 at 1.02, doubled 2 at 0.92.
  double crowded = 16;                                 // Halved none, doubled none.

  double most_outputs_per_box_for_atomics = 256;  // Halved none, doubled none.
  double least_boxes_for_atomics = 8192;          // Halved none, doubled none.
  double least_density_for_atomics = 0.5;         // Halved 1 at 0.92, doubled 1 at 1.54.

  // For gather_quads.cu, whose training steps then take 0.91 of the time on average, and at worst 1.12.
  double least_pixels_per_box_to_clear_first = 400;
  double least_bytes_to_clear_first = 12e6;

  // For atomic_tiles.cu and tile_cut.h, near the best for 350 random problems on an H200.
  double wanted_tiles = 264;
  double least_outputs_per_part = 2048;
  double most_outputs_per_tile_thread = 64;
  double usual_box_share = 0.4;  // Of the map's shorter side.
  double outputs_per_tile = 1500;
  double outputs_per_store = 2;
  double outputs_per_sensitive_output = 16;

  // The cost of a copy in the same unit, on an H100.
  double outputs_per_launch = 1.2e6;
  double outputs_per_copied_element = 0.7;

  // These are the best for 1,000 random problems of ps_roi_pool on an H200.
  double most_sensitive_channels_for_tiles = 2;
  double most_sensitive_density_for_tiles = 0.2;

  // The rest are near the best for 1,900 random problems of few channels on an H200.
  double most_elements_for_atomics = 8 << 20;
  double most_channels_for_atomics = 24;
  double elements_per_output_of_atomics = 6;  // That take as long.
  double bin_pixels_to_double_atomics = 150;
  double most_sensitive_elements_for_atomics = 4 << 20;
  double least_sensitive_boxes_per_plane_for_atomics = 256;
  double most_sensitive_bin_side_for_atomics = 8;
};

inline Tuning tuning;

}  // namespace millpond::roi
