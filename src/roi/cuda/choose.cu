// Which ROI kernel runs on CUDA. First match wins.
#include <cmath>

#include "roi/cuda/kernels.cuh"
#include "roi/cuda/tuning.h"

namespace millpond::roi {
namespace {

double density(const Problem& problem) {
  return static_cast<double>(problem.outputs()) / static_cast<double>(problem.map_elements(0));
}

// A team's lists take two barriers, and serve only channels that read the same pixels. Interleaved ones are poor loads
// for threads that run along the bins, unless each bin has its own.
bool has_little_to_share(const Problem& problem) {
  const Params& p = problem.params;
  const bool is_interleaved = p.maps[0].c < p.maps[0].x;
  const Long taps = 2 * p.sampling_ratio * problem.outputs();  // Along one axis.
  if (problem.map_channels() == 1) return true;
  if (p.method == kAlign && p.channels * problem.bins() <= tuning.most_outputs_per_box_without_lists) return true;
  if (p.method == kPsAlign ? is_interleaved : p.channels == 2) return taps <= tuning.most_unshared_taps_without_lists;
  return taps <=
         tuning.most_taps_without_lists / (is_interleaved && p.channels > tuning.few_interleaved_channels ? 2 : 1);
}

// The wider the bins, the more a strided load wastes, and the sooner a copy of the maps to channels-last is repaid.
bool repays_vectors(const Problem& problem) {
  const Params& p = problem.params;
  if (maps_are_vectors(problem)) return true;
  double bytes = tuning.launch_bytes;
  for (int level = 0; level < p.levels; ++level) bytes += problem.map_elements(level) * size_of(problem.dtype);
  const double repaid = tuning.copied_bytes_per_output_and_bin_side * usual_bin_side(p) * problem.outputs();
  if (p.method == kPool) {  // It reads every pixel of a bin, but a few small boxes must not pay for a large map.
    return p.channels >= tuning.least_channels_to_copy_pooled_maps &&
           bytes < repaid * lesser(usual_bin_side(p), tuning.most_bin_rows_to_repay_a_copy);
  }
  return p.channels >= tuning.least_channels_to_copy_maps && problem.bins() <= tuning.most_bins_to_copy_maps &&
         bytes < repaid;
}

// A map is worth copying if the boxes would fetch most of its sectors anyway, and are enough to repay their grouping.
// But a warp's lanes there have a box each, and with adaptive sampling all wait for the largest.
bool boxes_cover_the_map(const Problem& problem) {
  if (problem.params.method == kPsAlign && problem.params.sampling_ratio <= 0) return false;
  const Map& map = problem.params.maps[0];
  return problem.params.channels > 1 && density(problem) * tuning.most_elements_per_output_to_stage > 1 &&
         problem.outputs() >
             (map.c > map.x ? tuning.least_outputs_to_stage_planes : tuning.least_outputs_to_stage_pixels);
}

// A quad's lanes run along the channels. The denser the outputs, the more its lists are shared.
bool suits_quads(const Problem& problem) {
  if (!kGatherPixels.applies(problem)) return true;
  const Long channels = problem.params.channels;
  if (problem.bins() > tuning.many_bins) return channels >= tuning.least_channels_for_quads_of_many_bins;
  if (density(problem) > tuning.crowded) return channels >= tuning.least_channels_for_crowded_quads;
  return channels >=
         (density(problem) > tuning.dense ? tuning.least_channels_for_dense_quads : tuning.least_channels_for_quads);
}

// With few channels, an owner spends more on finding its outputs than their few terms cost as atomics. The tiles that
// a box of roi_align meets grow with its side, and so with the map's.
bool outputs_have_few_terms(const Problem& problem) {
  const Params& p = problem.params;
  const auto elements = static_cast<double>(problem.map_elements(0));
  if (is_position_sensitive(p.method)) {
    return p.boxes >= tuning.least_sensitive_boxes_per_plane_for_atomics * p.images * p.channels &&
           elements <= tuning.most_sensitive_elements_for_atomics &&
           usual_bin_side(p) <= tuning.most_sensitive_bin_side_for_atomics;
  }
  const double per_output = 1 + usual_bin_side(p) * usual_bin_side(p) / tuning.bin_pixels_to_double_atomics;
  const bool is_a_crowd = elements <= tuning.most_elements_for_atomics &&
                          p.channels <= tuning.most_channels_for_atomics &&
                          elements / tuning.elements_per_output_of_atomics + problem.outputs() * per_output <
                              p.boxes * std::sqrt(problem.pixels(0));
  const bool has_single_samples = p.sampling_ratio == 1 && density(problem) >= tuning.least_density_for_atomics &&
                                  p.channels * problem.bins() <= tuning.most_outputs_per_box_for_atomics &&
                                  p.boxes >= tuning.least_boxes_for_atomics;
  return is_a_crowd || has_single_samples;
}

// A block of gather_bin_maps has room for eight channels, and with so few it stores too little to repay its lists.
bool suits_tiles(const Problem& problem) {
  const Params& p = problem.params;
  return p.method == kPool || (p.channels <= tuning.most_sensitive_channels_for_tiles &&
                               density(problem) < tuning.most_sensitive_density_for_tiles);
}

bool suits_atomics(const Problem& problem) {
  return outputs_have_few_terms(problem) ||
         !(kGatherQuads.applies(problem) || kGatherPixels.applies(problem) || kGatherBinMaps.applies(problem));
}

constexpr Rule<Problem> kForward[] = {
    {kGatherSamples, has_little_to_share, "bins have few samples, and outputs or channels are too few to repay lists"},
    {kGatherChannels, repays_vectors, "channels are adjacent, or boxes repay a copy that makes them so"},
    {kGatherStagedMaps, boxes_cover_the_map, "position-sensitive reads, which are scattered, stay in shared memory"},
    {kGatherBins, always, "maps are read where they lie"},
    last_resort(kPortable),
};

constexpr Rule<Problem> kBackward[] = {
    {kAtomicTiles, suits_tiles, "an output has one pixel, or a few that no other channel shares"},
    {kAtomicFixedPoint, suits_atomics, "an output has few terms, or its weights do not separate"},
    {kGatherQuads, suits_quads, "many channels share the geometry of roi_align"},
    {kGatherPixels, always, "roi_align has few channels or many bins"},
    {kGatherBinMaps, always, "each position-sensitive bin has a map of its own"},
    last_resort(kPortable),
};

const Listing kListing = Listing("roi", "cuda").with("forward", kForward).with("backward", kBackward).tuned_by(tuning);

}  // namespace

void run_on(OnCuda /*device*/, const Context& context, const Problem& problem) {
  problem.backward ? choose_and_run(kBackward, context, problem) : choose_and_run(kForward, context, problem);
}

}  // namespace millpond::roi
