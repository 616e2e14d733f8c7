// Windows of any kind, backward, written as a gather.
// Owner:      a thread owns a short column of the input gradient, for its lanes.
// Repeatable: it reads each window that meets the column once, in row-major order, and stores each element once.
// Cost:       grows with the number of windows over an element, not with their size.
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"

namespace millpond::pool {
namespace {

// 32 sums per thread.
template <class T, class L>
constexpr int kRows = (sizeof(T) == 8 ? 16 : 32) / L::kCount;

template <class T, class L, bool kIsMax, int R>
__global__ void __launch_bounds__(kBlockThreads)
    any_backward(const __grid_constant__ Layout layout, const Sites sites, const Buffers<T> buffers) {
  using Real = Wide<T>;
  constexpr int V = L::kCount;
  const int number = blockIdx.x * kBlockThreads + threadIdx.x;
  if (number >= sites.count) return;
  const Site site(layout, sites, number);
  const L lanes(layout, site.image, site.group);
  const LanePointers<const T, L> gradients(buffers.source, layout.output, lanes);
  const bool by_index = kIsMax && layout.recorded == kIndices;
  const int placement = layout.placement;
  const int top = site.y * R;
  const int bottom = min(top + R, layout.y.length) - 1;
  const Range<int> only = {0, 1};
  const Range<int> depths = layout.z.length + layout.z.outputs > 2 ? outputs_near(placement, layout.z, site.z) : only;
  const Range<int> rows = layout.y.length + layout.y.outputs > 2 ? Range<int>{outputs_near(placement, layout.y, top).begin,
                                                                               outputs_near(placement, layout.y, bottom).end}
                                                                 : only;
  const Range<int> columns = outputs_near(placement, layout.x, site.x);

  Pack<Real, V> sums[R] = {};
  for (int z = depths.begin; z < depths.end; ++z) {
    const Window<int> deep = window_at(layout.z.length + layout.z.outputs > 2 ? placement : kSliding, layout.z, z);
    const int depth_tap = by_index ? 0 : tap_on(layout.z, deep, site.z);
    if (depth_tap < 0 || depth_tap >= deep.real.end) continue;
    for (int y = rows.begin; y < rows.end; ++y) {
      // What a winner equals if it is in each row, but for its column; or whether an average covers the row.
      constexpr int kNever = -(1 << 30);
      const Window<int> down = window_at(placement, layout.y, y);
      int row_keys[R];
#pragma unroll
      for (int r = 0; r < R; ++r) {
        const int tap = tap_on(layout.y, down, top + r);
        const bool covered = tap >= 0 && tap < down.real.end;
        row_keys[r] = by_index  ? (site.z * layout.y.length + top + r) * layout.x.length
                      : covered ? (kIsMax ? (depth_tap * layout.y.kernel + tap) * layout.x.kernel : 0)
                                : kNever;
      }
      Pack<Real, V> line = {};
      for (int x = columns.begin; x < columns.end; ++x) {
        const Window<int> across = window_at(placement, layout.x, x);
        const int column_key = by_index ? site.x : tap_on(layout.x, across, site.x);
        if (column_key < 0) continue;
        const auto gradient = gradients.template load_as<Real>(layout.output.at(z, y, x));
        if constexpr (kIsMax) {
          const int position = layout.positions.at(z, y, x);
          const Pack<int, V> winner =
              by_index ? LanePointers<const Long, L>(buffers.indices, layout.positions, lanes).template load_as<int>(position)
                       : LanePointers<const Byte, L>(buffers.places, layout.positions, lanes).template load_as<int>(position);
#pragma unroll
          for (int v = 0; v < V; ++v) {
#pragma unroll
            for (int r = 0; r < R; ++r) {
              if (winner[v] - column_key == row_keys[r]) sums[r][v] += gradient[v];
            }
          }
        } else {
          cuda::add_scaled(line, reciprocal(divisor_of<Real>(layout.divisor, deep, down, across)), gradient);
        }
      }
      if constexpr (!kIsMax) {
#pragma unroll
        for (int r = 0; r < R; ++r) {
          if (row_keys[r] != kNever) cuda::add_to(sums[r], line);
        }
      }
    }
  }

  const LanePointers<T, L> result(buffers.result, layout.input, lanes);
#pragma unroll
  for (int r = 0; r < R; ++r) {
    if (top + r <= bottom) result.store(layout.input.at(site.z, top + r, site.x), cuda::narrow_pack<T>(sums[r]));
  }
}

template <class T, int R, class L>
void launch(const Context& context, const Problem& problem, L*) {
  const Layout layout = layout_of(problem, L::kCount, L::kAdjacent);
  const Sites sites(layout, layout.z.length, ceil_div(layout.y.length, R), layout.x.length);
  const auto kernel = problem.operation == Operation::kMaxBackward ? any_backward<T, L, true, R> : any_backward<T, L, false, R>;
  cuda::launch(context, kernel, cuda::grid_for(sites.count, kBlockThreads), layout, sites, Buffers<T>(problem));
}

}  // namespace

void run_any_backward(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    with_lanes<T>(problem, [&](auto* lanes) {
      if (problem.params.y.length == 1) return launch<T, 1>(context, problem, lanes);
      launch<T, kRows<T, std::remove_pointer_t<decltype(lanes)>>>(context, problem, lanes);
    });
  });
}

}  // namespace millpond::pool
