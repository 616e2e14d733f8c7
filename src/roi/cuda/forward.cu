// The upright ROI operators, forward.
// Owner:      a block owns a slab of one box's channels; a thread owns one bin of a few of them at a time.
// Repeatable: a thread adds its bin's pixels in row-major order.
// Cost:       weights separate into rows and columns, so a box's geometry is two short lists. Vector loads run along
//             the channels and the output runs along the bins, so that kernel turns its results in shared memory.
#include "roi/cuda/repack.cuh"
#include "roi/launches.h"
#include "roi/tap_lists.h"
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/prefetch.cuh"

namespace millpond::roi {
namespace {

using cuda::Pack;

constexpr int kMostThreads = 256;
constexpr int kLoadsInFlight = 4;
constexpr int kStridedLanes = 4;
// Eight neighbouring threads read one 128-byte line.
constexpr int kVectorsPerLine = 8;

struct Slabs {
  cuda::Divider count, per_line, bins, bins_x;
  int groups;      // Of lanes, in one slab.
  int list_taps;   // Room for each axis.
  int turn_bytes;  // Of shared memory, before the lists.
  bool output_is_vectors;
};

template <class T>
struct Tensors {
  const T* maps[kMostLevels];
  const Box<Wide<T>>* boxes;  // Null if each block reads its own from the rows.
  const void* rows;
  bool rows_are_wide;
  cuda::FaultFlag faults;
  T* output;
  int* winners;
};

template <class T>
__device__ Box<Wide<T>> box_of(const Params& p, const Tensors<T>& tensors, int number) {
  if (tensors.boxes != nullptr) return tensors.boxes[number];
  __builtin_assume(p.is_3d == 0 && p.method != kAlignRotated);
  if (sizeof(T) == 2 && !tensors.rows_are_wide)
    return read_box<T>(static_cast<const T*>(tensors.rows), tensors.faults, &p, number);
  return read_box<Wide<T>>(static_cast<const Wide<T>*>(tensors.rows), tensors.faults, &p, number);
}

// V channels of one image: adjacent ones, or ones a stride apart.
template <class T, int V, bool kIsVector>
struct Channels {
  const T* lane[kIsVector ? 1 : V];

  __device__ Pack<Wide<T>, V> load(int offset) const {
    Pack<Wide<T>, V> values;
    if constexpr (kIsVector) {
      values = cuda::widen_pack(cuda::load_pack<V>(cuda::advanced(lane[0], offset)));
    } else {
#pragma unroll
      for (int v = 0; v < V; ++v) values[v] = widen(*cuda::advanced(lane[v], offset));
    }
    return values;
  }
};

template <class Real>
struct TapList {
  const WeightedTap<Real>* taps;
  int count;
};

template <class T, int V, bool kIsVector>
__device__ Pack<Wide<T>, V> weighted_sum(const Channels<T, V, kIsVector>& channels, TapList<Wide<T>> rows,
                                         TapList<Wide<T>> columns) {
  Pack<Wide<T>, V> sum = {};
  for (int column = 0; column < columns.count; column += 2) {
    const bool has_right = column + 1 < columns.count;
    const auto left = columns.taps[column];
    const auto right = columns.taps[column + has_right];
    for (int row = 0; row < rows.count; row += 2) {
      const bool has_lower = row + 1 < rows.count;
      const auto upper = rows.taps[row];
      const auto lower = rows.taps[row + has_lower];
      // A missing neighbour is read again, to keep the loads together, but not added.
      const auto a = channels.load(upper.offset + left.offset);
      const auto b = channels.load(upper.offset + right.offset);
      const auto c = channels.load(lower.offset + left.offset);
      const auto d = channels.load(lower.offset + right.offset);
      cuda::add_scaled(sum, upper.weight * left.weight, a);
      if (has_right) cuda::add_scaled(sum, upper.weight * right.weight, b);
      if (has_lower) cuda::add_scaled(sum, lower.weight * left.weight, c);
      if (has_lower && has_right) cuda::add_scaled(sum, lower.weight * right.weight, d);
    }
  }
  return sum;
}

template <class T, int V, bool kIsVector>
__device__ void largest_pixel(const Channels<T, V, kIsVector>& channels, const Map& map, Range<int> rows,
                              Range<int> columns, Pack<Wide<T>, V>& best, Pack<int, V>& winners) {
  const bool is_empty = rows.begin >= rows.end || columns.begin >= columns.end;
#pragma unroll
  for (int v = 0; v < V; ++v) {
    best[v] = is_empty ? 0 : -infinity();
    winners[v] = is_empty ? -1 : rows.begin * map.width + columns.begin;
  }
  int y = rows.begin;
  int x = columns.begin;
  for (int left = is_empty ? 0 : (rows.end - y) * (columns.end - x); left > 0; left -= kLoadsInFlight) {
    Pack<Wide<T>, V> values[kLoadsInFlight];
    int pixels[kLoadsInFlight];
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      values[t] = channels.load(y * static_cast<int>(map.y) + x * static_cast<int>(map.x));
      pixels[t] = y * map.width + x;
      if (t + 1 < left && ++x == columns.end) x = columns.begin, ++y;  // Past the end, the last pixel is read again.
    }
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (values[t][v] > best[v] || isnan(values[t][v])) best[v] = values[t][v], winners[v] = pixels[t];
      }
    }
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

// For a box that gives NaN, or whose lists would not fit.
template <class T>
__device__ __noinline__ void pool_slowly(const Params& p, const Tensors<T>& tensors, Long number, int first,
                                         int count) {
  const Box<Wide<T>> box = box_of(p, tensors, number);
  for (int at = threadIdx.x; at < count; at += blockDim.x) {
    pool_element<T>(tensors.maps[box.level], box, tensors.output, tensors.winners, &p,
                    (number * p.channels + first) * bins_per_box(&p) + at);
  }
}

template <class T, bool kIsVector, bool kTakesMax>
__global__ void __launch_bounds__(kMostThreads, 4)
    pool_boxes(const __grid_constant__ Params p, const __grid_constant__ Tensors<T> tensors, const Slabs slabs) {
  using Real = Wide<T>;
  constexpr int V = kIsVector ? cuda::kVectorLength<T> : kStridedLanes;
  const int bins = slabs.bins.divisor;
  const int channels = p.channels;
  int number = blockIdx.x;
  const int first_channel = slabs.count.peel(number) * slabs.groups * V;
  const int slab_channels = min(slabs.groups * V, channels - first_channel);
  const Box<Real> box = box_of(p, tensors, number);
  const Map& map = p.maps[box.level];
  const int per_row = kTakesMax ? 0 : taps_per_bin(p.method, box.y, p.sampling_ratio, map.height);
  const int per_column = kTakesMax ? 0 : taps_per_bin(p.method, box.x, p.sampling_ratio, map.width);
  if (box.image < 0 || max(Long{per_row} * p.bins_y, Long{per_column} * p.bins_x) > slabs.list_taps) {
    return pool_slowly(p, tensors, number, first_channel, slab_channels * bins);
  }

  const int turned_pitch = (bins | 1) * V;
  T* turned = cuda::dynamic_shared<T>();
  int* turned_winners = reinterpret_cast<int*>(turned + slabs.groups * turned_pitch);
  auto* row_taps = reinterpret_cast<WeightedTap<Real>*>(cuda::dynamic_shared<char>() + slabs.turn_bytes);
  auto* column_taps = row_taps + slabs.list_taps;
  auto* spans = reinterpret_cast<Range<int>*>(column_taps + slabs.list_taps);  // Of rows, then of columns.
  for (int at = threadIdx.x; at < p.bins_y + p.bins_x; at += blockDim.x) {
    const bool is_row = at < p.bins_y;
    const int bin = is_row ? at : at - p.bins_y;
    const int size = is_row ? map.height : map.width;
    const int room = is_row ? per_row : per_column;
    spans[at] = kTakesMax ? rounded_bin(kPool, is_row ? box.y : box.x, bin, size)
                          : Range<int>{0, list_taps(p.method, is_row ? box.y : box.x, bin, size, is_row ? map.y : map.x,
                                                    room, (is_row ? row_taps : column_taps) + bin * room)};
  }
  const T* image = tensors.maps[box.level] + box.image * map.n;
  const Long first_output = (Long{number} * channels + first_channel) * bins;
  const bool is_sensitive = !kIsVector && is_position_sensitive(p.method);
  if (kIsVector) prefetch_box(box, map, bins, image + first_channel, slab_channels);
  __syncthreads();

  const int groups = ceil_div(slab_channels, V);
  for (int item = threadIdx.x; item < ceil_div(groups, slabs.per_line.divisor) * slabs.per_line.divisor * bins;
       item += blockDim.x) {
    int rest = item;
    const int in_line = kIsVector ? slabs.per_line.peel(rest) : 0;
    const int bin = slabs.bins.peel(rest);
    const int group = rest * slabs.per_line.divisor + in_line;
    if (group >= groups) continue;
    int row = bin;
    const int column = slabs.bins_x.peel(row);
    Channels<T, V, kIsVector> lanes;
#pragma unroll
    for (int v = 0; v < (kIsVector ? 1 : V); ++v) {
      const int channel = min(first_channel + group * V + v, channels - 1);
      lanes.lane[v] = image + (kIsVector ? channel : (is_sensitive ? channel * bins + bin : channel) * map.c);
    }
    Pack<Real, V> values;
    Pack<int, V> winners;
    if constexpr (kTakesMax) {
      largest_pixel(lanes, map, spans[row], spans[p.bins_y + column], values, winners);
    } else {
      values = weighted_sum(lanes, {row_taps + row * per_row, spans[row].end},
                            {column_taps + column * per_column, spans[p.bins_y + column].end});
    }
    const Pack<T, V> rounded = cuda::narrow_pack<T>(values);
    T* to = kIsVector ? turned + group * turned_pitch : tensors.output + first_output + group * V * bins;
    int* winners_to =
        kIsVector ? turned_winners + group * turned_pitch : tensors.winners + first_output + group * V * bins;
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (!kIsVector && group * V + v >= slab_channels) break;
      to[v * bins + bin] = rounded[v];
      if (kTakesMax && p.has_winners != 0) winners_to[v * bins + bin] = winners[v];
    }
  }
  if constexpr (kIsVector) {
    __syncthreads();
    copy_out<V>(turned, tensors.output + first_output, slab_channels * bins, slabs);
    if (kTakesMax && p.has_winners != 0)
      copy_out<V>(turned_winners, tensors.winners + first_output, slab_channels * bins, slabs);
  }
}

// Room for the lists of any box that lies on the map, up to a limit.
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
  return 4L * list_room(p) * size_of(wide_dtype(problem.dtype)) + (p.bins_y + p.bins_x) * sizeof(Range<int>);
}

// The shared memory that turns one vector of channels.
Long turn_bytes(const Problem& problem) {
  const Long winner_bytes =
      problem.params.has_winners != 0 ? cuda::kVectorBytes / size_of(problem.dtype) * sizeof(int) : 0;
  return (problem.bins() | 1) * (cuda::kVectorBytes + winner_bytes);
}

template <class T, bool kIsVector>
void launch_pooling(const Context& context, const Problem& problem, const Params& p, const Tensors<T>& tensors) {
  constexpr int V = kIsVector ? cuda::kVectorLength<T> : kStridedLanes;
  constexpr Long kItemsPerBlock = 1600;
  constexpr Long kBusyBlocks = 1024;
  constexpr Long kWantedTurnBytes = 26000;
  const Long bins = problem.bins();
  const Long all_groups = ceil_div<Long>(p.channels, V);
  const Long room = kIsVector ? (cuda::kSharedBytes - list_bytes(problem)) / turn_bytes(problem) : all_groups;
  const Long per_line = kIsVector ? lesser(lesser<Long>(kVectorsPerLine, all_groups), room) : 1;
  // Slabs are wide enough to repay the lists, unless there are too few boxes to fill the GPU.
  const Long wanted = lesser(lesser(kItemsPerBlock / bins, all_groups * p.boxes / kBusyBlocks),
                             kIsVector ? kWantedTurnBytes / turn_bytes(problem) : room);
  const Long groups = clamped(wanted / per_line * per_line, per_line, lesser(all_groups, room));
  const Slabs slabs{cuda::Divider(ceil_div(all_groups, groups)),
                    cuda::Divider(per_line),
                    cuda::Divider(bins),
                    cuda::Divider(p.bins_x),
                    static_cast<int>(groups),
                    list_room(p),
                    static_cast<int>(kIsVector ? groups * turn_bytes(problem) : 0),
                    p.channels * bins % cuda::kVectorLength<T> == 0 && p.channels * bins % 4 == 0 &&
                        cuda::is_aligned(tensors.output, cuda::kVectorBytes) &&
                        cuda::is_aligned(tensors.winners, cuda::kVectorBytes) && groups * V * bins % 4 == 0 &&
                        (p.has_winners == 0 || V % 4 == 0)};
  const Long items = groups * bins;
  const Long threads = ceil_div<Long>(ceil_div(items, ceil_div<Long>(items, kMostThreads)), cuda::kWarp) * cuda::kWarp;
  cuda::launch(context, p.method == kPool ? pool_boxes<T, kIsVector, true> : pool_boxes<T, kIsVector, false>,
               {p.boxes * slabs.count.divisor, static_cast<int>(threads),
                static_cast<std::size_t>(slabs.turn_bytes + list_bytes(problem))},
               p, tensors, slabs);
}

template <class T, bool kIsVector>
void launch(const Context& context, const Problem& problem) {
  Params p = problem.params;
  const bool copies = kIsVector && !maps_are_vectors(problem);
  const Long padded = padded_channels<T>(p.channels);
  // A small problem would spend longer on another launch than its blocks spend on reading their boxes.
  const bool reads_ahead = problem.outputs() > 1 << 22 || p.boxes > 4096;
  Box<Wide<T>>* boxes = nullptr;
  T* packed[kMostLevels] = {};
  carve_workspace(context, [&](Carver& carver) {
    boxes = carver.take<Box<Wide<T>>>(reads_ahead ? p.boxes : 0);
    for (int level = 0; copies && level < p.levels; ++level)
      packed[level] = carver.take<T>(p.images * problem.pixels(level) * padded);
  });
  cuda::Launcher launcher(context);
  if (reads_ahead) read_boxes<T>(launcher, problem, boxes);
  Tensors<T> tensors{{},
                     boxes,
                     problem.rows,
                     problem.box_dtype != problem.dtype,
                     launcher.faults(),
                     typed<T>(problem.pooled),
                     problem.winners};
  for (int level = 0; level < p.levels; ++level) {
    Map& map = p.maps[level];
    tensors.maps[level] = copies ? packed[level] : typed<T>(problem.maps[level]);
    if (!copies) continue;
    launch_repack<T>(context, {p.images, p.channels, map.height, map.width}, {map.n, map.c, map.y, map.x},
                     typed<T>(problem.maps[level]), packed[level]);
    map.n = problem.pixels(level) * padded;
    map.c = 1;
    map.y = map.width * padded;
    map.x = padded;
  }
  launch_pooling<T, kIsVector>(context, problem, p, tensors);
}

}  // namespace

bool forward_applies(const Problem& problem) {
  return is_upright_and_small(problem) && list_bytes(problem) <= cuda::kSharedBytes;
}

bool vector_forward_applies(const Problem& problem) {
  const Params& p = problem.params;
  for (int level = 0; level < p.levels; ++level) {
    if (p.images * problem.pixels(level) > kMaxInt / 2) return false;
  }
  return is_upright_and_small(problem) && !is_position_sensitive(p.method) &&
         list_bytes(problem) + turn_bytes(problem) <= cuda::kSharedBytes;
}

bool maps_are_vectors(const Problem& problem) {
  const Params& p = problem.params;
  const Long lanes = cuda::kVectorBytes / size_of(problem.dtype);
  for (int level = 0; level < p.levels; ++level) {
    const Map& map = p.maps[level];
    if (map.c != 1 || (p.channels | map.n | map.y | map.x) % lanes != 0) return false;
    if (!cuda::is_aligned(problem.maps[level], cuda::kVectorBytes)) return false;
  }
  return true;
}

void run_vector_forward(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element), true>(context, problem); });
}

void run_strided_forward(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element), false>(context, problem); });
}

}  // namespace millpond::roi
