// The tuned pooling kernels for the CPU, as jobs (see runtime/cpu/workers.h). The file in simd/ of each job's name
// describes it. But for kGatherDrawnWindows, kPushIndices and kPortable, they are only given floats.
#pragma once

#include "pool/problem.h"
#include "runtime/cpu/isa.h"

namespace millpond::pool::tuned {

// Cuts the written tensor into blocks of one image, which are the tasks.
struct Blocks {
  Five shape, size;
  bool channels_inner;  // Whether consecutive tasks take neighbouring channels, not neighbouring pixels.

  [[nodiscard]] MP_FN Five counts() const {
    return {shape.n, ceil_div(shape.c, size.c), ceil_div(shape.z, size.z), ceil_div(shape.y, size.y),
            ceil_div(shape.x, size.x)};
  }
  [[nodiscard]] MP_FN Five first_of(Long task) const {
    const Five at = element_at(counts(), channels_inner, task);
    return {at.n, at.c * size.c, at.z * size.z, at.y * size.y, at.x * size.x};
  }
  [[nodiscard]] MP_FN Five size_from(Five first) const {
    return {1, lesser(size.c, shape.c - first.c), lesser(size.z, shape.z - first.z), lesser(size.y, shape.y - first.y),
            lesser(size.x, shape.x - first.x)};
  }
};

MP_FN Long pixels_of(Five size) { return size.z * size.y * size.x; }

// The outputs whose windows may meet a block of the input.
MP_FN Neighbours neighbours_of_block(const Params& p, Five first, Five size) {
  const Neighbours low = neighbours_of(&p, first);
  const Neighbours high = neighbours_of(&p, {0, 0, first.z + size.z - 1, first.y + size.y - 1, first.x + size.x - 1});
  return {{low.z.begin, high.z.end}, {low.y.begin, high.y.end}, {low.x.begin, high.x.end}};
}

// Short rows are staged whole, with the inputs that no window holds, so that they join into one long row.
MP_FN bool reads_whole_rows(const Problem& problem, Long written) {
  constexpr Long kShortRow = 64;
  return !problem.writes_input_side() && problem.params.x.length <= kShortRow && written == problem.params.x.outputs;
}

// What one written coordinate reads along an axis.
struct Span {
  Long offset;  // Of the first real tap.
  int count;
  int first;       // Going forward, that tap's share of a winner's position; going backward, the number of its weight.
  double counted;  // This axis's factor of the divisor.
};

struct GatherChannelsJob {
  Problem problem;
  Blocks blocks;
  Five most_read;  // By one block.
  bool is_staged;
  bool reads_ahead;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

struct GatherStripsJob {
  Problem problem;
  Blocks blocks;
  int longest_strip;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// For simd/spread_rows.h: in how many windows each input lies at least, and the shares that a row needs room for.
MP_FN Long segment_depth(const Params& p) { return p.placement == kSliding ? p.x.taps / p.x.stride : 1; }
MP_FN Long spread_cells(const Params& p, Long written) {
  return segment_depth(p) + written + 2 * cpu::kCacheLine / Long{sizeof(float)};
}

struct SlideTilesJob {
  Problem problem;
  Blocks blocks;
  Five most_read;
  Long tile_pixels;
  bool has_few_channels;  // They are not padded to a vector, so that a pass across rows has its lanes along the rows.
  bool spreads_rows;      // A block has one channel, and the pass along its rows has its lanes there too.

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// A huge average is summed in parts, so that even one has work for many threads. A task is then one part, and in a
// second run, which has `are_summed`, one window again.
struct WindowParts {
  Long count = 1;
  double* sums = nullptr;  // For each output in turn.
  bool are_summed = false;

  [[nodiscard]] MP_FN Windows narrow_to(Long part, Windows w) const {
    const bool is_deep = w.z.real.end - w.z.real.begin >= count, is_tall = w.y.real.end - w.y.real.begin >= count;
    Range<Long>& cut = is_deep ? w.z.real : is_tall ? w.y.real : w.x.real;
    cut = {cut.begin + (cut.end - cut.begin) * part / count, cut.begin + (cut.end - cut.begin) * (part + 1) / count};
    return w;
  }
  [[nodiscard]] MP_FN double total(Long output) const {
    double sum = 0;
    for (Long part = 0; part < count; ++part) sum += sums[output * count + part];
    return sum;
  }
};

// A task is one output.
struct SplitRunsJob {
  Problem problem;
  WindowParts parts;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// A task is one pixel of the output.
struct SplitPixelsJob {
  static constexpr Long kMostChannels = 15;
  Problem problem;
  WindowParts parts;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// A task is one part of a row of the output.
struct GatherRowsJob {
  Problem problem;
  Range<Long> whole;  // The outputs of a row whose windows have no padding along it.
  Long parts;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// A task is one channel. Its scratch memory is an int64 for each output of a row.
struct GatherDrawnWindowsJob {
  Problem problem;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

struct SelectDisjointJob {
  Problem problem;
  Blocks blocks;
  bool is_planar;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

struct GatherRowsBackwardJob {
  Problem problem;
  Blocks blocks;
  Long rows, pitch;  // Of a block's outputs in scratch memory.

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

struct PushWinnersJob {
  static constexpr Long kMostListed = 1024;
  Problem problem;
  Blocks blocks;          // Each is one stretch of a channel's flat indices.
  Long width;             // Of the tile: 1 if it holds one channel at a time.
  bool in_place;          // Whether the block itself can be the tile.
  bool has_small_planes;  // A block is whole, dense planes of no more than kMostListed outputs, which are listed once.

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// plan_windows.cpp
extern const Kernel<Problem> kGatherChannels, kGatherChannelsStaged, kGatherStrips, kSlideTiles, kSpreadRows,
    kGatherPowers;

// plan_rows.cpp
extern const Kernel<Problem> kSplitRuns, kSplitRunsMirrored, kSplitPixels, kGatherRows, kGatherDrawnWindows;
// How many adjacent elements of a window split_runs can count on.
Long shortest_run(const Problem& problem);
// The average that gives the gradient of one with strides of 1 and a single divisor.
Problem mirrored(Problem problem);

// plan_planes.cpp
extern const Kernel<Problem> kSplitRunsStaged, kGatherRowsStaged;
Problem as_planes(Problem problem);

// choose.cpp, for the passes of gather_powers.
const Kernel<Problem>& kernel_for_powers(const Problem& problem);

// plan_winners.cpp
extern const Kernel<Problem> kSelectDisjoint, kGatherRowsBackward, kPushWinners;
// How many adjacent outputs gather_rows can count on.
Long shortest_phase(const Problem& problem);

// Each in the file of its name.
extern const Kernel<Problem> kPushIndices, kPortable;

}  // namespace millpond::pool::tuned
