// The ROI kernels for CUDA, each in the file of its name, and what they share.
#pragma once

#include "core/dtype.h"
#include "core/workspace.h"
#include "roi/problem.h"
#include "runtime/cuda/launch.cuh"

namespace millpond::roi {

extern const Kernel<Problem> kGatherChannels, kGatherBins, kGatherStagedMaps, kGatherSamples;
extern const Kernel<Problem> kGatherQuads, kGatherPixels, kGatherBinMaps, kAtomicTiles, kAtomicFixedPoint;
extern const Kernel<Problem> kPortable;

// portable.cu. Fills a Box of the wide type for each row.
void read_boxes(const Context& context, const Problem& problem, void* boxes);

// gather_channels.cu
bool map_is_vectors(const Problem& problem, int level);
bool maps_are_vectors(const Problem& problem);

// The host cannot see the boxes. This many pixels span a bin of one that spans a quarter of the map.
inline double usual_bin_side(const Params& p) {
  const double side = lesser(p.maps[0].height / 4.0 / p.bins_y, p.maps[0].width / 4.0 / p.bins_x);
  return greater(p.sampling_ratio > 0 ? lesser(side, 2.0 * p.sampling_ratio) : side, 1.0);
}

// Whether the problem is upright and 2-D, and offsets within an image, even a copy with padded channels, fit in an int.
inline bool is_upright_and_small(const Problem& problem) {
  const Params& p = problem.params;
  for (int level = 0; level < p.levels; ++level) {
    const Map& map = p.maps[level];
    if (map.height * map.y + map.width * map.x + problem.map_channels() * map.c >= kMaxInt ||
        problem.pixels(level) * (problem.map_channels() + 8) >= kMaxInt)
      return false;
  }
  return p.is_3d == 0 && p.method != kAlignMax && p.method != kAlignRotated && p.boxes > 0 &&
         p.channels * p.c < kMaxInt && p.images > 0 && p.boxes * problem.bins() < kMaxInt / 2 &&
         (p.channels + 8) * problem.bins() < kMaxInt / 2;
}

inline bool has_contiguous_outputs(const Problem& problem) {
  const Params& p = problem.params;
  return p.x == 1 && p.y == p.bins_x && (p.is_3d == 0 || p.z == p.bins_y * p.bins_x) &&
         (p.c == problem.bins() || p.channels == 1) && p.k == p.channels * problem.bins();
}

// Upright and small, for roi_align, and with offsets within a box's gradient and its slot of patches.cuh that fit too.
inline bool is_small_align_gradient(const Problem& problem) {
  const Params& p = problem.params;
  return is_upright_and_small(problem) && p.method == kAlign && p.channels < 1 << 20 &&
         p.channels * p.c + p.bins_y * p.y + p.bins_x * p.x < kMaxInt &&
         problem.outputs() / 1024 + p.boxes * p.channels < kMaxInt;
}

}  // namespace millpond::roi
