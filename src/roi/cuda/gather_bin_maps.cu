// The gradient of the position-sensitive operators. Each bin has a map of its own, on which a box is that bin alone.
// Owner:      a block owns a tile of one bin's map, 32 pixels wide; a thread owns a few channels of a few pixels.
// Repeatable: a pixel adds the boxes that weigh on it in row order.
// Cost:       most pixels have few such boxes or none, so this is mainly the writing of the map.
#include "roi/cuda/repack.cuh"
#include "roi/cuda/visitors.cuh"
#include "roi/cuda/weights.cuh"

namespace millpond::roi {
namespace {

using cuda::kWarp;
using cuda::Pack;

constexpr int kSumsPerThread = 32;
constexpr int kBatch = 2 * kWarp;

template <class T>
struct BinMaps {
  const T* gradients;
  Long k, c, y, x;  // Their strides.
  T* map;
  Groups<Wide<T>> groups;
  Wide<T>* parts;
  PartialMaps partial;
  cuda::Divider across, down, slabs, bins_x, bins_y;
};

struct BinTile {
  int image, part, top, left, row_bin, column_bin, first_channel, channels;
};

// A batch of boxes, in shared memory. The pitches spread them over the banks.
template <class Real, int kChannels>
struct Batch {
  static constexpr int kHeight = kSumsPerThread / kChannels * kTileWarps;
  alignas(cuda::kVectorBytes) Real gradients[kBatch][kChannels + 4];
  Real down[kBatch][kHeight + 1], across[kBatch][kWarp + 1];
  unsigned on_row[kWarp][kBatch / kWarp], on_column[kWarp][kBatch / kWarp];  // A bit for each box that has a weight.
};

// For the first half of the block: a thread weighs one axis of one box.
template <class Real, int kChannels>
__device__ void weigh_batch(const Params& p, const BinTile& tile, const Groups<Real>& groups, const unsigned* visitors,
                            int count, Batch<Real, kChannels>& batch) {
  const int slot = threadIdx.x % kBatch;
  const bool is_row = threadIdx.x < kBatch;
  const int pixels = is_row ? batch.kHeight : kWarp;
  unsigned touched = 0;
  if (slot < count) {
    const Box<Real>& box = groups.boxes[groups.order[visitors[slot]]];
    const BoxAxis<Real> axis = is_row ? box.y : box.x;
    Real* weights = is_row ? batch.down[slot] : batch.across[slot];
#pragma unroll 8
    for (int at = 0; at < pixels; ++at) weights[at] = 0;
    touched = is_row ? weigh_pixels(p.method, axis, tile.row_bin, p.maps[0].height, tile.top, pixels, weights)
                     : weigh_pixels(p.method, axis, tile.column_bin, p.maps[0].width, tile.left, pixels, weights);
  }
  unsigned boxes_on_pixel = 0;
#pragma unroll 8
  for (int at = 0; at < pixels; ++at) {
    const unsigned votes = __ballot_sync(cuda::kAllLanes, touched >> at & 1);
    if (at == cuda::lane_number()) boxes_on_pixel = votes;
  }
  (is_row ? batch.on_row : batch.on_column)[cuda::lane_number()][slot / kWarp] = boxes_on_pixel;
}

// For the second half of the block.
template <class T, int kChannels>
__device__ void fetch_gradients(const BinMaps<T>& maps, const BinTile& tile, const unsigned* visitors, int count,
                                Batch<Wide<T>, kChannels>& batch) {
  constexpr int kBoxesAtOnce = (kTileThreads - 2 * kBatch) / kChannels;
  constexpr int kLoadsInFlight = lesser(kBatch / kBoxesAtOnce, 8);
  const int channel = threadIdx.x % kChannels;
  const T* bin = maps.gradients + (tile.first_channel + min(channel, tile.channels - 1)) * maps.c +
                 tile.row_bin * maps.y + tile.column_bin * maps.x;
  for (int first = (threadIdx.x - 2 * kBatch) / kChannels; first < count; first += kLoadsInFlight * kBoxesAtOnce) {
    T loaded[kLoadsInFlight];
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t)
      loaded[t] = bin[maps.groups.order[visitors[min(first + t * kBoxesAtOnce, count - 1)]] * maps.k];
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) batch.gradients[first + t * kBoxesAtOnce][channel] = widen(loaded[t]);
  }
}

template <class Real, int kChannels>
__device__ void add_batch(const Batch<Real, kChannels>& batch, int y, Pack<Real, kChannels>& sums) {
  const int x = cuda::lane_number();
  const auto boxes_in = [&](int word) { return batch.on_row[y][word] & batch.on_column[x][word]; };
  for (auto boxes = static_cast<unsigned long long>(boxes_in(1)) << kWarp | boxes_in(0); boxes != 0;
       boxes &= boxes - 1) {
    const int slot = __ffsll(boxes) - 1;
    const Real weight = batch.down[slot][y] * batch.across[slot][x];
#pragma unroll
    for (int first = 0; first < kChannels; first += 4) {
      const auto gradients = cuda::load_pack<4>(batch.gradients[slot] + first);
#pragma unroll
      for (int v = 0; v < 4; ++v) sums[first + v] = fma(weight, gradients[v], sums[first + v]);
    }
  }
}

template <class Element, int kChannels>
__device__ void store_channels(Element* first, int step, int count, const Pack<Element, kChannels>& values) {
#pragma unroll
  for (int channel = 0; channel < kChannels; ++channel) {
    if (channel < count) *first = values[channel];
    first = cuda::advanced(first, step);
  }
}

template <class T, int kChannels>
__device__ void store_row(const Params& p, const BinMaps<T>& maps, const BinTile& tile, int y,
                          const Pack<Wide<T>, kChannels>& sums) {
  const Map& map = p.maps[0];
  const int bins = p.bins_y * p.bins_x;
  const int channel = tile.first_channel * bins + tile.row_bin * p.bins_x + tile.column_bin;
  const int x = tile.left + cuda::lane_number();
  if (x >= map.width || y >= map.height) return;
  if (const PartialMaps& to = maps.partial; maps.groups.parts.divisor > 1) {
    store_channels(maps.parts + tile.part * to.part + tile.image * to.n + channel * to.c + y * to.y + x, bins * to.c,
                   tile.channels, sums);
  } else {
    store_channels(maps.map + tile.image * map.n + channel * map.c + y * map.y + x * map.x, bins * map.c, tile.channels,
                   cuda::narrow_pack<T>(sums));
  }
}

template <class T, int kChannels>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 8 ? 2 : 4)
    gather_bin_maps(const __grid_constant__ Params p, const __grid_constant__ BinMaps<T> maps) {
  cuda::await_turn();
  using Real = Wide<T>;
  constexpr int kRows = kSumsPerThread / kChannels;
  struct Shared {
    Batch<Real, kChannels> batch;
    Visitors visitors;
    BinTile tile;
  };
  Shared& shared = cuda::pinned_shared<Shared>();
  auto& batch = shared.batch;
  Visitors& visitors = shared.visitors;
  BinTile& tile = shared.tile;
  if (threadIdx.x < kWarp) {
    BinTile own;
    own.image = blockIdx.x;
    own.left = maps.across.peel(own.image) * kWarp;
    own.top = maps.down.peel(own.image) * batch.kHeight;
    own.column_bin = maps.bins_x.peel(own.image);
    own.row_bin = maps.bins_y.peel(own.image);
    own.first_channel = maps.slabs.peel(own.image) * kChannels;
    own.part = maps.groups.parts.peel(own.image);
    own.channels = min(Long{kChannels}, p.channels - own.first_channel);
    Candidates candidates = candidates_of(p, maps.groups, {0, own.image, own.top, own.left}, batch.kHeight, kWarp);
    candidates.keep_share(own.part, maps.groups.parts.divisor);
    visitors.offer(candidates);
    if (threadIdx.x == 0) tile = own;
  }
  __syncthreads();
  const int warp = threadIdx.x / kWarp;
  const auto visits = [&](const Box<Real>& box) {
    return may_reach(box.y, tile.row_bin, tile.top, batch.kHeight) &
           may_reach(box.x, tile.column_bin, tile.left, kWarp);
  };

  Pack<Real, kChannels> sums[kRows] = {};
  while (visitors.are_left()) {
    const int count = visitors.list(maps.groups, visits);
    for (int first = 0; first < count; first += kBatch) {
      const int boxes = min(kBatch, count - first);
      if (first > 0) __syncthreads();
      threadIdx.x < 2 * kBatch ? weigh_batch(p, tile, maps.groups, visitors.positions + first, boxes, batch)
                               : fetch_gradients(maps, tile, visitors.positions + first, boxes, batch);
      __syncthreads();
#pragma unroll
      for (int row = 0; row < kRows; ++row) add_batch(batch, row * kTileWarps + warp, sums[row]);
    }
  }
#pragma unroll
  for (int row = 0; row < kRows; ++row) store_row(p, maps, tile, tile.top + row * kTileWarps + warp, sums[row]);
}

template <class T, int kChannels>
void launch(const Context& context, const Problem& problem) {
  using cuda::Divider;
  const Params& p = problem.params;
  BinMaps<T> maps{typed<T>(problem.pooled), p.k, p.c, p.y, p.x, typed<T>(problem.maps[0])};
  maps.partial = PartialMaps(problem);
  maps.across = Divider(ceil_div(p.maps[0].width, kWarp));
  maps.down = Divider(ceil_div(p.maps[0].height, Batch<Wide<T>, kChannels>::kHeight));
  maps.bins_x = Divider(p.bins_x);
  maps.bins_y = Divider(p.bins_y);
  maps.slabs = Divider(ceil_div<Long>(p.channels, kChannels));
  const Long blocks = p.images * problem.bins() * maps.slabs.divisor * maps.down.divisor * maps.across.divisor;
  const Long parts = parts_for(p, blocks, /*wanted_blocks=*/768, /*least_boxes=*/128);
  // A bin's channels lie a box's bins apart, and fetching a sector for each costs more than a copy of many.
  const bool copies = p.channels >= 8 && problem.outputs() > 1 << 20;
  const Long padded = padded_channels<T>(p.channels);
  T* packed = nullptr;
  maps.groups = make_groups<T>(context, problem, grouping_for(problem, blocks), parts, [&](Carver& carver) {
    packed = carver.take<T>(copies ? p.boxes * problem.bins() * padded : 0);
    maps.parts = carver.take<Wide<T>>(maps.partial.room(parts));
  });
  if (copies) {
    launch_repack<T>(context, {p.boxes, p.channels, p.bins_y, p.bins_x}, {p.k, p.c, p.y, p.x}, maps.gradients, packed);
    maps.gradients = packed;
    maps.k = problem.bins() * padded;
    maps.c = 1;
    maps.y = p.bins_x * padded;
    maps.x = padded;
  }
  cuda::launch(context, gather_bin_maps<T, kChannels>, {blocks * parts, kTileThreads}, p, maps);
  join_parts<T>(context, problem, parts, maps.partial, maps.parts);
}

bool applies(const Problem& problem) {
  return is_upright_and_small(problem) && is_position_sensitive(problem.params.method) &&
         problem.map_elements(0) / kTileWarps < kMaxInt / 8;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    problem.params.channels > 16 ? launch<T, 32>(context, problem) : launch<T, 8>(context, problem);
  });
}

}  // namespace

const Kernel<Problem> kGatherBinMaps = {"gather_bin_maps", applies, run};

}  // namespace millpond::roi
