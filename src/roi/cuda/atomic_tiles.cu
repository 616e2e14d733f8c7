// The gradient of roi_pool. Each output names its one pixel, so no geometry is needed but to skip distant boxes.
// Owner:      a block owns a tile of one image's pixels, for a slab of its channels, in shared memory. Any of its
//             threads adds to any of them.
// Repeatable: terms are added as integers, as in tile_sums.cuh. An image's boxes may be split into parts by their
//             count, and those add up in order.
// Cost:       two atomics for each output. A row of a box's bins is read by every tile that it meets.
#include "roi/cuda/box_source.cuh"
#include "roi/cuda/grouping.cuh"
#include "roi/cuda/tile_cut.h"
#include "roi/cuda/tile_sums.cuh"

namespace millpond::roi {
namespace {

using cuda::Divider;
using cuda::kWarp;
using cuda::Pack;

constexpr int kLeastThreads = 256, kMostThreads = 1024;
// A thread takes this many neighbouring outputs. They often have one winner.
constexpr int kRun = 4;

template <class T>
using Sums = TileSums<Wide<T>>;

template <class T>
struct Tiling {
  typename Sums<T>::Format format;
  const T* gradients;
  const int* winners;
  T* map;
  PartialMaps partial;
  Divider slabs, down, across;    // Counts of tiles.
  Divider planes, height, width;  // Of a tile.
  Divider map_width, bins_x;
  int bins, pitch, sums_bytes, list_room;
  int dense_winners, dense_gradients;  // How many may be read as vectors.
  Divider threads_per_plane;           // For one box.
  Divider phases;                      // A thread stores one row in so many.
  BoxSource<T> source;
  Groups<Wide<T>> groups;
  Wide<T>* parts;
};

struct Tile {
  int image, part, first_plane, planes;
  Range<int> rows, columns;

  __device__ int height() const { return rows.end - rows.begin; }
  __device__ int width() const { return columns.end - columns.begin; }
};

// A box that meets the tile, and those of its bins that may, in row-major order.
struct Visit {
  int number;
  Range<int> bins;
};

template <class T>
__device__ Tile tile_of_block(const Params& p, const Tiling<T>& tiling) {
  Tile tile;
  tile.image = blockIdx.x;
  tile.first_plane = tiling.slabs.peel(tile.image) * tiling.planes.divisor;
  tile.columns.begin = tiling.across.peel(tile.image) * tiling.width.divisor;
  tile.rows.begin = tiling.down.peel(tile.image) * tiling.height.divisor;
  tile.part = tiling.groups.parts.peel(tile.image);
  tile.planes = min(tiling.planes.divisor, static_cast<int>(p.channels) - tile.first_plane);
  tile.rows.end = min(tile.rows.begin + tiling.height.divisor, p.maps[0].height);
  tile.columns.end = min(tile.columns.begin + tiling.width.divisor, p.maps[0].width);
  return tile;
}

template <class T>
__device__ T gradient_at(const Params& p, const Tiling<T>& tiling, int number, int channel, int bin) {
  const int column = tiling.bins_x.peel(bin);
  return tiling.gradients[number * p.k + (channel * int(p.c) + bin * int(p.y) + column * int(p.x))];
}

// A warp adds its candidates that meet the tile to the block's list, in any order, until that is full. `is_listed`
// tells a lane that its next candidate got into the last list.
template <class T>
__device__ void list_visits(const Params& p, const Tiling<T>& tiling, const Tile& tile, Candidates& candidates,
                            bool& is_listed, Visit* visits, int& count) {
  for (; candidates.are_left(); candidates.take(blockDim.x), is_listed = false) {
    const unsigned candidate = candidates.left.begin + cuda::lane_number();
    const int number = tiling.groups.number_at(candidates.position_of(min(candidate, candidates.left.end - 1)));
    const auto box = tiling.source.at(p, number);
    const bool visits_tile = !is_listed && candidate < candidates.left.end && box.image == tile.image &&
                             meets(box.rows, tile.rows.begin, tiling.height.divisor) &&
                             meets(box.columns, tile.columns.begin, tiling.width.divisor);
    const int place = visits_tile ? atomicAdd(&count, 1) : 0;
    if (visits_tile && place < tiling.list_room) {
      const Range<int> rows = tiling.down.divisor > 1
                                  ? bins_near<Wide<T>>(box.y, p.bins_y, tile.rows.begin, tile.rows.end)
                                  : Range<int>{0, p.bins_y};
      visits[place] = {number, {rows.begin * p.bins_x, rows.end * p.bins_x}};
      is_listed = true;
    }
    if (__any_sync(cuda::kAllLanes, place >= tiling.list_room)) return;
  }
}

// What is left of a thread's share of one visit and plane. Outputs are numbered as if they were contiguous.
struct Strand {
  Range<int> outputs = {0, 0};
  int number, plane;
  int origin;  // The output of the first bin.

  __device__ bool is_spent() const { return outputs.begin >= outputs.end; }
};

template <class T>
__device__ Strand strand_numbered(const Params& p, const Tiling<T>& tiling, const Tile& tile, const Visit* visits,
                                  int item) {
  const int nth = tiling.threads_per_plane.peel(item);
  const int plane = tiling.planes.peel(item);
  if (plane >= tile.planes) return {};
  const auto [number, bins] = visits[item];
  const int origin = (number * static_cast<int>(p.channels) + tile.first_plane + plane) * tiling.bins;
  return {{((origin + bins.begin) & -kRun) + nth * kRun, origin + bins.end}, number, plane, origin};
}

// It starts at a multiple of kRun, so it may overhang its plane's bins at either end.
template <class T>
struct Run {
  Pack<int, kRun> winners;
  cuda::WordsOf<T, kRun> gradients;
  int first_bin, plane;
};

template <class T>
__device__ Run<T> take_run(const Params& p, const Tiling<T>& tiling, const Tile& tile, Strand& strand) {
  const int first = strand.outputs.begin;
  strand.outputs.begin += tiling.threads_per_plane.divisor * kRun;
  Run<T> run;
  run.first_bin = first - strand.origin;
  run.plane = strand.plane;
  const auto bin_at = [&](int t) { return clamped(run.first_bin + t, 0, tiling.bins - 1); };
  if (first < tiling.dense_winners) {
    run.winners = cuda::load_pack<kRun>(tiling.winners + first);
  } else {
#pragma unroll
    for (int t = 0; t < kRun; ++t) run.winners[t] = tiling.winners[strand.origin + bin_at(t)];
  }
  if (first < tiling.dense_gradients) {
    run.gradients = *reinterpret_cast<const cuda::WordsOf<T, kRun>*>(tiling.gradients + first);
  } else {
    Pack<T, kRun> gradients;
#pragma unroll
    for (int t = 0; t < kRun; ++t)
      gradients[t] = gradient_at(p, tiling, strand.number, tile.first_plane + strand.plane, bin_at(t));
    run.gradients = bit_cast<cuda::WordsOf<T, kRun>>(gradients);
  }
  return run;
}

template <class T>
__device__ void add_run(const Tiling<T>& tiling, const Tile& tile, const Run<T>& run, Sums<T>& sums) {
  const int map_width = tiling.map_width.divisor;
  Pack<int, kRun> cells;
  auto terms = cuda::widen_pack(bit_cast<Pack<T, kRun>>(run.gradients));
#pragma unroll
  for (int t = 0; t < kRun; ++t) {
    const unsigned pixel = run.winners[t] - unsigned(tile.rows.begin * map_width + tile.columns.begin);
    const unsigned y = tiling.map_width.quotient(pixel);
    const unsigned x = pixel - y * map_width;
    const bool counts = (unsigned(run.first_bin + t) < tiling.bins) & (pixel < tiling.height.divisor * map_width) &
                        (x < tiling.width.divisor);
    cells[t] = run.plane * tiling.pitch + y * tiling.width.divisor + x;
    terms[t] = counts ? terms[t] : 0;
    if (t > 0 && counts & (run.winners[t] == run.winners[t - 1])) terms[t] += terms[t - 1], terms[t - 1] = 0;
  }
  sums.add(cells, terms);
}

// Each thread loads its next run before it adds this one.
template <class T>
__device__ void add_visits(const Params& p, const Tiling<T>& tiling, const Tile& tile, const Visit* visits, int count,
                           Sums<T>& sums) {
  const int items = count * tiling.planes.divisor * tiling.threads_per_plane.divisor;
  int item = threadIdx.x;
  Strand strand;
  const auto has_next = [&] {
    for (; strand.is_spent() && item < items; item += blockDim.x)
      strand = strand_numbered(p, tiling, tile, visits, item);
    return !strand.is_spent();
  };
  if (!has_next()) return;
  Run<T> next = take_run(p, tiling, tile, strand);
#pragma unroll 1
  for (bool goes_on = true; goes_on && !sums.has_failed();) {
    const Run<T> run = next;
    if ((goes_on = has_next())) next = take_run(p, tiling, tile, strand);
    add_run(tiling, tile, run, sums);
  }
}

// Threads follow the order of `map`, which is one image's.
template <class T, class Out, class Strides>
__device__ void store_tile(const Tiling<T>& tiling, const Tile& tile, const Sums<T>& sums, Out* map,
                           const Strides& strides) {
  const int3 step = {int(strides.x), int(strides.y), int(strides.c)};
  const int corner = tile.first_plane * step.z + tile.rows.begin * step.y + tile.columns.begin * step.x;
  const bool has_planes_first = step.z < step.x;
  const int phases = tiling.phases.divisor;
#pragma unroll 1
  for (int at = threadIdx.x; at < tiling.planes.divisor * phases * tiling.width.divisor; at += blockDim.x) {
    int y = at;
    int plane = has_planes_first ? tiling.planes.peel(y) : 0;
    const int x = tiling.width.peel(y);
    if (!has_planes_first) y = tiling.phases.peel(plane = y);
    if (plane >= tile.planes || x >= tile.width()) continue;
    const int cell = plane * tiling.pitch + x;
    Out* column = cuda::advanced(map, corner + plane * step.z + x * step.x);
#pragma unroll 1
    for (; y < tile.height(); y += kRun * phases) {
      Pack<int, kRun> rows, cells;
#pragma unroll
      for (int t = 0; t < kRun; ++t) {
        rows[t] = y + t * phases;
        cells[t] = cell + min(rows[t], tile.height() - 1) * tiling.width.divisor;
      }
      const auto totals = cuda::narrow_pack<Out>(sums.totals(cells));
#pragma unroll
      for (int t = 0; t < kRun; ++t) {
        if (rows[t] < tile.height()) *cuda::advanced(column, rows[t] * step.y) = totals[t];
      }
    }
  }
}

// The largest of a few gradients. Each lane of a warp has another box, plane and bin.
template <class T>
__device__ Wide<T> sample_gradients(const Params& p, const Tiling<T>& tiling, const Tile& tile) {
  int lane = cuda::lane_number();
  const auto number = static_cast<int>(p.boxes * lane / kWarp);
  const auto bin = static_cast<int>(Long{tiling.bins} * lane / kWarp);
  const int channel = tile.first_plane + min(tiling.planes.peel(lane), tile.planes - 1);
  Wide<T> largest = 0;
#pragma unroll
  for (int t = 0; t < kRun; ++t)
    largest = fmax(largest, fabs(widen(gradient_at(p, tiling, number, channel, min(bin + t, tiling.bins - 1)))));
  return largest;
}

template <class T>
__global__ void __launch_bounds__(kMostThreads)
    atomic_tiles(const __grid_constant__ Params p, const __grid_constant__ Tiling<T> tiling) {
  cuda::await_turn();
  __shared__ typename Sums<T>::Scale scale;
  __shared__ int counts[2];  // Of this list and the next.
  if (threadIdx.x < 2) counts[threadIdx.x] = 0;
  __syncthreads();
  const Tile tile = tile_of_block(p, tiling);
  Candidates candidates(tiling.groups, tile.image, tile.rows, tile.columns);
  Sums<T> sums(tiling.format, tiling.sums_bytes);
  if (Sums<T>::kTriesOneScale && threadIdx.x >= blockDim.x - kWarp) {  // The last warp has the least to list.
    const auto guess = sums.guess_scale(sample_gradients(p, tiling, tile));
    if (cuda::lane_number() == 0) scale = guess;
  }
  candidates.keep_share(tile.part, tiling.groups.parts.divisor);
  const unsigned first_candidate = candidates.left.begin + threadIdx.x / kWarp * kWarp;
  auto* visits = reinterpret_cast<Visit*>(cuda::dynamic_shared<char>() + tiling.sums_bytes);
  int turn = 0;
  do {
    candidates.left.begin = first_candidate;
    for (bool is_listed = false;; __syncthreads()) {
      list_visits(p, tiling, tile, candidates, is_listed, visits, counts[turn]);
      __syncthreads();
      const int count = counts[turn];
      turn ^= 1;
      if (threadIdx.x == 0) counts[turn] = 0;
      if (Sums<T>::kTriesOneScale) sums.take_scale(scale);
      add_visits(p, tiling, tile, visits, min(count, tiling.list_room), sums);
      if (count <= tiling.list_room) break;
    }
  } while (sums.start_another_pass());

  if (const PartialMaps& partial = tiling.partial; tiling.groups.parts.divisor > 1) {
    store_tile(tiling, tile, sums, tiling.parts + tile.part * partial.part + tile.image * partial.n, partial);
  } else {
    store_tile(tiling, tile, sums, tiling.map + tile.image * p.maps[0].n, p.maps[0]);
  }
}

// A block is larger if there are few, or if it has many outputs, which may then be unevenly shared among blocks.
int threads_for(const Problem& problem, Long blocks) {
  int threads = kLeastThreads;
  while (threads < kMostThreads && (threads * blocks <= tuning.wanted_tiles * kLeastThreads ||
                                    threads * blocks * tuning.most_outputs_per_tile_thread < problem.outputs()))
    threads *= 2;
  return threads;
}

// A launch that groups the boxes takes longer than a few blocks' looking at all of them.
Grouping grouping_of(const Problem& problem, const TileCut& cut, Long parts) {
  constexpr Long kMostLooksPerBlock = 1024, kMostLooks = 300000;
  const Params& p = problem.params;
  if ((parts == 1 || p.images == 1) && p.boxes <= kMostLooksPerBlock * parts && p.boxes * cut.count(p) <= kMostLooks)
    return Grouping::kNone;
  return grouping_for(problem, cut.down(p) * cut.across(p) > 8 ? cut.count(p) : 0);
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  constexpr Long kStaticBytes = 64;
  const Params& p = problem.params;
  const Long list_room = clamped<Long>(2 * p.boxes / p.images, 32, 512);
  const Long list_bytes = list_room * sizeof(Visit);
  const TileCut cut =
      cheapest_cut(problem, (cuda::kSharedBytes - kStaticBytes - list_bytes) / sizeof(typename Sums<T>::Cell));
  const Long parts =
      parts_for(p, cut.count(p), lesser(problem.outputs() / tuning.least_outputs_per_part, tuning.wanted_tiles), 1);
  const int threads = threads_for(problem, cut.count(p) * parts);
  const Long bins = problem.bins();
  const Long runs = ceil_div<Long>(bins + (bins % kRun != 0 ? kRun - 1 : 0), kRun);
  const auto in_whole_runs = static_cast<int>(problem.outputs() / kRun * kRun);
  Tiling<T> tiling{
      typename Sums<T>::Format(p.boxes * bins),
      typed<T>(problem.pooled),
      problem.winners,
      typed<T>(problem.maps[0]),
      PartialMaps(problem),
      Divider(cut.slabs(p)),
      Divider(cut.down(p)),
      Divider(cut.across(p)),
      Divider(cut.planes),
      Divider(cut.height),
      Divider(cut.width),
      Divider(p.maps[0].width),
      Divider(p.bins_x),
      static_cast<int>(bins),
      static_cast<int>(cut.pitch()),
      Sums<T>::bytes_for(cut.planes * cut.pitch()),
      static_cast<int>(list_room),
      cuda::is_aligned(problem.winners, alignof(Pack<int, kRun>)) ? in_whole_runs : 0,
      has_contiguous_outputs(problem) && cuda::is_aligned(problem.pooled, alignof(Pack<T, kRun>)) ? in_whole_runs : 0,
      Divider(evenly<Long>(runs, threads)),
      Divider(clamped<Long>(threads / (cut.planes * cut.width), 1, cut.height))};
  const Grouping grouping = grouping_of(problem, cut, parts);
  tiling.groups = make_groups<T>(context, problem, grouping, parts, [&](Carver& carver) {
    tiling.parts = carver.take<Wide<T>>(tiling.partial.room(parts));
  });
  tiling.source = {context, problem, grouping != Grouping::kNone ? tiling.groups.boxes : nullptr};
  cuda::launch(context, atomic_tiles<T>,
               {cut.count(p) * parts, threads, static_cast<std::size_t>(tiling.sums_bytes + list_bytes)}, p, tiling);
  join_parts<T>(context, problem, parts, tiling.partial, tiling.parts);
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  return is_upright_and_small(problem) && p.method == kPool && problem.map_elements(0) > 0 &&
         problem.map_elements(0) / 16 < kMaxInt && problem.outputs() < kMaxInt - kRun * kMostThreads &&
         p.channels * p.c + p.bins_y * p.y + p.bins_x * p.x < kMaxInt;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kAtomicTiles = {"atomic_tiles", applies, run};

}  // namespace millpond::roi
