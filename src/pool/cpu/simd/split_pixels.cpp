// Averages of huge windows over a few interleaved channels, as of a whole RGB image.
// Owner:      a task owns one pixel of the output, or a part of its sums.
// Repeatable: a row goes in periods of one vector for each channel, after which each lane meets its channel again.
//             Each lane takes its elements in order, and the lanes are added in order.
// Cost:       each element is read once, in vectors.
#include "pool/cpu/jobs.h"
#include "pool/portable/sums.h"
#include "runtime/cpu/simd/streams.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

// The sums of each element of a period, which are moved into the channels' totals before they get long.
template <class W>
struct Sums {
  static constexpr int N = kLanes<W>;
  Long channels, periods = 0;
  Vec<W, N> vectors[SplitPixelsJob::kMostChannels] = {};
  double totals[SplitPixelsJob::kMostChannels] = {};

  void flush() {
    for (Long at = 0, channel = 0; at < channels * N; ++at, channel = channel + 1 < channels ? channel + 1 : 0)
      totals[channel] += lane_of<W>(vectors, static_cast<int>(at));
    for (Long vector = 0; vector < channels; ++vector) vectors[vector] = Vec<W, N>{};
    periods = 0;
  }

  template <class T>
  MP_FN void add_row(const T* row, Long pixels) {
    for (; pixels >= N; pixels -= N) {
      for (Long vector = 0; vector < channels; ++vector, row += N)
        prefetch_after<N>(row), vectors[vector] += load<N>(row);
      if (++periods == kBatchTerms) flush();
    }
    for (; pixels > 0; --pixels) {
      for (Long channel = 0; channel < channels; ++channel) totals[channel] += load<1>(row++);
    }
  }
};

template <class T>
void add_window(const Problem& problem, Five at, const Windows& w, Sums<Wide<T>>& sums) {
  const Params& p = problem.params;
  for (Long z = w.z.real.begin; z < w.z.real.end; ++z) {
    for (Long y = w.y.real.begin; y < w.y.real.end; ++y) {
      const T* row =
          static_cast<const T*>(problem.source) + offset_of(tap_at(&p, at, w, z, y, w.x.real.begin), p.input);
      sums.add_row(row, w.x.real.end - w.x.real.begin);
    }
  }
  sums.flush();
}

template <class T>
void average_pixel(const Problem& problem, const WindowParts& parts, Long task) {
  const Params& p = problem.params;
  const Long pixel = parts.are_summed ? task : task / parts.count, part = task % parts.count;
  Five at = element_at({p.batch, 1, p.z.outputs, p.y.outputs, p.x.outputs}, false, pixel);
  const Windows w = windows_at(&p, at);
  Sums<Wide<T>> sums{p.channels};
  if (!parts.are_summed) add_window<T>(problem, at, parts.count > 1 ? parts.narrow_to(part, w) : w, sums);
  for (; at.c < p.channels; ++at.c) {
    const Long output = pixel * p.channels + at.c;
    if (parts.count > 1 && !parts.are_summed) {
      parts.sums[output * parts.count + part] = sums.totals[at.c];
      continue;
    }
    const double total = parts.are_summed ? parts.total(output) : sums.totals[at.c];
    store<1>(static_cast<T*>(problem.result) + offset_of(at, p.output),
             static_cast<Wide<T>>(average(total, p.divisor, w)));
  }
}

}  // namespace

template <cpu::Isa>
void SplitPixelsJob::run(Range<Long> tasks, char* /*scratch*/) const {
  with_float(problem.dtype, [&](auto element) {
    for (Long task = tasks.begin; task < tasks.end; ++task) average_pixel<decltype(element)>(problem, parts, task);
  });
}
template void SplitPixelsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
