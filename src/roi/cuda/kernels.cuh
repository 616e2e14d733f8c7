// The tuned ROI kernels. Each file has a test of whether its kernel gives the right result, and its launch.
#pragma once

#include "core/dtype.h"
#include "core/workspace.h"
#include "roi/problem.h"
#include "runtime/cuda/launch.cuh"

namespace millpond::roi {

// vectors.cu
bool vectors_applies(const Problem& problem);
bool map_is_vectors(const Problem& problem, int level);
bool maps_are_vectors(const Problem& problem);
void run_vectors(const Context& context, const Problem& problem);

// strided.cu
bool strided_applies(const Problem& problem);
void run_strided(const Context& context, const Problem& problem);

// sensitive.cu
bool sensitive_applies(const Problem& problem);
void run_sensitive(const Context& context, const Problem& problem);

// sensitive_backward.cu
bool bins_applies(const Problem& problem);
void run_bins(const Context& context, const Problem& problem);

// tiles.cu
bool tiles_applies(const Problem& problem);
void run_tiles(const Context& context, const Problem& problem);

// pixels.cu
bool pixels_applies(const Problem& problem);
void run_pixels(const Context& context, const Problem& problem);

// planes.cu
bool planes_applies(const Problem& problem);
void run_planes(const Context& context, const Problem& problem);

// fixed_point.cu
bool fixed_point_applies(const Problem& problem);
void run_fixed_point(const Context& context, const Problem& problem);

// portable.cu
void run_portable_on_cuda(const Context& context, const Problem& problem);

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
