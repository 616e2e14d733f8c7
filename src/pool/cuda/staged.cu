// How much of a problem each block stages.
#include <numeric>

#include "pool/cuda/staged.cuh"

namespace millpond::pool {

Staging plan_staging(const Problem& problem, int lanes, SiteShape site, Slots slots) {
  const Params& p = problem.params;
  if (p.recorded == kIndices || p.placement == kFractional || !is_dense(problem.input_shape(), p.input, false) ||
      !is_dense(problem.output_shape(), p.output, false) ||
      (p.recorded == kPlaces && !is_dense(problem.output_shape(), p.positions, false))) {
    return {};
  }
  Staging s{geometry_of(problem)};
  Geometry& g = s.geometry;
  // A single row is staged as a column, which can be cut anywhere.
  if (p.rank == 1 || (g.y.length == 1 && g.y.outputs == 1 && g.y.taps == 1)) {
    std::swap(g.y, g.x);
  }
  const bool backward = problem.writes_input_side();
  const auto written = [&](Axis<int> axis) -> Long { return backward ? axis.length : axis.outputs; };
  const auto read = [&](Axis<int> axis) -> Long { return backward ? axis.outputs : axis.length; };
  const auto fits = [&](Long written_elements, Long read_elements) {
    return written_elements <= (backward ? slots.input : slots.output) &&
           read_elements <= (backward ? slots.output : slots.input);
  };
  const Long written_slice = written(g.y) * written(g.x);
  const Long read_slice = read(g.y) * read(g.x);

  // Lanes are a whole number of vectors apart in every tensor.
  s.all_planes = static_cast<int>(p.batch * p.channels);
  const auto multiple = static_cast<int>(kSkew / std::gcd(std::gcd(input_plane(&p), output_plane(&p)), Long{kSkew}));
  s.planes_per_lane = ceil_div(ceil_div(s.all_planes, lanes), multiple) * multiple;

  // Whole planes if they fit, or else whole slices, or else bands of rows.
  const auto all_depths = static_cast<int>(written(g.z));
  const auto all_bands =
      static_cast<int>(ceil_div<Long>(written(g.y) + (site.shifts_rows ? g.y.before : 0), site.rows));
  const int planes = even_share(s.planes_per_lane, [&](Long count) {
    return fits(count * written(g.z) * written_slice, count * read(g.z) * read_slice);
  });
  const auto depths_read = [&](Long count) {
    return count == all_depths ? read(g.z) : most_read(g.placement, g.z, count, backward);
  };
  const int depths =
      even_share(all_depths, [&](Long count) { return fits(count * written_slice, depths_read(count) * read_slice); });
  const int bands = depths > 0 ? all_bands : even_share(all_bands, [&](Long count) {
    const Long rows = count == all_bands ? read(g.y) : most_read(g.placement, g.y, count * site.rows, backward);
    return fits(lesser(count * site.rows, written(g.y)) * written(g.x), depths_read(1) * (rows * read(g.x) + kSkew));
  });
  if (bands == 0) return {};
  s.planes = greater(planes, 1);
  s.depths = Divider(depths);
  s.bands = Divider(bands);
  s.columns = Divider(ceil_div<Long>(written(g.x), site.columns));
  s.band_blocks = Divider(ceil_div(all_bands, bands));
  s.depth_blocks = Divider(ceil_div(all_depths, s.depths.divisor));
  s.blocks = Long{ceil_div(lesser(s.planes_per_lane, s.all_planes), s.planes)} * s.depth_blocks.divisor *
             s.band_blocks.divisor;
  const int sites = s.planes * s.depths.divisor * bands * s.columns.divisor;
  s.threads = greater(ceil_div(evenly(sites, site.most_threads), cuda::kWarp), 2) * cuda::kWarp;
  return s;
}

}  // namespace millpond::pool
