// The gradient of roi_align where channels are few or bins are many, written as a gather with threads over pixels.
// Owner:      a block owns a tile 32 pixels wide, for up to 16 channels; a thread owns a few pixels of one column.
//             Untouched pixels store zero, so nothing is cleared first.
// Repeatable: a pixel takes the tile's boxes 32 at a time: it adds the patches of the small ones in order, and then
//             the bins of the others. A crowded tile is split into parts by its count of boxes, and they add up in
//             order.
// Cost:       a load for each pixel of a patch, and up to four by four for each pixel of a larger box.
#include "roi/cuda/patches.cuh"
#include "roi/cuda/visitors.cuh"

namespace millpond::roi {
namespace {

using cuda::kWarp;
using cuda::Pack;

// A thread has V channels of kRows pixels.
template <int V>
inline constexpr int kRows = V > 4 ? 2 : 4;
template <int V>
inline constexpr int kHeight = kRows<V>* kTileWarps;
template <class T, int V>
using Sums = Pack<Wide<T>, V>[kRows<V>];

template <class T>
struct Gathering {
  const T* gradients;
  int c, y, x;  // Their strides.
  T* maps[kMostLevels];
  Groups<Wide<T>> groups;
  Slots<Wide<T>> slots;
  TileGrid grid;
  int boxes_per_part;
  Wide<T>* parts;      // [tile][part][sum][thread]
  unsigned* arrivals;  // For each tile, the parts that are done.
};

// Lane i gives a word, and gets bit i of every lane's.
__device__ unsigned transposed(unsigned word) {
#pragma unroll
  for (unsigned distance = 16, low = 0xffff; distance > 0; distance /= 2, low ^= low << distance) {
    const unsigned other = __shfl_xor_sync(cuda::kAllLanes, word, distance);
    word = cuda::lane_number() & distance ? (word & ~low) | (other >> distance & low)
                                          : (word & low) | (other << distance & ~low);
  }
  return word;
}

// A bit for each of the 32 pixels from `first` that is in the range, which must meet them.
__device__ unsigned bits_of(Range<int> pixels, int first) {
  return ~0u << max(pixels.begin - first, 0) & ~0u >> max(first + kWarp - pixels.end, 0);
}

// `boxes` has a bit for each patch that covers the pixel.
template <class T, int V>
__device__ void add_patches(const Gathering<T>& g, const PatchView<Wide<T>>* views, unsigned (&boxes)[kRows<V>],
                            int channels, Sums<T, V>& sums) {
  constexpr int kInFlight = V == 1 ? 2 : 1;
  constexpr int kPack = lesser(V, 4);
  const int column = cuda::lane_number() * g.slots.padded;
  for (;;) {
    unsigned left = 0;
#pragma unroll
    for (const unsigned each : boxes) left |= each;
    if (left == 0) return;
    Pack<Wide<T>, kPack> terms[kRows<V>][kInFlight][V / kPack] = {};
#pragma unroll
    for (int at = 0; at < kRows<V> * kInFlight; ++at) {
      const int r = at / kInFlight;
      if (boxes[r] == 0) continue;
      const auto view = views[trailing_zeros(boxes[r])];
      boxes[r] &= boxes[r] - 1;
      const auto* pixel = cuda::advanced(view.corner, (r * kTileWarps + threadIdx.x / kWarp) * view.pitch + column);
#pragma unroll
      for (int pack = 0; pack < V / kPack; ++pack) {
        if (pack == 0 || pack * kPack < channels)
          terms[r][at % kInFlight][pack] = cuda::load_pack<kPack>(pixel + pack * kPack);
      }
    }
#pragma unroll
    for (int at = 0; at < kRows<V> * kInFlight; ++at) {
#pragma unroll
      for (int v = 0; v < V; ++v)
        sums[at / kInFlight][v] += terms[at / kInFlight][at % kInFlight][v / kPack][v % kPack];
    }
  }
}

// The bins that weigh on one row or column of pixels. Only a very thin box has more than are kept here.
template <class Real>
struct Shares {
  static constexpr int kKept = 5;
  int first, count;
  Real weights[kKept];
};

template <class Real>
__device__ __noinline__ Real weight_of(BoxAxis<Real> axis, int bin, int pixel, int size) {
  return bin_weight(kAlign, axis, bin, pixel, size);
}

template <class Real>
__device__ void find_shares(BoxAxis<Real> axis, int bins, int pixel, Range<int> reach, int size, Shares<Real>& shares) {
  int first = 0;
  int count = 0;
  const Range<int> near = meets(reach, pixel, 1) ? bins_near<Real>(axis, bins, pixel - 1, pixel + 1) : Range<int>{0, 0};
  for (int bin = near.begin; bin < near.end; ++bin) {
    const Real weight = bin_weight(kAlign, axis, bin, pixel, size);
    if (count == 0) first = bin;
    if (bin - first < shares.kKept) shares.weights[bin - first] = weight;
    if (weight != 0) count = bin - first + 1;
  }
  shares.first = first;
  shares.count = count;
}

template <class Real>
struct LargeBoxes {
  static constexpr int kCount = 8;
  Shares<Real> rows[kCount][kWarp], columns[kCount][kWarp];
};

template <class T, int V>
__device__ void add_bins(const Params& p, const Gathering<T>& g, const Tile& tile, unsigned number,
                         const Shares<Wide<T>>* rows, const Shares<Wide<T>>& across, int channels, Sums<T, V>& sums) {
  using Real = Wide<T>;
  constexpr int kInFlight = V == 1 ? 3 : V == 4 ? 2 : 1;
  const Box<Real>& box = g.groups.boxes[number];
  const Map& map = p.maps[tile.level];
  const int columns = across.count;
  if (columns == 0) return;
  const T* gradients = g.gradients + number * p.k + tile.slab * V * p.c + across.first * g.x;
#pragma unroll
  for (int r = 0; r < kRows<V>; ++r) {
    const int y = r * kTileWarps + threadIdx.x / kWarp;
    const Shares<Real>& down = rows[y];
#pragma unroll 1
    for (int row = 0; row < down.count; ++row) {
      const Real row_weight =
          row < down.kKept ? down.weights[row] : weight_of(box.y, down.first + row, tile.top + y, map.height);
#pragma unroll 1
      for (int first = 0; first < columns; first += kInFlight) {
        T terms[kInFlight][V];
#pragma unroll
        for (int t = 0; t < kInFlight; ++t) {
          const int offset = (down.first + row) * g.y + min(first + t, columns - 1) * g.x;
#pragma unroll
          for (int v = 0; v < V; ++v) terms[t][v] = *cuda::advanced(gradients, min(v, channels - 1) * g.c + offset);
        }
#pragma unroll
        for (int t = 0; t < kInFlight; ++t) {
          const int column = first + t;
          if (column >= columns) break;
          const Real weight =
              row_weight * (column < across.kKept
                                ? across.weights[column]
                                : weight_of(box.x, across.first + column, tile.left + cuda::lane_number(), map.width));
          if (weight == 0) continue;
#pragma unroll
          for (int v = 0; v < V; ++v) sums[r][v] = fma(weight, widen(terms[t][v]), sums[r][v]);
        }
      }
    }
  }
}

// Adds the boxes of the lanes in `large`. For each few, a warp weighs one axis of one of them.
template <class T, int V>
__device__ void add_large_boxes(const Params& p, const Gathering<T>& g, const Tile& tile, unsigned large,
                                unsigned own_number, int channels, Sums<T, V>& sums) {
  using Real = Wide<T>;
  auto& table = *cuda::dynamic_shared<LargeBoxes<Real>>();
  const Map& map = p.maps[tile.level];
  const int lane = cuda::lane_number();
  const auto take_number = [&](unsigned& lanes) {
    const unsigned number = __shfl_sync(cuda::kAllLanes, own_number, trailing_zeros(lanes));
    lanes &= lanes - 1;
    return number;
  };
  while (large != 0) {
    const int count = min(__popc(large), table.kCount);
    const bool is_row = threadIdx.x / kWarp % 2 == 0;
    unsigned ahead = large;
    __syncthreads();
    for (int slot = 0; slot < count; ++slot) {
      const Box<Real>& box = g.groups.boxes[take_number(ahead)];
      if (slot % (kTileWarps / 2) != threadIdx.x / (2 * kWarp) || (is_row && lane >= kHeight<V>)) continue;
      find_shares(is_row ? box.y : box.x, is_row ? p.bins_y : p.bins_x, (is_row ? tile.top : tile.left) + lane,
                  is_row ? box.rows : box.columns, is_row ? map.height : map.width,
                  (is_row ? table.rows : table.columns)[slot][lane]);
    }
    __syncthreads();
    for (int slot = 0; slot < count; ++slot)
      add_bins<T, V>(p, g, tile, take_number(large), table.rows[slot], table.columns[slot][lane], channels, sums);
  }
}

// Every warp looks at the same boxes, one in each lane.
template <class T, int V>
__device__ void add_visitors(const Params& p, const Gathering<T>& g, const Tile& tile, const unsigned* visitors,
                             int count, int channels, Sums<T, V>& sums) {
  using Real = Wide<T>;
  __shared__ PatchView<Real> all_views[kTileWarps][kWarp];
  PatchView<Real>* views = all_views[threadIdx.x / kWarp];
  const bool exists = cuda::lane_number() < count;
  const unsigned position = visitors[exists ? cuda::lane_number() : 0];
  const unsigned number = g.groups.number_at(position);
  const Box<Real>& box = g.groups.boxes[number];
  const bool has_patch = g.slots.has_patch(box);

  if (__any_sync(cuda::kAllLanes, has_patch)) {
    const int pitch = has_patch ? (box.columns.end - box.columns.begin) * g.slots.padded : 0;
    views[cuda::lane_number()] = {g.slots.template at<Real>(position) + tile.slab * V +
                                      Long{tile.top - box.rows.begin} * pitch +
                                      Long{tile.left - box.columns.begin} * g.slots.padded,
                                  pitch};
    const unsigned on_column = transposed(exists && has_patch ? bits_of(box.columns, tile.left) : 0);
    unsigned boxes[kRows<V>];
#pragma unroll
    for (int r = 0; r < kRows<V>; ++r)
      boxes[r] = on_column &
                 __ballot_sync(cuda::kAllLanes, meets(box.rows, tile.top + r * kTileWarps + threadIdx.x / kWarp, 1));
    __syncwarp();
    add_patches<T, V>(g, views, boxes, channels, sums);
    __syncwarp();
  }
  add_large_boxes<T, V>(p, g, tile, __ballot_sync(cuda::kAllLanes, exists && !has_patch), number, channels, sums);
}

// Every part leaves its sums in the workspace. Returns true in the last to do so, which then holds their total.
template <class T, int V>
__device__ bool join_parts(const Gathering<T>& g, int tile, int part, int parts, Sums<T, V>& sums) {
  constexpr int kSums = kRows<V> * V;
  Wide<T>* first = g.parts + Long{tile} * g.groups.parts.divisor * kSums * kTileThreads + threadIdx.x;
#pragma unroll
  for (int at = 0; at < kSums; ++at) first[(part * kSums + at) * kTileThreads] = sums[at / V][at % V];
  __threadfence();
  __syncthreads();
  if (!__syncthreads_or(threadIdx.x == 0 && atomicAdd(g.arrivals + tile, 1) == parts - 1)) return false;
  __threadfence();
#pragma unroll
  for (int r = 0; r < kRows<V>; ++r) sums[r] = {};
#pragma unroll(16 / lesser(kSums, 16))
  for (int other = 0; other < parts; ++other) {
#pragma unroll
    for (int at = 0; at < kSums; ++at) sums[at / V][at % V] += __ldcg(first + (other * kSums + at) * kTileThreads);
  }
  return true;
}

template <class T, int V>
__device__ void store_rows(const Map& map, const Tile& tile, T* corner, int channels, const Sums<T, V>& sums) {
  const int3 step = {static_cast<int>(map.x), static_cast<int>(map.y), static_cast<int>(map.c)};
  if (tile.left + cuda::lane_number() >= map.width) return;
#pragma unroll
  for (int r = 0; r < kRows<V>; ++r) {
    const int y = r * kTileWarps + threadIdx.x / kWarp;
    if (tile.top + y >= map.height) break;
    T* pixel = cuda::advanced(corner, y * step.y + cuda::lane_number() * step.x);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (v == 0 || v < channels) *cuda::advanced(pixel, v * step.z) = narrow<T>(sums[r][v]);
    }
  }
}

// If the map's channels are adjacent, a warp turns each row in shared memory, to store along them.
template <class T, int V>
__device__ void store_turned(const Map& map, const Tile& tile, T* corner, int channels, const Sums<T, V>& sums) {
  const int3 step = {static_cast<int>(map.x), static_cast<int>(map.y), static_cast<int>(map.c)};
  const int lane = cuda::lane_number();
  const int columns = lane % V < channels ? map.width - tile.left : 0;
  Wide<T>* turned = cuda::dynamic_shared<Wide<T>>() + threadIdx.x / kWarp * kWarp * (V + 1);
  __syncthreads();
#pragma unroll
  for (int r = 0; r < kRows<V>; ++r) {
    const int y = r * kTileWarps + threadIdx.x / kWarp;
    if (tile.top + y >= map.height) break;
    __syncwarp();
#pragma unroll
    for (int v = 0; v < V; ++v) turned[lane * (V + 1) + v] = sums[r][v];
    __syncwarp();
    T* row = cuda::advanced(corner, y * step.y + lane % V * step.z);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const int x = v * (kWarp / V) + lane / V;
      if (x < columns) *cuda::advanced(row, x * step.x) = narrow<T>(turned[x * (V + 1) + lane % V]);
    }
  }
}

template <class T, int V>
__global__ void __launch_bounds__(kTileThreads, sizeof(T) == 8 ? 2
                                                : V == 1       ? 5
                                                : V == 4       ? 4
                                                               : 3)
    gather_pixels(const __grid_constant__ Params p, const __grid_constant__ Gathering<T> g) {
  cuda::await_turn();
  __shared__ Tile tile;
  __shared__ Visitors visitors;
  if (threadIdx.x < kWarp) {
    Tile own = g.grid.of_block(g.groups.parts);
    Candidates candidates = candidates_of(p, g.groups, own, kHeight<V>, kWarp);
    if (own.parts > 1) own.parts = clamped(candidates.count() / g.boxes_per_part, 1, own.parts);
    candidates.keep_share(own.part, own.parts);
    visitors.offer(candidates);
    if (threadIdx.x == 0) tile = own;
  }
  __syncthreads();
  if (tile.part >= tile.parts) return;

  const int channels = min(Long{V}, p.channels - tile.slab * V);
  Sums<T, V> sums = {};
  while (visitors.are_left()) {
    const int count = visitors.list(
        g.groups, [&](const Box<Wide<T>>& box) { return meets_tile(g.groups, box, tile, kHeight<V>, kWarp); });
    for (int first = 0; first < count; first += kWarp)
      add_visitors<T, V>(p, g, tile, visitors.positions + first, count - first, channels, sums);
  }
  if (tile.parts > 1 && !join_parts<T, V>(g, tile.number, tile.part, tile.parts, sums)) return;
  const Map& map = p.maps[tile.level];
  T* corner = g.maps[tile.level] + (tile.image * map.n + tile.slab * V * map.c + tile.top * map.y + tile.left * map.x);
  V > 1 && map.c < map.x ? store_turned<T, V>(map, tile, corner, channels, sums)
                         : store_rows<T, V>(map, tile, corner, channels, sums);
}

// Patches pay for boxes of up to 32 x 32 pixels, whatever their bins, if the workspace for them is modest.
Long most_patch_pixels(const Problem& problem, Long pixel_bytes) {
  constexpr Long kSpareBytes = 128 << 20;
  return greater(problem.bins(), lesser<Long>(kSpareBytes / pixel_bytes / problem.params.boxes, 1024));
}

template <class T, int V>
void launch(const Context& context, const Problem& problem) {
  using Real = Wide<T>;
  constexpr Long kPartBytes = kHeight<V> * kWarp * V * sizeof(Real);
  const Params& p = problem.params;
  Gathering<T> g{typed<T>(problem.pooled), static_cast<int>(p.c), static_cast<int>(p.y), static_cast<int>(p.x)};
  for (int level = 0; level < p.levels; ++level) g.maps[level] = typed<T>(problem.maps[level]);
  g.grid = TileGrid(p, kHeight<V>, kWarp, ceil_div<Long>(p.channels, V));
  const int padded = static_cast<int>(V == 1 ? 1 : ceil_div<Long>(p.channels, 4) * 4);
  g.slots = plan_slots<T>(problem, padded, most_patch_pixels(problem, padded * sizeof(Real)), false);

  const Grouping grouping =
      p.boxes <= kOffersPerThread * kTileThreads ? Grouping::kNone : grouping_for(problem, g.grid.count);
  // Cells tell a tile how crowded it is, so that only the crowded ones use the parts that all are given.
  const Long busy_parts = parts_for(p, g.grid.count, /*wanted_blocks=*/1024, /*least_boxes=*/32);
  const bool finds_crowds = grouping == Grouping::kByCell && busy_parts < 8;
  const Long parts = finds_crowds ? clamped<Long>((64 << 20) / kPartBytes / g.grid.count, 1, 8) : busy_parts;
  g.boxes_per_part = finds_crowds ? 256 : 32;
  const Long split_tiles = parts > 1 ? g.grid.count : 0;
  g.groups = make_groups<T>(context, problem, grouping, parts, [&](Carver& carver) {
    g.slots.memory = carver.take<char>(p.boxes * g.slots.bytes);
    g.parts = carver.take<Real>(split_tiles * parts * kPartBytes / sizeof(Real));
    g.arrivals = carver.take<unsigned>(split_tiles);
  });
  fill_slots<T>(context, problem, g.groups, g.slots, g.arrivals, split_tiles);
  const std::size_t bytes = greater(sizeof(LargeBoxes<Real>), kTileThreads * (V + 1) * sizeof(Real));
  cuda::launch(context, gather_pixels<T, V>, {g.grid.count * parts, kTileThreads, bytes}, p, g);
}

bool applies(const Problem& problem) {
  return is_small_align_gradient(problem) &&
         TileGrid(problem.params, kTileWarps, kWarp, problem.params.channels).count < kMaxInt;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    const Long channels = problem.params.channels;
    channels == 1   ? launch<T, 1>(context, problem)
    : channels <= 8 ? launch<T, 4>(context, problem)
                    : launch<T, 16>(context, problem);
  });
}

}  // namespace

const Kernel<Problem> kGatherPixels = {"gather_pixels", applies, run};

}  // namespace millpond::roi
