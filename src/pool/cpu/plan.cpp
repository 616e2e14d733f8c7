// How a pooling problem is cut into tasks for each CPU kernel.
#include <array>
#include <optional>

#include "core/dtype.h"
#include "pool/cpu/jobs.h"
#include "runtime/cpu/workers.h"

namespace millpond::pool::tuned {
namespace {

// Bounds the tables of a block, and the terms that a row adds to a sum at once.
constexpr Long kMostSide = 4096;

constexpr std::array kSides = {&Five::z, &Five::y, &Five::x};
constexpr std::array kAxes = {&Params::z, &Params::y, &Params::x};

Long cell_bytes(const Problem& problem) { return static_cast<Long>(size_of(wide_dtype(problem.dtype))); }

double rough_cycles(const Problem& problem) {
  const auto taps = static_cast<double>(lesser(kernel_volume(problem), input_plane(&problem.params)));
  return 0.25 * static_cast<double>(problem.inputs()) + 0.15 * taps * static_cast<double>(problem.outputs());
}

// Planar images are one long row of channels, which fills the lanes however few each image has.
Problem with_images_as_channels(const Problem& problem) {
  Problem merged = problem;
  Params& p = merged.params;
  for (Five* strides : {&p.input, &p.output, &p.positions}) {
    if (p.channels == 1) strides->c = strides->n;
    if (strides->n != strides->c * p.channels) return problem;
  }
  p.channels *= p.batch;
  p.batch = 1;
  return merged;
}

Five read_for(const Problem& problem, Five size) {
  for (int axis = 0; axis < 3; ++axis) {
    size.*kSides[axis] = most_read(problem.params.placement, problem.params.*kAxes[axis], size.*kSides[axis],
                                   problem.writes_input_side());
  }
  return size;
}

// Halves the block, each time where neighbours will share the least, until it fits. Short rows move slowly.
template <class Fits>
std::optional<Five> block_that_fits(const Problem& problem, Five size, Fits fits) {
  while (size.z > kMostSide || size.y > kMostSide || size.x > kMostSide || !fits(size, read_for(problem, size))) {
    std::optional<Five> best;
    double least = 0;
    for (const auto side : kSides) {
      if (size.*side == 1) continue;
      Five half = size;
      half.*side = ceil_div<Long>(size.*side, 2);
      const Five read = read_for(problem, half);
      const double cost = static_cast<double>(pixels_of(read) + pixels_of(half)) /
                          static_cast<double>(pixels_of(half)) *
                          (side == &Five::x ? 1 + 16 / static_cast<double>(lesser(read.x, half.x)) : 1);
      if (!best || cost < least) best = half, least = cost;
    }
    if (!best) return std::nullopt;
    size = *best;
  }
  return size;
}

Five written_shape(const Problem& problem) {
  return problem.writes_input_side() ? problem.input_shape() : problem.output_shape();
}

bool lanes_can_serve(const Problem& problem) {
  const Params& p = problem.params;
  if (problem.outputs() == 0 || input_plane(&p) >= kMaxInt || output_plane(&p) >= kMaxInt) return false;
  if (problem.operation == Operation::kMax) return true;
  if (!problem.writes_input_side()) return lesser(p.x.taps, p.x.length) <= kMostSide;
  const Five read = read_for(problem, {1, 1, 1, 1, 1});
  return p.recorded != kIndices && p.placement != kFractional && p.z.dilation == 1 && p.y.dilation == 1 &&
         p.x.dilation == 1 && greater(read.z, greater(read.y, read.x)) <= kMostSide;
}

// Of the tiles of a staged block: what it reads, what it writes, and positions.
Long tile_pixels(const Problem& problem, Five written, Five read) {
  return pixels_of(read) + (problem.params.recorded == kNoPositions ? 1 : 2) * pixels_of(written);
}

void run_lanes(const Context& context, cpu::Isa isa, const LanesJob& job) {
  const Five size = job.blocks.size;
  const Five read = job.most_read;
  const Long cell = cell_bytes(job.problem);
  Long bytes = 0;
  for (const auto side : kSides) {
    bytes += cpu::whole_lines(size.*side * Long{sizeof(Span)});
    if (job.problem.writes_input_side()) bytes += cpu::whole_lines(read.*side * cell);
  }
  if (job.is_staged) bytes += tile_pixels(job.problem, size, read) * size.c * cell + 3 * cpu::kCacheLine;
  cpu::run_job(context, isa, job, Problem::volume(job.blocks.counts()), rough_cycles(job.problem), bytes);
}

// A group of vectors wide, or one if the windows are too large for that.
std::optional<Five> staged_block(const Problem& problem, cpu::Isa isa) {
  const Long cell = cell_bytes(problem);
  const Long lanes = cpu::vector_bytes(isa) / cell;
  const Long window_bytes = pixels_of(read_for(problem, {1, 1, 1, 1, 1})) * lanes * cell;
  Five size = written_shape(problem);
  size.c =
      size.c >= cpu::kGroup * lanes && 2 * cpu::kGroup * window_bytes <= cpu::kTileBytes ? cpu::kGroup * lanes : lanes;
  const Long room = greater(cpu::kTileBytes, lesser(2 * window_bytes, 8 * cpu::kTileBytes));
  return block_that_fits(problem, size, [&](Five written, Five read) {
    return tile_pixels(problem, written, read) * written.c * cell <= room;
  });
}

cpu::Isa isa_for_channels(const Problem& problem) {
  return cpu::isa_within(problem.params.channels * cell_bytes(problem));
}

Long shortest_window(int placement, Axis<Long> axis) {
  const auto real_taps = [&](Long output) {
    const Range<Long> real = window_at<Long>(placement, axis, output).real;
    return real.end - real.begin;
  };
  return lesser(real_taps(0), real_taps(axis.outputs - 1)) - (placement == kAdaptive && axis.outputs > 1 ? 1 : 0);
}

bool every_window_has_input(const Params& p) {
  for (const auto axis : kAxes) {
    const bool may_step_over = (p.*axis).dilation > (p.*axis).length;
    if (p.placement == kSliding && (may_step_over || shortest_window(kSliding, p.*axis) <= 0)) return false;
  }
  return true;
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

struct SizedPhasesJob {
  PhasesJob job;
  Long bytes;
};

// Margins stand for the windows that would lie before the first and after the last.
SizedPhasesJob phases_job(const Problem& problem, Long slices, Long rows) {
  const Axis<Long> x = problem.params.x;
  const Five size = {1, 1, slices, rows, x.length};
  const Five read = read_for(problem, size);
  const Long pitch = x.taps + greater(x.outputs, (x.length + x.before) / x.stride + 1);
  return {{problem, {problem.input_shape(), size, false}, read.z * read.y, pitch},
          2 * cpu::whole_lines(read.z * read.y * pitch * cell_bytes(problem))};
}

}  // namespace

bool direct_applies(const Problem& problem) {
  const Params& p = problem.params;
  if (problem.operation == Operation::kMaxBackward) {
    const Five shape = problem.output_shape();
    for (const auto side : kSides) {
      if (shape.*side > 1 && p.positions.*side != p.output.*side) return false;
    }
    if (p.positions.c != 1) return false;
  }
  return (problem.writes_input_side() ? p.output : p.input).c == 1 && lanes_can_serve(problem) &&
         p.channels * cell_bytes(problem) >= cpu::vector_bytes(cpu::Isa::kBaseline);
}

void run_direct(const Context& context, const Problem& problem) {
  constexpr Long kElementsPerTask = 1 << 15;
  constexpr Long kMostPixels = 256;
  const cpu::Isa isa = isa_for_channels(problem);
  const Five shape = written_shape(problem);
  Blocks blocks{shape, shape, true};
  Long room = clamped<Long>(kElementsPerTask / shape.c / pixels_of(read_for(problem, {1, 1, 1, 1, 1})), 1, kMostPixels);
  for (const auto side : {&Five::x, &Five::y, &Five::z}) {
    blocks.size.*side = side == &Five::x && shape.n * shape.z * shape.y >= cpu::kEnoughTasks
                            ? lesser(shape.x, kMostPixels)
                            : clamped<Long>(room, 1, shape.*side);
    room /= blocks.size.*side;
  }
  // With few pixels, the channels are cut too. The last block must have a whole vector.
  const Long lanes = cpu::vector_bytes(isa) / cell_bytes(problem);
  const Long cuts = ceil_div<Long>(cpu::threads_for(rough_cycles(problem)) * 2 - 1, Problem::volume(blocks.counts()));
  const Long channels = ceil_div(shape.c, cuts * cpu::kGroup * lanes) * cpu::kGroup * lanes;
  if (shape.c % channels == 0 || shape.c % channels >= lanes) blocks.size.c = channels;
  run_lanes(context, isa, {problem, blocks, read_for(problem, blocks.size), false});
}

bool staged_applies(const Problem& given) {
  const Problem problem = with_images_as_channels(given);
  return lanes_can_serve(problem) && staged_block(problem, isa_for_channels(problem));
}

void run_staged(const Context& context, const Problem& given) {
  const Problem problem = with_images_as_channels(given);
  const cpu::Isa isa = isa_for_channels(problem);
  const Five size = staged_block(problem, isa).value_or(Five{});
  run_lanes(context, isa, {problem, {written_shape(problem), size, false}, read_for(problem, size), true});
}

Long shortest_run(const Problem& problem) {
  const Params& p = problem.params;
  Long run = 1;
  for (int number = 2; number >= 0; --number) {
    const Axis<Long> axis = p.*kAxes[number];
    if (axis.length > 1 && (p.input.*kSides[number] != run || axis.dilation != 1)) break;
    const Long taps = shortest_window(p.placement, axis);
    run *= taps;
    if (taps < axis.length) break;
  }
  return run;
}

bool runs_applies(const Problem& problem) {
  const Params& p = problem.params;
  if (problem.outputs() == 0 || !every_window_has_input(p)) return false;
  for (const auto member : kAxes) {
    const Axis<Long> axis = p.*member;
    const bool covers_once = p.placement == kSliding && axis.dilation == 1 && axis.stride == axis.taps &&
                             axis.outputs * axis.taps >= axis.before + axis.length;
    if (problem.writes_input_side() && !covers_once) return false;
  }
  return shortest_run(problem) * cell_bytes(problem) >= cpu::vector_bytes(cpu::Isa::kBaseline);
}

void run_runs(const Context& context, const Problem& problem) {
  const cpu::Isa isa = cpu::isa_within(shortest_run(problem) * cell_bytes(problem));
  cpu::run_job(context, isa, RunsJob{problem}, problem.outputs(), rough_cycles(problem));
}

Long shortest_phase(const Problem& problem) {
  const Axis<Long> x = problem.params.x;
  return lesser(x.outputs, x.length / x.stride);
}

bool phases_applies(const Problem& problem) {
  const Params& p = problem.params;
  const bool is_planar = p.input.x == 1 && p.output.x == 1 && p.positions.x == 1;
  return is_planar && p.placement == kSliding && p.x.stride <= 2 && lanes_can_serve(problem) &&
         shortest_phase(problem) * cell_bytes(problem) >= cpu::vector_bytes(cpu::Isa::kBaseline) &&
         phases_job(problem, 1, 1).bytes <= cpu::kTileBytes;
}

void run_phases(const Context& context, const Problem& problem) {
  constexpr Long kInputsPerTask = 1 << 13;
  const Five shape = problem.input_shape();
  const Long rows = greater<Long>(kInputsPerTask / greater(shape.x, problem.params.x.outputs), 1);
  const Long slices = lesser(shape.z, rows >= 16 ? greater<Long>(rows / shape.y, 4) : 1);
  auto [job, bytes] = phases_job(problem, slices, lesser(shape.y, greater<Long>(rows / slices, 1)));
  job.blocks.size.c = clamped<Long>(kInputsPerTask / pixels_of(shape), 1, shape.c);
  cpu::run_job(context, cpu::isa_within(shortest_phase(problem) * cell_bytes(problem)), job,
               Problem::volume(job.blocks.counts()), rough_cycles(problem), bytes);
}

// A place is read without regard to padding, so it has to be a real tap.
bool winners_applies(const Problem& problem) {
  const Params& p = problem.params;
  return problem.outputs() > 0 && (p.recorded == kIndices || every_window_has_input(p));
}

void run_winners(const Context& context, const Problem& given) {
  const Problem problem = with_images_as_channels(given);
  const Params& p = problem.params;
  const Long cell = cell_bytes(problem);
  const Five shape = problem.input_shape();
  const bool is_planar = p.channels == 1 || p.input.c != 1;
  // A block reads again the windows that it shares with the next, so it should be several windows long, unless they
  // are too few to matter.
  const Long window_rows = p.z.taps > 1 ? lesser(p.z.taps, shape.z) * shape.y : lesser(p.y.taps, shape.y);
  const Long windows = p.x.outputs * (p.z.taps > 1 ? p.y.outputs : 1) * ceil_div(p.y.taps, p.y.stride);
  const Long wanted = lesser(lesser(8 * window_rows * shape.x, 128 * windows), pixels_of(shape));
  // With few outputs the work is mostly clearing, which is fastest in whole pixels.
  const bool only_clears = problem.inputs() >= 16 * problem.outputs() && needs_no_tile(problem, p.channels);
  const Long fitting = only_clears ? p.channels : greater<Long>(cpu::kTileBytes / cell / wanted / 32, 1) * 32;
  const Long width = is_planar ? 1 : lesser(p.channels, fitting);
  constexpr Long kFirstLevelBytes = 16 << 10;
  Long room = clamped(wanted * width * cell, kFirstLevelBytes, 2 * cpu::kTileBytes) / cell / width;
  Blocks blocks{shape, shape, !is_planar};
  for (const auto side : {&Five::x, &Five::y, &Five::z}) {
    blocks.size.*side = clamped<Long>(room, 1, shape.*side);
    room /= shape.*side;
  }
  blocks.size.c = is_planar ? clamped<Long>(room, 1, shape.c) : width;
  const double cycles = 0.25 * static_cast<double>(problem.inputs()) + 3 * static_cast<double>(problem.outputs());
  const bool in_place = needs_no_tile(problem, width);
  cpu::run_job(context, is_planar ? cpu::best_isa() : cpu::isa_within(width * cell),
               WinnersJob{problem, blocks, width, in_place}, Problem::volume(blocks.counts()), cycles,
               in_place ? 0 : pixels_of(blocks.size) * width * cell);
}

}  // namespace millpond::pool::tuned
