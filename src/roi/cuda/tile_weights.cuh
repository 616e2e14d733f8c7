// What the bins of a batch of boxes weigh on the rows and columns of a tile of 2 x 16 pixels.
#pragma once

#include "roi/cuda/visitors.cuh"

namespace millpond::roi {

// A tile is a row of quads, one for each warp.
inline constexpr int kQuads = kTileWarps;
inline constexpr int kTileHeight = 2;
inline constexpr int kTileWidth = 2 * kQuads;

struct Tile {
  int level, image, top, left;
};

// In shared memory.
template <class Real>
struct TileWeights {
  // One pair of padding spreads the bins over the banks.
  static constexpr int kColumnPitch = kTileWidth + 2;
  Real* down;               // [box][bin][2]
  Real* across;             // [box][bin][kColumnPitch]
  unsigned short* touched;  // [box][row bins, then column bins]: a bit for each pixel that has a weight.

  static int bytes_per_box(const Params& p) {
    return (p.bins_y * kTileHeight + p.bins_x * kColumnPitch) * sizeof(Real) + (p.bins_y + p.bins_x) * sizeof(*touched);
  }

  __device__ TileWeights(const Params& p, int boxes)
      : down(cuda::dynamic_shared<Real>()),
        across(down + boxes * p.bins_y * kTileHeight),
        touched(reinterpret_cast<unsigned short*>(across + boxes * p.bins_x * kColumnPitch)) {}

  // `item` counts a box's row bins and then its column bins.
  __device__ void fill(const Params& p, const Tile& tile, const Box<Real>& box, int slot, int item) const {
    const bool is_row = item < p.bins_y;
    const int bin = is_row ? item : item - p.bins_y;
    const int count = is_row ? kTileHeight : kTileWidth;
    const int size = is_row ? p.maps[tile.level].height : p.maps[tile.level].width;
    Real* weights =
        is_row ? down + (slot * p.bins_y + bin) * kTileHeight : across + (slot * p.bins_x + bin) * kColumnPitch;
#pragma unroll
    for (int at = 0; at < kTileWidth; at += 2) {
      if (at < count) cuda::store_pack(weights + at, cuda::Pack<Real, 2>{});
    }
    touched[slot * (p.bins_y + p.bins_x) + item] =
        weigh_pixels(p.method, is_row ? box.y : box.x, bin, size, is_row ? tile.top : tile.left, count, weights);
  }

  // From the first to the last of `count` bins that weighs on a pair of pixels.
  __device__ Range<int> bins_on(int first_item, int count, int pair) const {
    Range<int> range = {count, 0};
    for (int bin = 0; bin < count; ++bin) {
      if (touched[first_item + bin] & 3 << 2 * pair) range = {min(range.begin, bin), bin + 1};
    }
    return {min(range.begin, range.end), range.end};
  }
};

}  // namespace millpond::roi
