// How atomic_tiles.cu cuts a map into tiles that fit in shared memory.
#pragma once

#include <cmath>

#include "core/dtype.h"
#include "roi/cuda/tuning.h"
#include "roi/problem.h"

namespace millpond::roi::tiled {

inline Long planes_per_image(const Params& p) { return p.channels * maps_per_image(&p); }

// In outputs of roi_pool.
inline double work_of(const Problem& problem) {
  return problem.outputs() * (problem.params.method == kPool ? 1 : tuning.outputs_per_sensitive_output);
}

struct Cut {
  Long planes, height, width;

  // Tiles of at most `cells` cells, and at least `least_planes` planes. They are wide, since a tile skips the rows of
  // bins that miss it but not the columns.
  Cut(const Params& p, Long cells, Long least_planes) {
    const Map& map = p.maps[0];
    const Long pixels = (cells / least_planes - 1) | 1;
    width = evenly<Long>(map.width, clamped(static_cast<Long>(2 * std::sqrt(pixels)), pixels / map.height, pixels));
    height = evenly<Long>(map.height, pixels / width);
    planes = evenly(planes_per_image(p), cells / pitch());
  }

  // Between the cells of two planes. It is odd, so that a pixel's planes lie in different banks.
  [[nodiscard]] Long pitch() const { return height * width | 1; }

  [[nodiscard]] Long slabs(const Params& p) const { return ceil_div(planes_per_image(p), planes); }
  [[nodiscard]] Long down(const Params& p) const { return ceil_div<Long>(p.maps[0].height, height); }
  [[nodiscard]] Long across(const Params& p) const { return ceil_div<Long>(p.maps[0].width, width); }
  [[nodiscard]] Long count(const Params& p) const { return p.images * slabs(p) * down(p) * across(p); }

  // In the units of work_of. More planes make for longer stores to a channels-last map, and fewer
  // for larger tiles, which a box meets fewer of.
  [[nodiscard]] double cost(const Problem& problem) const {
    const Params& p = problem.params;
    const Map& map = p.maps[0];
    const double side = tuning.usual_box_share * lesser(map.height, map.width);
    const double reads =
        (width < map.width ? 1 + side / width : 1) * (height < map.height ? 1.1 + side / 4 / height : 1);
    const Long adjacent = map.c >= map.x ? width : planes < planes_per_image(p) ? planes : planes * width;
    const double stores = problem.map_elements(0) / lesser<double>(adjacent, 64 / size_of(problem.dtype));
    return work_of(problem) * reads + stores * tuning.outputs_per_store +
           count(p) * (tuning.outputs_per_tile + 2.0 * p.boxes / p.images);
  }
};

inline Cut cheapest_cut(const Problem& problem, Long room) {
  constexpr Long kMostPlanes = 32;
  const Params& p = problem.params;
  const Long cells = clamped<Long>(problem.map_elements(0) / tuning.wanted_tiles, room / 2, room);
  Cut best(p, cells, 1);
  for (Long planes = 2 * best.planes; planes < 2 * lesser(planes_per_image(p), kMostPlanes); planes *= 2) {
    const Cut cut(p, cells, lesser(planes, planes_per_image(p)));
    if (cut.cost(problem) < best.cost(problem)) best = cut;
  }
  return best;
}

}  // namespace millpond::roi::tiled
