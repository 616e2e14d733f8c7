// How the gradient of max pooling is cut into tasks for the CPU kernels that serve it alone.
#include "pool/cpu/planning.h"

namespace millpond::pool::tuned {
namespace {

// The largest block of whole rows, slices and then channels that has no more than `pixels`, or else part of a row.
Five block_within(Five shape, Long pixels) {
  Five size = shape;
  for (const auto side : {&Five::x, &Five::y, &Five::z, &Five::c}) {
    size.*side = clamped<Long>(pixels, 1, shape.*side);
    pixels /= shape.*side;
  }
  return size;
}

bool rows_are_adjacent(const Params& p) { return p.input.x == 1 && p.output.x == 1 && p.positions.x == 1; }

// The bytes that the disjoint kernel's vectors can span.
Long selected_bytes(const Problem& problem) {
  const Params& p = problem.params;
  const bool has_pairs = p.x.taps == 2 && p.x.stride == 2 && p.x.before == 0;
  const bool has_pixels = p.input.c == 1 && p.output.c == 1 && p.positions.c == 1 && p.input.x == p.channels;
  const Long elements = rows_are_adjacent(p) ? has_pairs ? shortest_phase(problem) : 0 : has_pixels ? p.channels : 0;
  return elements * static_cast<Long>(size_of(problem.dtype));
}

// Whether the gradient is laid out as the tile would be, and a sum made there is rounded only once.
bool needs_no_tile(const Problem& problem, Long width) {
  const Params& p = problem.params;
  bool overlaps = p.placement == kFractional;
  Long stride = width;
  for (int number = 2; number >= 0; --number) {
    const Axis<Long> axis = p.*kAxes[number];
    if (axis.length > 1 && p.input.*kSides[number] != stride) return false;
    stride *= axis.length;
    overlaps =
        overlaps || (p.placement == kAdaptive ? axis.length % axis.outputs != 0
                                              : axis.outputs > 1 && (axis.taps - 1) * axis.dilation >= axis.stride);
  }
  return (width == 1 || width == p.channels) && (!overlaps || problem.dtype == wide_dtype(problem.dtype));
}

Long most_block_bytes(bool in_place) { return (in_place ? 4 : 2) * cpu::kTileBytes; }

// Of the whole rows, or slices, that one window spans.
Long pixels_under_window(const Params& p) {
  const auto span = [](Axis<Long> axis) { return lesser((axis.taps - 1) * axis.dilation + 1, axis.length); };
  return (p.z.taps > 1 ? span(p.z) * p.y.length : span(p.y)) * p.x.length;
}

// Whole pixels are written as one stream, but a block holds fewer of them, so more blocks read each output.
bool prefers_whole_pixels(const Problem& problem) {
  const Params& p = problem.params;
  const bool in_place = needs_no_tile(problem, p.channels);
  const Long pixels = most_block_bytes(in_place) / wide_bytes(problem.dtype) / p.channels;
  const Long inputs_per_output = problem.inputs() / problem.outputs();
  if (pixels == 0) return false;
  const Long reads = 1 + pixels_under_window(p) / pixels;
  return inputs_per_output >= 8 * reads || (in_place && (reads == 1 || inputs_per_output >= 16));
}

// Margins stand for the windows that would lie before the first and after the last.
GatherRowsBackwardJob rows_job(const Problem& problem, Long slices, Long rows) {
  const Axis<Long> x = problem.params.x;
  const Five size = {1, 1, slices, rows, x.length};
  const Five read = read_for(problem, size);
  const Long pitch = x.taps + greater(x.outputs, (x.length + x.before) / x.stride + 1);
  return {problem, {problem.input_shape(), size, false}, read.z * read.y, pitch};
}

Long scratch_bytes(const GatherRowsBackwardJob& job) {
  return 2 * cpu::whole_lines(job.rows * job.pitch * wide_bytes(job.problem.dtype));
}

bool disjoint_applies(const Problem& problem) {
  const Params& p = problem.params;
  for (const auto axis : kAxes) {
    if ((p.*axis).dilation != 1 || (p.*axis).stride < (p.*axis).taps) return false;
  }
  return p.placement == kSliding && p.recorded == kPlaces && problem.outputs() > 0 &&
         selected_bytes(problem) >= cpu::vector_bytes(cpu::Isa::kBaseline);
}

void run_disjoint(const Context& context, const Problem& problem) {
  constexpr Long kInputsPerTask = 1 << 14;  // Even, so that no pair is cut.
  const Five shape = problem.input_shape();
  const bool is_planar = rows_are_adjacent(problem.params);
  Blocks blocks{shape, block_within(shape, is_planar ? kInputsPerTask : kInputsPerTask / shape.c), false};
  if (!is_planar) blocks.size.c = shape.c;
  cpu::run_job(context, cpu::isa_within(selected_bytes(problem)), SelectDisjointJob{problem, blocks, is_planar},
               Problem::volume(blocks.counts()), rough_cycles(problem));
}

bool rows_applies(const Problem& problem) {
  const Params& p = problem.params;
  return rows_are_adjacent(p) && p.placement == kSliding && p.x.stride <= 2 && lanes_can_serve(problem) &&
         shortest_phase(problem) * wide_bytes(problem.dtype) >= cpu::vector_bytes(cpu::Isa::kBaseline) &&
         scratch_bytes(rows_job(problem, 1, 1)) <= cpu::kTileBytes;
}

void run_rows(const Context& context, const Problem& problem) {
  constexpr Long kInputsPerTask = 1 << 13;
  const Five shape = problem.input_shape();
  const Long rows = greater<Long>(kInputsPerTask / greater(shape.x, problem.params.x.outputs), 1);
  const Long slices = lesser(shape.z, rows >= 16 ? greater<Long>(rows / shape.y, 4) : 1);
  GatherRowsBackwardJob job = rows_job(problem, slices, lesser(shape.y, greater<Long>(rows / slices, 1)));
  job.blocks.size.c = clamped<Long>(kInputsPerTask / pixels_of(shape), 1, shape.c);
  cpu::run_job(context, cpu::isa_within(shortest_phase(problem) * wide_bytes(problem.dtype)), job,
               Problem::volume(job.blocks.counts()), rough_cycles(problem), scratch_bytes(job));
}

// A place is read without regard to padding, so it has to be a real tap.
bool winners_applies(const Problem& problem) {
  const Params& p = problem.params;
  return problem.outputs() > 0 && (p.recorded == kIndices || every_window_has_input(p));
}

void run_winners(const Context& context, const Problem& given) {
  const Problem problem = with_images_as_channels(given);
  const Params& p = problem.params;
  const Long cell = wide_bytes(problem.dtype);
  const Five shape = problem.input_shape();
  const bool is_planar = p.channels == 1 || p.input.c != 1;
  // A block reads again the windows that it shares with the next, so it should be several windows long, unless they
  // are too few to matter.
  const Long windows = p.x.outputs * (p.z.taps > 1 ? p.y.outputs : 1) * ceil_div(p.y.taps, p.y.stride);
  const Long wanted = lesser(lesser(8 * pixels_under_window(p), 128 * windows), pixels_of(shape));
  const Long fitting =
      prefers_whole_pixels(problem) ? p.channels : greater<Long>(cpu::kTileBytes / cell / wanted / 32, 1) * 32;
  const Long width = is_planar ? 1 : lesser(p.channels, fitting);
  const bool in_place = needs_no_tile(problem, width);
  constexpr Long kFirstLevelBytes = 16 << 10;
  const Long room = clamped(wanted * width * cell, kFirstLevelBytes, most_block_bytes(in_place)) / cell / width;
  Blocks blocks{shape, block_within(shape, room), !is_planar};
  if (!is_planar) blocks.size.c = width;
  const double cycles = 0.25 * static_cast<double>(problem.inputs()) + 3 * static_cast<double>(problem.outputs());
  const Five outputs = problem.output_shape();
  const auto is_flat = [&](Five sides, Five strides) { return strides.x == 1 && has_flat_planes(sides, strides); };
  const bool has_small_planes = is_planar && pixels_of(blocks.size) == pixels_of(shape) &&
                                pixels_of(outputs) <= PushWinnersJob::kMostListed && is_dense(shape, p.input, false) &&
                                is_flat(outputs, p.output) && is_flat(outputs, p.positions);
  const Long tile_lanes = has_small_planes ? blocks.size.c : width;
  cpu::run_job(context, is_planar ? cpu::best_isa() : cpu::isa_within(width * cell),
               PushWinnersJob{problem, blocks, width, in_place, has_small_planes}, Problem::volume(blocks.counts()),
               cycles, in_place ? 0 : pixels_of(blocks.size) * tile_lanes * cell);
}

}  // namespace

Long shortest_phase(const Problem& problem) {
  const Axis<Long> x = problem.params.x;
  return lesser(x.outputs, x.length / x.stride);
}

const Kernel<Problem> kSelectDisjoint = {"select_disjoint", disjoint_applies, run_disjoint};
const Kernel<Problem> kGatherRowsBackward = {"gather_rows", rows_applies, run_rows};
const Kernel<Problem> kPushWinners = {"push_winners", winners_applies, run_winners};

}  // namespace millpond::pool::tuned
