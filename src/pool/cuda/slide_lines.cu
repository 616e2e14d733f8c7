// Long 1-D windows with stride 1, as in a moving average, and that average's gradient. Always staged.
// Owner:      a thread owns a run of results, for its lanes.
// Repeatable: see slide.cuh.
// Cost:       (k + run) / run steps per result.
#include "pool/cuda/bodies.cuh"
#include "pool/cuda/slide.cuh"

namespace millpond::pool {
namespace {

template <class Reducer, class Lanes, bool kIsGradient>
struct Line : BodyOf<typename Reducer::T, Lanes> {
  using T = typename Reducer::T;
  // An odd number of words, so that neighbouring threads use different banks.
  static constexpr int kRows = sizeof(T) == 2 ? 6 : 5;
  static constexpr bool kBackward = kIsGradient;
  static constexpr bool kHasPlaces = Reducer::kHasPlaces;

  template <class Layout>
  __device__ static void run(const Layout& layout, const Lanes& lanes, const Site& site, const Buffers<T>& buffers) {
    const Axis<int> axis = kIsGradient ? mirrored(layout.y) : Axis<int>{layout.y};
    const auto& from = kIsGradient ? layout.output : layout.input;
    const LanePointers<const T, Lanes> source(buffers.source, from, lanes);
    const int first = site.y * kRows;
    const int origin = first - axis.before;
    const auto read = [&](int at) { return Reducer::read(source, from.at(site.z, 0, 0) + at, at - origin); };
    const auto emit = [&](int r, Reducer result) {
      if constexpr (kIsGradient) {
        result.scale(reciprocal(static_cast<float>(layout.divisor.fixed != 0 ? layout.divisor.fixed : axis.taps)));
        LanePointers<T, Lanes>(buffers.result, layout.input, lanes)
            .store(layout.input.at(site.z, 0, 0) + first + r, cuda::narrow_pack<T>(result.sum));
      } else {
        result.shift_places(-r);
        result.finish(layout, buffers, lanes,
                      {unit_window(), sliding_window(undilated(layout.y), first + r), unit_window()}, site.z, first + r,
                      0);
      }
    };
    slide<Reducer, kRows>(
        axis.taps, min(kRows, axis.outputs - first),
        [&](int t) { return read_padded<Reducer>(origin + t, axis.length, read); }, emit);
  }
};

struct Select {
  template <class T, class L, class Visit>
  static void with_body(const Problem& problem, Visit&& visit) {
    if (problem.writes_input_side()) return visit(Line<Sum<T, L>, L, true>{});
    with_reducer<T, L>(problem,
                       [&](auto* reducer) { visit(Line<std::remove_pointer_t<decltype(reducer)>, L, false>{}); });
  }
};

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  const bool has_one_divisor = p.divisor.fixed != 0 || p.divisor.counts_padding != 0 || p.x.before + p.x.after == 0;
  return p.rank == 1 && p.x.stride == 1 && pads_less_than_kernel(p) && problem.operation != Operation::kMaxBackward &&
         (has_one_divisor || !problem.writes_input_side()) && staged_sites<Select>(problem) > 0;
}

void run(const Context& context, const Problem& problem) { run_staged<Select>(context, problem); }

}  // namespace

const Kernel<Problem> kSlideLines = {"slide_lines", applies, run};

}  // namespace millpond::pool
