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
  static constexpr bool kDilatesRows = Shape::kIsDilated;
  static constexpr bool kBackward = false;
  static constexpr bool kHasPlaces = Reducer::kHasPlaces;

  template <class Layout>
  __device__ static void run(const Layout& layout, const L& lanes, const Site& site, const Buffers<T>& buffers) {
    constexpr int R = kRows;
    const LanePointers<const T, L> input(buffers.source, layout.input, lanes);
    const Window<int> deep = sliding_window(undilated(layout.z), site.z);
    const Window<int> across = sliding_window(Shape::fixed(layout.x), site.x);
    const int2 apart = {Shape::fixed(layout.x).dilation, Shape::fixed(layout.y).dilation};
    int band = site.y;
    const int phase = kDilatesRows ? layout.y.by_dilation.peel(band) : 0;
    const int first = band * R * apart.y + phase;
    if (kDilatesRows && first >= layout.y.outputs) return;
    const int top = first * S - layout.y.before;

    Reducer outputs[R];
#pragma unroll
    for (int r = 0; r < R; ++r) {
      const int first_real_row = max(Shape::nearest_tap(layout.y, top, 0) - r * S, 0);
      outputs[r] = Reducer::none((deep.real.begin * K + first_real_row) * K + across.real.begin);
    }

    // A tap on padding reads the nearest real one. A maximum sees that one twice, under its own place; a sum skips it.
#pragma unroll 1
    for (int z = deep.real.begin; z < deep.real.end; ++z) {
#pragma unroll
      for (int row = 0; row < (R - 1) * S + K; ++row) {
        const int y = Shape::nearest_tap(layout.y, top, row);
        Reducer line = Reducer::none(0);
#pragma unroll
        for (int column = 0; column < K; ++column) {
          const int x = Shape::nearest_tap(layout.x, across.origin, column);
          const Reducer tap =
              Reducer::read(input, layout.input.at(deep.origin + z, top + y * apart.y, across.origin + x * apart.x), x);
          if (Reducer::kIsMax && column == 0) {
            line = tap;
          } else if (Reducer::kIsMax || x == column) {
            line.merge(tap);
          }
        }
#pragma unroll
        for (int r = 0; r < R; ++r) {
          if (row >= r * S && row < r * S + K && (Reducer::kIsMax || y == row))
            outputs[r].merge(line, (z * K + y - r * S) * K);
        }
      }
    }

#pragma unroll
    for (int r = 0; r < R; ++r) {
      const int y = first + r * apart.y;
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

struct SelectDilated {
  static constexpr bool kTakesFloat64 = false;

  // Every window must hold a real element, and the last band of rows may not add many threads.
  static bool applies(const Problem& problem) {
    const Params& p = problem.params;
    for (const Axis<Long>& axis : {p.y, p.x}) {
      if (greater(axis.before, axis.after) > (axis.taps - 1) * axis.dilation || axis.length < axis.dilation)
        return false;
    }
    return problem.operation == Operation::kMax && problem.dtype != DType::kFloat64 && p.placement == kSliding &&
           (is_small(problem, 2, 1) || is_small(problem, 3, 1)) && p.z.taps == 1 && p.z.before + p.z.after == 0 &&
           p.y.dilation <= p.y.outputs;
  }

  template <class T, class L, class Visit>
  static void with_body(const Problem& problem, Visit&& visit) {
    const auto with_shape = [&](auto shape) {
      problem.params.recorded == kNoPositions ? visit(SmallForward<Largest<T, L, false>, L, decltype(shape)>{})
                                              : visit(SmallForward<Largest<T, L, true>, L, decltype(shape)>{});
    };
    is_small(problem, 2, 1) ? with_shape(Dilated<2>{}) : with_shape(Dilated<3>{});
  }
};

}  // namespace

const Kernel<Problem> kGatherSmallWindowsDilated = direct_kernel<SelectDilated>("gather_small_windows_dilated");
const Kernel<Problem> kGatherSmallWindows = direct_kernel<Select>("gather_small_windows");
const StagedKernel kGatherSmallWindowsStaged = staged_kernel<Select>("gather_small_windows_staged");

}  // namespace millpond::pool
