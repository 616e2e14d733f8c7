// What the bins of a batch of boxes weigh on the rows and columns of a tile of 2 x 16 pixels.
#pragma once

#include "roi/cuda/visitors.cuh"
#include "roi/cuda/weights.cuh"

namespace millpond::roi {

// A tile is a row of quads, one for each warp.
inline constexpr int kQuads = kTileWarps;
inline constexpr int kTileHeight = 2;
inline constexpr int kTileWidth = 2 * kQuads;

// In shared memory.
template <class Real>
struct TileWeights {
  // One pair of padding spreads the bins over the banks.
  static constexpr int kColumnPitch = kTileWidth + 2;
  Real* down;    // [box][bin][2]
  Real* across;  // [box][bin][kColumnPitch]
  // [box][each quad's columns, then the rows]: from the first bin that weighs on a pair of pixels to the last.
  Range<int>* reaching;

  static int bytes_per_box(const Params& p) {
    return (p.bins_y * kTileHeight + p.bins_x * kColumnPitch) * sizeof(Real) + (kQuads + 1) * sizeof(*reaching);
  }

  __device__ TileWeights(const Params& p, int boxes)
      : down(cuda::pinned(cuda::dynamic_shared<Real>())),
        across(down + boxes * p.bins_y * kTileHeight),
        reaching(reinterpret_cast<Range<int>*>(across + boxes * p.bins_x * kColumnPitch)) {}

  __device__ void clear(int boxes) const {
    for (int at = threadIdx.x; at < boxes * (kQuads + 1); at += kTileThreads) reaching[at] = {kMaxInt, 0};
  }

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
    const unsigned touched =
        weigh_pixels(kAlign, is_row ? box.y : box.x, bin, size, is_row ? tile.top : tile.left, count, weights);
    for (unsigned pairs = (touched | touched >> 1) & 0x5555; pairs != 0; pairs &= pairs - 1) {
      Range<int>& bins = reaching[slot * (kQuads + 1) + (is_row ? kQuads : trailing_zeros(pairs) / 2)];
      atomicMin(&bins.begin, bin);
      atomicMax(&bins.end, bin + 1);
    }
  }

  // The bins of a box that weigh on a quad's pair of columns, or on the tile's pair of rows, which is listed last.
  __device__ Range<int> bins_on_rows(int slot) const { return bins_on(slot, kQuads); }
  __device__ Range<int> bins_on(int slot, int pair) const {
    const Range<int> bins = reaching[slot * (kQuads + 1) + pair];
    return {min(bins.begin, bins.end), bins.end};
  }
};

}  // namespace millpond::roi
