// Which pooling kernel runs on the CPU. First match wins.
#include <limits>

#include "pool/cpu/planning.h"
#include "pool/cpu/tuning.h"

namespace millpond::pool::tuned {
namespace {

// They leave lanes idle in a staged tile.
bool has_few_planes(const Params& p) { return p.batch * p.channels < tuning.least_planes_to_fill_a_tile; }

// The shortest run that repays a window's reduction across the lanes. It is shorter where other kernels do badly.
double least_run_to_split(const Problem& problem) {
  constexpr double kNever = std::numeric_limits<double>::infinity();
  const Params& p = problem.params;
  const double usual = tuning.least_run_to_split;
  const bool is_large = kernel_volume(problem) >= tuning.least_taps_to_split;
  if (!has_few_planes(p)) return is_large ? usual : kNever;
  const bool would_slide_without_vectors = problem.operation == Operation::kMax && p.rank > 1 &&
                                           reads_little_twice(problem) &&
                                           kernel_volume(problem) >= tuning.least_taps_to_split_a_maximum;
  if (would_slide_without_vectors) return usual / 8;
  const bool outgrows_gather_rows = p.rank == 1 && p.x.taps > kPlacesInByte;
  if (is_large || outgrows_gather_rows) return usual / 2;
  return p.x.stride >= p.x.taps ? usual : kNever;
}

bool has_long_runs(const Problem& problem) { return shortest_run(problem) >= least_run_to_split(problem); }

// Going backward a run is only filled.
bool has_runs_to_fill(const Problem& problem) {
  return shortest_run(problem) >= tuning.least_run_to_fill || has_long_runs(problem);
}

bool has_long_runs_if_mirrored(const Problem& problem) { return has_long_runs(mirrored(problem)); }

bool has_long_rows_of_pixels(const Problem& problem) {
  return shortest_window(problem.params.placement, problem.params.x) >= tuning.least_row_to_split_pixels &&
         reads_little_twice(problem);
}

// Short rows leave lanes idle, and windows that meet padding go one at a time.
bool has_long_rows(const Params& p) {
  const Long padded = ceil_div(p.x.before, p.x.stride) + ceil_div(p.x.after, p.x.stride);
  return p.x.outputs >= tuning.least_outputs_of_a_row * (1 + padded);
}

// A tile costs two transpositions, and wants many planes. But it shares the taps of large windows that overlap across
// rows.
bool repays_a_tile(const Problem& problem) {
  const Params& p = problem.params;
  if (p.rank == 1 && p.batch * p.channels < tuning.least_sequences_to_stage) return false;
  if (has_few_planes(p) && p.y.taps <= p.y.stride && p.z.taps <= p.z.stride) return false;
  return p.x.stride > 2 || kernel_volume(problem) > (has_few_planes(p) ? tuning.most_taps_along_rows_of_few_planes
                                                                       : tuning.most_taps_along_rows);
}

bool suits_rows(const Problem& problem) { return has_long_rows(problem.params) && !repays_a_tile(problem); }

// A tile takes a step for each tap of each pixel, however few its channels. A copy takes one for each input.
bool has_narrow_sequences(const Params& p) { return p.rank == 1 && p.channels <= tuning.most_channels_to_copy; }

bool suits_staged_runs(const Problem& problem) {
  const bool beats_a_tile = has_narrow_sequences(problem.params) && !reads_little_twice(problem);
  const bool fits_no_tile = has_few_channels(problem) && !kSlideTiles.applies(problem);
  return (beats_a_tile || fits_no_tile) && has_long_runs(as_planes(problem));
}

// At a stride over 2, the lanes are loaded one by one.
bool suits_staged_rows(const Problem& problem) {
  const Params& p = problem.params;
  return has_narrow_sequences(p) && has_long_rows(p) &&
         (p.x.stride <= 2 || (has_few_channels(problem) && p.x.taps <= tuning.most_taps_along_rows));
}

// A task takes one plane, which has to be worth starting. But a tile of many planes holds little of each, and large
// windows then leave it mostly margin.
bool has_rows_to_spread(const Problem& problem) {
  const Params& p = problem.params;
  const bool has_large_windows = p.placement == kSliding && kernel_volume(problem) >= tuning.least_taps_to_spread;
  return p.x.length >= tuning.least_row_to_spread &&
         (has_few_planes(p) || has_large_windows || input_plane(&p) >= tuning.least_plane_to_spread);
}

// Counts the steps for one output. A pass has its taps, for each line that it has per line of outputs.
bool shares_taps(const Problem& problem) {
  const Params& p = problem.params;
  if (has_few_channels(with_images_as_channels(problem))) return true;
  if (p.rank == 1) return p.input.c != 1;
  // A pixel of one vector is mostly loop overhead, which a pass across rows does not have.
  const bool overlaps = p.placement == kSliding && p.x.taps > p.x.stride && p.y.taps > p.y.stride;
  if (problem.writes_input_side() && overlaps && p.input.c == 1 && p.channels <= tuning.most_channels_to_slide_backward)
    return true;
  const auto lines = [](const Axis<Long>& axis) { return static_cast<double>(axis.length) / axis.outputs; };
  const auto steps = [](const Axis<Long>& axis) { return axis.taps + tuning.steps_to_start_a_line; };
  const double passes = (steps(p.x) * lines(p.y) + steps(p.y)) * lines(p.z) + (p.rank > 2 ? steps(p.z) : 0);
  const double moves = p.input.c == 1 ? tuning.steps_to_move_a_pixel * (1 + lines(p.x) * lines(p.y) * lines(p.z)) : 0;
  return passes + moves < kernel_volume(problem) + tuning.steps_to_start_a_line * p.z.taps * p.y.taps;
}

// The next kernel reads a window once for each group of channels, which is slow if it lies in many pages.
bool spans_many_pages(const Problem& problem) {
  const Params& p = problem.params;
  const bool has_long_rows =
      pixel_bytes(problem) >= tuning.least_bytes_of_a_wide_pixel ? p.x.taps >= 4 : p.x.taps >= 16 && p.channels >= 32;
  return has_long_rows && kernel_volume(problem) >= tuning.least_taps_for_strips && reads_little_twice(problem);
}

bool writes_vectors(const Problem& problem) { return !problem.writes_input_side() || problem.params.input.c == 1; }

Long lanes_within(Long adjacent) { return cpu::vector_bytes(cpu::isa_within(4 * adjacent)) / 4; }

// Vectors along the channels take a step for each pixel of the input, however few of its lanes have a winner.
bool keeps_lanes_busy(const Problem& problem) {
  const Params& p = problem.params;
  if (p.input.c != 1 || p.channels == 1 || pixel_bytes(problem) > cpu::kCacheLine) return true;
  return p.channels >= tuning.least_channels_to_gather_winners && p.channels * output_plane(&p) >= input_plane(&p);
}

// Vectors that make no group share nothing of a tap's work.
bool has_few_taps_for_its_channels(const Problem& problem) {
  const Long channels = problem.params.channels, lanes = lanes_within(channels);
  const Long cost_of_a_tap = channels < cpu::kGroup * lanes ? 2 : 1;
  return writes_vectors(problem) && keeps_lanes_busy(problem) &&
         cost_of_a_tap * kernel_volume(problem) < tuning.channel_taps_per_push * lanes;
}

bool has_few_taps_for_its_rows(const Problem& problem) {
  const Long outputs = shortest_phase(problem);
  return kernel_volume(problem) * ceil_div(outputs, lanes_within(outputs)) <= tuning.row_taps_per_push * outputs;
}

using PoolRule = Rule<Problem>;

constexpr PoolRule kRuns = {kSplitRuns, has_long_runs, "windows are long, and vectors lie along their rows"};
constexpr PoolRule kTiles = {kSlideTiles, shares_taps, "overlapping windows share their rows' results"};
constexpr PoolRule kChannels = {kGatherChannels, writes_vectors, "vectors lie along the channels"};
constexpr PoolRule kStaged = {kGatherChannelsStaged, always, "a tile turns planes into vectors of channels"};

constexpr PoolRule kForward[] = {
    kRuns,
    {kSplitPixels, has_long_rows_of_pixels, "windows are huge, and their few channels are interleaved"},
    {kGatherRows, suits_rows, "windows are small or planes few, and vectors lie along long rows"},
    {kSplitRunsStaged, suits_staged_runs, "windows are long, and a copy makes planes of a few interleaved channels"},
    {kGatherRowsStaged, suits_staged_rows, "rows are long, and a copy makes planes of a few interleaved channels"},
    kTiles,
    {kGatherStrips, spans_many_pages, "a large window is read in the order of memory"},
    kChannels,
    kStaged,
    last_resort(kPortable),
};

constexpr PoolRule kAverageBackward[] = {
    {kSplitRuns, has_runs_to_fill, "windows do not overlap, and vectors lie along their rows"},
    {kSplitRunsMirrored, has_long_runs_if_mirrored, "at a stride of 1 the gradient is an average too"},
    {kSpreadRows, has_rows_to_spread, "planes are few or large, and vectors lie along their rows"},
    kTiles,
    kChannels,
    kStaged,
    last_resort(kPortable),
};

// For a C++ caller who lends no workspace. These need less of it, and mostly none.
constexpr PoolRule kWithoutWorkspace[] = {
    kRuns,
    {kGatherChannels, always, "vectors lie along the channels"},
    kStaged,
    last_resort(kPortable),
};

constexpr PoolRule kMaxBackward[] = {
    {kSelectDisjoint, keeps_lanes_busy, "an input has one window, so nothing is summed"},
    {kGatherChannels, has_few_taps_for_its_channels, "windows are small, and vectors lie along the channels"},
    {kGatherRowsBackward, has_few_taps_for_its_rows, "windows are small, and vectors lie along the rows"},
    {kPushWinners, always, "an output takes one step, whatever the window"},
    last_resort(kPortable),
};

constexpr PoolRule kLp[] = {
    {kGatherPowers, always, "each power is taken once, in a tile, and then averaged"},
    last_resort(kPortable),
};

constexpr PoolRule kLpPasses[] = {kTiles, kStaged, last_resort(kPortable)};

constexpr PoolRule kFractionalForward[] = {
    {kGatherDrawnWindows, always, "a channel places its windows once"},
    last_resort(kPortable),
};

constexpr PoolRule kUnpool[] = {
    {kPushIndices, always, "a pooled element takes one step"},
    last_resort(kPortable),
};

constexpr PoolRule kOthers[] = {last_resort(kPortable)};

const Listing kListing = Listing("pool", "cpu")
                             .with("forward", kForward)
                             .with("max backward", kMaxBackward)
                             .with("average backward", kAverageBackward)
                             .with("without workspace", kWithoutWorkspace)
                             .with("Lp", kLp)
                             .with("fractional forward", kFractionalForward)
                             .with("unpool", kUnpool)
                             .tuned_by(tuning);

}  // namespace

const Kernel<Problem>& kernel_for_powers(const Problem& problem) { return choose(kLpPasses, problem).kernel; }

}  // namespace millpond::pool::tuned

namespace millpond::pool {

void run_on(OnCpu /*device*/, const Context& context, const Problem& problem) {
  using namespace tuned;
  const auto run = [&](const auto& rules) { choose_and_run(rules, context, problem); };
  const bool has_floats = is_float(problem.dtype);
  if (problem.operation == Operation::kMax && problem.params.placement == kFractional) return run(kFractionalForward);
  switch (problem.operation) {
    case Operation::kMax:
    case Operation::kAverage:
      return !has_floats ? run(kOthers) : context.workspace ? run(kForward) : run(kWithoutWorkspace);
    case Operation::kAverageBackward:
      return !has_floats ? run(kOthers) : context.workspace ? run(kAverageBackward) : run(kWithoutWorkspace);
    case Operation::kMaxBackward: return run(kMaxBackward);
    case Operation::kLp:
    case Operation::kLpBackward: return context.workspace ? run(kLp) : run(kOthers);
    case Operation::kUnpool:
    case Operation::kMaxSelect: return run(kUnpool);
  }
}

}  // namespace millpond::pool
