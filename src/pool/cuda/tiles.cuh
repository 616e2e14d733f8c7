// Cuts stride-1 problems into tiles that fit in shared memory, for the separable kernels.
#pragma once

#include "pool/cuda/layout.cuh"

namespace millpond::pool {

inline constexpr int kTileThreads = 256;

// A block takes `height` x `width` written pixels of `slices` groups of lanes, which need `rows` x `columns` read ones.
struct Tiles {
  int height, width, rows, columns;
  Divider slices, across, down, slabs, depths;
  Long blocks;
};

// Odd pitches keep threads that walk different rows, or slices, in different banks.
inline int row_pitch(int columns) { return columns | 1; }
inline Long slice_pitch(int rows, int columns) { return Long{rows} * row_pitch(columns) | 1; }

// `written` and `read` are (rows, columns) of the two tensors. `bytes(tiles)` is the shared memory for one slice.
// Returns no blocks if even a small tile does not fit.
template <class Bytes>
Tiles cut_tiles(const Layout& layout, int2 written, int2 read, int least_slices, int budget, Bytes bytes) {
  Tiles tiles{written.x, written.y};
  int pieces_down = 1;
  int pieces_across = 1;
  const int groups = layout.groups.divisor;
  least_slices = lesser(least_slices, groups);
  for (;;) {
    tiles.height = ceil_div(written.x, pieces_down);
    tiles.width = ceil_div(written.y, pieces_across);
    tiles.rows = lesser(tiles.height + layout.y.taps - 1, read.x);
    tiles.columns = lesser(tiles.width + layout.x.taps - 1, read.y);
    if (bytes(tiles) * least_slices <= budget) break;
    if (tiles.height <= 4 && tiles.width <= 4) return {};
    // Cut the side that adds the least overlap, with a bias for long rows.
    const bool cuts_rows = tiles.width <= 4 ||
                           (tiles.height > 4 && 2L * tiles.height * layout.x.taps >= Long{tiles.width} * layout.y.taps);
    int& pieces = cuts_rows ? pieces_down : pieces_across;
    pieces += 1 + pieces / 8;
  }
  const int slices = lesser<Long>(budget / bytes(tiles) / least_slices * least_slices, groups);
  tiles.slices = Divider(slices);
  tiles.across = Divider(ceil_div(written.y, tiles.width));
  tiles.down = Divider(ceil_div(written.x, tiles.height));
  tiles.slabs = Divider(ceil_div(groups, slices));
  tiles.depths = Divider(layout.z.length);
  tiles.blocks = layout.batch * layout.z.length * tiles.slabs.divisor * tiles.down.divisor * tiles.across.divisor;
  return tiles;
}

struct Tile {
  int image, first_group, z, top, left;

  __device__ Tile(const Layout& layout, const Tiles& tiles) {
    int number = blockIdx.x;
    if (layout.channels_inner) first_group = tiles.slabs.peel(number) * tiles.slices.divisor;
    left = tiles.across.peel(number) * tiles.width;
    top = tiles.down.peel(number) * tiles.height;
    z = tiles.depths.peel(number);
    if (!layout.channels_inner) first_group = tiles.slabs.peel(number) * tiles.slices.divisor;
    image = number;
  }
};

// One step of a loop over slices x rows x columns, in the order of the tensors in memory.
struct TileItem {
  int slice, row, column;

  __device__ TileItem(const Layout& layout, const Tiles& tiles, const Divider& rows, const Divider& columns,
                      int number) {
    if (layout.channels_inner) slice = tiles.slices.peel(number);
    column = columns.peel(number);
    row = rows.peel(number);
    if (!layout.channels_inner) slice = number;
  }
};

inline bool has_unit_strides(const Problem& problem) {
  const Params& p = problem.params;
  return problem.dtype != DType::kFloat64 && pads_less_than_kernel(p) && p.z.taps == 1 && p.z.stride == 1 &&
         p.y.stride == 1 && p.x.stride == 1;
}

}  // namespace millpond::pool
