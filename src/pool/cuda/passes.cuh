// The plan of slide_axes.cu: a pass for each axis, in which order, and the tiles that each pass is cut into.
#pragma once

#include <vector>

#include "pool/cuda/layout.cuh"

namespace millpond::pool {

// What is read along the axis for a result: sliding or adaptive, forward or backward, its ends are linear.
struct Reach {
  int step, first, last, limit;
  Divider unit;

  __device__ int begin(int result) const { return unit.quotient(max(result * step + first, 0)); }
  __device__ int end(int result) const { return min(unit.quotient(result * step + last), limit); }
};

struct Pass {
  static constexpr int kThreads = 256;
  static constexpr int kChunk = 32;  // Terms that are totalled once for all the long windows that hold them.

  QuickAxis axis;
  Reach reach;
  bool is_gradient, is_first, is_last;
  bool counts_taps;  // Whether an average's divisor varies along this axis.
  int place_step;    // What one tap along this axis adds to a place.
  int all_lines, read, written, all_lanes;
  Long divisor;  // The factors that do not vary, in the last pass.
  // A tile is lines x span x lanes where it is read, and lines x width x lanes where it is written. One that lacks
  // some lanes has one line, so on either side it is evenly spaced stretches of memory.
  int lines, span, width;
  Divider lanes, read_stretch, written_stretch;
  Divider runs;    // In a tile's width.
  Divider chunks;  // In its span, if windows are long enough to use them.
  int run;
  Divider tiles_along, tiles_across;

  [[nodiscard]] Long results() const { return Long{all_lines} * written * all_lanes; }
};

// None if the problem does not suit.
std::vector<Pass> plan_passes(const Problem& problem);
// For a tile of these extents.
Long shared_bytes(const Problem& problem, const Pass& pass, Long lines, Long span, Long width, Long lanes);

}  // namespace millpond::pool
