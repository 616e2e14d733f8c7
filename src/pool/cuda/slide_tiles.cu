// Large windows with stride 1: along the rows, then down the columns. An average's gradient is the same sum, mirrored.
// Owner:      a block owns a tile of the result; in each pass a thread owns four neighbouring results.
// Repeatable: see slide.cuh.
// Cost:       (k + 4) / 4 steps per result for each side k of the window.
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/slide.cuh"
#include "pool/cuda/tiles.cuh"

namespace millpond::pool {
namespace {

constexpr int kRun = 4;

struct Passes {
  Tiles tiles;
  Axis<int> y, x;  // From the tensor that is read to the one that is written.
  Divider rows, columns, lines, width, bands;
  int pitch, slice_pitch, line_pitch, line_slice_pitch;
  bool is_gradient;
};

template <class Reducer, class L>
__global__ void __launch_bounds__(kTileThreads)
    slide_tiles(const __grid_constant__ Layout layout, const __grid_constant__ Passes p,
                const Buffers<typename Reducer::T> buffers) {
  cuda::await_turn();
  using T = typename Reducer::T;
  using Value = typename Reducer::Untracked;
  const Tiles& tiles = p.tiles;
  const int slices = tiles.slices.divisor;
  Reducer* lines = cuda::dynamic_shared<Reducer>();
  Value* values = reinterpret_cast<Value*>(lines + slices * p.line_slice_pitch);
  const Tile tile(layout, tiles);
  const int first_row = max(tile.top - p.y.before, 0);
  const int first_column = max(tile.left - p.x.before, 0);
  const int rows = min(tiles.rows, p.y.length - first_row);
  const int columns = min(tiles.columns, p.x.length - first_column);
  const int height = min(tiles.height, p.y.outputs - tile.top);
  const int width = min(tiles.width, p.x.outputs - tile.left);
  const int real_slices = min(slices, layout.groups.divisor - tile.first_group);
  const auto windows_at = [&](int y, int x) {
    return OutputWindows{
        {tile.z, {0, 1}, 1}, sliding_window(undilated(layout.y), y), sliding_window(undilated(layout.x), x)};
  };

  // Items outside the tensor read its last element instead, so that no branch holds the loads apart.
  const Strides& from = p.is_gradient ? layout.output : layout.input;
#pragma unroll 4
  for (int number = threadIdx.x; number < slices * tiles.rows * tiles.columns; number += kTileThreads) {
    const TileItem item(layout, tiles, p.rows, p.columns, number);
    const int y = first_row + min(item.row, rows - 1);
    const int x = first_column + min(item.column, columns - 1);
    const L lanes(layout, tile.image, tile.first_group + min(item.slice, real_slices - 1));
    Value value = Value::read({buffers.source, from, lanes}, from.at(tile.z, y, x), 0);
    if constexpr (!Reducer::kIsMax) {
      const OutputWindows w = windows_at(y, x);
      if (p.is_gradient) value.scale(reciprocal(divisor_of<float>(layout.divisor, w.z, w.y, w.x)));
    }
    values[item.slice * p.slice_pitch + item.row * p.pitch + item.column] = value;
  }
  __syncthreads();

  for (int number = threadIdx.x; number < p.lines.divisor * ceil_div(width, kRun); number += kTileThreads) {
    int run = number;
    int slice = p.lines.peel(run);
    const int row = p.rows.peel(slice);
    const Value* line = values + slice * p.slice_pitch + row * p.pitch;
    const int origin = tile.left + run * kRun - p.x.before - first_column;
    slide<Reducer, kRun>(
        p.x.taps, min(kRun, width - run * kRun),
        [&](int t) {
          return read_padded<Reducer>(origin + t, columns, [&](int x) { return Reducer::placed(line[x], x); });
        },
        [&](int r, Reducer result) {
          result.shift_places(row * p.x.taps);
          lines[slice * p.line_slice_pitch + row * p.line_pitch + run * kRun + r] = result;
        });
  }
  __syncthreads();

  for (int number = threadIdx.x; number < slices * p.bands.divisor * tiles.width; number += kTileThreads) {
    const TileItem item(layout, tiles, p.bands, p.width, number);
    if (item.slice >= real_slices || item.row * kRun >= height || item.column >= width) continue;
    const L lanes(layout, tile.image, tile.first_group + item.slice);
    const Reducer* column = lines + item.slice * p.line_slice_pitch + item.column;
    const int top = tile.top + item.row * kRun;
    const int x = tile.left + item.column;
    const int origin = top - p.y.before - first_row;
    slide<Reducer, kRun>(
        p.y.taps, min(kRun, height - item.row * kRun),
        [&](int t) { return read_padded<Reducer>(origin + t, rows, [&](int y) { return column[y * p.line_pitch]; }); },
        [&](int r, Reducer result) {
          if constexpr (!Reducer::kIsMax) {
            if (p.is_gradient) {
              return LanePointers<T, L>(buffers.result, layout.input, lanes)
                  .store(layout.input.at(tile.z, top + r, x), cuda::narrow_pack<T>(result.sum));
            }
          }
          result.shift_places(-(origin + r) * p.x.taps - (x - p.x.before - first_column));
          result.finish(layout, buffers, lanes, windows_at(top + r, x), tile.z, top + r, x);
        });
  }
}

template <class Reducer, class L>
Passes plan_passes(const Problem& problem, const Layout& layout, Reducer*, L*) {
  Passes p{};
  p.is_gradient = problem.writes_input_side();
  p.y = p.is_gradient ? mirrored(layout.y) : Axis<int>{layout.y};
  p.x = p.is_gradient ? mirrored(layout.x) : Axis<int>{layout.x};
  const auto bytes = [](const Tiles& t) -> Long {
    return slice_pitch(t.rows, t.columns) * sizeof(typename Reducer::Untracked) +
           slice_pitch(t.rows, t.width) * sizeof(Reducer);
  };
  // Two vectors fill a sector. A single row needs several slices for its threads to walk.
  const int least_slices = layout.channels_inner ? 2 : p.y.length == 1 ? 4 : 1;
  p.tiles =
      cut_tiles(layout, {p.y.outputs, p.x.outputs}, {p.y.length, p.x.length}, least_slices, cuda::kSharedBytes, bytes);
  const Tiles& t = p.tiles;
  p.rows = Divider(t.rows);
  p.columns = Divider(t.columns);
  p.lines = Divider(t.slices.divisor * t.rows);
  p.width = Divider(t.width);
  p.bands = Divider(ceil_div(t.height, kRun));
  p.pitch = row_pitch(t.columns);
  p.slice_pitch = slice_pitch(t.rows, t.columns);
  p.line_pitch = row_pitch(t.width);
  p.line_slice_pitch = slice_pitch(t.rows, t.width);
  return p;
}

template <class Visit>
void with_passes(const Problem& problem, Visit&& visit) {
  with_short_float_type(problem.dtype, [&](auto element) {
    with_lanes<decltype(element)>(problem, [&](auto* lanes) {
      using L = std::remove_pointer_t<decltype(lanes)>;
      const Layout layout = layout_of(problem, L::kCount, L::kAdjacent);
      with_reducer<decltype(element), L>(
          problem, [&](auto* reducer) { visit(layout, plan_passes(problem, layout, reducer, lanes), reducer, lanes); });
    });
  });
}

template <class Reducer, class L>
void launch(const Context& context, const Problem& problem, const Layout& layout, const Passes& p, Reducer*, L*) {
  const std::size_t bytes = p.slice_pitch * sizeof(typename Reducer::Untracked) + p.line_slice_pitch * sizeof(Reducer);
  cuda::launch(context, slide_tiles<Reducer, L>, {p.tiles.blocks, kTileThreads, bytes * p.tiles.slices.divisor}, layout,
               p, Buffers<typename Reducer::T>(problem));
}

bool applies(const Problem& problem) {
  if (!has_unit_strides(problem) || problem.operation == Operation::kMaxBackward) return false;
  bool fits = false;
  with_passes(problem, [&](const Layout& layout, const Passes& p, auto*, auto*) {
    const Long places = Long{p.tiles.rows + layout.y.taps} * layout.x.taps + p.tiles.columns;
    fits = p.tiles.blocks > 0 && places < kMostTrackedPlaces;
  });
  return fits;
}

void run(const Context& context, const Problem& problem) {
  with_passes(problem, [&](const Layout& layout, const Passes& p, auto* reducer, auto* lanes) {
    launch(context, problem, layout, p, reducer, lanes);
  });
}

}  // namespace

const Kernel<Problem> kSlideTiles = {"slide_tiles", applies, run};

}  // namespace millpond::pool
