// roi_align and roi_pool, forward, with 16-byte loads along the channels, from a copy of the maps if need be.
// Owner:      a block owns a slab of one box's channels; a thread owns a run of bins down a column, for a vector
//             of them.
// Repeatable: the shape and a box's own size fix the order in which a thread adds a bin's pixels.
// Cost:       weights separate into rows and columns, so a box's geometry is two short lists. Loads run along the
//             channels and the output runs along the bins, so the block turns its results in shared memory.
#include "roi/cuda/box_source.cuh"
#include "roi/cuda/columns.cuh"
#include "roi/cuda/repack.cuh"
#include "roi/cuda/tuning.h"
#include "roi/cuda/turning.cuh"
#include "runtime/cuda/prefetch.cuh"

namespace millpond::roi {
namespace {

// So that four blocks fit with 72 registers a thread. With 64 the runs spill.
constexpr int kMostThreads = 224;
constexpr int kLoadsInFlight = 4;
// Eight neighbouring threads read one 128-byte line.
constexpr int kVectorsPerLine = 8;
// The pixels across a usual bin that is small enough for runs.
constexpr int kTapsInRuns = 3;

struct Slabs {
  cuda::Divider count, lines, per_line, bins, bins_x;
  int groups;     // Of lanes, in one slab.
  int run, runs;  // The bins of a run, and the runs of a column.
  float tallest_in_runs;
  int list_taps;   // Room for each axis.
  int turn_bytes;  // Of shared memory, before the lists.
};

// Where many bins share a box's pixels, asking for all of them while the lists are made costs less than it saves.
template <class T>
__device__ void prefetch_box(const Box<Wide<T>>& box, const Map& map, int bins, const T* slab, int channels) {
  constexpr int kLeastBins = 128;
  const int width = box.columns.end - box.columns.begin;
  const int pixels = (box.rows.end - box.rows.begin) * width;
  if (bins < kLeastBins || pixels > 8 * bins) return;
  const cuda::SmallDivider across(width);
#pragma unroll 1
  for (int at = blockDim.x - 1 - threadIdx.x; at < pixels; at += blockDim.x) {
    int y = at;
    const int x = across.peel(y);
    cuda::prefetch(slab + (box.rows.begin + y) * map.y + (box.columns.begin + x) * map.x, channels);
  }
}

// Calls `pool(group, column, run, load)` for this thread's runs, or without `has_runs` for its single bins.
template <class T, class Pool>
__device__ void for_each_run(const Params& p, const Slabs& slabs, const T* slab, int channels, bool has_runs,
                             Pool pool) {
  constexpr int V = cuda::kVectorLength<T>;
  const int length = has_runs ? slabs.run : 1;
#pragma unroll 1
  for (int item = threadIdx.x; item < (has_runs ? slabs.runs : p.bins_y) * slabs.groups * p.bins_x;
       item += blockDim.x) {
    int run = item;
    const int in_line = slabs.per_line.peel(run);
    const int column = slabs.bins_x.peel(run);
    const int group = slabs.lines.peel(run) * slabs.per_line.divisor + in_line;
    if (group * V >= channels) continue;
    const T* vector = slab + group * V;
    pool(group, column, Range<int>{run * length, min((run + 1) * length, p.bins_y)},
         [&](int offset) { return cuda::load_pack<V>(cuda::advanced(vector, offset)); });
  }
}

template <class T, bool kTakesMax, bool kTracks>
__global__ void __launch_bounds__(kMostThreads, 4)
    gather_channels(const __grid_constant__ Params p, const __grid_constant__ Tensors<T> tensors, const Slabs slabs) {
  cuda::await_turn();
  using Real = Wide<T>;
  constexpr int V = cuda::kVectorLength<T>;
  const int bins = slabs.bins.divisor;
  int number = blockIdx.x;
  const int first_channel = slabs.count.peel(number) * slabs.groups * V;
  const int channels = min(slabs.groups * V, static_cast<int>(p.channels) - first_channel);
  const Box<Real> box = tensors.boxes.at(p, number);
  const Map& map = p.maps[box.level];
  auto* taps = reinterpret_cast<WeightedTap<Real>*>(cuda::dynamic_shared<char>() + slabs.turn_bytes);
  auto* spans = reinterpret_cast<Range<int>*>(taps + 2 * slabs.list_taps);
  const Lists<Real> rows{taps, spans, kTakesMax ? 0 : taps_per_bin(p.method, box.y, p.sampling_ratio, map.height)};
  const Lists<Real> columns{taps + slabs.list_taps, spans + p.bins_y,
                            kTakesMax ? 0 : taps_per_bin(p.method, box.x, p.sampling_ratio, map.width)};
  const bool fits = kTakesMax
                        ? !kTracks || sizeof(T) > 2 || greater(box.y.bin, box.x.bin) <= PairedMaxima<T, V>::kLargestBin
                        : max(Long{rows.room} * p.bins_y, Long{columns.room} * p.bins_x) <= slabs.list_taps;
  if (box.image < 0 || !fits) {
    for (int at = threadIdx.x; at < channels * bins; at += blockDim.x)
      pool_slowly(p, tensors, number, first_channel + at / bins, at % bins);
    return;
  }

  fill_lists<kTakesMax>(p.method, map, box, {rows, {0, p.bins_y}, int(map.y)}, {columns, {0, p.bins_x}, int(map.x)},
                        threadIdx.x, blockDim.x);
  const T* slab = tensors.maps[box.level] + box.image * map.n + first_channel;
  prefetch_box(box, map, bins, slab, channels);
  __syncthreads();

  const Long first_output = (number * p.channels + first_channel) * bins;
  char* shared = cuda::dynamic_shared<char>();
  const Turning<T, V> values(shared, tensors.output + first_output, bins);
  const Turning<int, V> winners(shared + values.bytes(slabs.groups, bins), tensors.winners + first_output, bins);
  const bool has_runs = slabs.run > 1 && box.y.bin <= slabs.tallest_in_runs;
  if constexpr (kTakesMax) {
    using Best = std::conditional_t<sizeof(T) == 2, PairedMaxima<T, V>, Maxima<T, V>>;
    const int2 step = {static_cast<int>(map.x), static_cast<int>(map.y)};
    for_each_run(p, slabs, slab, channels, has_runs, [&](int group, int column, Range<int> run, auto load) {
      const auto load_at = [&](int y, int x) { return load(y * step.y + x * step.x); };
      const auto put = [&](int row, const Winners<T, V>& best) {
        values.put(group, row * p.bins_x + column, best.values);
        if (kTracks) winners.put(group, row * p.bins_x + column, best.pixels);
      };
      if (has_runs)
        return maximize_down_column<Best, kTapsInRuns>(rows.spans, run, columns.spans[column], map.width, load_at, put);
      put(run.begin,
          largest_in_bin<Best, kLoadsInFlight>(rows.spans[run.begin], columns.spans[column], map.width, load_at));
    });
  } else if (has_runs) {
    for_each_run(p, slabs, slab, channels, true, [&](int group, int column, Range<int> run, auto load) {
      average_down_column<V, kTapsInRuns>(rows, run, columns.of(column), load, [&](int row, const auto& mean) {
        values.put(group, row * p.bins_x + column, cuda::narrow_pack<T>(mean));
      });
    });
  } else {
    for_each_run(p, slabs, slab, channels, false, [&](int group, int column, Range<int> run, auto load) {
      const auto mean = weighted_sum<V, 2, 2>(rows.of(run.begin), columns.of(column),
                                              [&](int offset) { return cuda::widen_pack(load(offset)); });
      values.put(group, run.begin * p.bins_x + column, cuda::narrow_pack<T>(mean));
    });
  }
  __syncthreads();
  values.copy_out(tensors.output + first_output, channels, slabs.bins);
  if (kTracks) winners.copy_out(tensors.winners + first_output, channels, slabs.bins);
}

// Room for the lists of any box that lies on the map, up to a limit. With adaptive sampling the bins share out a side
// of the map, and each reads a few pixels beyond its share.
int list_room(const Params& p) {
  constexpr Long kMostTaps = 768;
  const Long bins = greater(p.bins_y, p.bins_x);
  const Long side = greater(p.maps[0].height, p.maps[0].width);
  if (p.method == kPool) return 0;
  return lesser(p.sampling_ratio > 0 && !is_rounded(p.method) ? 2 * p.sampling_ratio * bins : side + 5 * bins,
                kMostTaps);
}

Long list_bytes(const Problem& problem) {
  const Params& p = problem.params;
  return 4L * list_room(p) * wide_bytes(problem.dtype) + (p.bins_y + p.bins_x) * sizeof(Range<int>);
}

// The shared memory that turns `groups` vectors of channels.
template <class T>
int turn_bytes(const Problem& problem, Long groups) {
  constexpr int V = cuda::kVectorLength<T>;
  return Turning<T, V>::bytes(groups, problem.bins()) +
         (problem.params.has_winners != 0 ? Turning<int, V>::bytes(groups, problem.bins()) : 0);
}

// Runs leave fewer threads, which a small problem cannot spare, and least of all one with large bins.
Long run_length(const Problem& problem, Long groups) {
  const Params& p = problem.params;
  if (groups * p.boxes * problem.bins() < 4 * usual_bin_side(p) * cuda::kBusyThreads) return 1;
  const Long winner_bytes = p.has_winners != 0 ? sizeof(int) * cuda::kVectorBytes / size_of(problem.dtype) : 0;
  const auto fitting = static_cast<Long>(tuning.most_result_bytes_in_a_run / (cuda::kVectorBytes + winner_bytes));
  return evenly<Long>(p.bins_y, fitting);
}

template <class T>
void launch_pooling(const Context& context, const Problem& problem, const Params& p, const Tensors<T>& tensors) {
  constexpr Long kBinsPerBlock = 800;
  constexpr Long kBusyBlocks = 1024;
  constexpr Long kWantedTurnBytes = 26000;
  const Long bins = problem.bins();
  const Long all_groups = ceil_div<Long>(p.channels, cuda::kVectorLength<T>);
  const Long room = (cuda::kSharedBytes - list_bytes(problem)) / turn_bytes<T>(problem, 1);
  const Long per_line = evenly(all_groups, lesser<Long>(kVectorsPerLine, room));
  // Slabs are wide enough to repay the lists, unless there are too few boxes to fill the GPU.
  const Long wanted = lesser(lesser(kBinsPerBlock / bins, all_groups * p.boxes / kBusyBlocks),
                             kWantedTurnBytes / turn_bytes<T>(problem, 1));
  const Long lines = evenly(ceil_div(all_groups, per_line), lesser(wanted, room) / per_line);
  const Long groups = lines * per_line;
  const Long run = run_length(problem, all_groups);
  const Slabs slabs{
      cuda::Divider(ceil_div(all_groups, groups)),
      cuda::Divider(lines),
      cuda::Divider(per_line),
      cuda::Divider(bins),
      cuda::Divider(p.bins_x),
      static_cast<int>(groups),
      static_cast<int>(run),
      static_cast<int>(ceil_div<Long>(p.bins_y, run)),
      static_cast<float>(p.method == kPool ? tuning.tallest_maximum_in_runs : tuning.tallest_mean_in_runs),
      list_room(p),
      turn_bytes<T>(problem, groups)};
  const Long threads =
      ceil_div<Long>(evenly<Long>(groups * p.bins_x * slabs.runs, kMostThreads), cuda::kWarp) * cuda::kWarp;
  const auto kernel = p.method != kPool    ? gather_channels<T, false, false>
                      : p.has_winners != 0 ? gather_channels<T, true, true>
                                           : gather_channels<T, true, false>;
  cuda::launch(context, kernel,
               {p.boxes * slabs.count.divisor, static_cast<int>(threads),
                static_cast<std::size_t>(slabs.turn_bytes + list_bytes(problem))},
               p, tensors, slabs);
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  Params p = problem.params;
  const bool copies = !maps_are_vectors(problem);
  const Long padded = padded_channels<T>(p.channels);
  T* packed[kMostLevels] = {};
  Tensors<T> tensors = prepare_forward<T>(context, problem, teams_repay_reading_ahead(problem), [&](Carver& carver) {
    for (int level = 0; copies && level < p.levels; ++level)
      packed[level] = carver.take<T>(p.images * problem.pixels(level) * padded);
  });
  for (int level = 0; copies && level < p.levels; ++level) {
    Map& map = p.maps[level];
    tensors.maps[level] = packed[level];
    launch_repack<T>(context, {p.images, p.channels, map.height, map.width}, {map.n, map.c, map.y, map.x},
                     typed<T>(problem.maps[level]), packed[level]);
    map.n = problem.pixels(level) * padded;
    map.c = 1;
    map.y = map.width * padded;
    map.x = padded;
  }
  launch_pooling<T>(context, problem, p, tensors);
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  for (int level = 0; level < p.levels; ++level) {
    if (p.images * problem.pixels(level) > kMaxInt / 2) return false;
  }
  if (!is_upright_and_small(problem) || is_position_sensitive(p.method) || problem.bins() > cuda::kSharedBytes)
    return false;
  Long bytes = list_bytes(problem);
  with_float_type(problem.dtype, [&](auto element) { bytes += turn_bytes<decltype(element)>(problem, 1); });
  return bytes <= cuda::kSharedBytes;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

bool map_is_vectors(const Problem& problem, int level) {
  const Map& map = problem.params.maps[level];
  const Long lanes = cuda::kVectorBytes / size_of(problem.dtype);
  return map.c == 1 && (problem.params.channels | map.n | map.y | map.x) % lanes == 0 &&
         cuda::is_aligned(problem.maps[level], cuda::kVectorBytes);
}

bool maps_are_vectors(const Problem& problem) {
  for (int level = 0; level < problem.params.levels; ++level) {
    if (!map_is_vectors(problem, level)) return false;
  }
  return true;
}

const Kernel<Problem> kGatherChannels = {"gather_channels", applies, run};

}  // namespace millpond::roi
