// Small windows, backward, written as a gather.
// Owner:      a thread owns a patch of the input gradient, one stride wide and a few rows high, for its lanes.
// Repeatable: it reads each window that meets the patch once, in row-major order, and stores each element once.
// Cost:       which tap of which window falls on which element is known at compile time.
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"
#include "pool/cuda/small.cuh"

namespace millpond::pool {
namespace {

template <class Shape, class L>
constexpr int kPatchRows = (L::kAdjacent ? 4 / Shape::kStride : 8);

template <class Real>
__device__ Real inverse_count(Divisor divisor, Window<int> window) {
  return divisor.fixed != 0 ? Real(1) : reciprocal(static_cast<Real>(counted_taps(divisor, window)));
}

// With `in_pairs`, the two columns of a planar patch are adjacent and aligned, and go out in one store.
template <class T, class L, int S>
__device__ void store_row(const LanePointers<T, L>& result, const Layout& layout, int offset, int columns, bool in_pairs,
                          const Pack<float, L::kCount> (&row)[S]) {
  if (S == 2 && !L::kAdjacent && in_pairs) {
#pragma unroll
    for (int v = 0; v < (L::kAdjacent ? 1 : L::kCount); ++v) {
      const Pack<T, 2> pair = cuda::narrow_pack<T>(Pack<float, 2>{{row[0][v], row[S - 1][v]}});
      if (result.real[v]) cuda::store_pack(result.at(v, offset), pair);
    }
  } else {
#pragma unroll
    for (int i = 0; i < S; ++i) {
      if (i < columns) result.store(offset + i * layout.input.x, cuda::narrow_pack<T>(row[i]));
    }
  }
}

// Patches start at multiples of the stride: columns from 0, to align the stores, and rows from the top of the padding.
// kPhase is the left padding modulo the stride.
template <class T, class L, class Shape, int kPhase, bool kIsMax>
__global__ void __launch_bounds__(kBlockThreads)
    small_backward(const __grid_constant__ Layout layout, const Sites sites, const Buffers<T> buffers, bool in_pairs) {
  constexpr int K = Shape::kKernel;
  constexpr int S = Shape::kStride;
  constexpr int R = kPatchRows<Shape, L>;
  constexpr int V = L::kCount;
  const int number = blockIdx.x * kBlockThreads + threadIdx.x;
  if (number >= sites.count) return;
  const Site site(layout, sites, number);
  const L lanes(layout, site.image, site.group);
  const LanePointers<const T, L> gradients(buffers.source, layout.output, lanes);
  const LanePointers<const Byte, L> places(buffers.places, layout.positions, lanes);
  const Range<int> depths = layout.z.length + layout.z.outputs > 2 ? outputs_near<int>(kSliding, layout.z, site.z) : Range<int>{0, 1};

  Pack<float, V> patch[R][S] = {};
#pragma unroll 1
  for (int z = depths.begin; z < depths.end; ++z) {
    const Window<int> deep = sliding_window(undilated(layout.z), z);
    const int first_place = (site.z - deep.origin) * K * K;
    const float depth_share = layout.divisor.fixed != 0 ? reciprocal(static_cast<float>(layout.divisor.fixed))
                                                        : inverse_count<float>(layout.divisor, deep);
#pragma unroll
    for (int down = -((K - 1) / S); down < R / S; ++down) {
      const int y = site.y * (R / S) + down;
      Pack<float, V> line[S] = {};
#pragma unroll
      for (int right = -((K - 1 - kPhase) / S); right <= (S - 1 + kPhase) / S; ++right) {
        const int x = site.x + layout.x.before / S + right;
        const bool exists = unsigned(y) < unsigned(layout.y.outputs) && unsigned(x) < unsigned(layout.x.outputs);
        const int near_y = clamped(y, 0, layout.y.outputs - 1);
        const int near_x = clamped(x, 0, layout.x.outputs - 1);
        const auto gradient = gradients.template load_as<float>(layout.output.at(z, near_y, near_x));
        Pack<int, V> winner;
        if constexpr (kIsMax) winner = places.template load_as<int>(layout.positions.at(z, near_y, near_x));
#pragma unroll
        for (int i = 0; i < S; ++i) {
          const int column_tap = i + kPhase - S * right;
          if (column_tap < 0 || column_tap >= K) continue;
          if constexpr (kIsMax) {
#pragma unroll
            for (int row_tap = greater(0, -S * down); row_tap < lesser(K, R - S * down); ++row_tap) {
              const int place = exists ? first_place + row_tap * K + column_tap : -1;
#pragma unroll
              for (int v = 0; v < V; ++v) {
                if (winner[v] == place) patch[S * down + row_tap][i][v] += gradient[v];
              }
            }
          } else {
            const float share = inverse_count<float>(layout.divisor, sliding_window(Shape::fixed(layout.x), x));
            if (exists) cuda::add_scaled(line[i], share, gradient);
          }
        }
      }
      if constexpr (!kIsMax) {
        const float share = depth_share * inverse_count<float>(layout.divisor, sliding_window(Shape::fixed(layout.y), y));
#pragma unroll
        for (int row_tap = greater(0, -S * down); row_tap < lesser(K, R - S * down); ++row_tap) {
#pragma unroll
          for (int i = 0; i < S; ++i) cuda::add_scaled(patch[S * down + row_tap][i], share, line[i]);
        }
      }
    }
  }

  const LanePointers<T, L> result(buffers.result, layout.input, lanes);
#pragma unroll
  for (int r = 0; r < R; ++r) {
    const int y = site.y * R + r - layout.y.before;
    if (unsigned(y) >= unsigned(layout.y.length)) continue;
    store_row(result, layout, layout.input.at(site.z, y, site.x * S), layout.x.length - site.x * S, in_pairs, patch[r]);
  }
}

template <class T, int kPhase, class L, class Shape>
void launch(const Context& context, const Problem& problem, L*, Shape) {
  const Layout layout = layout_of(problem, L::kCount, L::kAdjacent);
  const Sites sites(layout, layout.z.length, ceil_div(layout.y.length + layout.y.before, kPatchRows<Shape, L>),
                    ceil_div(layout.x.length, Shape::kStride));
  const auto kernel = problem.operation == Operation::kMaxBackward ? small_backward<T, L, Shape, kPhase, true>
                                                                   : small_backward<T, L, Shape, kPhase, false>;
  const Strides& s = layout.input;
  const bool in_pairs = s.x == 1 && (layout.x.length | s.n | s.c | s.z | s.y) % 2 == 0 && cuda::is_aligned(problem.result, 2 * sizeof(T));
  cuda::launch(context, kernel, cuda::grid_for(sites.count, kBlockThreads), layout, sites, Buffers<T>(problem), in_pairs);
}

}  // namespace

bool small_backward_applies(const Problem& problem) {
  const Params& p = problem.params;
  return has_small_windows(problem) && p.recorded != kIndices && !(is_small(problem, 2, 2) && p.x.before > 0);
}

void run_small_backward(const Context& context, const Problem& problem) {
  with_short_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    with_lanes<T>(problem, [&](auto* lanes) {
      if (is_small(problem, 3, 2) && problem.params.x.before == 1) return launch<T, 1>(context, problem, lanes, Small<3, 2>{});
      with_small_windows(problem, [&](auto shape) { launch<T, 0>(context, problem, lanes, shape); });
    });
  });
}

}  // namespace millpond::pool
