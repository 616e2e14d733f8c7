// roi_align and roi_pool, forward, with 16-byte loads along the channels, from a copy of the maps if need be.
// Owner:      a block owns a slab of one box's channels; a thread owns one bin of a vector of them at a time.
// Repeatable: a thread adds its bin's pixels in a fixed order.
// Cost:       weights separate into rows and columns, so a box's geometry is two short lists. Loads run along the
//             channels and the output runs along the bins, so the block turns its results in shared memory.
#include "roi/cuda/bins.cuh"
#include "roi/cuda/box_source.cuh"
#include "roi/cuda/repack.cuh"
#include "runtime/cuda/prefetch.cuh"

namespace millpond::roi {
namespace {

constexpr int kMostThreads = 256;
constexpr int kLoadsInFlight = 4;
// Eight neighbouring threads read one 128-byte line.
constexpr int kVectorsPerLine = 8;
// A 16-bit winner's place within its bin is a byte for each axis.
constexpr int kLargestPairedBin = 250;

struct Slabs {
  cuda::Divider count, per_line, bins, bins_x;
  int groups;      // Of lanes, in one slab.
  int list_taps;   // Room for each axis.
  int turn_bytes;  // Of shared memory, before the lists.
  bool output_is_vectors;
};

// largest_pixel, with 16-bit values left two to a register and their places beside them in another.
template <class T, bool kTracks, class Load>
__device__ Winners<T, cuda::kVectorLength<T>> largest_pairs(Range<int> rows, Range<int> columns, int width, Load load) {
  constexpr int V = cuda::kVectorLength<T>;
  constexpr unsigned kBothHalves = 0x10001;
  const bool is_empty = rows.begin >= rows.end || columns.begin >= columns.end;
  Pack<unsigned, V / 2> best;
  Pack<unsigned, V / 2> places = {};
#pragma unroll
  for (int r = 0; r < V / 2; ++r) best[r] = is_empty ? 0 : lowest<T>().bits * kBothHalves;
  scan_bin<kLoadsInFlight>(rows, columns, load, [&](int y, int x, const Pack<T, V>& values) {
    const auto pairs = bit_cast<Pack<unsigned, V / 2>>(values);
    const unsigned place = ((y - rows.begin << 8) + x - columns.begin) * kBothHalves;
#pragma unroll
    for (int r = 0; r < V / 2; ++r) {
      const unsigned wins = cuda::beating_halves<T>(pairs[r], best[r]);
      best[r] = cuda::blend(wins, pairs[r], best[r]);
      if (kTracks) places[r] = cuda::blend(wins, place, places[r]);
    }
  });
  Winners<T, V> winners{bit_cast<Pack<T, V>>(best)};
  const auto bytes = bit_cast<Pack<Byte, 2 * V>>(places);
  const int corner = is_empty ? -1 : rows.begin * width + columns.begin;
#pragma unroll
  for (int v = 0; v < V; ++v) winners.pixels[v] = corner + bytes[2 * v + 1] * width + bytes[2 * v];
  return winners;
}

template <class T, bool kTracks>
__device__ Winners<T, cuda::kVectorLength<T>> largest_vector(const T* channels, const Map& map, Range<int> rows,
                                                             Range<int> columns) {
  constexpr int V = cuda::kVectorLength<T>;
  const auto load = [&](int y, int x) {
    return cuda::load_pack<V>(cuda::advanced(channels, y * static_cast<int>(map.y) + x * static_cast<int>(map.x)));
  };
  if constexpr (sizeof(T) == 2) {
    return largest_pairs<T, kTracks>(rows, columns, map.width, load);
  } else {
    return largest_pixel<T, V, kLoadsInFlight>(rows, columns, map.width, load);
  }
}

// Each group's V x bins results are contiguous in the output. In shared memory an odd pitch spreads groups over banks.
template <int V, class Element>
__device__ void copy_out(const Element* turned, Element* output, int count, const Slabs& slabs) {
  constexpr int kPerStore = cuda::kVectorLength<Element>;
  const int gap = ((slabs.bins.divisor | 1) - slabs.bins.divisor) * V;
  if (slabs.output_is_vectors) {
    for (int at = threadIdx.x * kPerStore; at < count; at += blockDim.x * kPerStore) {
      cuda::store_pack(output + at, cuda::load_pack<kPerStore>(turned + at + slabs.bins.quotient(at / V) * gap));
    }
  } else {
    for (int at = threadIdx.x; at < count; at += blockDim.x)
      output[at] = turned[at + slabs.bins.quotient(at / V) * gap];
  }
}

// Where many bins share a box's pixels, asking for all of them while the lists are made costs less than it saves.
template <class T>
__device__ void prefetch_box(const Box<Wide<T>>& box, const Map& map, int bins, const T* slab, int channels) {
  constexpr int kLeastBins = 128;
  const int width = box.columns.end - box.columns.begin;
  const int pixels = (box.rows.end - box.rows.begin) * width;
  if (bins < kLeastBins || pixels > 8 * bins) return;
  for (int at = blockDim.x - 1 - threadIdx.x; at < pixels; at += blockDim.x) {
    cuda::prefetch(slab + (box.rows.begin + at / width) * map.y + (box.columns.begin + at % width) * map.x, channels);
  }
}

// A block's lists, in shared memory. For each row of bins, and then each column: its taps, or for roi_pool its pixels.
template <class Real>
struct Lists {
  WeightedTap<Real>* taps;
  Range<int>* spans;
  int per_row, per_column, axis_room;

  __device__ TapList<Real> of_row(int row) const { return {taps + row * per_row, spans[row].end}; }
  __device__ TapList<Real> of_column(const Params& p, int column) const {
    return {taps + axis_room + column * per_column, spans[p.bins_y + column].end};
  }

  template <bool kTakesMax>
  __device__ void fill(const Params& p, const Map& map, const Box<Real>& box) const {
    for (int at = threadIdx.x; at < p.bins_y + p.bins_x; at += blockDim.x) {
      const bool is_row = at < p.bins_y;
      const int bin = is_row ? at : at - p.bins_y;
      const int size = is_row ? map.height : map.width;
      const int room = is_row ? per_row : per_column;
      spans[at] = kTakesMax
                      ? rounded_bin(kPool, is_row ? box.y : box.x, bin, size)
                      : Range<int>{0, list_taps(p.method, is_row ? box.y : box.x, bin, size, is_row ? map.y : map.x,
                                                room, taps + (is_row ? 0 : axis_room) + bin * room)};
    }
  }
};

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
  const Lists<Real> lists{taps, reinterpret_cast<Range<int>*>(taps + 2 * slabs.list_taps),
                          kTakesMax ? 0 : taps_per_bin(p.method, box.y, p.sampling_ratio, map.height),
                          kTakesMax ? 0 : taps_per_bin(p.method, box.x, p.sampling_ratio, map.width), slabs.list_taps};
  const bool fits = kTakesMax
                        ? !kTracks || sizeof(T) > 2 || greater(box.y.bin, box.x.bin) <= kLargestPairedBin
                        : max(Long{lists.per_row} * p.bins_y, Long{lists.per_column} * p.bins_x) <= slabs.list_taps;
  if (box.image < 0 || !fits) {
    for (int at = threadIdx.x; at < channels * bins; at += blockDim.x)
      pool_slowly(p, tensors, number, first_channel + at / bins, at % bins);
    return;
  }

  lists.template fill<kTakesMax>(p, map, box);
  const T* slab = tensors.maps[box.level] + box.image * map.n + first_channel;
  prefetch_box(box, map, bins, slab, channels);
  __syncthreads();

  const int turned_pitch = (bins | 1) * V;
  T* turned = cuda::dynamic_shared<T>();
  int* turned_winners = reinterpret_cast<int*>(turned + slabs.groups * turned_pitch);
  const int groups = ceil_div(channels, V);
  for (int item = threadIdx.x; item < ceil_div(groups, slabs.per_line.divisor) * slabs.per_line.divisor * bins;
       item += blockDim.x) {
    int rest = item;
    const int in_line = slabs.per_line.peel(rest);
    const int bin = slabs.bins.peel(rest);
    const int group = rest * slabs.per_line.divisor + in_line;
    if (group >= groups) continue;
    int row = bin;
    const int column = slabs.bins_x.peel(row);
    const T* vector = slab + group * V;
    const auto turn = [&](auto* to, const auto& values) {
#pragma unroll
      for (int v = 0; v < V; ++v) to[group * turned_pitch + v * bins + bin] = values[v];
    };
    if constexpr (kTakesMax) {
      const auto best = largest_vector<T, kTracks>(vector, map, lists.spans[row], lists.spans[p.bins_y + column]);
      turn(turned, best.values);
      if (kTracks) turn(turned_winners, best.pixels);
    } else {
      const auto load = [&](int offset) {
        return cuda::widen_pack(cuda::load_pack<V>(cuda::advanced(vector, offset)));
      };
      turn(turned, cuda::narrow_pack<T>(weighted_sum<V, 2, 2>(lists.of_row(row), lists.of_column(p, column), load)));
    }
  }
  __syncthreads();

  const Long first_output = (number * p.channels + first_channel) * bins;
  copy_out<V>(turned, tensors.output + first_output, channels * bins, slabs);
  if (kTracks) copy_out<V>(turned_winners, tensors.winners + first_output, channels * bins, slabs);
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

// The shared memory that turns one vector of channels.
Long turn_bytes(const Problem& problem) {
  const Long winner_bytes =
      problem.params.has_winners != 0 ? cuda::kVectorBytes / size_of(problem.dtype) * sizeof(int) : 0;
  return (problem.bins() | 1) * (cuda::kVectorBytes + winner_bytes);
}

template <class T>
void launch_pooling(const Context& context, const Problem& problem, const Params& p, const Tensors<T>& tensors) {
  constexpr int V = cuda::kVectorLength<T>;
  constexpr Long kItemsPerBlock = 1600;
  constexpr Long kBusyBlocks = 1024;
  constexpr Long kWantedTurnBytes = 26000;
  const Long bins = problem.bins();
  const Long all_groups = ceil_div<Long>(p.channels, V);
  const Long room = (cuda::kSharedBytes - list_bytes(problem)) / turn_bytes(problem);
  const Long per_line = lesser(lesser<Long>(kVectorsPerLine, all_groups), room);
  // Slabs are wide enough to repay the lists, unless there are too few boxes to fill the GPU.
  const Long wanted =
      lesser(lesser(kItemsPerBlock / bins, all_groups * p.boxes / kBusyBlocks), kWantedTurnBytes / turn_bytes(problem));
  const Long groups = clamped(wanted / per_line * per_line, per_line, lesser(all_groups, room));
  // Whether each slab of each box starts on a vector of the output, and on one of the winners, which are four int32.
  const bool outputs_are_vectors = p.channels * bins % V == 0 && cuda::is_aligned(tensors.output, cuda::kVectorBytes);
  const bool winners_are_vectors = p.channels * bins % 4 == 0 && groups * V * bins % 4 == 0 &&
                                   cuda::is_aligned(tensors.winners, cuda::kVectorBytes) &&
                                   (p.has_winners == 0 || V % 4 == 0);
  const Slabs slabs{cuda::Divider(ceil_div(all_groups, groups)),
                    cuda::Divider(per_line),
                    cuda::Divider(bins),
                    cuda::Divider(p.bins_x),
                    static_cast<int>(groups),
                    list_room(p),
                    static_cast<int>(groups * turn_bytes(problem)),
                    outputs_are_vectors && winners_are_vectors};
  const Long items = groups * bins;
  const Long threads = ceil_div<Long>(ceil_div(items, ceil_div<Long>(items, kMostThreads)), cuda::kWarp) * cuda::kWarp;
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
  Tensors<T> tensors = prepare_forward<T>(context, problem, [&](Carver& carver) {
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
  return is_upright_and_small(problem) && !is_position_sensitive(p.method) &&
         list_bytes(problem) + turn_bytes(problem) <= cuda::kSharedBytes;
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
