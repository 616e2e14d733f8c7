// The gradient of a maximum over large windows with stride 1, in shared memory.
// Outputs in one column that chose the same input row also chose the same element of it. So gradients can move down
// their column to that row, and then, merged, along the row.
// Owner:      a block owns a tile of the input gradient; a thread owns one column, and then one row, of one channel.
// Repeatable: each thread walks its line in order.
// Cost:       two steps per element, whatever the size of the window.
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/tiles.cuh"

namespace millpond::pool {
namespace {

struct Moves {
  Tiles tiles;
  Divider one, columns, height, width;
  int moved_pitch, moved_slice_pitch, pitch, slice_pitch;
};

template <class T>
__global__ void __launch_bounds__(kTileThreads)
    push_lines(const __grid_constant__ Layout layout, const __grid_constant__ Moves m, const Buffers<T> buffers) {
  cuda::await_turn();
  constexpr int kLoadsInFlight = 10;
  const Tiles& tiles = m.tiles;
  const int slices = tiles.slices.divisor;
  float* moved = cuda::dynamic_shared<float>();
  float* sums = moved + slices * m.moved_slice_pitch;
  Byte* column_taps = reinterpret_cast<Byte*>(sums + slices * m.slice_pitch);
  const Tile tile(layout, tiles);
  const int first_row = max(tile.top + layout.y.before - layout.y.taps + 1, 0);
  const int first_column = max(tile.left + layout.x.before - layout.x.taps + 1, 0);
  const int rows = min(tiles.rows, layout.y.outputs - first_row);
  const int columns = min(tiles.columns, layout.x.outputs - first_column);
  const int height = min(tiles.height, layout.y.length - tile.top);
  const int width = min(tiles.width, layout.x.length - tile.left);
  const int real_slices = min(slices, layout.channels - tile.first_group);
  const auto channel = [&](auto* data, const Strides& strides, int slice) {
    return strides.channel(data, tile.image, tile.first_group + slice);
  };

  for (int at = threadIdx.x; at < ceil_div(slices * (m.moved_slice_pitch + m.slice_pitch), 4); at += blockDim.x) {
    reinterpret_cast<float4*>(moved)[at] = {};
  }
  __syncthreads();

  for (int number = threadIdx.x; number < slices * tiles.columns; number += blockDim.x) {
    const TileItem item(layout, tiles, m.one, m.columns, number);
    if (item.slice >= real_slices || item.column >= columns) continue;
    const int x = first_column + item.column;
    const T* gradients = channel(buffers.source, layout.output, item.slice) + layout.output.at(tile.z, first_row, x);
    const Byte* places =
        channel(buffers.places, layout.positions, item.slice) + layout.positions.at(tile.z, first_row, x);
    for (int row = 0; row < rows; row += kLoadsInFlight) {
      T gradient[kLoadsInFlight];
      int place[kLoadsInFlight];
#pragma unroll
      for (int r = 0; r < kLoadsInFlight; ++r) {
        gradient[r] = *cuda::advanced(gradients, min(row + r, rows - 1) * layout.output.y);
        place[r] = *cuda::advanced(places, min(row + r, rows - 1) * layout.positions.y);
      }
#pragma unroll
      for (int r = 0; r < kLoadsInFlight; ++r) {
        const int column_tap = layout.x.by_taps.peel(place[r]);
        const int y = first_row + row + r - layout.y.before + place[r] - tile.top;
        if (row + r >= rows || unsigned(y) >= unsigned(height)) continue;
        const int at = item.slice * m.moved_slice_pitch + y * m.moved_pitch + item.column;
        moved[at] += widen(gradient[r]);
        column_taps[at] = column_tap;
      }
    }
  }
  __syncthreads();

  for (int number = threadIdx.x; number < real_slices * tiles.height; number += blockDim.x) {
    int slice = number;
    const int row = m.height.peel(slice);
    const int from = slice * m.moved_slice_pitch + row * m.moved_pitch;
    float* line = sums + slice * m.slice_pitch + row * m.pitch;
#pragma unroll 4
    for (int column = 0; column < columns; ++column) {
      const float gradient = moved[from + column];
      if (gradient == 0) continue;  // Also where nothing arrived, and so no tap was written.
      const int x = first_column + column - layout.x.before + column_taps[from + column] - tile.left;
      if (unsigned(x) < unsigned(width)) line[x] += gradient;
    }
  }
  __syncthreads();

  for (int number = threadIdx.x; number < slices * tiles.width; number += blockDim.x) {
    const TileItem item(layout, tiles, m.one, m.width, number);
    if (item.slice >= real_slices || item.column >= width) continue;
    T* result =
        channel(buffers.result, layout.input, item.slice) + layout.input.at(tile.z, tile.top, tile.left + item.column);
#pragma unroll 4
    for (int row = 0; row < height; ++row) {
      *cuda::advanced(result, row * layout.input.y) =
          narrow<T>(sums[item.slice * m.slice_pitch + row * m.pitch + item.column]);
    }
  }
}

Long slice_bytes(const Tiles& t) {
  return slice_pitch(t.height, t.columns) * (sizeof(float) + 1) + slice_pitch(t.height, t.width) * sizeof(float);
}

Tiles tiles_for(const Layout& layout) {
  // Enough slices that the lines of a tile occupy the block.
  const int least_slices = layout.y.length == 1 ? 64 : layout.channels_inner ? 8 : 4;
  return cut_tiles(layout, {layout.y.length, layout.x.length}, {layout.y.outputs, layout.x.outputs}, least_slices,
                   cuda::kSharedBytes * 3 / 4, slice_bytes);
}

// One channel to a thread, in order.
Layout single_lanes(const Problem& problem) { return layout_of(problem, 1, false); }

bool applies(const Problem& problem) {
  return has_unit_strides(problem) && problem.params.recorded == kPlaces && tiles_for(single_lanes(problem)).blocks > 0;
}

void run(const Context& context, const Problem& problem) {
  const Layout layout = single_lanes(problem);
  const Tiles t = tiles_for(layout);
  const Moves moves{t,
                    Divider(1),
                    Divider(t.columns),
                    Divider(t.height),
                    Divider(t.width),
                    row_pitch(t.columns),
                    static_cast<int>(slice_pitch(t.height, t.columns)),
                    row_pitch(t.width),
                    static_cast<int>(slice_pitch(t.height, t.width))};
  const int threads = lesser(ceil_div(t.slices.divisor * t.columns, cuda::kWarp) * cuda::kWarp, kTileThreads);
  const std::size_t bytes = slice_bytes(t) * t.slices.divisor + sizeof(float4);
  with_short_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    cuda::launch(context, push_lines<T>, {t.blocks, threads, bytes}, layout, moves, Buffers<T>(problem));
  });
}

}  // namespace

const Kernel<Problem> kPushLines = {"push_lines", applies, run};

}  // namespace millpond::pool
