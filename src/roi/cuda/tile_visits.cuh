// The tile that a block of atomic_tiles.cu owns, and the boxes that meet it.
#pragma once

#include "roi/cuda/box_source.cuh"
#include "roi/cuda/grouping.cuh"
#include "roi/cuda/tile_sums.cuh"

namespace millpond::roi::tiled {

using cuda::Divider;
using cuda::kWarp;
using cuda::Pack;

template <class T>
using Sums = TileSums<Wide<T>>;

template <class T>
struct Tiling {
  typename Sums<T>::Format format;
  const T* gradients;
  const int* winners;
  T* map;
  PartialMaps partial;
  Divider slabs, down, across;    // Counts of tiles.
  Divider planes, height, width;  // Of a tile.
  Divider map_width, bins, bins_x;
  int map_channels, pitch, sums_bytes, list_room;
  int dense_winners, dense_gradients;  // How many may be read as vectors.
  Divider threads_per_plane;           // For one box.
  Divider phases;                      // A thread stores one row in so many.
  BoxSource<T> source;
  Groups<Wide<T>> groups;
  Wide<T>* parts;
};

struct Tile {
  int image, part, first_plane, planes;
  Range<int> rows, columns;

  __device__ int height() const { return rows.end - rows.begin; }
  __device__ int width() const { return columns.end - columns.begin; }
};

// A box that meets the tile, and those of its bins that may, in row-major order.
struct Visit {
  int number;
  Range<int> bins;
};

template <class T>
__device__ Tile tile_of_block(const Params& p, const Tiling<T>& tiling) {
  Tile tile;
  tile.image = blockIdx.x;
  tile.first_plane = tiling.slabs.peel(tile.image) * tiling.planes.divisor;
  tile.columns.begin = tiling.across.peel(tile.image) * tiling.width.divisor;
  tile.rows.begin = tiling.down.peel(tile.image) * tiling.height.divisor;
  tile.part = tiling.groups.parts.peel(tile.image);
  tile.planes = min(tiling.planes.divisor, tiling.map_channels - tile.first_plane);
  tile.rows.end = min(tile.rows.begin + tiling.height.divisor, p.maps[0].height);
  tile.columns.end = min(tile.columns.begin + tiling.width.divisor, p.maps[0].width);
  return tile;
}

template <class T>
__device__ T gradient_at(const Params& p, const Tiling<T>& tiling, int number, int channel, int bin) {
  const int column = tiling.bins_x.peel(bin);
  return tiling.gradients[number * p.k + (channel * int(p.c) + bin * int(p.y) + column * int(p.x))];
}

// A warp adds its candidates that meet the tile to the block's list, in any order, until that is full. `is_listed`
// tells a lane that its next candidate got into the last list.
template <class T>
__device__ void list_visits(const Params& p, const Tiling<T>& tiling, const Tile& tile, Candidates& candidates,
                            bool& is_listed, Visit* visits, int& count) {
  for (; candidates.are_left(); candidates.take(blockDim.x), is_listed = false) {
    const unsigned candidate = candidates.left.begin + cuda::lane_number();
    const int number = tiling.groups.number_at(candidates.position_of(min(candidate, candidates.left.end - 1)));
    const auto box = tiling.source.at(p, number);
    const bool visits_tile = !is_listed && candidate < candidates.left.end && box.image == tile.image &&
                             meets(box.rows, tile.rows.begin, tiling.height.divisor) &&
                             meets(box.columns, tile.columns.begin, tiling.width.divisor);
    const int place = visits_tile ? atomicAdd(&count, 1) : 0;
    if (visits_tile && place < tiling.list_room) {
      const Range<int> rows = tiling.down.divisor > 1
                                  ? bins_near<Wide<T>>(box.y, p.bins_y, tile.rows.begin, tile.rows.end)
                                  : Range<int>{0, p.bins_y};
      visits[place] = {number, {rows.begin * p.bins_x, rows.end * p.bins_x}};
      is_listed = true;
    }
    if (__any_sync(cuda::kAllLanes, place >= tiling.list_room)) return;
  }
}

}  // namespace millpond::roi::tiled
