// How a pooling problem is cut into tasks for the CPU kernels whose lanes are channels.
#include <optional>

#include "pool/cpu/planning.h"
#include "pool/powers.h"

namespace millpond::pool::tuned {
namespace {

constexpr Long kMostTileBytes = 8 * cpu::kTileBytes;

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

// Of the tiles of a staged block: what it reads, what it writes, and positions or an extra tensor.
Long staged_pixels(const Problem& problem, Five written, Five read) {
  return pixels_of(read) +
         (problem.params.recorded == kNoPositions && problem.extra == nullptr ? 1 : 2) * pixels_of(written);
}

// Enough for every stage between what is read and what is written.
Long largest_stage(Five written, Five read) {
  return greater(written.z, read.z) * greater(written.y, read.y) * greater(written.x, read.x);
}

Long separable_pixels(const Problem& problem, Five written, Five read) {
  return (problem.params.recorded == kNoPositions ? 2 : 4) * largest_stage(written, read);
}

Long table_bytes(const Problem& problem, Five written, Five read) {
  Long bytes = 0;
  for (const auto side : kSides) {
    bytes += cpu::whole_lines(written.*side * Long{sizeof(Span)});
    if (problem.writes_input_side()) bytes += cpu::whole_lines(read.*side * wide_bytes(problem.dtype));
  }
  return bytes;
}

cpu::Isa isa_for_channels(const Problem& problem) {
  return cpu::isa_within(problem.params.channels * wide_bytes(problem.dtype));
}

// The pixels of all the tiles of a block, from its size and the size that it reads.
using TilePixels = Long (*)(const Problem&, Five, Five);

template <class Job>
void run_blocks(const Context& context, cpu::Isa isa, const Job& job, Long tile_pixels, double slowdown = 1) {
  const Problem& problem = job.problem;
  const Long bytes = table_bytes(problem, job.blocks.size, read_for(problem, job.blocks.size)) +
                     tile_pixels * job.blocks.size.c * wide_bytes(problem.dtype) + 8 * cpu::kCacheLine;
  cpu::run_job(context, isa, job, Problem::volume(job.blocks.counts()), slowdown * rough_cycles(problem), bytes);
}

Long window_pixels(const Problem& problem) { return pixels_of(read_for(problem, {1, 1, 1, 1, 1})); }

// A group of vectors, or one if the windows are too large for that.
Long tile_width(const Problem& problem) {
  const Long bytes = cpu::vector_bytes(isa_for_channels(problem));
  const Long lanes = bytes / wide_bytes(problem.dtype);
  const bool has_group = problem.params.channels >= cpu::kGroup * lanes &&
                         2 * cpu::kGroup * window_pixels(problem) * bytes <= cpu::kTileBytes;
  return has_group ? cpu::kGroup * lanes : lanes;
}

std::optional<Five> tiled_block(const Problem& problem, Long width, TilePixels tile_pixels, Long usual_bytes) {
  const Long pixel = width * wide_bytes(problem.dtype);
  const Long room = greater(usual_bytes, lesser(2 * window_pixels(problem) * pixel, kMostTileBytes));
  Five size = written_shape(problem);
  size.c = width;
  return block_that_fits(problem, size,
                         [&](Five written, Five read) { return tile_pixels(problem, written, read) * pixel <= room; });
}

std::optional<Five> staged_block(const Problem& problem) {
  return tiled_block(problem, tile_width(problem), staged_pixels, cpu::kTileBytes);
}

std::optional<Five> separable_block(const Problem& problem) {
  const Params& p = problem.params;
  const Long width = !has_few_channels(problem) ? tile_width(problem) : p.input.c == 1 ? p.channels : 1;
  return tiled_block(problem, width, separable_pixels, 2 * cpu::kTileBytes);
}

Blocks direct_blocks(const Problem& problem) {
  constexpr Long kElementsPerTask = 1 << 15;
  constexpr Long kMostPixels = 256;
  const cpu::Isa isa = isa_for_channels(problem);
  const Five shape = written_shape(problem);
  Blocks blocks{shape, shape, true};
  Long room = clamped<Long>(kElementsPerTask / shape.c / window_pixels(problem), 1, kMostPixels);
  for (const auto side : {&Five::x, &Five::y, &Five::z}) {
    blocks.size.*side = side == &Five::x && shape.n * shape.z * shape.y >= cpu::kEnoughTasks
                            ? lesser(shape.x, kMostPixels)
                            : clamped<Long>(room, 1, shape.*side);
    room /= blocks.size.*side;
  }
  // With few pixels, the channels are cut too. The last block must have a whole vector.
  const Long lanes = cpu::vector_bytes(isa) / wide_bytes(problem.dtype);
  const Long cuts = ceil_div<Long>(cpu::threads_for(rough_cycles(problem)) * 2 - 1, Problem::volume(blocks.counts()));
  const Long channels = ceil_div(shape.c, cuts * cpu::kGroup * lanes) * cpu::kGroup * lanes;
  if (shape.c % channels == 0 || shape.c % channels >= lanes) blocks.size.c = channels;
  return blocks;
}

bool direct_applies(const Problem& problem) {
  const Params& p = problem.params;
  if (problem.operation == Operation::kMaxBackward && p.positions.c != 1) return false;
  return (problem.writes_input_side() ? p.output : p.input).c == 1 && lanes_can_serve(problem) &&
         !has_few_channels(problem);
}

void run_direct(const Context& context, const Problem& problem) {
  const Blocks blocks = direct_blocks(problem);
  run_blocks(context, isa_for_channels(problem),
             GatherChannelsJob{problem, blocks, read_for(problem, blocks.size), false, reads_little_twice(problem)}, 0);
}

bool strips_applies(const Problem& problem) {
  return !problem.writes_input_side() && direct_applies(problem) && every_window_has_input(problem.params);
}

void run_strips(const Context& context, const Problem& problem) {
  // A strip has few enough taps for the hardware to follow each, but is long enough for hints to come in time.
  const auto longest = static_cast<int>(clamped<Long>(4096 / pixel_bytes(problem), 8, 64));
  run_blocks(context, isa_for_channels(problem), GatherStripsJob{problem, direct_blocks(problem), longest}, 2);
}

bool staged_applies(const Problem& given) {
  const Problem problem = with_images_as_channels(given);
  return lanes_can_serve(problem) && staged_block(problem);
}

void run_staged(const Context& context, const Problem& given) {
  const Problem problem = with_images_as_channels(given);
  const Five size = staged_block(problem).value_or(Five{});
  const Five read = read_for(problem, size);
  run_blocks(context, isa_for_channels(problem),
             GatherChannelsJob{problem, {written_shape(problem), size, false}, read, true, false},
             staged_pixels(problem, size, read));
}

// An empty window's maximum has no position to carry.
bool tiles_applies(const Problem& given) {
  const Problem problem = with_images_as_channels(given);
  return lanes_can_serve(problem) && every_window_has_input(problem.params) && separable_block(problem);
}

void run_tiles(const Context& context, const Problem& given) {
  constexpr double kSlowdownOfIdleLanes = 4;
  const Problem problem = with_images_as_channels(given);
  const Five size = separable_block(problem).value_or(Five{});
  const Five read = read_for(problem, size);
  const Blocks blocks{written_shape(problem), size, problem.params.input.c == 1};
  const bool has_few = has_few_channels(problem);
  run_blocks(context, has_few ? cpu::best_isa() : isa_for_channels(problem),
             SlideTilesJob{problem, blocks, read, largest_stage(size, read), has_few, false},
             separable_pixels(problem, size, read), has_few ? kSlowdownOfIdleLanes : 1);
}

std::optional<Five> block_of_rows(const Problem& problem) {
  return tiled_block(problem, 1, separable_pixels, cpu::kTileBytes);
}

bool spread_applies(const Problem& problem) {
  const Params& p = problem.params;
  const bool has_segments = p.placement == kSliding ? p.x.taps <= kMostSide : p.x.outputs <= p.x.length;
  return has_segments && p.input.x == 1 && lanes_can_serve(problem) && block_of_rows(problem);
}

// Consecutive tasks take the same block of each plane, so that they share its tables.
void run_spread(const Context& context, const Problem& given) {
  const Problem problem = with_images_as_channels(given);
  const Five size = block_of_rows(problem).value_or(Five{});
  const Five read = read_for(problem, size);
  const Long two_lists = 2 * cpu::whole_lines(size.x * Long{sizeof(int)}) / wide_bytes(problem.dtype);
  run_blocks(context, cpu::best_isa(),
             SlideTilesJob{problem, {problem.input_shape(), size, true}, read, largest_stage(size, read), true, true},
             separable_pixels(problem, size, read) + two_lists + spread_cells(problem.params, size.x));
}

bool powers_applies(const Problem& problem) {
  const auto has_tiles = [](const Problem& pass) { return &kernel_for_powers(pass) != &kPortable; };
  if (problem.operation == Operation::kLp) return has_tiles(problem);
  return has_tiles(finding_factors(problem)) && has_tiles(sharing_factors(problem));
}

void run_powers(const Context& context, const Problem& problem) {
  if (problem.operation == Operation::kLp) return kernel_for_powers(problem).run(context, problem);
  run_both_passes(context, problem, kernel_for_powers);
}

}  // namespace

const Kernel<Problem> kGatherChannels = {"gather_channels", direct_applies, run_direct};
const Kernel<Problem> kGatherChannelsStaged = {"gather_channels_staged", staged_applies, run_staged};
const Kernel<Problem> kGatherStrips = {"gather_strips", strips_applies, run_strips};
const Kernel<Problem> kSlideTiles = {"slide_tiles", tiles_applies, run_tiles};
const Kernel<Problem> kSpreadRows = {"spread_rows", spread_applies, run_spread};
const Kernel<Problem> kGatherPowers = {"gather_powers", powers_applies, run_powers};

}  // namespace millpond::pool::tuned
