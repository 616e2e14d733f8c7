// The tuned ROI kernels. Each file has a test of whether its kernel gives the right result, and its launch.
#pragma once

#include "core/dtype.h"
#include "core/workspace.h"
#include "roi/problem.h"
#include "runtime/cuda/launch.cuh"

namespace millpond::roi {

// forward.cu. The first reads 16-byte vectors of channels, from a copy of the maps if need be; the second any strides.
bool forward_applies(const Problem& problem);
bool vector_forward_applies(const Problem& problem);
bool maps_are_vectors(const Problem& problem);
void run_vector_forward(const Context& context, const Problem& problem);
void run_strided_forward(const Context& context, const Problem& problem);

// sensitive.cu
bool sensitive_applies(const Problem& problem);
void run_sensitive(const Context& context, const Problem& problem);

// sensitive_backward.cu
bool bins_applies(const Problem& problem);
void run_bins(const Context& context, const Problem& problem);

// tiles.cu
bool tiles_applies(const Problem& problem);
void run_tiles(const Context& context, const Problem& problem);

// planes.cu
bool planes_applies(const Problem& problem);
void run_planes(const Context& context, const Problem& problem);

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

}  // namespace millpond::roi
