// Max and average pooling of large windows over adjacent channels. A strip is a few taps of one of a window's rows.
// Owner:      a task owns a block of the output, and keeps one pixel's results so far in a tile.
// Repeatable: each lane takes its window's strips, and their taps, in row-major order.
// Cost:       one step per tap and vector. All channels finish a strip before the next starts, so memory is read as a
//             few streams; a walk through the whole window for each vector would make a stream of every tap.
#include "pool/cpu/simd/spans.h"
#include "pool/portable/sums.h"
#include "runtime/cpu/simd/maxima.h"
#include "runtime/cpu/simd/streams.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

template <class T>
struct Strip {
  const T* first;
  int count;
  Long step;   // Between taps.
  Long ahead;  // To the next strip.
  Long number, number_step;

  // Calls `visit(channels, number)` for each tap.
  template <int kLanesRead, class Visit>
  MP_FN void for_each_tap(Long lane, Visit&& visit) const {
    const T* tap = first + lane;
    for (int i = 0; i < count; ++i, tap += step)
      prefetch<kLanesRead>(tap + ahead), visit(tap, number + i * number_step);
  }
};

template <class T>
struct Walk {
  const T* first;  // The window's first tap.
  Span z, y, x;
  const Tables<Wide<T>>& tables;
  int longest_strip;

  [[nodiscard]] MP_FN Long first_number() const { return Long{z.first} + y.first + x.first; }

  template <class Visit>
  MP_FN void for_each_strip(Visit&& visit) const {
    const int length = evenly(x.count, longest_strip);
    const Long step = tables.x.step;
    for (Long k = 0; k < z.count; ++k) {
      for (Long j = 0; j < y.count; ++j) {
        const T* row = first + k * tables.z.step + j * tables.y.step;
        const Long number = first_number() + k * tables.z.number_step + j * tables.y.number_step;
        for (Long i = 0; i < x.count; i += length) {
          const int count = static_cast<int>(lesser<Long>(length, x.count - i));
          const bool turns = i + count == x.count && j + 1 < y.count;
          visit(Strip<T>{row + i * step, count, step, turns ? tables.y.step - i * step : count * step,
                         number + i * tables.x.number_step, tables.x.number_step});
        }
      }
    }
  }
};

template <bool kTracks, class T, class W = Wide<T>, int N = kLanes<W>>
void find_largest(const Walk<T> walk, Long channels, W* values, Rank<W>* positions) {
  for (Long lane = 0; lane < channels; lane += N) {
    store_bits(values + lane, -infinity() - Vec<W, N>{});
    if (kTracks) store_bits(positions + lane, numbered<N, T>(walk.first_number())(0));
  }
  walk.for_each_strip([&](const Strip<T> strip) MP_INLINED {
    cover_with_groups<N>(channels, [&](auto vectors, Long lane) MP_INLINED {
      constexpr int U = vectors();
      Vec<W, N> best[U];
      Vec<Rank<W>, N> winners[U];
      take_largest<U, N, kTracks>(best, winners, numbered<N, T>(strip.number), [&](auto offer) MP_INLINED {
        strip.template for_each_tap<U * N>(
            lane, [&](const T* tap, Long number) MP_INLINED { offer(tap, N, numbered<N, T>(number)); });
      });
      for (int u = 0; u < U; ++u, lane += N) {
        const Vec<W, N> earlier = load<N>(values + lane);
        store_bits(values + lane, larger(best[u], earlier));
        if (!kTracks) continue;
        const auto kept = best[u] > earlier ? winners[u] : load_bits<Vec<Rank<W>, N>>(positions + lane);
        store_bits(positions + lane, best[u] != best[u] ? winners[u] : kept);  // NOLINT(misc-redundant-expression)
      }
    });
  });
}

// Strips are summed in batches, so that no sum grows long.
template <class T, class W = Wide<T>, int N = kLanes<W>>
void find_mean(const Walk<T> walk, Long channels, W divisor, W* totals, W* batch) {
  for (Long lane = 0; lane < channels; lane += N)
    store<N>(totals + lane, Vec<W, N>{}), store<N>(batch + lane, Vec<W, N>{});
  const auto end_batch = [&](auto finish) MP_INLINED {
    for (Long lane = 0; lane < channels; lane += N) {
      store<N>(totals + lane, finish(load<N>(totals + lane) + load<N>(batch + lane)));
      store<N>(batch + lane, Vec<W, N>{});
    }
  };
  Long strips = 0;
  walk.for_each_strip([&](const Strip<T> strip) MP_INLINED {
    for_each_group<N>(channels, [&](auto vectors, Long lane) MP_INLINED {
      constexpr int U = vectors();
      Vec<W, N> sums[U] = {};
      strip.template for_each_tap<U * N>(lane, [&](const T* tap, Long /*number*/) MP_INLINED {
        for (int u = 0; u < U; ++u) sums[u] += load<N>(tap + u * N);
      });
      // A last vector that overlaps the one before leaves that one's lanes alone.
      if (U == 1) sums[0] = lane_numbers<Rank<W>, N>() >= static_cast<Rank<W>>(-lane & (N - 1)) ? sums[0] : Vec<W, N>{};
      for (int u = 0; u < U; ++u, lane += N) store<N>(batch + lane, load<N>(batch + lane) + sums[u]);
    });
    if (++strips % kBatchTerms == 0) end_batch([](auto sums) MP_INLINED { return sums; });
  });
  end_batch([=](auto sums) MP_INLINED { return divided(sums, divisor, sizeof(T) == 2); });
}

template <class T>
void pool_blocks(const GatherStripsJob& job, Range<Long> tasks, char* scratch) {
  using W = Wide<T>;
  const Problem& problem = job.problem;
  const Params& p = problem.params;
  Tables<W> tables(problem, job.blocks.size, job.blocks.size, scratch);
  const Long width = ceil_div<Long>(job.blocks.size.c, kLanes<W>) * kLanes<W>;
  W* values = take<W>(scratch, width);
  auto* positions = reinterpret_cast<Rank<W>*>(scratch);
  const W fixed = p.divisor.fixed != 0 ? static_cast<W>(p.divisor.fixed) : 1;
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    const Extents block =
        tables.cover(problem, job.blocks, task, [&](Long Five::*side, Five /*read*/) { return p.input.*side; });
    const T* source = static_cast<const T*>(problem.source) + offset_of(block.first_read, p.input);
    const Long channels = block.size.c;
    for (Long pixel = 0; pixel < pixels_of(block.size); ++pixel) {
      const Five at = element_at({1, 1, block.size.z, block.size.y, block.size.x}, false, pixel);
      const Span z = tables.z.spans[at.z];
      const Span y = tables.y.spans[at.y];
      const Span x = tables.x.spans[at.x];
      const Walk<T> walk{source + z.offset + y.offset + x.offset, z, y, x, tables, job.longest_strip};
      if (problem.operation == Operation::kAverage) {
        const W divisor = fixed * static_cast<W>(z.counted * y.counted) * static_cast<W>(x.counted);
        find_mean(walk, channels, divisor, values, reinterpret_cast<W*>(scratch));
      } else {
        (p.recorded == kNoPositions ? find_largest<false, T> : find_largest<true, T>)(walk, channels, values,
                                                                                      positions);
      }
      const Five first = {block.first.n, block.first.c, block.first.z + at.z, block.first.y + at.y,
                          block.first.x + at.x};
      store_results(problem, {first, {1, channels, 1, 1, 1}, {}, {}}, values, positions, static_cast<W*>(nullptr),
                    width);
    }
  }
}

}  // namespace

template <cpu::Isa>
void GatherStripsJob::run(Range<Long> tasks, char* scratch) const {
  with_float(problem.dtype, [&](auto element) { pool_blocks<decltype(element)>(*this, tasks, scratch); });
}
template void GatherStripsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
