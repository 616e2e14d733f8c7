// Which boxes meet a tile of the map's gradient, and what each of their bins weighs on its rows and columns.
#pragma once

#include "roi/portable/backward.h"
#include "runtime/cuda/peers.cuh"

namespace millpond::roi {

// A tile is a row of quads, one for each warp.
inline constexpr int kQuads = 8;
inline constexpr int kTileHeight = 2;
inline constexpr int kTileWidth = 2 * kQuads;
inline constexpr int kTileThreads = kQuads * cuda::kWarp;

struct Tile {
  int level, image, top, left;
  int2 first_bin, bins;  // (x, y). A position-sensitive tile sees one bin of each box.
};

template <class Real>
__device__ Range<int> reach_of_bin(BoxAxis<Real> axis, int bin, int size) {
  const Real start = axis.start + static_cast<Real>(bin) * axis.bin;
  return pixels_reached(lesser(start, start + axis.bin), greater(start, start + axis.bin), size);
}

// Each thread offers one box. Appends those that meet the tile to `visitors`, in order, and returns their number.
template <class Real>
__device__ int list_visitors(const Params& p, const Tile& tile, const Box<Real>* boxes, int number, bool is_offered,
                             int* visitors) {
  __shared__ int found[kQuads];
  const Box<Real>& box = boxes[number];
  const bool one_bin = is_position_sensitive(p.method);
  const Range<int> rows = one_bin ? reach_of_bin(box.y, tile.first_bin.y, p.maps[0].height) : box.rows;
  const Range<int> columns = one_bin ? reach_of_bin(box.x, tile.first_bin.x, p.maps[0].width) : box.columns;
  const bool visits = is_offered && rows.begin < tile.top + kTileHeight && rows.end > tile.top &&
                      columns.begin < tile.left + kTileWidth && columns.end > tile.left;
  const unsigned visiting = __ballot_sync(cuda::kAllLanes, visits);
  if (cuda::lane_number() == 0) found[threadIdx.x / cuda::kWarp] = __popc(visiting);
  __syncthreads();
  int position = __popc(visiting & cuda::lanes_below());
  int count = 0;
#pragma unroll
  for (int warp = 0; warp < kQuads; ++warp) {
    position += warp < threadIdx.x / cuda::kWarp ? found[warp] : 0;
    count += found[warp];
  }
  if (visits) visitors[position] = number;
  __syncthreads();
  return count;
}

// The weights of a batch of boxes, in shared memory. A bin's `pairs` has a bit for each two pixels that it weighs on.
template <class Real>
struct TileWeights {
  // One pair of padding spreads the bins over the banks.
  static constexpr int kColumnPitch = kTileWidth + 2;
  Real* down;    // [box][bin][2]
  Real* across;  // [box][bin][kColumnPitch]
  Byte* pairs;   // [box][row bins, then column bins]

  static constexpr MP_FN int bytes_per_box(int2 bins) {
    return (bins.y * kTileHeight + bins.x * kColumnPitch) * sizeof(Real) + bins.y + bins.x;
  }

  __device__ TileWeights(int2 bins, int boxes)
      : down(cuda::dynamic_shared<Real>()),
        across(down + boxes * bins.y * kTileHeight),
        pairs(reinterpret_cast<Byte*>(across + boxes * bins.x * kColumnPitch)) {}

  // bin_weight, for all the tile's pixels along one axis at once. `item` counts a box's row bins and then its columns'.
  __device__ void fill(const Params& p, const Tile& tile, const Box<Real>& box, int slot, int item) const {
    const bool is_row = item < tile.bins.y;
    const int bin = is_row ? tile.first_bin.y + item : tile.first_bin.x + item - tile.bins.y;
    const BoxAxis<Real> axis = is_row ? box.y : box.x;
    const int first = is_row ? tile.top : tile.left;
    const int count = is_row ? kTileHeight : kTileWidth;
    const int size = is_row ? p.maps[tile.level].height : p.maps[tile.level].width;
    Real* weights = is_row ? down + (slot * tile.bins.y + item) * kTileHeight
                           : across + (slot * tile.bins.x + item - tile.bins.y) * kColumnPitch;
#pragma unroll
    for (int at = 0; at < kTileWidth; at += 2) {
      if (at < count) cuda::store_pack(weights + at, cuda::Pack<Real, 2>{});
    }
    unsigned touched = 0;
    const auto add = [&](int pixel, Real weight) {
      if (weight == 0 || static_cast<unsigned>(pixel - first) >= count) return;
      weights[pixel - first] += weight;
      touched |= 1 << (pixel - first) / 2;
    };
    if (is_rounded(p.method)) {
      const Range<int> pixels = rounded_bin(p.method, axis, bin, size);
      const Real share = 1 / static_cast<Real>(pixels.end - pixels.begin);
      for (int pixel = max(pixels.begin, first); pixel < min(pixels.end, first + count); ++pixel) add(pixel, share);
    } else {
      const Real share = 1 / static_cast<Real>(axis.samples);
      const Range<int> near = samples_near(axis, bin, static_cast<Real>(first - 1), static_cast<Real>(first + count));
      for (int sample = near.begin; sample < near.end; ++sample) {
        const Tap<Real> tap = tap_at(sample_position(axis, bin, sample), size);
        add(tap.low, tap.weights[0] * share);
        add(tap.low + 1, tap.weights[1] * share);
      }
    }
    pairs[slot * (tile.bins.y + tile.bins.x) + item] = touched;
  }

  // From the first to the last of `count` bins that weighs on a pair.
  __device__ Range<int> bins_on(int first_item, int count, int pair) const {
    Range<int> range = {count, 0};
    for (int bin = 0; bin < count; ++bin) {
      if (pairs[first_item + bin] >> pair & 1) range = {min(range.begin, bin), bin + 1};
    }
    return {min(range.begin, range.end), range.end};
  }
};

}  // namespace millpond::roi
