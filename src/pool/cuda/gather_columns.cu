// Short windows of any shape, forward, where working out a window costs as much as reading it.
// Owner:      a thread owns a short column of outputs, for its lanes.
// Repeatable: it scans each window's real taps in row-major order.
// Cost:       the column's windows are scanned in step, so they share the loops, and their loads are in flight
//             together.
#include "pool/cuda/bodies.cuh"

namespace millpond::pool {
namespace {

template <class Reducer, class L>
struct ColumnForward : BodyOf<typename Reducer::T, L> {
  using T = typename Reducer::T;
  static constexpr int kRows = 4;
  static constexpr bool kBackward = false;
  static constexpr bool kHasPlaces = Reducer::kHasPlaces;

  template <class Layout>
  __device__ static void run(const Layout& layout, const L& lanes, const Site& site, const Buffers<T>& buffers) {
    constexpr int R = kRows;
    const LanePointers<const T, L> input(buffers.source, layout.input, lanes);
    const Window<int> deep = has_extent(layout.z) ? window_at(layout.placement, layout.z, site.z) : unit_window();
    const Window<int> across = window_at(layout.placement, layout.x, site.x);
    Window<int> down[R];
    Reducer results[R];
    int most_rows = 0;
#pragma unroll
    for (int r = 0; r < R; ++r) {
      down[r] = window_at(layout.placement, layout.y, min(site.y * R + r, layout.y.outputs - 1));
      most_rows = max(most_rows, down[r].real.end - down[r].real.begin);
      results[r] =
          Reducer::none((deep.real.begin * layout.y.taps + down[r].real.begin) * layout.x.taps + across.real.begin);
    }

#pragma unroll 1
    for (int z = deep.real.begin; z < deep.real.end; ++z) {
#pragma unroll 1
      for (int row = 0; row < most_rows; ++row) {
        // A shorter window reads its last row again, which changes no maximum. A sum skips it.
        int offsets[R], places[R];
#pragma unroll
        for (int r = 0; r < R; ++r) {
          const int y = min(down[r].real.begin + row, down[r].real.end - 1);
          offsets[r] = layout.input.at(deep.origin + z * layout.z.dilation, down[r].origin + y * layout.y.dilation,
                                       across.origin);
          places[r] = (z * layout.y.taps + y) * layout.x.taps;
        }
        int x = across.real.begin;
        const auto take_columns = [&](auto count) {
          Reducer taps[count()][R];
#pragma unroll
          for (int at = 0; at < count() * R; ++at) {
            const int column = x + at / R;
            taps[at / R][at % R] = Reducer::read(input, offsets[at % R] + column * layout.x.dilation * layout.input.x,
                                                 places[at % R] + column);
          }
#pragma unroll
          for (int at = 0; at < count() * R; ++at) {
            const int r = at % R;
            if (Reducer::kIsMax || down[r].real.begin + row < down[r].real.end) results[r].merge(taps[at / R][r]);
          }
          x += count();
        };
        // As many loads in flight as there are registers for.
        if constexpr (Reducer::kIsMax && !kHasPlaces) {
#pragma unroll 1
          while (across.real.end - x >= 3) take_columns(std::integral_constant<int, 3>{});
        }
#pragma unroll 1
        while (across.real.end - x >= 2) take_columns(std::integral_constant<int, 2>{});
        if (x < across.real.end) take_columns(std::integral_constant<int, 1>{});
      }
    }

#pragma unroll
    for (int r = 0; r < R; ++r) {
      const int y = site.y * R + r;
      if (y < layout.y.outputs) results[r].finish(layout, buffers, lanes, {deep, down[r], across}, site.z, y, site.x);
    }
  }
};

struct Select {
  static constexpr bool kTakesFloat64 = false;

  // Every window must hold a real element.
  static bool applies(const Problem& problem) {
    const Params& p = problem.params;
    for (const Axis<Long>& axis : {p.z, p.y, p.x}) {
      if (greater(axis.before, axis.after) >= axis.taps || (axis.before > 0 && axis.length < axis.dilation))
        return false;
    }
    return problem.dtype != DType::kFloat64 && kernel_volume(problem) <= kMostTrackedPlaces;
  }

  template <class T, class L, class Visit>
  static void with_body(const Problem& problem, Visit&& visit) {
    with_reducer<T, L>(problem,
                       [&](auto* reducer) { visit(ColumnForward<std::remove_pointer_t<decltype(reducer)>, L>{}); });
  }
};

}  // namespace

const Kernel<Problem> kGatherColumns = direct_kernel<Select>("gather_columns");
const StagedKernel kGatherColumnsStaged = staged_kernel<Select>("gather_columns_staged");

}  // namespace millpond::pool
