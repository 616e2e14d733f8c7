// The gradient of the averaging ROI operators, written as a gather.
// Owner:      a block owns 4 x 16 pixels of a slab of channels; each warp keeps 4 x 4 of them in registers, and each
//             of its lanes four channels. Untouched pixels store zero, so nothing is cleared first.
// Repeatable: a warp adds its image's boxes in row order, and their bins in row-major order.
// Cost:       a bin is read again by every tile that it meets; many boxes on one tile make that block the slowest.
// For a position-sensitive operator, each bin has a map of its own, on which the box is that bin alone.
#include "roi/cuda/repack.cuh"
#include "roi/launches.h"
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/peers.cuh"

namespace millpond::roi {
namespace {

using cuda::Pack;

constexpr int kWarps = 4;
constexpr int kThreads = kWarps * cuda::kWarp;
constexpr int kSide = 4;
constexpr int kLanes = 4;
constexpr int kSlab = cuda::kWarp * kLanes;
constexpr int kBinsPerTurn = cuda::kWarp / 2;
constexpr int kLoadsInFlight = 4;

struct Level {
  cuda::Divider across, down;
  int first_block;  // Coarse levels have the most boxes per tile, so they start first.
  bool stores_vectors;
};

template <class T>
struct Tiling {
  const T* gradients;  // [boxes, bins, padded channels]
  T* maps[kMostLevels];
  const Box<Wide<T>>* boxes;
  const unsigned* order;
  const unsigned* starts;
  Level levels[kMostLevels];
  cuda::Divider slabs, sensitive_bins;
  int padded;
};

template <class Real>
struct Visitor {
  BoxAxis<Real> y, x;
  Range<int> columns;
  int number;
};

template <class Real>
using Weights = Pack<Real, kSide>;

// One bin's weights on the pixels from `first`: bin_weight, for four pixels at once.
template <class Real>
__device__ Weights<Real> weights_from(int method, BoxAxis<Real> axis, int bin, int first, int size) {
  Weights<Real> weights = {};
  if (is_rounded(method)) {
#pragma unroll
    for (int i = 0; i < kSide; ++i) weights[i] = bin_weight(method, axis, bin, first + i, size);
    return weights;
  }
  const Real share = 1 / static_cast<Real>(axis.samples);
  const Range<int> near = samples_near(axis, bin, static_cast<Real>(first - 1), static_cast<Real>(first + kSide));
  for (int sample = near.begin; sample < near.end; ++sample) {
    const Tap<Real> tap = tap_at(sample_position(axis, bin, sample), size);
#pragma unroll
    for (int i = 0; i < kSide; ++i) weights[i] = fma(weight_on(tap, first + i), share, weights[i]);
  }
  return weights;
}

// Adds the bins in two masks. A weight of 0 is skipped, or an infinite gradient would spread over the tile.
template <class T>
__device__ void add_bins(const T* gradients, int row_step, int column_step, unsigned rows, unsigned columns,
                         const Weights<Wide<T>>* weights, Pack<Wide<T>, kLanes> (&sums)[kSide][kSide]) {
  for (; rows != 0; rows &= rows - 1) {
    const int row = trailing_zeros(rows);
    Pack<Wide<T>, kLanes> line[kSide] = {};
    for (unsigned left = columns; left != 0;) {
      int column[kLoadsInFlight];
      Pack<T, kLanes> loaded[kLoadsInFlight];
#pragma unroll
      for (int t = 0; t < kLoadsInFlight; ++t, left &= left - 1) {
        column[t] = __ffs(left) - 1;
        loaded[t] = cuda::load_pack<kLanes>(cuda::advanced(gradients, row * row_step + (left != 0 ? column[t] : column[0]) * column_step));
      }
#pragma unroll
      for (int t = 0; t < kLoadsInFlight; ++t) {
        if (column[t] < 0) break;
        const Weights<Wide<T>> across = weights[kBinsPerTurn + column[t]];
        const auto gradient = cuda::widen_pack(loaded[t]);
#pragma unroll
        for (int x = 0; x < kSide; ++x) {
          if (across[x] != 0) cuda::add_scaled(line[x], across[x], gradient);
        }
      }
    }
    const Weights<Wide<T>> down = weights[row];
#pragma unroll
    for (int y = 0; y < kSide; ++y) {
      if (down[y] == 0) continue;
#pragma unroll
      for (int x = 0; x < kSide; ++x) cuda::add_scaled(sums[y][x], down[y], line[x]);
    }
  }
}

struct Place {
  int level, image, first_channel, sensitive_bin, top, left;
};

template <class T>
__device__ Place place_of_block(const Params& p, const Tiling<T>& tiling) {
  Place place{};
  while (blockIdx.x < tiling.levels[place.level].first_block) ++place.level;
  const Level& level = tiling.levels[place.level];
  int number = blockIdx.x - level.first_block;
  place.left = level.across.peel(number) * kSide * kWarps;
  place.top = level.down.peel(number) * kSide;
  place.first_channel = tiling.slabs.peel(number) * kSlab;
  place.sensitive_bin = tiling.sensitive_bins.peel(number);
  place.image = number;
  return place;
}

// Half of the warp works out row weights and half column weights, 16 bins at a time.
template <class T>
__device__ void add_box(const Params& p, const Tiling<T>& tiling, const Place& place, const Visitor<Wide<T>>& box, int left,
                        int channel, Weights<Wide<T>>* weights, Pack<Wide<T>, kLanes> (&sums)[kSide][kSide]) {
  using Real = Wide<T>;
  const Map& map = p.maps[place.level];
  Range<int> rows = {0, p.bins_y};
  Range<int> columns = {0, p.bins_x};
  if (is_position_sensitive(p.method)) {
    rows = {place.sensitive_bin / p.bins_x, place.sensitive_bin / p.bins_x + 1};
    columns = {place.sensitive_bin % p.bins_x, place.sensitive_bin % p.bins_x + 1};
  } else if (max(p.bins_y, p.bins_x) > kBinsPerTurn) {
    rows = bins_near<Real>(box.y, p.bins_y, place.top - 1, place.top + kSide);
    columns = bins_near<Real>(box.x, p.bins_x, left - 1, left + kSide);
  }
  const bool is_row = cuda::lane_number() < kBinsPerTurn;
  for (int row = rows.begin; row < rows.end; row += kBinsPerTurn) {
    for (int column = columns.begin; column < columns.end; column += kBinsPerTurn) {
      const int bin = (is_row ? row : column) + cuda::lane_number() % kBinsPerTurn;
      const Weights<Real> mine = weights_from(p.method, is_row ? box.y : box.x, bin, is_row ? place.top : left, is_row ? map.height : map.width);
      const bool counts = bin < (is_row ? rows.end : columns.end) && mine[0] + mine[1] + mine[2] + mine[3] > 0;
      const unsigned live = __ballot_sync(cuda::kAllLanes, counts);
      if (live >> kBinsPerTurn == 0) continue;
      weights[cuda::lane_number()] = mine;
      __syncwarp();
      const T* first = tiling.gradients + (Long{box.number * p.bins_y + row} * p.bins_x + column) * tiling.padded + channel;
      add_bins(first, p.bins_x * tiling.padded, tiling.padded, live & 0xffff, live >> kBinsPerTurn, weights, sums);
      __syncwarp();
    }
  }
}

template <class Real>
__device__ Range<int> reach_of_bin(BoxAxis<Real> axis, int bin, int size) {
  const Real start = axis.start + static_cast<Real>(bin) * axis.bin;
  return pixels_reached(lesser(start, start + axis.bin), greater(start, start + axis.bin), size);
}

// Lists the boxes among 128 that meet the block's tile, in order, and returns their number.
template <class T>
__device__ int list_visitors(const Params& p, const Tiling<T>& tiling, const Place& place, unsigned at, unsigned end,
                             Visitor<Wide<T>>* visitors) {
  __shared__ int found[kWarps];
  const int number = tiling.order[min(at, end - 1)];
  const Box<Wide<T>>& box = tiling.boxes[number];
  Visitor<Wide<T>> visitor{box.y, box.x, box.columns, number};
  Range<int> rows = box.rows;
  if (is_position_sensitive(p.method)) {
    rows = reach_of_bin(box.y, place.sensitive_bin / p.bins_x, p.maps[0].height);
    visitor.columns = reach_of_bin(box.x, place.sensitive_bin % p.bins_x, p.maps[0].width);
  }
  const bool visits = at < end && meets(rows, place.top, kSide) && meets(visitor.columns, place.left, kSide * kWarps);
  const unsigned visiting = __ballot_sync(cuda::kAllLanes, visits);
  if (cuda::lane_number() == 0) found[threadIdx.x / cuda::kWarp] = __popc(visiting);
  __syncthreads();
  int position = __popc(visiting & cuda::lanes_below());
  int count = 0;
#pragma unroll
  for (int warp = 0; warp < kWarps; ++warp) {
    position += warp < threadIdx.x / cuda::kWarp ? found[warp] : 0;
    count += found[warp];
  }
  if (visits) visitors[position] = visitor;
  __syncthreads();
  return count;
}

// A lane holds four channels of a pixel. Planar maps want 16 pixels of a channel, so the block turns a row at a time.
template <class T>
__device__ void store_tile(const Params& p, const Tiling<T>& tiling, const Place& place,
                           const Pack<Wide<T>, kLanes> (&sums)[kSide][kSide], T (*turned)[kSlab + kLanes]) {
  constexpr int kWidth = kSide * kWarps;
  const Map& map = p.maps[place.level];
  const int warp = threadIdx.x / cuda::kWarp;
  const int channels = min(Long{kSlab}, p.channels - place.first_channel);
  const Long channel_step = map.c * tiling.sensitive_bins.divisor;
  T* corner = tiling.maps[place.level] + place.image * map.n + place.sensitive_bin * map.c + place.first_channel * channel_step +
              place.top * map.y + place.left * map.x;
#pragma unroll
  for (int y = 0; y < kSide; ++y) {
    if (place.top + y >= map.height) break;
    if (tiling.levels[place.level].stores_vectors) {
#pragma unroll
      for (int x = 0; x < kSide; ++x) {
        if (place.left + warp * kSide + x >= map.width || cuda::lane_number() * kLanes >= channels) break;
        cuda::store_pack(corner + y * map.y + (warp * kSide + x) * map.x + cuda::lane_number() * kLanes, cuda::narrow_pack<T>(sums[y][x]));
      }
      continue;
    }
    __syncthreads();
#pragma unroll
    for (int x = 0; x < kSide; ++x) cuda::store_pack(&turned[warp * kSide + x][cuda::lane_number() * kLanes], cuda::narrow_pack<T>(sums[y][x]));
    __syncthreads();
    const int x = threadIdx.x % kWidth;
    if (place.left + x >= map.width) continue;
    T* column = corner + y * map.y + x * map.x;
#pragma unroll 2
    for (int channel = threadIdx.x / kWidth * kLanes; channel < channels; channel += kThreads / kWidth * kLanes) {
      const Pack<T, kLanes> values = cuda::load_pack<kLanes>(&turned[x][channel]);
#pragma unroll
      for (int v = 0; v < kLanes; ++v) {
        if (channel + v < channels) column[(channel + v) * channel_step] = values[v];
      }
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 8 ? 2 : 4)
    gather_tiles(const __grid_constant__ Params p, const __grid_constant__ Tiling<T> tiling) {
  using Real = Wide<T>;
  __shared__ Visitor<Real> visitors[2 * kThreads];
  __shared__ Weights<Real> weights[kWarps][cuda::kWarp];
  __shared__ alignas(cuda::kVectorBytes) T turned[kSide * kWarps][kSlab + kLanes];
  const Place place = place_of_block(p, tiling);
  const int warp = threadIdx.x / cuda::kWarp;
  const int left = place.left + warp * kSide;
  const int channel = min(place.first_channel + cuda::lane_number() * kLanes, tiling.padded - kLanes);
  const unsigned end = tiling.starts[image_key(&p, place.level, place.image) + 1];

  Pack<Real, kLanes> sums[kSide][kSide] = {};
  for (unsigned at = tiling.starts[image_key(&p, place.level, place.image)]; at < end;) {
    // Listing many boxes at once lets the warps drift apart between barriers.
    int count = 0;
    for (; at < end && count <= kThreads; at += kThreads) count += list_visitors(p, tiling, place, at + threadIdx.x, end, visitors + count);
    for (int visitor = 0; visitor < count; ++visitor) {
      if (meets(visitors[visitor].columns, left, kSide)) add_box(p, tiling, place, visitors[visitor], left, channel, weights[warp], sums);
    }
  }
  store_tile(p, tiling, place, sums, turned);
}

template <class T>
Long block_count(const Problem& problem, Tiling<T>& tiling) {
  const Params& p = problem.params;
  tiling.slabs = cuda::Divider(ceil_div<Long>(p.channels, kSlab));
  tiling.sensitive_bins = cuda::Divider(problem.map_channels() / p.channels);
  Long blocks = 0;
  for (int number = p.levels - 1; number >= 0; --number) {
    const Map& map = p.maps[number];
    tiling.maps[number] = typed<T>(problem.maps[number]);
    const bool vectors = map.c * tiling.sensitive_bins.divisor == 1 && (p.channels | map.n | map.y | map.x) % kLanes == 0 &&
                         cuda::is_aligned(problem.maps[number], cuda::kVectorBytes);
    const Level& level = tiling.levels[number] = {cuda::Divider(ceil_div(map.width, kSide * kWarps)),
                                                  cuda::Divider(ceil_div(map.height, kSide)), static_cast<int>(blocks), vectors};
    blocks += p.images * level.across.divisor * level.down.divisor * tiling.slabs.divisor * tiling.sensitive_bins.divisor;
  }
  return blocks;
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  cuda::Launcher launcher(context);
  BoxesByImage<T> grouped;
  const Long padded = padded_channels<T>(p.channels);
  T* gradients = nullptr;
  carve_workspace(context, [&](Carver& carver) {
    grouped.template carve<cuda::Launcher>(carver, p);
    gradients = carver.take<T>(p.boxes * problem.bins() * padded);
  });
  grouped.fill(launcher, problem);
  launch_repack<T>(context, {p.boxes, p.channels, p.bins_y, p.bins_x}, {p.k, p.c, p.y, p.x}, typed<T>(problem.pooled), gradients);
  Tiling<T> tiling{gradients, {}, grouped.boxes, grouped.sort.order, grouped.starts};
  tiling.padded = static_cast<int>(padded);
  const Long blocks = block_count(problem, tiling);
  cuda::launch(context, gather_tiles<T>, {blocks, kThreads}, p, tiling);
}

}  // namespace

bool tiles_applies(const Problem& problem) {
  Tiling<float> tiling{};
  return is_upright_and_small(problem) && problem.params.method != kPool && block_count(problem, tiling) < kMaxInt;
}

void run_tiles(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace millpond::roi
