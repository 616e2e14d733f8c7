// The gradient of roi_align, written as a gather.
// Owner:      a block owns 2 x 16 pixels of a slab of channels. Each warp keeps a quad of 2 x 2 in registers, and each
//             of its lanes eight channels. Untouched pixels store zero, so nothing is cleared first.
// Repeatable: a warp lists the bins that weigh on its quad, box by box in row order, and adds them as listed. With few
//             channels, its lanes take turns along the list and combine at the end.
// Cost:       a bin is read again by every quad that it meets, mostly from the cache; many boxes on one tile make that
//             block the slowest.
#include "roi/cuda/repack.cuh"
#include "roi/cuda/tile_weights.cuh"
#include "runtime/cuda/prefetch.cuh"

namespace millpond::roi {
namespace {

using cuda::Pack;

constexpr int kWeightsBytes = 20 << 10;
constexpr int kPixels = 4;

// A lane's channels are whole vectors, a warp's width apart.
template <class T>
struct Channels {
  static constexpr int kVector = cuda::kVectorLength<T>;
  static constexpr int kVectors = sizeof(T) == 2 ? 1 : 2;
  static constexpr int kPerLane = kVectors * kVector;
  static constexpr int kLoadsInFlight = 4 / kVectors;
};

struct Level {
  cuda::Divider across, down;
  int first_block;  // Coarse levels have the most boxes per tile, so they start first.
  bool stores_vectors;
};

template <class T>
struct Tiling {
  const T* gradients;  // [boxes, bins, padded channels]
  T* maps[kMostLevels];
  Groups<Wide<T>> groups;
  Wide<T>* parts;
  PartialMaps partial;
  Level levels[kMostLevels];
  cuda::Divider slabs, items;
  int padded;
  int lane_bits;  // 2^lane_bits lanes cover a slab.
  int batch;      // Boxes whose weights fit at once.
};

template <class T>
using Sums = Pack<Wide<T>, Channels<T>::kVector>[kPixels][Channels<T>::kVectors];

// 32 bins of a warp's list.
template <class Real>
struct Listed {
  Pack<Real, kPixels> weights[cuda::kWarp];
  int bins[cuda::kWarp];
};

// A weight of 0 is skipped, or an infinite gradient would spread over the quad.
template <class T>
__device__ void add_listed(const Tiling<T>& tiling, const Listed<Wide<T>>& listed, int count,
                           const T* const (&channels)[Channels<T>::kVectors], Sums<T>& sums) {
  using C = Channels<T>;
  const int turns = cuda::kWarp >> tiling.lane_bits;
  for (int first = cuda::lane_number() >> tiling.lane_bits; first < count; first += C::kLoadsInFlight * turns) {
    Pack<T, C::kVector> loaded[C::kLoadsInFlight][C::kVectors];
#pragma unroll
    for (int t = 0; t < C::kLoadsInFlight; ++t) {
      const Long row = Long{listed.bins[min(first + t * turns, count - 1)]} * tiling.padded;
#pragma unroll
      for (int v = 0; v < C::kVectors; ++v) loaded[t][v] = cuda::load_pack<C::kVector>(channels[v] + row);
    }
#pragma unroll
    for (int t = 0; t < C::kLoadsInFlight; ++t) {
      if (first + t * turns >= count) continue;
      const auto weights = listed.weights[first + t * turns];
#pragma unroll
      for (int v = 0; v < C::kVectors; ++v) {
        const auto gradient = cuda::widen_pack(loaded[t][v]);
#pragma unroll
        for (int pixel = 0; pixel < kPixels; ++pixel) {
          if (weights[pixel] != 0) cuda::add_scaled(sums[pixel][v], weights[pixel], gradient);
        }
      }
    }
  }
}

// Lane b counts the bins of box b that weigh on this warp's quad. Then, 32 at a time, each lane lists one of them.
template <class T>
__device__ void add_batch(const Params& p, const Tiling<T>& tiling, const TileWeights<Wide<T>>& weights,
                          const int* visitors, int boxes, int first_channel,
                          const T* const (&channels)[Channels<T>::kVectors], Sums<T>& sums) {
  using Real = Wide<T>;
  __shared__ Listed<Real> lists[kQuads];
  const int quad = threadIdx.x / cuda::kWarp;
  const int lane = cuda::lane_number();
  const int first_item = min(lane, boxes - 1) * tiling.items.divisor;
  const Range<int> rows = weights.bins_on(first_item, p.bins_y, 0);
  const Range<int> columns = weights.bins_on(first_item + p.bins_y, p.bins_x, quad);
  const int own = lane < boxes ? (rows.end - rows.begin) * (columns.end - columns.begin) : 0;
  int before = own;
#pragma unroll
  for (int distance = 1; distance < cuda::kWarp; distance *= 2) {
    const int other = __shfl_up_sync(cuda::kAllLanes, before, distance);
    if (lane >= distance) before += other;
  }
  const int total = __shfl_sync(cuda::kAllLanes, before, cuda::kWarp - 1);
  before -= own;

  for (int first = 0; first < total; first += cuda::kWarp) {
    const int wanted = min(first + lane, total - 1);
    int box = 0;
#pragma unroll
    for (int step = cuda::kWarp / 2; step > 0; step /= 2)
      box += __shfl_sync(cuda::kAllLanes, before, box + step) <= wanted ? step : 0;
    const int within = wanted - __shfl_sync(cuda::kAllLanes, before, box);
    const int width = __shfl_sync(cuda::kAllLanes, columns.end - columns.begin, box);
    const int down = __fdividef(within + 0.5f, width);  // Exact for numbers this small.
    const int row = __shfl_sync(cuda::kAllLanes, rows.begin, box) + down;
    const int column = __shfl_sync(cuda::kAllLanes, columns.begin, box) + within - down * width;
    const auto y = cuda::load_pack<2>(weights.down + (box * p.bins_y + row) * kTileHeight);
    const auto x = cuda::load_pack<2>(weights.across + (box * p.bins_x + column) * weights.kColumnPitch + 2 * quad);
    lists[quad].weights[lane] = {{y[0] * x[0], y[0] * x[1], y[1] * x[0], y[1] * x[1]}};
    const int bin = lists[quad].bins[lane] = (visitors[box] * p.bins_y + row) * p.bins_x + column;
    // Registers allow four loads in flight. This way the warp waits for memory once for all that it listed.
    cuda::prefetch(tiling.gradients + Long{bin} * tiling.padded + first_channel,
                   min(cuda::kWarp * Channels<T>::kPerLane, tiling.padded - first_channel));
    __syncwarp();
    add_listed(tiling, lists[quad], min(cuda::kWarp, total - first), channels, sums);
    __syncwarp();
  }
}

// Lanes that took turns along the list combine their sums.
template <class T>
__device__ void combine_turns(const Tiling<T>& tiling, Sums<T>& sums) {
  using C = Channels<T>;
  for (int distance = 1 << tiling.lane_bits; distance < cuda::kWarp; distance *= 2) {
#pragma unroll
    for (int at = 0; at < kPixels * C::kPerLane; ++at) {
      auto& sum = sums[at / C::kPerLane][at / C::kVector % C::kVectors][at % C::kVector];
      sum += __shfl_xor_sync(cuda::kAllLanes, sum, distance);
    }
  }
}

// Calls `store(x, channel, values)` for each vector that this lane holds of row `y` of the tile.
template <class T, class Store>
__device__ void for_each_vector(const Tiling<T>& tiling, const Sums<T>& sums, int y, int columns, int channels,
                                Store store) {
  using C = Channels<T>;
  const int lanes = 1 << tiling.lane_bits;
#pragma unroll
  for (int at = 0; at < 2 * C::kVectors; ++at) {
    const int x = threadIdx.x / cuda::kWarp * 2 + at % 2;
    const int channel = (at / 2 * lanes + cuda::lane_number()) * C::kVector;
    if (cuda::lane_number() < lanes && channel < channels && x < columns)
      store(x, channel, sums[2 * y + at % 2][at / 2]);
  }
}

template <class T>
__device__ void store_part(const Map& map, const Tiling<T>& tiling, const Tile& tile, Wide<T>* image, int channels,
                           const Sums<T>& sums) {
#pragma unroll
  for (int y = 0; y < kTileHeight; ++y) {
    if (tile.top + y >= map.height) break;
    for_each_vector(tiling, sums, y, map.width - tile.left, channels, [&](int x, int channel, const auto& values) {
      cuda::store_pack(image + (tile.top + y) * tiling.partial.y + (tile.left + x) * tiling.partial.x + channel,
                       values);
    });
  }
}

// A lane holds channels of a pixel. Planar maps want 16 pixels of a channel, so the block turns a row at a time.
template <class T>
__device__ void store_tile(const Map& map, const Tiling<T>& tiling, const Tile& tile, T* corner, int channels,
                           const Sums<T>& sums) {
  using C = Channels<T>;
  constexpr int kPitch = cuda::kWarp * C::kPerLane + C::kVector;
  const bool is_direct = tiling.levels[tile.level].stores_vectors;
  const int channel_step = map.c;
  T* turned = cuda::dynamic_shared<T>();
#pragma unroll
  for (int y = 0; y < kTileHeight; ++y) {
    if (tile.top + y >= map.height) break;
    if (!is_direct) __syncthreads();
    for_each_vector(tiling, sums, y, map.width - tile.left, channels, [&](int x, int channel, const auto& values) {
      is_direct ? cuda::store_pack(corner + y * map.y + x * map.x + channel, cuda::narrow_pack<T>(values))
                : cuda::store_pack(turned + x * kPitch + channel, cuda::narrow_pack<T>(values));
    });
    if (is_direct) continue;
    __syncthreads();
    const int x = threadIdx.x % kTileWidth;
    if (tile.left + x >= map.width) continue;
    for (int channel = threadIdx.x / kTileWidth * C::kVector; channel < channels;
         channel += kTileThreads / kTileWidth * C::kVector) {
      const auto values = cuda::load_pack<C::kVector>(turned + x * kPitch + channel);
#pragma unroll
      for (int v = 0; v < C::kVector; ++v) {
        if (channel + v < channels)
          *cuda::advanced(corner + y * map.y + x * map.x, (channel + v) * channel_step) = values[v];
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, 4)
    gather_tiles(const __grid_constant__ Params p, const __grid_constant__ Tiling<T> tiling) {
  using C = Channels<T>;
  __shared__ int visitors[kMostVisitors];
  Tile tile{};
  while (blockIdx.x < tiling.levels[tile.level].first_block) ++tile.level;
  const Level& level = tiling.levels[tile.level];
  tile.image = blockIdx.x - level.first_block;
  tile.left = level.across.peel(tile.image) * kTileWidth;
  tile.top = level.down.peel(tile.image) * kTileHeight;
  const int first_channel = tiling.slabs.peel(tile.image) * cuda::kWarp * C::kPerLane;
  const int part = tiling.groups.parts.peel(tile.image);

  const T* channels[C::kVectors];
#pragma unroll
  for (int v = 0; v < C::kVectors; ++v) {
    const int vector = (v << tiling.lane_bits) + (cuda::lane_number() & ((1 << tiling.lane_bits) - 1));
    channels[v] = tiling.gradients + min(first_channel + vector * C::kVector, tiling.padded - C::kVector);
  }
  const TileWeights<Wide<T>> weights(p, tiling.batch);
  Sums<T> sums = {};
  bool is_visited = false;
  for (auto pending = tiling.groups.part_of(image_key(&p, tile.level, tile.image), part);
       pending.begin < pending.end;) {
    const int count = list_visitors(tiling.groups, pending, visitors, [&](const Box<Wide<T>>& box) {
      const auto reach = cuda::load_pack<2>(&box.rows);
      return meets(reach[0], tile.top, kTileHeight) && meets(reach[1], tile.left, kTileWidth);
    });
    is_visited |= count > 0;
    for (int first = 0; first < count; first += tiling.batch) {
      const int boxes = min(tiling.batch, count - first);
      if (first > 0) __syncthreads();
      for (int number = threadIdx.x; number < boxes * tiling.items.divisor; number += kTileThreads) {
        int slot = number;
        const int item = tiling.items.peel(slot);
        weights.fill(p, tile, tiling.groups.boxes[visitors[first + slot]], slot, item);
      }
      __syncthreads();
      add_batch(p, tiling, weights, visitors + first, boxes, first_channel, channels, sums);
    }
  }
  if (is_visited) combine_turns(tiling, sums);
  const Map& map = p.maps[tile.level];
  const int count = min(Long{cuda::kWarp * C::kPerLane}, p.channels - first_channel);
  if (tiling.groups.parts.divisor > 1) {
    Wide<T>* image = tiling.parts + part * tiling.partial.part + tile.image * tiling.partial.n + first_channel;
    return store_part(map, tiling, tile, image, count, sums);
  }
  T* corner =
      tiling.maps[tile.level] + tile.image * map.n + first_channel * map.c + tile.top * map.y + tile.left * map.x;
  store_tile(map, tiling, tile, corner, count, sums);
}

// Fills in the sizes, and returns the number of blocks.
template <class T>
Long lay_out(const Problem& problem, Tiling<T>& tiling) {
  using C = Channels<T>;
  const Params& p = problem.params;
  tiling.padded = static_cast<int>(padded_channels<T>(p.channels));
  tiling.slabs = cuda::Divider(ceil_div<Long>(p.channels, cuda::kWarp * C::kPerLane));
  tiling.lane_bits = cuda::bits_for(lesser<Long>(ceil_div<Long>(p.channels, C::kPerLane), cuda::kWarp));
  tiling.items = cuda::Divider(p.bins_y + p.bins_x);
  tiling.batch = lesser(kWeightsBytes / TileWeights<Wide<T>>::bytes_per_box(p), cuda::kWarp);
  Long blocks = 0;
  for (int number = p.levels - 1; number >= 0; --number) {
    const Map& map = p.maps[number];
    tiling.maps[number] = typed<T>(problem.maps[number]);
    const bool vectors = map.c == 1 && (p.channels | map.n | map.y | map.x) % C::kVector == 0 &&
                         cuda::is_aligned(problem.maps[number], cuda::kVectorBytes);
    const Level& level =
        tiling.levels[number] = {cuda::Divider(ceil_div(map.width, kTileWidth)),
                                 cuda::Divider(ceil_div(map.height, kTileHeight)), static_cast<int>(blocks), vectors};
    blocks += p.images * level.across.divisor * level.down.divisor * tiling.slabs.divisor;
  }
  return blocks;
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  Tiling<T> tiling{};
  const Long blocks = lay_out(problem, tiling);
  const Long parts = parts_for(p, blocks, /*wanted_blocks=*/768, /*least_boxes=*/ceil_div<Long>(512, problem.bins()));
  tiling.partial = PartialMaps(problem, tiling.padded);
  T* gradients = nullptr;
  tiling.groups = make_groups<T>(context, problem, parts, [&](Carver& carver) {
    tiling.gradients = gradients = carver.take<T>(p.boxes * problem.bins() * tiling.padded);
    tiling.parts = carver.take<Wide<T>>(tiling.partial.room(parts));
  });
  launch_repack<T>(context, {p.boxes, p.channels, p.bins_y, p.bins_x}, {p.k, p.c, p.y, p.x}, typed<T>(problem.pooled),
                   gradients);
  cuda::launch(context, gather_tiles<T>, {blocks * parts, kTileThreads, kWeightsBytes}, p, tiling);
  join_parts<T>(context, problem, parts, tiling.partial, tiling.parts);
}

}  // namespace

bool tiles_applies(const Problem& problem) {
  if (!is_upright_and_small(problem) || problem.params.method != kAlign) return false;
  bool fits = false;
  with_float_type(problem.dtype, [&](auto element) {
    Tiling<decltype(element)> tiling{};
    fits = lay_out(problem, tiling) < kMaxInt && tiling.batch > 0;
  });
  return fits;
}

void run_tiles(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace millpond::roi
