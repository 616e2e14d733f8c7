// Which pooling kernel runs on CUDA. First match wins.
#include "core/lent_workspace.h"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/layout.cuh"
#include "pool/cuda/tuning.h"
#include "runtime/cuda/launcher.cuh"

namespace millpond::pool {
namespace {

Long overlap(const Problem& problem) {
  return ceil_div(kernel_volume(problem) * output_plane(&problem.params), input_plane(&problem.params));
}

double shrinkage(const Problem& problem) {
  return static_cast<double>(input_plane(&problem.params)) / static_cast<double>(output_plane(&problem.params));
}

bool is_planar(const Problem& problem) {
  return problem.params.channels == 1 || problem.params.input.c > problem.params.input.x;
}

bool suits_lines(const Problem& problem) { return overlap(problem) >= tuning.least_overlap_to_slide_lines; }

// One planar axis is one pass, with no tensor between two, and so is repaid sooner.
bool suits_one_axis(const Problem& problem) {
  const Params& p = problem.params;
  return !problem.writes_input_side() && is_planar(problem) && p.placement == kSliding &&
         p.x.taps == kernel_volume(problem) && p.x.stride <= tuning.most_stride_to_slide_one_axis &&
         p.x.taps >= tuning.least_taps_to_slide_one_axis && p.x.dilation == 1;
}

// Going forward, small windows overlap widely only where they enlarge the input, and then there is nothing to share.
bool suits_axes(const Problem& problem) {
  if (suits_one_axis(problem)) return true;
  const Long taps = kernel_volume(problem);
  if (lesser(overlap(problem), taps) >= tuning.least_overlap_and_taps_to_slide_axes) return true;
  return overlap(problem) >= tuning.least_overlap_to_slide_axes &&
         (problem.writes_input_side() || taps >= tuning.least_taps_to_slide_axes);
}

// A tile reads a tall window's height again, which is more than a pass for each axis costs.
bool suits_tiles(const Problem& problem) {
  const bool is_tall = problem.params.y.taps >= tuning.least_window_rows_to_slide_axes && suits_axes(problem) &&
                       kSlideAxes.applies(problem);
  return !is_tall && overlap(problem) >= tuning.least_overlap_to_slide_tiles;
}

// A team reads those as vectors, wherever they start.
bool has_long_runs(const Problem& problem) {
  return windows_are_runs(problem) &&
         lesser<double>(shrinkage(problem), kernel_volume(problem)) >= tuning.least_run_and_shrinkage_to_split;
}

// A thread to a window either leaves the GPU idle, or has neighbouring threads read far apart.
bool suits_splitting(const Problem& problem) {
  const Params& p = problem.params;
  const Long taps = kernel_volume(problem);
  const Long threads = problem.outputs() / (input_is_packed(problem) ? 8 : 4);
  const bool is_idle = threads < lesser(tuning.busy_threads_per_tap * taps, tuning.busy_threads);
  const bool reads_far_apart = is_planar(problem) && p.x.length >= tuning.least_planar_stride_to_split * p.x.outputs;
  // Each thread would then come back to a cache line of its own, and all of those do not fit in L1.
  const Long run_bytes = lesser(p.x.taps, p.x.length / p.x.outputs + 1) * static_cast<Long>(size_of(problem.dtype));
  const bool thrashes = is_planar(problem) && p.x.dilation == 1 && run_bytes >= tuning.least_bytes_of_a_run_to_split;
  return taps >= tuning.least_taps_to_always_split || thrashes || has_long_runs(problem) ||
         (taps >= tuning.least_taps_to_split && (is_idle || reads_far_apart));
}

bool suits_columns(const Problem& problem) {
  return shrinkage(problem) <= tuning.most_shrinkage_for_columns && problem.params.y.outputs > 2 &&
         problem.outputs() >= tuning.least_outputs_for_columns;
}

// Staging only pays for a large tensor, if it gives a block's threads enough to do. It copies a slice for each window
// that is deeper than its stride, which only the narrow stores of a 16-bit gradient are worth.
template <const StagedKernel& kKernel>
bool repays_staging(const Problem& problem) {
  const Params& p = problem.params;
  const bool backward = problem.writes_input_side();
  return kKernel.sites_per_block(problem) >= tuning.least_sites_to_stage &&
         problem.inputs() >= (backward ? tuning.least_inputs_to_stage_backward : tuning.least_inputs_to_stage) &&
         (p.z.taps <= p.z.stride || (backward && size_of(problem.dtype) == 2));
}

// float32 has only two lanes there, too few to share the cost of a general window.
bool repays_staged_columns(const Problem& problem) {
  return repays_staging<kGatherColumnsStaged>(problem) && size_of(problem.dtype) == 2 &&
         shrinkage(problem) <= tuning.most_shrinkage_for_columns &&
         shrinkage(problem) >= tuning.least_shrinkage_for_staged_columns;
}

// Lanes that are dealt out of a few interleaved channels store single elements far apart, and so do patches two
// columns wide in rows of an odd length.
bool stores_side_by_side(const Problem& problem) {
  const Params& p = problem.params;
  const bool has_long_pixels = p.channels >= tuning.least_channels_for_small_backward || input_is_packed(problem);
  return (is_planar(problem) ? p.x.stride == 1 || p.x.length % 2 == 0 : has_long_pixels) ||
         !kPushPhasedBricks.applies(problem);
}

// Unless they are vectors, the slabs that share a thread's windows are the images or the planes, whichever are more.
bool has_many_slabs(const Problem& problem) {
  const Params& p = problem.params;
  return (input_is_packed(problem) && output_is_packed(problem)) ||
         (layout_of(problem, 1, false).channels_inner ? p.batch : greater(p.batch, p.channels)) >= tuning.least_slabs;
}

double spread(const Problem& problem) {
  const Params& p = problem.params;
  return static_cast<double>(p.y.dilation) * static_cast<double>(p.x.dilation * p.z.dilation);
}

bool is_widely_dilated(const Problem& problem) { return spread(problem) >= tuning.least_spread_of_wide_dilation; }

// Most of the widely dilated windows that meet a brick have no tap in it, and slabs share the search for those that do.
bool leaves_bricks_to_slabs(const Problem& problem) {
  return is_widely_dilated(problem) && kGatherSlabs.applies(problem) && has_many_slabs(problem);
}

// A step for each output is cheaper than a load for each input where outputs are few. But a brick of many interleaved
// channels has few pixels, and then most windows only graze it.
bool suits_phased_bricks(const Problem& problem) {
  const bool repays_grazing = problem.params.channels <= tuning.most_channels_for_phases ||
                              shrinkage(problem) >= tuning.least_shrinkage_for_phases_of_any_channels;
  const bool has_few_outputs =
      shrinkage(problem) >= tuning.least_shrinkage_for_phases && kernel_volume(problem) >= tuning.least_taps_for_phases;
  return (is_planar(problem) || (repays_grazing && !input_is_packed(problem))) &&
         (has_few_outputs || !kGatherSlabs.applies(problem) || !has_many_slabs(problem)) &&
         !leaves_bricks_to_slabs(problem);
}

// Dilation multiplies the phases that windows would need.
bool suits_warp_bricks(const Problem& problem) {
  if (is_widely_dilated(problem) && suits_phased_bricks(problem) && kPushPhasedBricks.applies(problem)) return true;
  return overlap(problem) >= tuning.least_overlap_for_warp_bricks && !leaves_bricks_to_slabs(problem) &&
         (problem.params.z.taps == 1 || spread(problem) <= tuning.most_spread_of_a_volume_for_warp_bricks);
}

// One lane takes more instructions for each tap than four. But it makes four times the threads, with a quarter of the
// cache lines each.
bool suits_one_lane(const Problem& problem) {
  const Params& p = problem.params;
  const bool are_few =
      problem.outputs() <= tuning.most_outputs_for_one_lane && kernel_volume(problem) <= tuning.most_taps_for_one_lane;
  if (suits_splitting(problem))
    return are_few && !has_long_runs(problem) && problem.outputs() >= tuning.least_outputs_to_leave_unsplit;
  const Long row_bytes = p.x.length * static_cast<Long>(size_of(problem.dtype));
  const bool has_long_steps = row_bytes >= tuning.least_row_bytes_per_output_for_one_lane * p.x.outputs ||
                              (problem.dtype == DType::kFloat32 && p.z.length == 1 &&
                               kernel_volume(problem) >= tuning.least_float32_taps_for_one_lane);
  return are_few || (is_planar(problem) && p.x.outputs <= tuning.most_outputs_of_a_row_for_one_lane && has_long_steps);
}

using PoolRule = Rule<Problem>;

constexpr const char* kMovesVectors = "planar rows move as vectors through shared memory";
constexpr PoolRule kLines = {kSlideLines, suits_lines, "1-D windows of stride 1 overlap"};
constexpr PoolRule kTiles = {kSlideTiles, suits_tiles, "windows of stride 1 overlap, and fit a tile"};
constexpr PoolRule kAxes = {kSlideAxes, suits_axes, "windows overlap widely, at any stride"};
constexpr PoolRule kSplit = {kSplitWindows, suits_splitting, "windows are few or large"};
constexpr PoolRule kSingle = {kGatherAnyWindowsSingle, suits_one_lane,
                              "four channels to a thread would leave the GPU idle, or overflow its cache"};
constexpr PoolRule kAny = {kGatherAnyWindows, always, "several channels share the window arithmetic"};
constexpr PoolRule kSmallBackwardStaged = {kGatherSmallWindowsBackwardStaged,
                                           repays_staging<kGatherSmallWindowsBackwardStaged>, kMovesVectors};
constexpr PoolRule kSmallBackward = {kGatherSmallWindowsBackward, stores_side_by_side,
                                     "windows of 2 x 2 and 3 x 3 are constants"};
constexpr PoolRule kRuns = {kSelectRuns, always, "each vector of the gradient has one window"};
constexpr PoolRule kSlabs = {kGatherSlabs, has_many_slabs, "many planes or images share the window arithmetic"};
constexpr PoolRule kAnyBackward = {kGatherAnyWindowsBackward, always, "several channels share the window arithmetic"};

constexpr PoolRule kForward[] = {
    {kGatherSmallWindowsStaged, repays_staging<kGatherSmallWindowsStaged>, kMovesVectors},
    {kGatherSmallWindows, always, "windows of 2 x 2 and 3 x 3 are constants"},
    {kGatherSmallWindowsDilated, always, "outputs that are a dilation apart share their rows"},
    kLines,
    kTiles,
    kAxes,
    kSingle,
    kSplit,
    {kGatherColumnsStaged, repays_staged_columns, kMovesVectors},
    {kGatherColumns, suits_columns, "outputs are many, and a column of them shares its window arithmetic"},
    kAny,
    last_resort(kPortable),
};

constexpr PoolRule kMaxBackward[] = {
    kSmallBackwardStaged,
    kSmallBackward,
    kRuns,
    {kPushLines, suits_tiles, "windows of stride 1 overlap, and an element takes two steps"},
    {kPushWarpBricks, suits_warp_bricks, "windows overlap widely, and an output takes a few steps"},
    {kPushPhasedBricks, suits_phased_bricks, "outputs are few, and each takes one step"},
    kSlabs,
    kAnyBackward,
    last_resort(kPortable),
};

constexpr PoolRule kAverageBackward[] = {
    kSmallBackwardStaged, kSmallBackward, kLines, kRuns, kTiles, kSlabs, kAxes, kAnyBackward, last_resort(kPortable),
};

constexpr PoolRule kLpForward[] = {kAxes, kSingle, kSplit, kAny, last_resort(kPortable)};
constexpr PoolRule kLpSharing[] = {kSlabs, kAnyBackward};

constexpr PoolRule kLpBackward[] = {
    {kGatherPowers, always, "the average's kernels take powers as they read"},
    last_resort(kPortable),
};

constexpr PoolRule kFractionalForward[] = {
    {kGatherDrawnWindows, always, "a column of outputs shares its samples"},
    last_resort(kPortable),
};

constexpr PoolRule kUnpool[] = {
    {kAtomicClaims, always, "the driver clears the claims"},
    last_resort(kPortable),
};

constexpr PoolRule kOthers[] = {last_resort(kPortable)};

const Listing kListing = Listing("pool", "cuda")
                             .with("forward", kForward)
                             .with("max backward", kMaxBackward)
                             .with("average backward", kAverageBackward)
                             .with("Lp forward", kLpForward)
                             .with("Lp backward", kLpBackward)
                             .with("fractional forward", kFractionalForward)
                             .with("unpool", kUnpool)
                             .tuned_by(tuning);

// Read where it lies, a gradient in the other layout would waste most of every sector. A slice of a few planes, or of
// pixels that are not whole vectors, would waste most lanes.
bool repays_dense_gradient(const Problem& problem, const Problem& dense) {
  const Params& p = problem.params;
  const bool channels_last = p.channels_last != 0;
  if (is_dense(problem.output_shape(), p.output, channels_last) ||
      output_plane(&p) < tuning.least_pixels_to_copy_gradient)
    return false;
  if (p.channels > 1 && (p.output.c == 1) != channels_last && p.output.x != 0) return true;
  if (problem.operation == Operation::kAverageBackward && &choose(kAverageBackward, dense).kernel == &kSlideAxes)
    return true;
  return channels_last ? input_is_packed(problem) && !output_is_packed(problem)
                       : p.channels <= tuning.most_planes_to_copy_gradient;
}

template <std::size_t N>
void run_backward(const PoolRule (&rules)[N], const Context& context, const Problem& problem) {
  const Five shape = problem.output_shape();
  Problem dense = problem;
  dense.source = nullptr;
  dense.params.output = dense_strides(shape, problem.params.channels_last != 0);
  if (!repays_dense_gradient(problem, dense)) return choose_and_run(rules, context, problem);

  void* copy = nullptr;
  const auto run_on_copy = [&](const Context& inner) { choose_and_run(rules, inner, dense); };
  const Context inner = carve_and_lend(context, run_on_copy, [&](Carver& carver) {
    dense.source = copy = carver.take<char>(problem.outputs() * static_cast<Long>(size_of(problem.dtype)));
  });
  const auto dims = [](Five five) { return Dims{five.n, five.c, five.z, five.y, five.x}; };
  cuda::Launcher launcher(context);
  copy_tensor(launcher, {problem.source, problem.dtype, dims(shape), dims(problem.params.output)},
              {copy, problem.dtype, dims(shape), dims(dense.params.output)});
  run_on_copy(inner);
}

}  // namespace

const Kernel<Problem>& kernel_for_powers(const Problem& problem) {
  return problem.writes_input_side() ? choose(kLpSharing, problem).kernel : choose(kLpForward, problem).kernel;
}

void run_on(OnCuda /*device*/, const Context& context, const Problem& problem) {
  if (problem.operation == Operation::kUnpool) return choose_and_run(kUnpool, context, problem);
  if (!is_float(problem.dtype) || !fits_32_bits(problem)) return choose_and_run(kOthers, context, problem);
  switch (problem.operation) {
    case Operation::kMax:
    case Operation::kAverage:
      if (problem.params.placement == kFractional) return choose_and_run(kFractionalForward, context, problem);
      return choose_and_run(kForward, context, problem);
    case Operation::kMaxBackward: return run_backward(kMaxBackward, context, problem);
    case Operation::kAverageBackward: return run_backward(kAverageBackward, context, problem);
    case Operation::kLp: return choose_and_run(kLpForward, context, problem);
    case Operation::kLpBackward: return choose_and_run(kLpBackward, context, problem);
    default: return choose_and_run(kOthers, context, problem);
  }
}

}  // namespace millpond::pool
