// Max and average pooling and the average's gradient, one axis at a time, with a vector's lanes along the channels.
// With few channels, or as spread_rows, they lie along the rows.
// Owner:      a task owns a block of the written tensor, which passes back and forth between two tiles.
// Repeatable: each lane takes an axis's taps in order. A maximum starts with x, so ties go as in row-major order.
// Cost:       the sum of a window's sides, not their product; and moving the block in and out, whatever its layout.
#include "pool/cpu/simd/spread_rows.h"
#include "runtime/cpu/simd/maxima.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

// A carried maximum adds its own axis's number to that of an earlier pass.
enum class Pass { kMax, kTrackedMax, kCarriedMax, kSum, kShares };

template <class W>
struct Tile {
  W* values;
  Rank<W>* numbers;
};

// Reduces one line of `inner` adjacent cells for each coordinate, and stores `finish(result, span)`. Less than a
// vector is taken with the cells after it, whose results the next coordinate overwrites.
template <Pass kPass, class W, class Finish>
MP_FN void reduce_line(const Spans<W>& axis, Long written, Long inner, Tile<W> from, Tile<W> to, Finish finish) {
  constexpr int N = kLanes<W>;
  constexpr bool kTracks = kPass == Pass::kTrackedMax || kPass == Pass::kCarriedMax;
  const Long step = axis.step * inner;
  for (Long at = 0; at < written; ++at) {
    const Span span = axis.spans[at];
    for_each_group<N>(greater<Long>(inner, N), [&](auto vectors, Long lane) MP_INLINED {
      constexpr int U = vectors();
      const Long first = span.offset * inner + lane;
      Vec<W, N> values[U] = {};
      Vec<Rank<W>, N> winners[U];
      if constexpr (kPass == Pass::kSum || kPass == Pass::kShares) {
        const W* taps = from.values + first;
        for (int tap = 0; tap < span.count; ++tap, taps += step) {
          for (int u = 0; u < U; ++u) {
            values[u] = kPass == Pass::kSum
                            ? values[u] + load<N>(taps + u * N)
                            : add_scaled(values[u], axis.weights[span.first + tap], load<N>(taps + u * N));
          }
        }
      } else {
        const auto numbers_of = [&](Long cell, Long number) MP_INLINED {
          return [=](int u) MP_INLINED {
            const auto own = splat<N>(static_cast<Rank<W>>(number));
            return kPass == Pass::kCarriedMax ? own + load_bits<decltype(own)>(from.numbers + cell + u * N) : own;
          };
        };
        take_largest<U, N, kTracks>(values, winners, numbers_of(first, span.first), [&](auto offer) MP_INLINED {
          for (Long left = span.count, cell = first, number = span.first; left > 0;
               --left, cell += step, number += axis.number_step) {
            offer(from.values + cell, N, numbers_of(cell, number));
          }
        });
      }
      for (int u = 0; u < U; ++u) {
        store_bits(to.values + at * inner + lane + u * N, finish(values[u], span));
        if (kTracks) store_bits(to.numbers + at * inner + lane + u * N, winners[u]);
      }
    });
  }
}

// A block on its way from the size that is read to the size that is written.
template <class W>
class Passes {
 public:
  Passes(const SlideTilesJob& job, char*& scratch) : tile_(take_tile(job, scratch)), spare_(take_tile(job, scratch)) {}

  void start(Five size) { size_ = size; }
  [[nodiscard]] Tile<W> tile() const { return tile_; }
  [[nodiscard]] W* spare() const { return spare_.values; }

  // `finish_for(line)` gives the `finish` of reduce_line. `axis` is a copy, which no store can alias.
  template <Pass kPass, class FinishFor>
  __attribute__((noinline)) void reduce(Long Five::*side, const Spans<W> axis, Long written, FinishFor finish_for) {
    const Long lines = side == &Five::x ? size_.z * size_.y : side == &Five::y ? size_.z : 1;
    const Long inner = size_.c * (side == &Five::x ? 1 : side == &Five::y ? size_.x : size_.y * size_.x);
    const Long read = size_.*side;
    const Tile<W> from = tile_;
    const Tile<W> to = spare_;
    for (Long line = 0; line < lines; ++line) {
      const Long source = line * read * inner;
      const Long result = line * written * inner;
      reduce_line<kPass, W>(axis, written, inner, {from.values + source, from.numbers + source},
                            {to.values + result, to.numbers + result}, finish_for(line));
    }
    finish_pass(side, written);
  }

  // `rows` is a copy too.
  __attribute__((noinline)) void spread(const RowSpreader<W> rows, Long written, W scale) {
    const Long lines = size_.z * size_.y, read = size_.x;
    const W* from = tile_.values;
    W* to = spare_.values;
    for (Long line = 0; line < lines; ++line) rows.spread(from + line * read, scale, to + line * written);
    finish_pass(&Five::x, written);
  }

 private:
  void finish_pass(Long Five::*side, Long written) {
    size_.*side = written;
    const Tile<W> read = tile_;
    tile_ = spare_;
    spare_ = read;
  }

  static Tile<W> take_tile(const SlideTilesJob& job, char*& scratch) {
    const Long cells = job.tile_pixels * job.blocks.size.c + kLanes<W>;
    return {take<W>(scratch, cells), take<Rank<W>>(scratch, job.problem.params.recorded == kNoPositions ? 0 : cells)};
  }

  Tile<W> tile_, spare_;
  Five size_{};
};

struct AsItIs {
  MP_FN auto operator()(Long /*line*/) const {
    return [](auto values, Span /*span*/) MP_INLINED { return values; };
  }
};

template <Pass kPass, class W>
void reduce_across_rows(const Params& p, const Tables<W>& tables, Five size, Passes<W>& passes) {
  if (p.rank > 1) passes.template reduce<kPass>(&Five::y, tables.y, size.y, AsItIs{});
  if (p.rank > 2) passes.template reduce<kPass>(&Five::z, tables.z, size.z, AsItIs{});
}

// `rows` is null unless it takes a gradient's pass along x.
template <class W>
void reduce_block(const Problem& problem, const Tables<W>& tables, const RowSpreader<W>* rows, Five size,
                  Passes<W>& passes) {
  const Params& p = problem.params;
  const W fixed = p.divisor.fixed != 0 ? static_cast<W>(p.divisor.fixed) : 1;
  if (problem.operation == Operation::kAverage || problem.operation == Operation::kLp) {
    reduce_across_rows<Pass::kSum>(p, tables, size, passes);
    const bool narrow = is_narrow(problem);
    passes.template reduce<Pass::kSum>(&Five::x, tables.x, size.x, [&](Long line) MP_INLINED {
      const W row =
          fixed * static_cast<W>(tables.z.spans[line / size.y].counted * tables.y.spans[line % size.y].counted);
      return [=](auto sums, Span x) MP_INLINED { return divided(sums, row * static_cast<W>(x.counted), narrow); };
    });
  } else if (problem.writes_input_side()) {
    const auto scaled = [scale = 1 / fixed](Long /*line*/) MP_INLINED {
      return [=](auto shares, Span /*span*/) MP_INLINED { return shares * scale; };
    };
    rows != nullptr ? passes.spread(*rows, size.x, 1 / fixed)
                    : passes.template reduce<Pass::kShares>(&Five::x, tables.x, size.x, scaled);
    reduce_across_rows<Pass::kShares>(p, tables, size, passes);
  } else if (p.recorded == kNoPositions) {
    passes.template reduce<Pass::kMax>(&Five::x, tables.x, size.x, AsItIs{});
    reduce_across_rows<Pass::kMax>(p, tables, size, passes);
  } else {
    passes.template reduce<Pass::kTrackedMax>(&Five::x, tables.x, size.x, AsItIs{});
    reduce_across_rows<Pass::kCarriedMax>(p, tables, size, passes);
  }
}

template <class W>
void pool_blocks(const SlideTilesJob& job, Range<Long> tasks, char* scratch) {
  const Problem& problem = job.problem;
  Tables<W> tables(problem, job.blocks.size, job.most_read, scratch);
  Passes<W> passes(job, scratch);
  RowSpreader<W> rows(problem.params, job.spreads_rows ? job.blocks.size.x : 0, scratch);
  tables.x.lists_inputs = !job.spreads_rows;
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    const Extents at = tables.cover(problem, job.blocks, task, [](Long Five::* /*side*/, Five /*read*/) { return 1; });
    const Long lanes = job.has_few_channels ? at.size.c : ceil_div<Long>(at.size.c, kLanes<W>) * kLanes<W>;
    load_source(problem, at, passes.tile().values, lanes);
    passes.start({1, lanes, at.size_read.z, at.size_read.y, at.size_read.x});
    if (job.spreads_rows) rows.cover(tables.x, {at.first.x, at.first.x + at.size.x});
    reduce_block(problem, tables, job.spreads_rows ? &rows : nullptr, at.size, passes);
    store_results(problem, at, passes.tile().values, passes.tile().numbers, passes.spare(), lanes);
  }
}

}  // namespace

template <cpu::Isa>
void SlideTilesJob::run(Range<Long> tasks, char* scratch) const {
  (problem.dtype == DType::kFloat64 ? pool_blocks<double> : pool_blocks<float>)(*this, tasks, scratch);
}
template void SlideTilesJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
