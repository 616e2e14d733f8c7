// Fractional max pooling, forward. Each channel draws its own windows, so there are no vectors.
// Owner:      a task owns one channel of the output.
// Repeatable: it scans each window in row-major order.
// Cost:       a channel places its windows once along each axis. A tap is a step without a branch.
#include "pool/cpu/jobs.h"
#include "pool/portable/max.h"
#include "runtime/cpu/simd/vectors.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

// The flat index of the largest tap of the window whose first is `corner`. kSide is that of a square one, or 0.
template <int kSide, class T>
MP_FN Long find_winner(const Params& p, const T* plane, Long corner) {
  Long winner = corner;
  Wide<T> best = -infinity();
  for (Long z = 0; z < p.z.taps; ++z, corner += p.y.length * p.x.length) {
    for (Long y = 0; y < (kSide > 0 ? kSide : p.y.taps); ++y) {
      for (Long x = 0; x < (kSide > 0 ? kSide : p.x.taps); ++x) {
        const Long index = corner + y * p.x.length + x;
        const Wide<T> value = load<1>(plane + index * p.input.x);
        // A NaN is rare, so that branch is predicted. No other would be.
        if (__builtin_expect(__builtin_isnan(value), 0)) winner = index, best = infinity();
        winner += (index - winner) & -Long{value > best};
        best = value > best ? value : best;
      }
    }
  }
  return winner;
}

template <int kSide, class T>
void pool_channel(const Problem& problem, Five at, Long* columns) {
  const Params p = problem.params;
  const FiveOf<Wide<T>> drawn = samples_of<T>(static_cast<const T*>(problem.extra), &p, at);
  for (Long x = 0; x < p.x.outputs; ++x) columns[x] = fractional_window<Long>(p.x, x, drawn.x).origin;
  const T* plane = static_cast<const T*>(problem.source) + offset_of(at, p.input);
  for (at.z = 0; at.z < p.z.outputs; ++at.z) {
    const Long front = fractional_window<Long>(p.z, at.z, drawn.z).origin;
    for (at.y = 0; at.y < p.y.outputs; ++at.y) {
      const Long row = flat_index(&p, {0, 0, front, fractional_window<Long>(p.y, at.y, drawn.y).origin, 0});
      T* results = static_cast<T*>(problem.result) + offset_of(at, p.output);
      Long* indices = problem.indices() != nullptr ? problem.indices() + offset_of(at, p.positions) : nullptr;
      for (Long x = 0; x < p.x.outputs; ++x) {
        const Long winner = find_winner<kSide>(p, plane, row + columns[x]);
        results[x * p.output.x] = plane[winner * p.input.x];
        if (indices != nullptr) indices[x * p.positions.x] = winner;
      }
    }
  }
}

}  // namespace

template <cpu::Isa>
void GatherDrawnWindowsJob::run(Range<Long> tasks, char* scratch) const {
  const Params& p = problem.params;
  with_float(problem.dtype, [&](auto element) {
    using T = decltype(element);
    const auto pool = p.y.taps == 2 && p.x.taps == 2 ? pool_channel<2, T> : pool_channel<0, T>;
    for (Long task = tasks.begin; task < tasks.end; ++task)
      pool(problem, {task / p.channels, task % p.channels, 0, 0, 0}, reinterpret_cast<Long*>(scratch));
  });
}
template void GatherDrawnWindowsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
