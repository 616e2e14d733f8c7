// How atomic_tiles.cu cuts a map into tiles that fit in shared memory.
#pragma once

#include <cmath>

#include "core/dtype.h"
#include "roi/cuda/tuning.h"
#include "roi/problem.h"

namespace millpond::roi::tiled {

// In outputs of roi_pool.
inline double work_of(const Problem& problem) {
  return problem.outputs() * (problem.params.method == kPool ? 1 : tuning.outputs_per_sensitive_output);
}

struct Cut {
  Long planes, height, width;       // Of a tile.
  Long slabs, down, across, count;  // Of tiles.

  // Tiles of at most `cells` cells, and at least `least_planes` planes. They are wide, since a tile skips the rows of
  // bins that miss it but not the columns.
  Cut(const Problem& problem, Long cells, Long least_planes) {
    const Map& map = problem.params.maps[0];
    const Long pixels = (cells / least_planes - 1) | 1;
    width = evenly<Long>(map.width, clamped(static_cast<Long>(2 * std::sqrt(pixels)), pixels / map.height, pixels));
    height = evenly<Long>(map.height, pixels / width);
    planes = evenly(problem.map_channels(), cells / pitch());
    slabs = ceil_div(problem.map_channels(), planes);
    down = ceil_div<Long>(map.height, height);
    across = ceil_div<Long>(map.width, width);
    count = problem.params.images * slabs * down * across;
  }

  // Between the cells of two planes. It is odd, so that a pixel's planes lie in different banks.
  [[nodiscard]] Long pitch() const { return height * width | 1; }

  // In the units of work_of. More planes make for longer stores to a channels-last map, and fewer
  // for larger tiles, which a box meets fewer of.
  [[nodiscard]] double cost(const Problem& problem) const {
    const Params& p = problem.params;
    const Map& map = p.maps[0];
    const double side = tuning.usual_box_share * lesser(map.height, map.width);
    const double reads =
        (width < map.width ? 1 + side / width : 1) * (height < map.height ? 1.1 + side / 4 / height : 1);
    const Long adjacent = map.c >= map.x ? width : planes < problem.map_channels() ? planes : planes * width;
    const double stores = problem.map_elements(0) / lesser<double>(adjacent, 64 / size_of(problem.dtype));
    return work_of(problem) * reads + stores * tuning.outputs_per_store +
           count * (tuning.outputs_per_tile + 2.0 * p.boxes / p.images);
  }
};

inline Cut cheapest_cut(const Problem& problem, Long room) {
  constexpr Long kMostPlanes = 32;
  const Long cells = clamped<Long>(problem.map_elements(0) / tuning.wanted_tiles, room / 2, room);
  Cut best(problem, cells, 1);
  for (Long planes = 2 * best.planes; planes < 2 * lesser(problem.map_channels(), kMostPlanes); planes *= 2) {
    const Cut cut(problem, cells, lesser(planes, problem.map_channels()));
    if (cut.cost(problem) < best.cost(problem)) best = cut;
  }
  return best;
}

}  // namespace millpond::roi::tiled
