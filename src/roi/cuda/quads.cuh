// The sums of gather_quads.cu, and their way from registers to the map.
//
//           warp 0    warp 1          warp 7
//          +---+---+ +---+---+       +---+---+       Behind each pixel lie the channels of a slab. A lane holds one or
//          | 0 | 1 | | 0 | 1 |  ...  | 0 | 1 |       two 16-byte vectors of them, a warp's width apart.
//          | 2 | 3 | | 2 | 3 |       | 2 | 3 |
//          +---+---+ +---+---+       +---+---+
#pragma once

#include "roi/cuda/tile_weights.cuh"

namespace millpond::roi {

using cuda::Pack;

inline constexpr int kPixels = 4;

template <class T>
struct Channels {
  static constexpr int kVector = cuda::kVectorLength<T>;
  static constexpr int kVectors = sizeof(T) == 2 ? 1 : 2;
  static constexpr int kPerLane = kVectors * kVector;
  static constexpr int kPerWarp = cuda::kWarp * kPerLane;
  static constexpr int kLoadsInFlight = 4 / kVectors;
};

template <class T>
using Sums = Pack<Wide<T>, Channels<T>::kVector>[kPixels][Channels<T>::kVectors];

template <class T>
struct QuadTargets {
  T* maps[kMostLevels];
  bool takes_vectors[kMostLevels];
  Wide<T>* parts = nullptr;  // If there are several, they are written in place of the map.
  PartialMaps partial;

  QuadTargets() = default;
  QuadTargets(const Problem& problem, int padded) : partial(problem, padded) {
    for (int level = 0; level < problem.params.levels; ++level) {
      maps[level] = typed<T>(problem.maps[level]);
      takes_vectors[level] = map_is_vectors(problem, level);
    }
  }
};

// Lanes that took turns along the lists combine their sums.
template <class T>
__device__ void combine_turns(int lane_bits, Sums<T>& sums) {
  using C = Channels<T>;
  for (int distance = 1 << lane_bits; distance < cuda::kWarp; distance *= 2) {
#pragma unroll
    for (int at = 0; at < kPixels * C::kPerLane; ++at) {
      auto& sum = sums[at / C::kPerLane][at / C::kVector % C::kVectors][at % C::kVector];
      sum += __shfl_xor_sync(cuda::kAllLanes, sum, distance);
    }
  }
}

// Stores the vectors that this lane holds of row `y` of the tile, in a row of `Element` whose channels are adjacent.
template <class T, class Element>
__device__ void store_vectors(const Sums<T>& sums, int y, int lane_bits, int columns, int channels, bool adds,
                              Element* row, Long pitch) {
  using C = Channels<T>;
#pragma unroll
  for (int at = 0; at < 2 * C::kVectors; ++at) {
    const int x = threadIdx.x / cuda::kWarp * 2 + at % 2;
    const int channel = ((at / 2 << lane_bits) + cuda::lane_number()) * C::kVector;
    if (cuda::lane_number() >= 1 << lane_bits || channel >= channels || x >= columns) continue;
    Element* to = row + x * pitch + channel;
    auto values = sums[2 * y + at % 2][at / 2];
    if (sizeof(T) > 2 && adds) cuda::add_to(values, cuda::widen_pack(cuda::load_pack<C::kVector>(to)));
    cuda::store_pack(to, cuda::narrow_pack<Element>(values));
  }
}

// From a row of the tile in shared memory to any other map, with threads along whichever of its axes is the faster.
template <class T, int kPitch>
__device__ void store_turned(const Map& map, const T* turned, int columns, int channels, bool adds, T* row) {
  using C = Channels<T>;
  const int2 step = {static_cast<int>(map.x), static_cast<int>(map.c)};
  const auto store = [&](int x, int channel, T value) {
    T* to = cuda::advanced(row, x * step.x + channel * step.y);
    *to = sizeof(T) > 2 && adds ? narrow<T>(widen(*to) + widen(value)) : value;
  };
  if (map.c < map.x) {
    for (int x = threadIdx.x / cuda::kWarp; x < min(columns, kTileWidth); x += kTileWarps) {
      for (int channel = cuda::lane_number(); channel < channels; channel += cuda::kWarp)
        store(x, channel, turned[x * kPitch + channel]);
    }
    return;
  }
  const int x = threadIdx.x % kTileWidth;
  if (x >= columns) return;
  for (int channel = threadIdx.x / kTileWidth * C::kVector; channel < channels;
       channel += kTileThreads / kTileWidth * C::kVector) {
    const auto values = cuda::load_pack<C::kVector>(turned + x * kPitch + channel);
#pragma unroll
    for (int v = 0; v < C::kVector; ++v) {
      if (channel + v < channels) store(x, channel + v, values[v]);
    }
  }
}

// After a tile's first round, the sums are added to what is there.
template <class T>
__device__ void store_quads(const Params& p, const QuadTargets<T>& targets, const Tile& tile, int lane_bits,
                            const Sums<T>& sums) {
  const bool adds = !tile.is_first_round;
  using C = Channels<T>;
  constexpr int kPitch = C::kPerWarp + C::kVector;
  const Map& map = p.maps[tile.level];
  const int first_channel = tile.slab * C::kPerWarp;
  const int channels = min(Long{C::kPerWarp}, p.channels - first_channel);
  const int columns = map.width - tile.left;
#pragma unroll
  for (int y = 0; y < kTileHeight; ++y) {
    if (tile.top + y >= map.height) break;
    const auto row_of = [&](auto* data, const auto& strides) {
      return data + tile.image * strides.n + first_channel * strides.c + (tile.top + y) * strides.y +
             tile.left * strides.x;
    };
    if (const PartialMaps& partial = targets.partial; targets.parts != nullptr) {
      store_vectors<T>(sums, y, lane_bits, columns, channels, adds,
                       row_of(targets.parts + tile.part * partial.part, partial), partial.x);
    } else if (targets.takes_vectors[tile.level]) {
      store_vectors<T>(sums, y, lane_bits, columns, channels, adds, row_of(targets.maps[tile.level], map), map.x);
    } else {
      __syncthreads();
      store_vectors<T>(sums, y, lane_bits, columns, channels, false, cuda::pinned(cuda::dynamic_shared<T>()), kPitch);
      __syncthreads();
      store_turned<T, kPitch>(map, cuda::pinned(cuda::dynamic_shared<T>()), columns, channels, adds,
                              row_of(targets.maps[tile.level], map));
    }
  }
}

// For a tile that no box meets.
template <class T>
__device__ void clear_quads(const Params& p, const QuadTargets<T>& targets, const Tile& tile) {
  using C = Channels<T>;
  const Map& map = p.maps[tile.level];
  const int first_channel = tile.slab * C::kPerWarp;
  const int channels = min(Long{C::kPerWarp}, p.channels - first_channel);
  const auto clear = [&](auto* data, const auto& strides, int pixel, int first, int step, auto zeros) {
    const int y = tile.top + pixel / kTileWidth;
    const int x = tile.left + pixel % kTileWidth;
    if (y >= map.height || x >= map.width) return;
    data += tile.image * strides.n + first_channel * strides.c + y * strides.y + x * strides.x;
#pragma unroll 4
    for (int channel = first; channel < channels; channel += step)
      cuda::store_pack(cuda::advanced(data, channel * static_cast<int>(strides.c)), zeros);
  };
  constexpr int kPerPixel = kTileThreads / (kTileHeight * kTileWidth);
  const int pixel = threadIdx.x / kPerPixel;
  const int lane = threadIdx.x % kPerPixel;
  T* own = targets.maps[tile.level];
  if (targets.parts != nullptr) {
    clear(targets.parts + tile.part * targets.partial.part, targets.partial, pixel, lane * C::kVector,
          kPerPixel * C::kVector, Pack<Wide<T>, C::kVector>{});
  } else if (targets.takes_vectors[tile.level]) {
    clear(own, map, pixel, lane * C::kVector, kPerPixel * C::kVector, Pack<T, C::kVector>{});
  } else {
    const bool is_planar = map.c > map.x;
    clear(own, map, is_planar ? cuda::lane_number() : pixel, is_planar ? threadIdx.x / cuda::kWarp : lane, kPerPixel,
          Pack<T, 1>{});
  }
}

}  // namespace millpond::roi
