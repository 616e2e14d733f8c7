// The gradient of roi_align where channels are many, written as a gather with lanes over channels.
// Owner:      a block owns 2 x 16 pixels of a slab of channels. Each warp keeps a quad of 2 x 2 in registers, and each
//             of its lanes eight channels. Untouched pixels store zero, unless most are such and the map was cleared.
// Repeatable: a warp takes the tile's boxes 32 at a time. It lists the patches that cover its quad, and then the other
//             boxes' bins that weigh on it, in order, and adds them as listed. With few channels, its lanes take turns
//             along each list and combine at the end.
// Cost:       a bin is read again by every quad that it meets, mostly from the cache; many boxes on one tile make that
//             block the slowest.
//
// Each box is first copied to a slot (see patches.cuh). To bound that memory, the boxes may go in several rounds.
#include "roi/cuda/patches.cuh"
#include "roi/cuda/quads.cuh"
#include "roi/cuda/repack.cuh"
#include "roi/cuda/tile_weights.cuh"
#include "roi/cuda/tuning.h"
#include "runtime/cuda/prefetch.cuh"

namespace millpond::roi {
namespace {

constexpr int kWeightsBytes = 20 << 10;

template <class T>
struct Tiling {
  Groups<Wide<T>> groups;
  Slots<Wide<T>> slots;
  TileGrid grid;
  QuadTargets<T> targets;
  cuda::Divider items;
  int lane_bits;  // 2^lane_bits lanes cover a slab.
  int batch;      // Boxes whose weights fit at once.
  bool is_cleared;
};

// A warp's own lists, in shared memory.
template <class Real>
struct Lists {
  union {
    PatchView<Real> patches[cuda::kWarp];
    Pack<Real, kPixels> weights[cuda::kWarp];
  };
  Long bins[cuda::kWarp];  // As offsets in the slots.
  unsigned large_boxes[cuda::kWarp];
};

template <class Real>
struct Shared {
  Tile tile;
  Visitors visitors;
  Lists<Real> lists[kQuads];
};

// Where a lane's vectors lie in a pixel or a bin of a slot.
template <class T>
__device__ Pack<int, Channels<T>::kVectors> lane_offsets(const Tiling<T>& tiling, const Tile& tile) {
  using C = Channels<T>;
  Pack<int, C::kVectors> offsets;
#pragma unroll
  for (int v = 0; v < C::kVectors; ++v) {
    const int vector = (v << tiling.lane_bits) + (cuda::lane_number() & ((1 << tiling.lane_bits) - 1));
    offsets[v] = min(tile.slab * C::kPerWarp + vector * C::kVector, tiling.slots.padded - C::kVector);
  }
  return offsets;
}

template <class T>
__device__ void add_listed_patches(const Tiling<T>& tiling, const Tile& tile, const Lists<Wide<T>>& lists, int count,
                                   Sums<T>& sums) {
  using C = Channels<T>;
  const auto offsets = lane_offsets(tiling, tile);
  for (int at = cuda::lane_number() >> tiling.lane_bits; at < count; at += cuda::kWarp >> tiling.lane_bits) {
    const auto patch = lists.patches[at];
#pragma unroll
    for (int y = 0; y < 2; ++y) {
      Pack<Wide<T>, C::kVector> terms[2][C::kVectors] = {};
#pragma unroll
      for (int n = 0; n < 2 * C::kVectors; ++n) {
        const int offset = y * patch.pitch + n % 2 * tiling.slots.padded + offsets[n / 2];
        if (patch.pixels >> (2 * y + n % 2) & 1)
          terms[n % 2][n / 2] = cuda::load_pack<C::kVector>(cuda::advanced(patch.corner, offset));
      }
#pragma unroll
      for (int n = 0; n < 2 * C::kVectors; ++n) cuda::add_to(sums[2 * y + n % 2][n / 2], terms[n % 2][n / 2]);
    }
  }
}

// Each lane offers a box with a patch, or null.
template <class T>
__device__ void add_patches(const Tiling<T>& tiling, const Tile& tile, const Box<Wide<T>>* box, int slot,
                            Lists<Wide<T>>& lists, Sums<T>& sums) {
  const int left = tile.left + threadIdx.x / cuda::kWarp * 2;
  const auto reach = box != nullptr ? cuda::load_pack<2>(&box->rows) : Pack<Range<int>, 2>{};
  const unsigned columns = meets(reach[1], left, 1) + 2 * meets(reach[1], left + 1, 1);
  const unsigned pixels = columns * (meets(reach[0], tile.top, 1) + 4 * meets(reach[0], tile.top + 1, 1));
  const unsigned covering = __ballot_sync(cuda::kAllLanes, pixels != 0);
  if (pixels != 0) {
    const int padded = tiling.slots.padded;
    const int pitch = (reach[1].end - reach[1].begin) * padded;
    const Wide<T>* corner = tiling.slots.template at<Wide<T>>(slot) + (tile.top - reach[0].begin) * pitch +
                            (left - reach[1].begin) * padded;
    lists.patches[__popc(covering & cuda::lanes_below())] = {corner, pitch, pixels};
    const int first_channel = tile.slab * Channels<T>::kPerWarp;
    for (int pixel = 0; pixel < kPixels; ++pixel) {
      if (pixels >> pixel & 1 && __popc(covering) > 2)
        cuda::prefetch(corner + pixel / 2 * pitch + pixel % 2 * padded + first_channel,
                       min(Channels<T>::kPerWarp, padded - first_channel));
    }
  }
  __syncwarp();
  add_listed_patches(tiling, tile, lists, __popc(covering), sums);
  __syncwarp();
}

// A weight of 0 is skipped, or an infinite gradient would spread over the quad.
template <class T>
__device__ void add_listed_bins(const Tiling<T>& tiling, const Tile& tile, const Lists<Wide<T>>& listed, int count,
                                Sums<T>& sums) {
  using C = Channels<T>;
  const auto offsets = lane_offsets(tiling, tile);
  const int turns = cuda::kWarp >> tiling.lane_bits;
  for (int first = cuda::lane_number() >> tiling.lane_bits; first < count; first += C::kLoadsInFlight * turns) {
    Pack<T, C::kVector> loaded[C::kLoadsInFlight][C::kVectors];
#pragma unroll
    for (int t = 0; t < C::kLoadsInFlight; ++t) {
      const T* bin = tiling.slots.template at<T>(0) + listed.bins[min(first + t * turns, count - 1)];
#pragma unroll
      for (int v = 0; v < C::kVectors; ++v) loaded[t][v] = cuda::load_pack<C::kVector>(cuda::advanced(bin, offsets[v]));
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
__device__ void add_batch(const Params& p, const Tiling<T>& tiling, const Tile& tile,
                          const TileWeights<Wide<T>>& weights, const unsigned* positions, int boxes,
                          Lists<Wide<T>>& lists, Sums<T>& sums) {
  const int quad = threadIdx.x / cuda::kWarp;
  const int lane = cuda::lane_number();
  const Range<int> rows = weights.bins_on_rows(min(lane, boxes - 1));
  const Range<int> columns = weights.bins_on(min(lane, boxes - 1), quad);
  const int own = lane < boxes ? (rows.end - rows.begin) * (columns.end - columns.begin) : 0;
  const int before = cuda::sum_over_lanes_below(own);
  const int total = __shfl_sync(cuda::kAllLanes, before + own, cuda::kWarp - 1);

  for (int first = 0; first < total; first += cuda::kWarp) {
    const int wanted = min(first + lane, total - 1);
    const int box = cuda::last_lane_within(before, wanted);
    const int within = wanted - __shfl_sync(cuda::kAllLanes, before, box);
    const int width = __shfl_sync(cuda::kAllLanes, columns.end - columns.begin, box);
    const int down = __fdividef(within + 0.5f, width);  // Exact for numbers this small.
    const int row = __shfl_sync(cuda::kAllLanes, rows.begin, box) + down;
    const int column = __shfl_sync(cuda::kAllLanes, columns.begin, box) + within - down * width;
    const auto y = cuda::load_pack<2>(weights.down + (box * p.bins_y + row) * kTileHeight);
    const auto x = cuda::load_pack<2>(weights.across + (box * p.bins_x + column) * weights.kColumnPitch + 2 * quad);
    lists.weights[lane] = {{y[0] * x[0], y[0] * x[1], y[1] * x[0], y[1] * x[1]}};
    const T* slots = tiling.slots.template at<T>(0);
    const T* bin = tiling.slots.template at<T>(positions[box] - tiling.groups.round.begin) +
                   (row * p.bins_x + column) * tiling.slots.padded;
    lists.bins[lane] = bin - slots;
    const int first_channel = tile.slab * Channels<T>::kPerWarp;
    // Registers allow four loads in flight. This way the warp waits for memory once for all that it listed.
    cuda::prefetch(bin + first_channel, min(Channels<T>::kPerWarp, tiling.slots.padded - first_channel));
    __syncwarp();
    add_listed_bins(tiling, tile, lists, min(cuda::kWarp, total - first), sums);
    __syncwarp();
  }
}

// Every warp looks at the same boxes, one in each lane.
template <class T>
__device__ void add_visitors(const Params& p, const Tiling<T>& tiling, const Tile& tile, const unsigned* visitors,
                             int count, Sums<T>& sums) {
  using Real = Wide<T>;
  Lists<Real>& lists = cuda::pinned_shared<Shared<Real>>().lists[threadIdx.x / cuda::kWarp];
  const Groups<Real>& groups = tiling.groups;
  const bool exists = cuda::lane_number() < count;
  const unsigned position = visitors[exists ? cuda::lane_number() : 0];
  const Box<Real>& box = groups.boxes[groups.number_at(position)];
  const bool has_patch = tiling.slots.has_patch(box);
  const unsigned large = __ballot_sync(cuda::kAllLanes, exists && !has_patch);
  if (large >> cuda::lane_number() & 1) lists.large_boxes[__popc(large & cuda::lanes_below())] = position;
  __syncwarp();
  if (__popc(large) < min(count, cuda::kWarp))
    add_patches(tiling, tile, exists && has_patch ? &box : nullptr, position - groups.round.begin, lists, sums);

  const TileWeights<Real> weights(p, tiling.batch);
  for (int first = 0; first < __popc(large); first += tiling.batch) {
    const int boxes = min(tiling.batch, __popc(large) - first);
    __syncthreads();
    weights.clear(boxes);
    __syncthreads();
    for (int number = threadIdx.x; number < boxes * tiling.items.divisor; number += kTileThreads) {
      int slot = number;
      const int item = tiling.items.peel(slot);
      weights.fill(p, tile, groups.boxes[groups.number_at(lists.large_boxes[first + slot])], slot, item);
    }
    __syncthreads();
    add_batch(p, tiling, tile, weights, lists.large_boxes + first, boxes, lists, sums);
  }
}

// The round in which an image's boxes start writes its tiles. Later ones add to them.
template <class Real>
__device__ void place_in_rounds(const Params& p, const Groups<Real>& groups, Tile& tile) {
  tile.is_in_round = tile.is_first_round = true;
  if (groups.round.end - groups.round.begin == p.boxes) return;
  const Range<unsigned> all = groups.of_image(image_key(&p, tile.level, tile.image));
  const unsigned start = min(all.begin, static_cast<unsigned>(p.boxes) - 1);
  tile.is_first_round = start >= groups.round.begin;
  tile.is_in_round = start < groups.round.end && (tile.is_first_round || all.end > groups.round.begin);
}

template <class T>
__global__ void __launch_bounds__(kTileThreads, 3)
    gather_quads(const __grid_constant__ Params p, const __grid_constant__ Tiling<T> tiling) {
  cuda::await_turn();
  Tile& tile = cuda::pinned_shared<Shared<Wide<T>>>().tile;
  Visitors& visitors = cuda::pinned_shared<Shared<Wide<T>>>().visitors;
  const Groups<Wide<T>>& groups = tiling.groups;
  if (threadIdx.x < cuda::kWarp) {
    Tile own = tiling.grid.of_block(groups.parts);
    Candidates candidates = candidates_of(p, groups, own, kTileHeight, kTileWidth);
    candidates.keep_share(own.part, own.parts);
    visitors.offer(candidates);
    place_in_rounds(p, groups, own);
    if (threadIdx.x == 0) tile = own;
  }
  __syncthreads();
  if (!tile.is_in_round) return;

  const auto list = [&] {
    return visitors.list(
        groups, [&](const Box<Wide<T>>& box) { return meets_tile(groups, box, tile, kTileHeight, kTileWidth); });
  };
  int count = list();
  if (count == 0) return tile.is_first_round && !tiling.is_cleared ? clear_quads(p, tiling.targets, tile) : void();
  Sums<T> sums = {};
  for (;; count = list()) {
    for (int first = 0; first < count; first += cuda::kWarp)
      add_visitors(p, tiling, tile, visitors.positions + first, count - first, sums);
    if (!visitors.are_left()) break;
  }
  combine_turns<T>(tiling.lane_bits, sums);
  store_quads(p, tiling.targets, tile, tiling.lane_bits, sums);
}

template <class T>
Tiling<T> lay_out(const Problem& problem) {
  using C = Channels<T>;
  const Params& p = problem.params;
  Tiling<T> tiling{};
  // A patch is wide. In 16 bits it may take more room than the bins only while those are few.
  const Long most_pixels =
      greater<Long>(problem.bins() * sizeof(T) / sizeof(Wide<T>), lesser<Long>(problem.bins(), 64));
  tiling.slots = plan_slots<T>(problem, static_cast<int>(padded_channels<T>(p.channels)), most_pixels, true);
  tiling.grid = TileGrid(p, kTileHeight, kTileWidth, ceil_div<Long>(p.channels, C::kPerWarp));
  tiling.lane_bits = cuda::bits_for(lesser<Long>(ceil_div<Long>(p.channels, C::kPerLane), cuda::kWarp));
  tiling.items = cuda::Divider(p.bins_y + p.bins_x);
  tiling.batch = lesser(kWeightsBytes / TileWeights<Wide<T>>::bytes_per_box(p), cuda::kWarp);
  return tiling;
}

// Large slots are filled and added in rounds, so that they take under a quarter of the two gradients' memory. A 16-bit
// gradient cannot be added to without rounding twice.
template <class T>
Long boxes_per_round(const Problem& problem, Long slot_bytes) {
  const Params& p = problem.params;
  Long elements = problem.outputs();
  for (int level = 0; level < p.levels; ++level) elements += problem.map_elements(level);
  const Long room = greater<Long>(elements * sizeof(T) * 6 / 25, 64 << 20);
  const Long even_share = ceil_div(p.boxes, sizeof(T) == 2 ? 1 : ceil_div(p.boxes * slot_bytes, room));
  // Images mostly have equally many boxes, and one that is in two rounds has its tiles visited twice.
  const Long per_image = ceil_div(p.boxes, p.images);
  const Long whole_images = lesser(ceil_div(even_share, per_image) * per_image, p.boxes);
  return whole_images * slot_bytes <= room ? whole_images : even_share;
}

// The driver clears a dense map sooner than its empty tiles store their zeros one by one.
bool repays_clearing(const Problem& problem) {
  const Params& p = problem.params;
  const Map& map = p.maps[0];
  const Long last =
      (p.images - 1) * map.n + (p.channels - 1) * map.c + (map.height - 1) * map.y + (map.width - 1) * map.x;
  return p.levels == 1 && last == problem.map_elements(0) - 1 &&
         problem.map_elements(0) * size_of(problem.dtype) >= tuning.least_bytes_to_clear_first &&
         p.images * problem.pixels(0) >= tuning.least_pixels_per_box_to_clear_first * p.boxes;
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  Tiling<T> tiling = lay_out<T>(problem);
  const Long blocks = tiling.grid.count;
  const Long parts = parts_for(p, blocks, /*wanted_blocks=*/768,
                               /*least_boxes=*/greater<Long>(ceil_div<Long>(512, problem.bins()), 32));
  const Long per_round = boxes_per_round<T>(problem, tiling.slots.bytes);
  const bool are_few = per_round == p.boxes && (p.boxes <= 64 || (p.boxes <= 512 && blocks * parts <= 2048));
  tiling.targets = QuadTargets<T>(problem, tiling.slots.padded);
  tiling.groups = make_groups<T>(context, problem, are_few ? Grouping::kNone : grouping_for(problem, blocks), parts,
                                 [&](Carver& carver) {
                                   tiling.slots.memory = carver.take<char>(per_round * tiling.slots.bytes);
                                   tiling.targets.parts = carver.take<Wide<T>>(tiling.targets.partial.room(parts));
                                 });
  tiling.is_cleared = parts == 1 && !tiling.targets.takes_vectors[0] && repays_clearing(problem);
  if (tiling.is_cleared) cuda::clear(context, problem.maps[0], problem.map_elements(0) * sizeof(T));
  for (Long first = 0; first < p.boxes; first += per_round) {
    tiling.groups.round = {static_cast<unsigned>(first), static_cast<unsigned>(lesser(first + per_round, p.boxes))};
    fill_slots<T>(context, problem, tiling.groups, tiling.slots);
    cuda::launch(context, gather_quads<T>, {blocks * parts, kTileThreads, kWeightsBytes}, p, tiling);
  }
  join_parts<T>(context, problem, parts, tiling.targets.partial, tiling.targets.parts);
}

bool applies(const Problem& problem) {
  if (!is_small_align_gradient(problem)) return false;
  bool fits = false;
  with_float_type(problem.dtype, [&](auto element) {
    const auto tiling = lay_out<decltype(element)>(problem);
    fits = tiling.grid.count < kMaxInt && tiling.batch > 0;
  });
  return fits;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kGatherQuads = {"gather_quads", applies, run};

}  // namespace millpond::roi
