// Small windows, backward, written as a gather.
// Owner:      a thread owns a patch of the input gradient, one stride wide and a few rows high, for its lanes.
// Repeatable: it reads each window that meets the patch once, in row-major order, and stores each element once.
// Cost:       which tap of which window falls on which element is known at compile time.
#include "pool/cuda/bodies.cuh"
#include "pool/cuda/small_windows.cuh"

namespace millpond::pool {
namespace {

template <class Real>
__device__ Real inverse_count(Divisor divisor, Window<int> window) {
  return divisor.fixed != 0 ? Real(1) : reciprocal(static_cast<Real>(counted_taps(divisor, window)));
}

// The two columns of a planar patch go out in one store if they can.
template <class T, class L, class Layout, int S>
__device__ void store_row(const LanePointers<T, L>& result, const Layout& layout, int offset, int columns,
                          const Pack<float, L::kCount> (&row)[S]) {
  if (S == 2 && !L::kAdjacent && layout.paired_input) {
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
struct SmallBackward : BodyOf<T, L> {
  static constexpr int K = Shape::kKernel;
  static constexpr int S = Shape::kStride;
  static constexpr int V = L::kCount;
  static constexpr int kRows = L::kAdjacent ? 4 / S : 4;
  static constexpr int kColumns = S;
  static constexpr bool kShiftsRows = true;
  static constexpr Slots kSlots = Shape::slots(kIsMax);
  static constexpr bool kBackward = true;
  static constexpr bool kHasPlaces = kIsMax;

  template <class Layout>
  __device__ static void run(const Layout& layout, const L& lanes, const Site& site, const Buffers<T>& buffers) {
    constexpr int R = kRows;
    const LanePointers<const T, L> gradients(buffers.source, layout.output, lanes);
    const LanePointers<const Byte, L> places(buffers.places, layout.positions, lanes);
    const Range<int> depths = has_extent(layout.z) ? outputs_near<int>(kSliding, layout.z, site.z) : Range<int>{0, 1};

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
          const float share =
              depth_share * inverse_count<float>(layout.divisor, sliding_window(Shape::fixed(layout.y), y));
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
      store_row(result, layout, layout.input.at(site.z, y, site.x * S), layout.x.length - site.x * S, patch[r]);
    }
  }
};

struct Select {
  static constexpr bool kTakesFloat64 = false;
  static bool applies(const Problem& problem) {
    const Params& p = problem.params;
    return has_small_windows(problem) && p.recorded != kIndices && !(is_small(problem, 2, 2) && p.x.before > 0);
  }

  template <class T, class L, class Visit>
  static void with_body(const Problem& problem, Visit&& visit) {
    const auto with_phase = [&](auto shape, auto phase) {
      if (problem.operation == Operation::kMaxBackward)
        return visit(SmallBackward<T, L, decltype(shape), phase(), true>{});
      visit(SmallBackward<T, L, decltype(shape), phase(), false>{});
    };
    if (is_small(problem, 3, 2) && problem.params.x.before == 1)
      return with_phase(Small<3, 2>{}, std::integral_constant<int, 1>{});
    with_small_windows(problem, [&](auto shape) { with_phase(shape, std::integral_constant<int, 0>{}); });
  }
};

}  // namespace

const Kernel<Problem> kGatherSmallWindowsBackward = direct_kernel<Select>("gather_small_windows");
const StagedKernel kGatherSmallWindowsBackwardStaged = staged_kernel<Select>("gather_small_windows_staged");

}  // namespace millpond::pool
