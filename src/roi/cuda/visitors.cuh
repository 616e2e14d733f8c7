// Tiles of the maps' gradients, and the boxes that meet them.
#pragma once

#include "roi/cuda/grouping.cuh"
#include "runtime/cuda/peers.cuh"

namespace millpond::roi {

inline constexpr int kTileWarps = 8;
inline constexpr int kTileThreads = kTileWarps * cuda::kWarp;
inline constexpr int kOffersPerThread = 2;
inline constexpr int kMostVisitors = (kOffersPerThread + 1) * kTileThreads;

// A block's first warp works it out, and leaves it in shared memory.
struct Tile {
  int level, image, top, left, slab;
  int number, part, parts;
  bool is_in_round, is_first_round;
};

// Numbers the tiles of all levels, for each slab of channels.
struct TileGrid {
  struct Level {
    cuda::Divider across, down;
    int first;  // Coarse levels have the most boxes per tile, so they come first.
  };
  Level levels[kMostLevels];
  cuda::Divider slabs;
  int height, width;
  Long count = 0;

  TileGrid() = default;
  TileGrid(const Params& p, int height, int width, Long slab_count) : slabs(slab_count), height(height), width(width) {
    for (int number = p.levels - 1; number >= 0; --number) {
      const Level& level =
          levels[number] = {cuda::Divider(ceil_div(p.maps[number].width, width)),
                            cuda::Divider(ceil_div(p.maps[number].height, height)), static_cast<int>(count)};
      count += p.images * level.across.divisor * level.down.divisor * slab_count;
    }
  }

  // Each tile has a block for each of its `parts`.
  __device__ Tile of_block(const cuda::Divider& parts) const {
    Tile tile{};
    int number = blockIdx.x;
    tile.part = parts.peel(number);
    tile.parts = parts.divisor;
    tile.number = number;
    while (number < levels[tile.level].first) ++tile.level;
    const Level& level = levels[tile.level];
    tile.image = number - level.first;
    tile.left = level.across.peel(tile.image) * width;
    tile.top = level.down.peel(tile.image) * height;
    tile.slab = slabs.peel(tile.image);
    return tile;
  }
};

template <class Real>
__device__ Candidates candidates_of(const Params& p, const Groups<Real>& groups, const Tile& tile, int height,
                                    int width) {
  const Map& map = p.maps[tile.level];
  return {groups,
          image_key(&p, tile.level, tile.image),
          {tile.top, min(tile.top + height, map.height)},
          {tile.left, min(tile.left + width, map.width)}};
}

template <class Real>
__device__ bool meets_tile(const Groups<Real>& groups, const Box<Real>& box, const Tile& tile, int height, int width) {
  const auto reach = cuda::load_pack<2>(&box.rows);
  const bool is_near = meets(reach[0], tile.top, height) & meets(reach[1], tile.left, width);
  return groups.order != nullptr ? is_near : is_near & (box.image == tile.image) & (box.level == tile.level);
}

// The boxes that meet a block's tile. It lies in shared memory, with its candidates, to leave the registers to the
// sums.
struct Visitors {
  unsigned positions[kMostVisitors];
  int found[kTileWarps];
  Range<unsigned> left;
  unsigned before[cuda::kWarp], shifts[cuda::kWarp];

  // For one warp, before a barrier.
  __device__ void offer(const Candidates& candidates) {
    before[cuda::lane_number()] = candidates.before;
    shifts[cuda::lane_number()] = candidates.first_position - candidates.before;
    if (cuda::lane_number() == 0) left = candidates.left;
  }

  __device__ bool are_left() const { return left.begin < left.end; }

  __device__ unsigned position_of(unsigned candidate, const Cells& cells) const {
    int range = 0;
    if (cells.grids > 0) {
#pragma unroll
      for (int step = cuda::kWarp / 2; step > 0; step /= 2) range += before[range + step] <= candidate ? step : 0;
    }
    return candidate + shifts[range];
  }

  // Fills `positions`, in order, with the next candidates that pass `visits(box)`, and returns their number. It stops
  // early when there are enough to keep the block busy.
  template <class Real, class Test>
  __device__ int list(const Groups<Real>& groups, Test visits) {
    const int warp = threadIdx.x / cuda::kWarp;
    int count = 0;
    while (count <= kTileThreads && are_left()) {
      const Range<unsigned> offered = left;
      const unsigned first = offered.begin + warp * kOffersPerThread * cuda::kWarp;
      unsigned votes[kOffersPerThread] = {};
      unsigned own[kOffersPerThread];
      int in_warp = 0;
      if (first < offered.end) {
#pragma unroll
        for (int offer = 0; offer < kOffersPerThread; ++offer) {
          const unsigned at = first + offer * cuda::kWarp + cuda::lane_number();
          own[offer] = position_of(min(at, offered.end - 1), groups.cells);
          votes[offer] = visits(groups.boxes[groups.number_at(own[offer])]) & (at < offered.end);
        }
#pragma unroll
        for (unsigned& vote : votes) in_warp += __popc(vote = __ballot_sync(cuda::kAllLanes, vote));
      }
      if (cuda::lane_number() == 0) found[warp] = in_warp;
      const bool has_found = __syncthreads_or(in_warp);
      if (threadIdx.x == 0) left.begin = offered.begin + kOffersPerThread * kTileThreads;
      if (has_found) count = append(count, votes, own);
      __syncthreads();
    }
    return count;
  }

  __device__ int append(int count, const unsigned (&votes)[kOffersPerThread], const unsigned (&own)[kOffersPerThread]) {
    int place = count;
#pragma unroll
    for (int other = 0; other < kTileWarps; ++other) {
      place += other < threadIdx.x / cuda::kWarp ? found[other] : 0;
      count += found[other];
    }
#pragma unroll
    for (int offer = 0; offer < kOffersPerThread; ++offer) {
      if (votes[offer] >> cuda::lane_number() & 1)
        positions[place + __popc(votes[offer] & cuda::lanes_below())] = own[offer];
      place += __popc(votes[offer]);
    }
    return count;
  }
};

// Where a patch would have the first pixel of a tile, which may lie outside it.
template <class Real>
struct alignas(16) PatchView {
  const Real* corner;
  int pitch;
  unsigned pixels;  // For the kernel's own use.
};

}  // namespace millpond::roi
