// Which ROI kernel runs on CUDA. First match wins.
#include "core/kernel_names.h"
#include "roi/cuda/kernels.cuh"

namespace millpond::roi {
namespace {

// Copying the maps to channels-last costs about as much as half as many strided outputs. A few large bins read
// as much as many small ones.
bool repays_vectors(const Problem& problem) {
  Long elements = 0;
  for (int level = 0; level < problem.params.levels; ++level) elements += problem.map_elements(level);
  const Params& p = problem.params;
  const Long outputs = p.boxes * p.channels * greater<Long>(problem.bins(), p.sampling_ratio > 0 ? 0 : 16);
  return maps_are_vectors(problem) || (p.channels >= 16 && elements + (1 << 21) < 2 * outputs);
}

// A map is worth copying if the boxes would fetch most of its sectors anyway.
bool boxes_cover_the_map(const Problem& problem) {
  return 64 * problem.outputs() > problem.map_elements(0) + (1 << 22);
}

constexpr Rule<Problem> kPortable = {"portable", always, always, run_portable_on_cuda, "handles every valid problem"};

constexpr Rule<Problem> kForward[] = {
    {"vectors", vector_forward_applies, repays_vectors, run_vector_forward, "16-byte loads along the channels"},
    {"sensitive", sensitive_applies, boxes_cover_the_map, run_sensitive, "scattered reads stay in shared memory"},
    {"strided", forward_applies, always, run_strided_forward, "a box's channels share its geometry"},
    kPortable,
};

constexpr Rule<Problem> kBackward[] = {
    {"tiles", tiles_applies, always, run_tiles, "weights separate into rows and columns"},
    {"bins", bins_applies, always, run_bins, "each bin has a map of its own"},
    {"planes", planes_applies, always, run_planes, "each output names its pixel"},
    kPortable,
};

const KernelNames kNames(kForward, kBackward);

}  // namespace

void run_on(OnCuda /*device*/, const Context& context, const Problem& problem) {
  problem.backward ? choose_and_run(kBackward, context, problem) : choose_and_run(kForward, context, problem);
}

}  // namespace millpond::roi
