// Sliding and adaptive windows of any size and dilation, forward.
// Owner:      a thread owns one output, for its lanes or for a single channel.
// Repeatable: it scans the window's real taps in row-major order.
// Cost:       every tap is a load, so overlap is left to the caches.
#include "pool/cuda/bodies.cuh"

namespace millpond::pool {
namespace {

template <class Reducer, class L>
struct AnyForward : BodyOf<typename Reducer::T, L> {
  using T = typename Reducer::T;
  static constexpr int kLoadsInFlight = L::kCount == 1 ? 8 : 4;
  static constexpr bool kBackward = false;
  static constexpr bool kHasPlaces = Reducer::kHasPlaces;

  template <class Layout>
  __device__ static void run(const Layout& layout, const L& lanes, const Site& site, const Buffers<T>& buffers) {
    const LanePointers<const T, L> input(buffers.source, layout.input, lanes);
    const OutputWindows w = windows_of(layout, site);
    const int rows = max(w.y.real.end - w.y.real.begin, 0);
    const int columns = max(w.x.real.end - w.x.real.begin, 0);
    const int column_step = layout.x.dilation * layout.input.x;
    const auto first_place = [&](int z) {
      return (z * layout.y.taps + w.y.real.begin) * layout.x.taps + w.x.real.begin;
    };

    const bool is_empty = rows * columns == 0 || w.z.real.begin >= w.z.real.end;
    Reducer result = Reducer::none(is_empty ? 0 : first_place(w.z.real.begin));
    for (int z = w.z.real.begin; z < w.z.real.end; ++z) {
      // One loop over a whole slice of the window keeps loads in flight however short its rows are.
      int offset = layout.input.at(w.z.origin + z * layout.z.dilation, w.y.origin + w.y.real.begin * layout.y.dilation,
                                   w.x.origin + w.x.real.begin * layout.x.dilation);
      int place = first_place(z);
      int column = 0;
      for (int left = rows * columns; left > 0; left -= kLoadsInFlight) {
        Reducer taps[kLoadsInFlight];
#pragma unroll
        for (int t = 0; t < kLoadsInFlight; ++t) {
          // Past the end, the last tap is read again.
          taps[t] = Reducer::read(input, offset, place);
          if (t + 1 >= left) continue;
          const bool wraps = ++column == columns;
          offset += wraps ? layout.y.dilation * layout.input.y - (columns - 1) * column_step : column_step;
          place += wraps ? layout.x.taps - (columns - 1) : 1;
          column = wraps ? 0 : column;
        }
#pragma unroll
        for (int t = 0; t < kLoadsInFlight; ++t) {
          if (Reducer::kIsMax || t < left) result.merge(taps[t].term(layout));
        }
      }
    }
    result.finish(layout, buffers, lanes, w, site.z, site.y, site.x);
  }
};

struct Select {
  static constexpr bool kTakesFloat64 = true;
  static bool applies(const Problem& problem) { return kernel_volume(problem) <= kMostTrackedPlaces; }

  template <class T, class L, class Visit>
  static void with_body(const Problem& problem, Visit&& visit) {
    if (problem.operation == Operation::kLp) return visit(AnyForward<Sum<T, L, true>, L>{});
    with_reducer<T, L>(problem,
                       [&](auto* reducer) { visit(AnyForward<std::remove_pointer_t<decltype(reducer)>, L>{}); });
  }
};

bool applies_to_one_lane(const Problem& problem) {
  return Select::applies(problem) && problem.dtype != DType::kFloat64 && problem.outputs() < kMaxInt - kBlockThreads;
}

void run_on_one_lane(const Context& context, const Problem& problem) {
  with_short_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    Select::with_body<T, OneLane>(problem, [&](auto body) { launch_direct<decltype(body)>(context, problem); });
  });
}

}  // namespace

const Kernel<Problem> kGatherAnyWindowsSingle = {"gather_any_windows_single", applies_to_one_lane, run_on_one_lane};
const Kernel<Problem> kGatherAnyWindows = direct_kernel<Select>("gather_any_windows");

}  // namespace millpond::pool
