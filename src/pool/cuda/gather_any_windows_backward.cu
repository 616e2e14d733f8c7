// Windows of any kind, backward, written as a gather.
// Owner:      a thread owns a short column of the input gradient, for its lanes.
// Repeatable: it reads each window that meets the column once, in row-major order, and stores each element once.
// Cost:       grows with the number of windows over an element, not with their size.
#include "pool/cuda/bodies.cuh"
#include "pool/cuda/covering.cuh"

namespace millpond::pool {
namespace {

template <class T, class L, Operation kOperation, int R>
struct AnyBackward : BodyOf<T, L> {
  using Real = Wide<T>;
  static constexpr bool kIsMax = kOperation == Operation::kMaxBackward;
  static constexpr bool kIsLp = kOperation == Operation::kLpBackward;
  using Gradient = std::conditional_t<kIsLp, Real, T>;  // Lp pooling reads the factors of gather_powers.cu.
  static constexpr int V = L::kCount;
  static constexpr int kRows = R;
  static constexpr bool kBackward = true;
  static constexpr bool kHasPlaces = kIsMax;

  template <class Layout>
  __device__ static void run(const Layout& layout, const L& lanes, const Site& site, const Buffers<T>& buffers) {
    const LanePointers<const Gradient, L> gradients(reinterpret_cast<const Gradient*>(buffers.source), layout.output,
                                                    lanes);
    const bool by_index = kIsMax && layout.recorded == kIndices;
    const int placement = layout.placement;
    const int top = site.y * R;
    const int bottom = min(top + R, layout.y.length) - 1;
    const Covering depths = covering(placement, layout.z, site.z);
    const Covering rows = R == 1 ? covering(placement, layout.y, top)
                                 : Covering{outputs_near(placement, layout.y, top).begin,
                                            outputs_near(placement, layout.y, bottom).end, 1};
    const Covering columns = covering(placement, layout.x, site.x);
    Pack<T, V> inputs[R];
    if constexpr (kIsLp) {
#pragma unroll
      for (int r = 0; r < R; ++r) {
        inputs[r] = LanePointers<const T, L>(buffers.extra, layout.extra, lanes)
                        .load(layout.extra.at(site.z, min(top + r, bottom), site.x));
      }
    }

    Pack<Real, V> sums[R] = {};
    for (int z = depths.begin; z < depths.end; z += depths.step) {
      const Window<int> deep = window_at(has_extent(layout.z) ? placement : kSliding, layout.z, z);
      const int depth_tap = by_index ? 0 : tap_on(layout.z, deep, site.z);
      if (depth_tap >= deep.real.end) continue;
      for (int y = rows.begin; y < rows.end; y += rows.step) {
        // What a winner equals if it is in each row, but for its column; or whether an average covers the row.
        constexpr int kNever = -(1 << 30);
        const Window<int> down = window_at(placement, layout.y, y);
        int row_keys[R];
#pragma unroll
        for (int r = 0; r < R; ++r) {
          const int tap = top + r >= down.origin ? tap_on(layout.y, down, top + r) : -1;
          const bool covered = tap >= 0 && tap < down.real.end;
          row_keys[r] = by_index  ? (site.z * layout.y.length + top + r) * layout.x.length
                        : covered ? (kIsMax ? (depth_tap * layout.y.taps + tap) * layout.x.taps : 0)
                                  : kNever;
        }
        Pack<Real, V> line = {};
        for (int x = columns.begin; x < columns.end; x += columns.step) {
          const Window<int> across = window_at(placement, layout.x, x);
          const int column_key = by_index ? site.x : tap_on(layout.x, across, site.x);
          const auto gradient = gradients.template load_as<Real>(layout.output.at(z, y, x));
          if constexpr (kIsMax) {
            const int position = layout.positions.at(z, y, x);
            const Pack<int, V> winner = by_index ? LanePointers<const Long, L>(buffers.indices, layout.positions, lanes)
                                                       .template load_as<int>(position)
                                                 : LanePointers<const Byte, L>(buffers.places, layout.positions, lanes)
                                                       .template load_as<int>(position);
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
      if constexpr (kIsLp) {
        const auto slopes = powers_of(cuda::widen_pack(inputs[r]), as_wide(layout.norm, Real(0)) - 1);
#pragma unroll
        for (int v = 0; v < V; ++v) sums[r][v] *= slopes[v];
      }
      if (top + r <= bottom) result.store(layout.input.at(site.z, top + r, site.x), cuda::narrow_pack<T>(sums[r]));
    }
  }
};

struct Select {
  static constexpr bool kTakesFloat64 = true;
  static bool applies(const Problem& /*problem*/) { return true; }

  template <class T, class L, class Visit>
  static void with_body(const Problem& problem, Visit&& visit) {
    const auto with_rows = [&](auto rows) {
      if (problem.operation == Operation::kMaxBackward)
        return visit(AnyBackward<T, L, Operation::kMaxBackward, rows()>{});
      if (problem.operation == Operation::kLpBackward)
        return visit(AnyBackward<T, L, Operation::kLpBackward, ceil_div(rows(), 2)>{});
      visit(AnyBackward<T, L, Operation::kAverageBackward, rows()>{});
    };
    // About 32 registers of sums.
    if (problem.params.y.length == 1 || problem.params.y.dilation > 2) {
      with_rows(std::integral_constant<int, 1>{});
    } else {
      with_rows(std::integral_constant<int, 128 / sizeof(Wide<T>) / L::kCount>{});
    }
  }
};

}  // namespace

const Kernel<Problem> kGatherAnyWindowsBackward = direct_kernel<Select>("gather_any_windows");

}  // namespace millpond::pool
