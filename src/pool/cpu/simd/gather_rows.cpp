// Small windows or few planes, forward, with vectors along planar rows. It needs no planes to fill its lanes.
// Owner:      a task owns a part of a row of the output. Windows that reach into the padding of a row go one at a time.
// Repeatable: each lane takes its window's taps in row-major order.
// Cost:       one step per tap and vector, with a shuffle if the stride is 2, and a load per lane if it is more.
#include "pool/cpu/jobs.h"
#include "pool/portable/max.h"
#include "pool/portable/sums.h"
#include "runtime/cpu/simd/shuffle.h"
#include "runtime/cpu/simd/streams.h"

namespace millpond::pool::tuned {
namespace {

using namespace simd;

// Of two vectors that overlap by one element, so that nothing is read past the last tap.
template <int N>
struct EverySecond {
  static constexpr int source_of(int lane) { return 2 * lane + (2 * lane >= N ? 1 : 0); }
};

// Joined in registers: a vector that is loaded from scalar stores has to wait for them.
template <class T, int... kLane>
MP_FN auto load_apart(const T* first, Long stride, std::integer_sequence<int, kLane...> /*lanes*/) {
  using Bits = std::conditional_t<sizeof(T) == 2, unsigned short, T>;
  constexpr int N = sizeof...(kLane);
  const Vec<Bits, N> taps = {load_bits<Bits>(first + kLane * stride)...};
  return load<N>(reinterpret_cast<const T*>(&taps));
}

template <int N, bool kApart, class T>
MP_FN Vec<Wide<T>, N> load_taps(const T* first, Long stride) {
  if (kApart) return load_apart(first, stride, std::make_integer_sequence<int, N>{});
  return stride == 1 ? load<N>(first) : shuffle<EverySecond<N>>(load<N>(first), load<N>(first + N - 1));
}

// Calls `visit(vector of taps, place, flat index of the first lane's)` in row-major order.
template <int N, bool kApart, class T, class Visit>
MP_FN void for_each_tap(const Params& p, const T* plane, const Windows& w, Visit visit) {
  for (Long z = w.z.real.begin; z < w.z.real.end; ++z) {
    for (Long y = w.y.real.begin; y < w.y.real.end; ++y) {
      const Five first = tap_at(&p, Five{}, w, z, y, Long{0});
      const T* row = plane + offset_of(first, p.input);
      prefetch_after<2 * N>(row);
      for (Long x = 0; x < p.x.taps; ++x) {
        visit(load_taps<N, kApart>(row + x * p.x.dilation, p.x.stride), (z * p.y.taps + y) * p.x.taps + x,
              flat_index(&p, first) + x * p.x.dilation);
      }
    }
  }
}

// For the outputs of one row that are `whole`, which are at least a vector.
template <class T, bool kApart, bool kIsMax, bool kTracks>
void pool_row(const Problem& problem, const Params p, Five at, Range<Long> whole) {
  using W = Wide<T>;
  constexpr int N = kLanes<W>;
  using Numbers = Vec<Rank<W>, N>;
  const T* plane = static_cast<const T*>(problem.source) + offset_of({at.n, at.c, 0, 0, 0}, p.input);
  T* results = static_cast<T*>(problem.result) + offset_of({at.n, at.c, at.z, at.y, 0}, p.output);
  const Long positions = offset_of({at.n, at.c, at.z, at.y, 0}, p.positions);
  Windows w = windows_at(&p, Five{at.n, at.c, at.z, at.y, whole.begin});
  const W divisor = divisor_of<W>(p.divisor, w.z, w.y, w.x);
  const Numbers spread = lane_numbers<Rank<W>, N>() * static_cast<Rank<W>>(p.recorded == kIndices ? p.x.stride : 0);
  for (Long next = whole.begin; next < whole.end; next += N) {
    const Long x = lesser(next, whole.end - N);
    w.x.origin = x * p.x.stride - p.x.before;
    Vec<W, N> total{};
    Numbers winners{};
    bool is_first = true;
    for_each_tap<N, kApart>(p, plane, w, [&](Vec<W, N> taps, Long place, Long index) MP_INLINED {
      if constexpr (kIsMax) {
        const Numbers own = splat<N>(static_cast<Rank<W>>(p.recorded == kIndices ? index : place));
        if (is_first) total = taps, winners = own, is_first = false;
        const auto wins = (taps > total) | (taps != taps);  // NOLINT(misc-redundant-expression)
        total = wins ? taps : total;
        if (kTracks) winners = wins ? own : winners;
      } else {
        total += taps;
      }
    });
    store<N>(results + x, kIsMax ? total : total / divisor);
    if (kTracks && p.recorded == kPlaces) store<N>(problem.places() + positions + x, winners);
    if (kTracks && p.recorded == kIndices) store<N>(problem.indices() + positions + x, winners + spread);
  }
}

template <class T>
void pool_one(const Problem& problem, Five at) {
  const Params* p = &problem.params;
  const auto* input = static_cast<const T*>(problem.source);
  auto* output = static_cast<T*>(problem.result);
  const Windows w = windows_at(p, at);
  if (problem.operation == Operation::kMax)
    return write_max<T>(input, output, problem.places(), problem.indices(), p, at, w);
  const Wide<T> sum = sum_powers<T>(input, p->input, p, ChannelRun<1, Long>{at, 0}, w, all_terms(), 1).at[0];
  output[offset_of(at, p->output)] = narrow<T>(average(sum, p->divisor, w));
}

template <class T, bool kApart>
void pool_rows(const GatherRowsJob& job, Range<Long> tasks) {
  const Problem& problem = job.problem;
  const Params& p = problem.params;
  const auto pool = problem.operation != Operation::kMax ? pool_row<T, kApart, false, false>
                    : p.recorded == kNoPositions         ? pool_row<T, kApart, true, false>
                                                         : pool_row<T, kApart, true, true>;
  const Long length = job.whole.end - job.whole.begin;
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    Five at = element_at({p.batch, p.channels, p.z.outputs, p.y.outputs, job.parts}, false, task);
    const Long part = at.x;
    pool(problem, p, at,
         {job.whole.begin + length * part / job.parts, job.whole.begin + length * (part + 1) / job.parts});
    for (at.x = 0; part == 0 && at.x < job.whole.begin; ++at.x) pool_one<T>(problem, at);
    for (at.x = job.whole.end; part == 0 && at.x < p.x.outputs; ++at.x) pool_one<T>(problem, at);
  }
}

}  // namespace

template <cpu::Isa>
void GatherRowsJob::run(Range<Long> tasks, char* /*scratch*/) const {
  with_float(problem.dtype, [&](auto element) {
    using T = decltype(element);
    problem.params.x.stride > 2 ? pool_rows<T, true>(*this, tasks) : pool_rows<T, false>(*this, tasks);
  });
}
template void GatherRowsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::pool::tuned
