// Large windows on planar tensors, with vectors along a window's runs of adjacent elements.
// Owner:      a task owns one output or a part of its sum; or, going backward, the inputs of one window, which no
//             other covers.
// Repeatable: each lane takes its elements in order, and then the lanes combine in a fixed tree.
// Cost:       the input is read once. A maximum is found first, and its position by a second look in the cache.
#include "pool/cpu/jobs.h"
#include "pool/portable/sums.h"
#include "runtime/cpu/simd/maxima.h"
#include "runtime/cpu/simd/streams.h"
#include "runtime/cpu/simd/tiles.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

// A window's real taps, as runs that are at least a vector long.
template <class T>
struct Runs {
  T* first;
  Extent z, y, x;

  MP_FN Runs(const Params& p, T* input, Five output, const Windows& w)
      : first(input + offset_of(tap_at(&p, output, w, w.z.real.begin, w.y.real.begin, w.x.real.begin), p.input)),
        z{w.z.real.end - w.z.real.begin, p.input.z * p.z.dilation},
        y{w.y.real.end - w.y.real.begin, p.input.y * p.y.dilation},
        x{w.x.real.end - w.x.real.begin, p.input.x * p.x.dilation} {
    merge_extents(z, y, x);
  }

  // Calls `visit(run, number of its first tap)`.
  template <class Visit>
  MP_FN void for_each(Visit&& visit) const {
    for (Long k = 0; k < z.length; ++k) {
      for (Long j = 0; j < y.length; ++j) visit(first + k * z.stride + j * y.stride, (k * y.length + j) * x.length);
    }
  }
};

// Combines a vector's lanes by halves.
template <class W, int N, class Combine>
MP_FN W across_lanes(Vec<W, N> values, Combine combine) {
  if constexpr (N == 1) {
    return values;
  } else {
    using Part = Vec<W, N / 2>;
    const auto* lanes = reinterpret_cast<const W*>(&values);
    return across_lanes<W, N / 2>(combine(load_bits<Part>(lanes + N / 2), load_bits<Part>(lanes)), combine);
  }
}

template <class T>
MP_FN Wide<T> sum_of(const Runs<const T>& runs) {
  using W = Wide<T>;
  constexpr int N = kLanes<W>;
  using V = Vec<W, N>;
  constexpr Long kBatch = Long{kBatchTerms} * kGroup * N;
  const Long length = runs.x.length;
  const auto is_new = lane_numbers<Rank<T>, N>() >= static_cast<Rank<T>>(N - length % N);
  V total = {};
  V sums[kGroup] = {};
  Long terms = 0;
  runs.for_each([&](const T* run, Long /*number*/) MP_INLINED {
    for (Long begin = 0; begin < length; begin += kBatch) {
      const Long count = lesser(kBatch, length - begin) / N * N;
      for_each_group<N>(count, [&](auto vectors, Long at) MP_INLINED {
        prefetch_after<vectors() * N>(run + begin + at);
        for (int u = 0; u < vectors(); ++u) sums[u] += load<N>(run + begin + at + u * N);
      });
      if ((terms += count) < kBatch) continue;
      for (V& sum : sums) total += sum, sum = V{};
      terms = 0;
    }
    sums[kGroup - 1] += is_new ? load<N>(run + length - N) : V{};
  });
  for (const V& sum : sums) total += sum;
  return across_lanes<W, N>(total, [](auto a, auto b) MP_INLINED { return a + b; });
}

// Of a zero, the sign is not settled.
template <class T>
MP_FN Wide<T> largest_of(const Runs<const T>& runs) {
  using W = Wide<T>;
  constexpr int N = kLanes<W>;
  Vec<W, N> best[kGroup];
  for (auto& each : best) each = splat<N>(lowest<W>());
  runs.for_each([&](const T* run, Long /*number*/) MP_INLINED {
    for_each_group<N>(runs.x.length, [&](auto vectors, Long at) MP_INLINED {
      prefetch_after<vectors() * N>(run + at);
      for (int u = 0; u < vectors(); ++u) best[u] = larger(load<N>(run + at + u * N), best[u]);
    });
  });
  for (int u = 1; u < kGroup; ++u) best[0] = larger(best[u], best[0]);
  return across_lanes<W, N>(best[0], [](auto a, auto b) MP_INLINED { return larger(a, b); });
}

// The number of the tap that wins with this value: the first equal to it, or the last NaN.
template <class T>
Long winner_of(const Runs<const T>& runs, Wide<T> best) {
  constexpr int N = kLanes<Wide<T>>;
  const Long length = runs.x.length;
  Long winner = -1;
  runs.for_each([&](const T* run, Long number) MP_INLINED {
    if (__builtin_isnan(best)) {
      for (Long at = 0; at < length; ++at) winner = __builtin_isnan(load<1>(run + at)) ? number + at : winner;
    }
    for (Long next = 0; winner < 0 && next < length; next += N) {
      const Long at = lesser(next, length - N);
      const unsigned equal = lanes_equal_to(load<N>(run + at), best);
      if (equal != 0) winner = number + at + trailing_zeros(equal);
    }
  });
  return winner;
}

template <class T>
MP_FN void write_max(const Problem& problem, Five at, const Windows& w, const Runs<const T>& runs, T* result) {
  const Params& p = problem.params;
  const Wide<T> best = largest_of(runs);
  if (p.recorded == kNoPositions && best != 0) return store<1>(result, best);
  const Long winner = winner_of(runs, best);
  const Long columns = w.x.real.end - w.x.real.begin;
  const Long rows = w.y.real.end - w.y.real.begin;
  const Long row = winner < columns ? 0 : winner / columns;
  const Long slice = row < rows ? 0 : row / rows;
  const Five tap = tap_at(&p, at, w, w.z.real.begin + slice, w.y.real.begin + row - slice * rows,
                          w.x.real.begin + winner - row * columns);
  *result = static_cast<const T*>(problem.source)[offset_of(tap, p.input)];
  const Long position = offset_of(at, p.positions);
  if (p.recorded == kPlaces) static_cast<Byte*>(problem.positions)[position] = static_cast<Byte>(place_in(&p, w, tap));
  if (p.recorded == kIndices) static_cast<Long*>(problem.positions)[position] = flat_index(&p, tap);
}

template <class T>
MP_FN void fill(const Runs<T>& runs, Wide<T> value) {
  constexpr int N = kLanes<Wide<T>>;
  T rounded[N];
  store<N>(rounded, splat<N>(value));
  runs.for_each([&](T* run, Long /*number*/) MP_INLINED {
    for (Long at = 0; at < runs.x.length; at += N) {
      prefetch_after<N>(run + at);
      __builtin_memcpy(run + lesser(at, runs.x.length - N), rounded, sizeof rounded);
    }
  });
}

MP_FN void advance(Five& at, Five shape) {
  if (++at.x < shape.x) return;
  at.x = 0;
  if (++at.y < shape.y) return;
  at.y = 0;
  if (++at.z < shape.z) return;
  at.z = 0;
  if (++at.c < shape.c) return;
  at.c = 0;
  ++at.n;
}

// Every channel has the same windows, and placing an adaptive one takes longer than reducing a short run.
class RecentWindows {
 public:
  MP_FN Window<Long> at(int placement, const Axis<Long>& axis, Long output) {
    const Long slot = output & (kCount - 1);
    if (ends_[slot] != output + 1) windows_[slot] = window_at(placement, axis, output);
    ends_[slot] = output + 1;
    return windows_[slot];
  }

 private:
  static constexpr Long kCount = 16;
  Long ends_[kCount] = {};  // One past each window's output, or 0.
  Window<Long> windows_[kCount] = {};
};

template <class T>
void pool_windows(const Problem& problem, Range<Long> tasks) {
  const Params p = problem.params;
  const auto* source = static_cast<const T*>(problem.source);
  auto* result = static_cast<T*>(problem.result);
  const Five shape = problem.output_shape();
  Five at = element_at(shape, false, tasks.begin);
  RecentWindows z, y, x;
  for (Long task = tasks.begin; task < tasks.end; ++task, advance(at, shape)) {
    const Windows w = {z.at(p.placement, p.z, at.z), y.at(p.placement, p.y, at.y), x.at(p.placement, p.x, at.x)};
    const Long output = offset_of(at, p.output);
    if (problem.operation == Operation::kAverageBackward) {
      fill(Runs<T>(p, result, at, w), average(load<1>(source + output), p.divisor, w));
    } else if (problem.operation == Operation::kAverage) {
      store<1>(result + output, average(sum_of(Runs<const T>(p, source, at, w)), p.divisor, w));
    } else {
      write_max(problem, at, w, Runs<const T>(p, source, at, w), result + output);
    }
  }
}

template <class T>
void average_in_parts(const Problem& problem, const WindowParts& parts, Long task) {
  const Params& p = problem.params;
  const Five at = element_at(problem.output_shape(), false, parts.are_summed ? task : task / parts.count);
  const Windows w = windows_at(&p, at);
  if (parts.are_summed) {
    store<1>(static_cast<T*>(problem.result) + offset_of(at, p.output),
             static_cast<Wide<T>>(average(parts.total(task), p.divisor, w)));
  } else {
    const Runs<const T> runs(p, static_cast<const T*>(problem.source), at, parts.narrow_to(task % parts.count, w));
    parts.sums[task] = sum_of(runs);
  }
}

}  // namespace

template <cpu::Isa>
void SplitRunsJob::run(Range<Long> tasks, char* /*scratch*/) const {
  with_float(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (parts.count == 1) return pool_windows<T>(problem, tasks);
    for (Long task = tasks.begin; task < tasks.end; ++task) average_in_parts<T>(problem, parts, task);
  });
}
template void SplitRunsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
