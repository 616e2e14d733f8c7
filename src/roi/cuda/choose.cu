// Which ROI kernel runs on CUDA. First match wins.
#include "core/kernel_names.h"
#include "roi/cuda/kernels.cuh"

namespace millpond::roi {
namespace {

// The host cannot see the boxes. This many pixels span a bin of one that spans a quarter of the map.
double usual_bin_side(const Params& p) {
  const double side = lesser(p.maps[0].height / 4.0 / p.bins_y, p.maps[0].width / 4.0 / p.bins_x);
  return greater(p.sampling_ratio > 0 ? lesser(side, 2.0 * p.sampling_ratio) : side, 1.0);
}

// The wider the bins, the more a strided load wastes, and the sooner a copy of the maps to channels-last is repaid.
bool repays_vectors(const Problem& problem) {
  constexpr Long kLaunchBytes = 16 << 20;
  const Params& p = problem.params;
  Long bytes = kLaunchBytes;
  for (int level = 0; level < p.levels; ++level)
    bytes += problem.map_elements(level) * static_cast<Long>(size_of(problem.dtype));
  return maps_are_vectors(problem) ||
         (p.channels >= 6 &&
          static_cast<double>(bytes) < 2 * usual_bin_side(p) * static_cast<double>(problem.outputs()));
}

// A map is worth copying if the boxes would fetch most of its sectors anyway, and are enough to repay their grouping.
bool boxes_cover_the_map(const Problem& problem) {
  const Map& map = problem.params.maps[0];
  return 13 * problem.outputs() > problem.map_elements(0) && problem.outputs() > (map.c > map.x ? 900'000 : 4'000'000);
}

// A tile's lanes run along the channels. The denser the outputs, the more its lists are shared.
bool has_many_channels(const Problem& problem) {
  const Long outputs = problem.outputs();
  const Long elements = problem.map_elements(0);
  const Long least = problem.bins() > 1600 ? 128 : outputs > 16 * elements ? 10 : 2 * outputs > elements ? 24 : 64;
  return problem.params.channels >= least;
}

// An owner spends more on finding such boxes than their few terms cost as atomics.
bool is_crowd_of_small_boxes(const Problem& problem) {
  const Params& p = problem.params;
  const Long outputs = problem.outputs();
  const Long elements = problem.map_elements(0);
  if (p.method == kPool) return p.channels <= 4 && outputs >= 4 * elements;
  return p.sampling_ratio == 1 && p.channels * problem.bins() <= 256 && p.boxes >= 8192 && 2 * outputs >= elements;
}

constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable_on_cuda, "handles every valid problem"};

constexpr Rule<Problem> kForward[] = {
    {"vectors", vectors_applies, repays_vectors, run_vectors, "16-byte loads along the channels"},
    {"sensitive", sensitive_applies, boxes_cover_the_map, run_sensitive, "scattered reads stay in shared memory"},
    {"strided", strided_applies, always, run_strided, "a box's channels share its geometry"},
    kPortable,
};

constexpr Rule<Problem> kBackward[] = {
    {"fixed_point", fixed_point_applies, is_crowd_of_small_boxes, run_fixed_point, "a box has only a few terms"},
    {"tiles", tiles_applies, has_many_channels, run_tiles, "a warp's lanes share the geometry"},
    {"pixels", pixels_applies, always, run_pixels, "threads over pixels need few channels"},
    {"bins", bins_applies, always, run_bins, "each bin has a map of its own"},
    {"planes", planes_applies, always, run_planes, "each output names its pixel"},
    {"fixed_point", fixed_point_applies, always, run_fixed_point, "integers add the same in any order"},
    kPortable,
};

const KernelNames kNames(kForward, kBackward);

}  // namespace

void run_on(OnCuda /*device*/, const Context& context, const Problem& problem) {
  problem.backward ? choose_and_run(kBackward, context, problem) : choose_and_run(kForward, context, problem);
}

}  // namespace millpond::roi
