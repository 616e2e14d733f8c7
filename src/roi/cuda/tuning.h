// The thresholds of choose.cu. Beside each is what scripts/crossovers.py measures on an H100 when it is halved and when
// it is doubled: how many calls of the sweep then get other kernels, and their time as a multiple of the present one.
#pragma once

namespace millpond::roi {

struct Tuning {
  double least_channels_to_copy_maps = 6;
  // A copy's launch takes as long as its moving of this many bytes.
  double launch_bytes = 16 << 20;
  double copied_bytes_per_output_and_bin_side = 2;
  double most_elements_per_output_to_stage = 13;
  double least_outputs_to_stage_planes = 900e3;
  double least_outputs_to_stage_pixels = 4e6;

  // Density is the number of outputs for one element of the map.
  double least_channels_for_quads = 64;
  double least_channels_for_quads_of_many_bins = 128;
  double least_channels_for_dense_quads = 24;
  double least_channels_for_crowded_quads = 10;
  double many_bins = 1600;
  double dense = 0.5;
  double crowded = 16;

  double most_outputs_per_box_for_atomics = 256;
  double least_boxes_for_atomics = 8192;
  double least_density_for_atomics = 0.5;
  double most_channels_for_pool_atomics = 4;
  double least_density_for_pool_atomics = 4;
  double most_planes_for_pool_atomics = 16;
  double least_pool_outputs_for_atomics = 400e3;
  double most_sensitive_channels_for_atomics = 2;
  double most_sensitive_bin_side_for_atomics = 1;
};

inline Tuning tuning;

}  // namespace millpond::roi
