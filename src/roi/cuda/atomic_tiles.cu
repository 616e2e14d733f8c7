// The gradient of roi_pool, whose outputs name their pixels, and of ps_roi_pool, whose outputs have a rectangle each.
// Owner:      a block owns a tile of one image's pixels, for a slab of its channels, in shared memory. Any of its
//             threads adds to any of them.
// Repeatable: terms are added as integers, as in tile_sums.cuh. An image's boxes may be split into parts by their
//             count, and those add up in order.
// Cost:       two atomics for each output and pixel. A row of a box's bins is read by every tile that it meets. A
//             channels-last gradient may go through a planar copy.
#include "core/lent_workspace.h"
#include "roi/cuda/tile_cut.h"
#include "roi/cuda/tile_terms.cuh"

namespace millpond::roi {
namespace tiled {
namespace {

constexpr int kLeastThreads = 256, kMostThreads = 1024;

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
template <bool kHasWinners, class T>
__device__ Wide<T> sample_gradients(const Params& p, const Tiling<T>& tiling, const Tile& tile) {
  int lane = cuda::lane_number();
  const auto number = static_cast<int>(p.boxes * lane / kWarp);
  const auto bin = static_cast<int>(Long{tiling.bins.divisor} * lane / kWarp);
  const int plane = tile.first_plane + min(tiling.planes.peel(lane), tile.planes - 1);
  const int channel = kHasWinners ? plane : tiling.bins.quotient(plane);
  Wide<T> largest = 0;
#pragma unroll
  for (int t = 0; t < kRun; ++t)
    largest =
        fmax(largest, fabs(widen(gradient_at(p, tiling, number, channel, min(bin + t, tiling.bins.divisor - 1)))));
  return largest;
}

template <class T, bool kHasWinners>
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
    const auto guess = sums.guess_scale(sample_gradients<kHasWinners>(p, tiling, tile));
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
      const int listed = min(count, tiling.list_room);
      kHasWinners ? add_winners(p, tiling, tile, visits, listed, sums)
                  : add_rectangles(p, tiling, tile, visits, listed, sums);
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
                                    threads * blocks * tuning.most_outputs_per_tile_thread < work_of(problem)))
    threads *= 2;
  return threads;
}

// A launch that groups the boxes takes longer than a few blocks take to look at all of them. But a rectangle needs its
// box read ahead.
Grouping grouping_of(const Problem& problem, const Cut& cut, Long parts) {
  constexpr Long kMostLooksPerBlock = 1024, kMostLooks = 300000;
  const Params& p = problem.params;
  if (p.method == kPool && (parts == 1 || p.images == 1) && p.boxes <= kMostLooksPerBlock * parts &&
      p.boxes * cut.count <= kMostLooks)
    return Grouping::kNone;
  return grouping_for(problem, cut.down * cut.across > 8 ? cut.count : 0);
}

Long list_room_for(const Params& p) { return clamped<Long>(2 * p.boxes / p.images, 32, 512); }

template <class T>
Cut cut_for(const Problem& problem) {
  constexpr Long kStaticBytes = 64;
  const Long bytes = cuda::kSharedBytes - kStaticBytes - list_room_for(problem.params) * sizeof(Visit);
  return cheapest_cut(problem, bytes / sizeof(typename Sums<T>::Cell));
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  const Long list_room = list_room_for(p);
  const Long list_bytes = list_room * sizeof(Visit);
  const Cut cut = cut_for<T>(problem);
  const Long parts =
      parts_for(p, cut.count, lesser(problem.outputs() / tuning.least_outputs_per_part, tuning.wanted_tiles), 1);
  const int threads = threads_for(problem, cut.count * parts);
  const Long bins = problem.bins();
  const Long runs = ceil_div<Long>(bins + (bins % kRun != 0 ? kRun - 1 : 0), kRun);
  const auto in_whole_runs = static_cast<int>(problem.outputs() / kRun * kRun);
  Tiling<T> tiling{
      typename Sums<T>::Format(p.boxes * (p.method == kPool ? bins : 1)),
      typed<T>(problem.pooled),
      problem.winners,
      typed<T>(problem.maps[0]),
      PartialMaps(problem),
      Divider(cut.slabs),
      Divider(cut.down),
      Divider(cut.across),
      Divider(cut.planes),
      Divider(cut.height),
      Divider(cut.width),
      Divider(p.maps[0].width),
      Divider(bins),
      Divider(p.bins_x),
      static_cast<int>(problem.map_channels()),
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
  cuda::launch(context, p.method == kPool ? atomic_tiles<T, true> : atomic_tiles<T, false>,
               {cut.count * parts, threads, static_cast<std::size_t>(tiling.sums_bytes + list_bytes)}, p, tiling);
  join_parts<T>(context, problem, parts, tiling.partial, tiling.parts);
}

Problem with_planar_map(Problem problem) {
  Map& map = problem.params.maps[0];
  map.x = 1;
  map.y = map.width;
  map.c = problem.pixels(0);
  map.n = problem.map_channels() * map.c;
  return problem;
}

// Many outputs want tiles of few planes, and those store single elements of a channels-last map. It may cost less to
// write planes and copy them, if they are no larger than the output.
template <class T>
void launch_in_best_layout(const Context& context, const Problem& problem) {
  Problem planar = with_planar_map(problem);
  const Map &map = problem.params.maps[0], &planes = planar.params.maps[0];
  const double copying = tuning.outputs_per_launch + tuning.outputs_per_copied_element * problem.map_elements(0);
  if (map.c >= map.x || problem.map_elements(0) > problem.outputs() ||
      cut_for<T>(problem).cost(problem) <= cut_for<T>(planar).cost(planar) + copying)
    return launch<T>(context, problem);

  const auto write_planes = [&](const Context& inner) { launch<T>(inner, planar); };
  write_planes(carve_and_lend(context, write_planes,
                              [&](Carver& carver) { planar.maps[0] = carver.take<T>(problem.map_elements(0)); }));
  const Dims shape = {problem.params.images, problem.map_channels(), map.height, map.width};
  cuda::Launcher launcher(context);
  copy_tensor(launcher, {planar.maps[0], problem.dtype, shape, {planes.n, planes.c, planes.y, planes.x}},
              {problem.maps[0], problem.dtype, shape, {map.n, map.c, map.y, map.x}});
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  return is_upright_and_small(problem) && is_rounded(p.method) && problem.map_elements(0) > 0 &&
         problem.map_elements(0) / 16 < kMaxInt && problem.outputs() < kMaxInt - kRun * kMostThreads &&
         p.channels * p.c + p.bins_y * p.y + p.bins_x * p.x < kMaxInt;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch_in_best_layout<decltype(element)>(context, problem); });
}

}  // namespace
}  // namespace tiled

const Kernel<Problem> kAtomicTiles = {"atomic_tiles", tiled::applies, tiled::run};

}  // namespace millpond::roi
