// Small windows, forward.
// Owner:      a thread owns a short column of outputs, for its lanes.
// Repeatable: it reduces each input row once, left to right, and hands it to the outputs that hold it, top to bottom.
// Cost:       rows are shared within the thread, and columns through the first-level cache.
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"
#include "pool/cuda/small.cuh"

namespace millpond::pool {
namespace {

// Enough outputs to repay the set-up, which costs most where lanes are few and each has its own address.
template <class Shape, class L>
constexpr int kRows = (L::kAdjacent ? 4 : 8) / Shape::kStride;

template <class Reducer, class L, class Shape>
__global__ void __launch_bounds__(kBlockThreads)
    small_forward(const __grid_constant__ Layout layout, const Sites sites, const Buffers<typename Reducer::T> buffers) {
  using T = typename Reducer::T;
  constexpr int K = Shape::kKernel;
  constexpr int S = Shape::kStride;
  constexpr int R = kRows<Shape, L>;
  const int number = blockIdx.x * kBlockThreads + threadIdx.x;
  if (number >= sites.count) return;
  const Site site(layout, sites, number);
  const L lanes(layout, site.image, site.group);
  const LanePointers<const T, L> input(buffers.source, layout.input, lanes);
  const Window<int> deep = sliding_window(undilated(layout.z), site.z);
  const Window<int> across = sliding_window(Shape::fixed(layout.x), site.x);
  const int top = site.y * R * S - layout.y.before;

  Reducer outputs[R];
#pragma unroll
  for (int r = 0; r < R; ++r) outputs[r] = Reducer::none((deep.real.begin * K + max(-top - r * S, 0)) * K + across.real.begin);

  // A tap on padding reads the nearest element. A maximum sees that one twice, under its own place; a sum skips it.
#pragma unroll 1
  for (int z = deep.real.begin; z < deep.real.end; ++z) {
#pragma unroll
    for (int row = 0; row < (R - 1) * S + K; ++row) {
      const int y = clamped(top + row, 0, layout.y.length - 1);
      Reducer line = Reducer::none(0);
#pragma unroll
      for (int column = 0; column < K; ++column) {
        const int x = clamped(across.origin + column, 0, layout.x.length - 1);
        const Reducer tap = Reducer::read(input, layout.input.at(deep.origin + z, y, x), x - across.origin);
        if (Reducer::kIsMax && column == 0) {
          line = tap;
        } else if (Reducer::kIsMax || x == across.origin + column) {
          line.merge(tap);
        }
      }
#pragma unroll
      for (int r = 0; r < R; ++r) {
        if (row >= r * S && row < r * S + K && (Reducer::kIsMax || y == top + row)) outputs[r].merge(line, (z * K + y - top - r * S) * K);
      }
    }
  }

#pragma unroll
  for (int r = 0; r < R; ++r) {
    const int y = site.y * R + r;
    if (y >= layout.y.outputs) break;
    outputs[r].finish(layout, buffers, lanes, {deep, sliding_window(Shape::fixed(layout.y), y), across}, site.z, y, site.x);
  }
}

template <class Reducer, class L, class Shape>
void launch(const Context& context, const Problem& problem, Reducer*, L*, Shape) {
  const Layout layout = layout_of(problem, L::kCount, L::kAdjacent);
  const Sites sites(layout, layout.z.outputs, ceil_div(layout.y.outputs, kRows<Shape, L>), layout.x.outputs);
  cuda::launch(context, small_forward<Reducer, L, Shape>, cuda::grid_for(sites.count, kBlockThreads), layout, sites,
               Buffers<typename Reducer::T>(problem));
}

}  // namespace

bool small_forward_applies(const Problem& problem) { return has_small_windows(problem); }

void run_small_forward(const Context& context, const Problem& problem) {
  with_short_float_type(problem.dtype, [&](auto element) {
    with_reducer<decltype(element)>(problem, [&](auto* reducer, auto* lanes) {
      with_small_windows(problem, [&](auto shape) { launch(context, problem, reducer, lanes, shape); });
    });
  });
}

}  // namespace millpond::pool
