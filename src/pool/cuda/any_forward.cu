// Sliding and adaptive windows of any size and dilation, forward.
// Owner:      a thread owns one output, for its lanes.
// Repeatable: it scans the window's real taps in row-major order.
// Cost:       every tap is a load, so overlap is left to the caches.
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"

namespace millpond::pool {
namespace {

constexpr int kLoadsInFlight = 4;

template <class Reducer, class L>
__global__ void __launch_bounds__(kBlockThreads)
    any_forward(const __grid_constant__ Layout layout, const Sites sites, const Buffers<typename Reducer::T> buffers) {
  const int number = blockIdx.x * kBlockThreads + threadIdx.x;
  if (number >= sites.count) return;
  const Site site(layout, sites, number);
  const L lanes(layout, site.image, site.group);
  const LanePointers<const typename Reducer::T, L> input(buffers.source, layout.input, lanes);
  const OutputWindows w{window_at(layout.placement, layout.z, site.z), window_at(layout.placement, layout.y, site.y),
                        window_at(layout.placement, layout.x, site.x)};
  const int rows = max(w.y.real.end - w.y.real.begin, 0);
  const int columns = max(w.x.real.end - w.x.real.begin, 0);
  const int column_step = layout.x.dilation * layout.input.x;
  const auto first_place = [&](int z) { return (z * layout.y.kernel + w.y.real.begin) * layout.x.kernel + w.x.real.begin; };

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
        place += wraps ? layout.x.kernel - (columns - 1) : 1;
        column = wraps ? 0 : column;
      }
#pragma unroll
      for (int t = 0; t < kLoadsInFlight; ++t) {
        if (Reducer::kIsMax || t < left) result.merge(taps[t]);
      }
    }
  }
  result.finish(layout, buffers, lanes, w, site.z, site.y, site.x);
}

template <class Reducer, class L>
void launch(const Context& context, const Problem& problem, Reducer*, L*) {
  const Layout layout = layout_of(problem, L::kCount, L::kAdjacent);
  const Sites sites(layout, layout.z.outputs, layout.y.outputs, layout.x.outputs);
  cuda::launch(context, any_forward<Reducer, L>, cuda::grid_for(sites.count, kBlockThreads), layout, sites,
               Buffers<typename Reducer::T>(problem));
}

}  // namespace

bool any_forward_applies(const Problem& problem) { return kernel_volume(problem) <= kMostTrackedPlaces; }

void run_any_forward(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    with_reducer<decltype(element)>(problem, [&](auto* reducer, auto* lanes) { launch(context, problem, reducer, lanes); });
  });
}

}  // namespace millpond::pool
