// Small windows, forward.
// Owner:      a thread owns a short column of outputs, for its lanes.
// Repeatable: it reduces each input row once, left to right, and hands it to the outputs that hold it, top to bottom.
// Cost:       rows are shared within the thread, and columns through the first-level cache.
#include "pool/cuda/bodies.cuh"
#include "pool/cuda/small_windows.cuh"

namespace millpond::pool {
namespace {

template <class Reducer, class L, class Shape>
struct SmallForward : BodyOf<typename Reducer::T, L> {
  using T = typename Reducer::T;
  static constexpr int K = Shape::kKernel;
  static constexpr int S = Shape::kStride;
  static constexpr int kRows = (L::kStaged && K > S ? 8 : 4) / S;
  static constexpr Slots kSlots = Shape::slots(Reducer::kHasPlaces);
  static constexpr bool kBackward = false;
  static constexpr bool kHasPlaces = Reducer::kHasPlaces;

  template <class Layout>
  __device__ static void run(const Layout& layout, const L& lanes, const Site& site, const Buffers<T>& buffers) {
    constexpr int R = kRows;
    const LanePointers<const T, L> input(buffers.source, layout.input, lanes);
    const Window<int> deep = sliding_window(undilated(layout.z), site.z);
    const Window<int> across = sliding_window(Shape::fixed(layout.x), site.x);
    const int top = site.y * R * S - layout.y.before;

    Reducer outputs[R];
#pragma unroll
    for (int r = 0; r < R; ++r)
      outputs[r] = Reducer::none((deep.real.begin * K + max(-top - r * S, 0)) * K + across.real.begin);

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
          if (row >= r * S && row < r * S + K && (Reducer::kIsMax || y == top + row))
            outputs[r].merge(line, (z * K + y - top - r * S) * K);
        }
      }
    }

#pragma unroll
    for (int r = 0; r < R; ++r) {
      const int y = site.y * R + r;
      if (y >= layout.y.outputs) break;
      outputs[r].finish(layout, buffers, lanes, {deep, sliding_window(Shape::fixed(layout.y), y), across}, site.z, y,
                        site.x);
    }
  }
};

struct Select {
  static constexpr bool kTakesFloat64 = false;
  static bool applies(const Problem& problem) { return has_small_windows(problem); }

  template <class T, class L, class Visit>
  static void with_body(const Problem& problem, Visit&& visit) {
    with_reducer<T, L>(problem, [&](auto* reducer) {
      with_small_windows(problem, [&](auto shape) {
        visit(SmallForward<std::remove_pointer_t<decltype(reducer)>, L, decltype(shape)>{});
      });
    });
  }
};

}  // namespace

const Kernel<Problem> kGatherSmallWindows = direct_kernel<Select>("gather_small_windows");
const StagedKernel kGatherSmallWindowsStaged = staged_kernel<Select>("gather_small_windows_staged");

}  // namespace millpond::pool
