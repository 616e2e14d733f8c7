// The position-sensitive operators, forward. Each output reads a few pixels of a channel that no other bin of its box
// reads, so from global memory most of every sector would be wasted.
// Owner:      a block copies a few channels of one image to shared memory; a thread owns one output at a time.
// Repeatable: a thread adds its bin's pixels in a fixed order.
// Cost:       the map is read once, whatever the boxes.
#include <cuda_pipeline_primitives.h>

#include "roi/cuda/few_samples.cuh"
#include "roi/cuda/grouping.cuh"

namespace millpond::roi {
namespace {

struct BlockSize {
  int threads, bytes;
};

// Five small blocks fit a multiprocessor, and hide each other's copies better than two large ones.
constexpr BlockSize kSmall = {256, 40 << 10}, kLarge = {640, 96 << 10};

// All that a position-sensitive bin needs of its box. Every block reads all of its image's, so they are listed by
// position, and are small enough to stay in L1.
template <class Real>
struct alignas(cuda::kVectorBytes) Visit {
  BoxAxis<Real> y, x;
  unsigned number;
  int image;
};

template <class Real>
__global__ void list_visits(const Groups<Real> groups, Visit<Real>* visits) {
  cuda::await_turn();
  const Long position = cuda::global_thread();
  if (position >= groups.round.end) return;
  const unsigned number = groups.order[position];
  const Box<Real>& box = groups.boxes[number];
  visits[position] = {box.y, box.x, number, box.image};
}

template <class T>
struct Planes {
  const T* map;
  T* output;
  Groups<Wide<T>> groups;
  const Visit<Wide<T>>* visits;
  cuda::Divider slabs, channels, pixels, width, bins, bins_x;
  int all_channels;
};

// Copies `count` elements. In each turn the block takes the next few, and this thread the one at `offset_of(turn)`.
template <int kLoadsInFlight, class T, class Offset>
__device__ void copy_elements(const T* first, T* copy, int count, Offset offset_of) {
  const int turns = (count + blockDim.x - 1 - threadIdx.x) / blockDim.x;
  for (int turn = 0; turn < turns; turn += kLoadsInFlight) {
    T values[kLoadsInFlight];
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) values[t] = *cuda::advanced(first, offset_of(min(turn + t, turns - 1)));
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      if (turn + t < turns) copy[threadIdx.x + (turn + t) * blockDim.x] = values[t];
    }
  }
}

// Both must have one skew.
template <class T>
__device__ void copy_vectors(const T* first, T* copy, int count) {
  const cuda::VectorSpan<T> span(cuda::skew_of(first), count);
#pragma unroll 2
  for (int at = span.begin + threadIdx.x * span.V; at < span.end; at += blockDim.x * span.V)
    __pipeline_memcpy_async(copy + at, first + at, cuda::kVectorBytes);
  if (threadIdx.x < span.loose) copy[span.loose_at(threadIdx.x)] = first[span.loose_at(threadIdx.x)];
}

// The copy keeps the map's order: planar, or with the slab's channels side by side.
template <class T>
__device__ NearMap copy_planes(const Map& map, const Planes<T>& planes, const T* first, int channels, T* copy) {
  const int slab = planes.channels.divisor;
  const int pixels = planes.pixels.divisor;
  const int3 step = {static_cast<int>(map.x), static_cast<int>(map.y), static_cast<int>(map.c)};
  const bool interleaved = map.c < map.x;
  const bool rows_continue = map.y == map.width * map.x;
  if (rows_continue && interleaved) {
    int pixel = threadIdx.x;
    const int channel = min(planes.channels.peel(pixel), channels - 1);
    const int leap = lesser<int>(blockDim.x >> planes.channels.shift, pixels) * step.x;
    copy_elements<16>(first + channel * step.z + pixel * map.x, copy, slab * pixels,
                      [&](int turn) { return turn * leap; });
  } else if (rows_continue && map.x == 1 && map.c == pixels) {
    copy_vectors(first, copy, channels * pixels);
  } else {
    copy_elements<8>(first, copy, slab * pixels, [&](int turn) {
      int at = threadIdx.x + turn * blockDim.x;
      const int minor = interleaved ? planes.channels.peel(at) : planes.pixels.peel(at);
      int y = interleaved ? at : minor;
      const int x = planes.width.peel(y);
      return min(interleaved ? minor : at, channels - 1) * step.z + y * step.y + x * step.x;
    });
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();
  return {interleaved ? 1 : pixels, (interleaved ? slab : 1) * map.width, interleaved ? slab : 1, map.height,
          map.width};
}

// The mean of scan_pixels. A warp's bins are a few pixels wide and all differ, so its loops are best kept short.
template <class T>
__device__ Wide<T> mean_of_pixels(const T* plane, NearMap map, const Visit<Wide<T>>& box, int row, int column) {
  constexpr int kAtOnce = 3;
  const Range<int> rows = rounded_bin(kPsPool, box.y, row, map.height);
  const Range<int> columns = rounded_bin(kPsPool, box.x, column, map.width);
  Wide<T> sum = 0;
#pragma unroll 1
  for (int x = columns.begin; x < columns.end; x += kAtOnce) {
    const T* pixel = plane + rows.begin * map.y + x * map.x;
#pragma unroll 1
    for (int y = rows.begin; y < rows.end; ++y, pixel += map.y) {
#pragma unroll
      for (int t = 0; t < kAtOnce; ++t) {
        if (t == 0 || x + t < columns.end) sum += widen(pixel[t * map.x]);
      }
    }
  }
  return sum / static_cast<Wide<T>>(max((rows.end - rows.begin) * (columns.end - columns.begin), 1));
}

template <class T, int kMethod, int kSamples>
__device__ Wide<T> mean_of_bin(const T* plane, NearMap map, const Visit<Wide<T>>& visit, int row, int column) {
  if constexpr (kMethod == kPsPool) {
    return mean_of_pixels(plane, map, visit, row, column);
  } else if constexpr (kSamples > 0) {
    map.y *= sizeof(T), map.x *= sizeof(T);  // An address is then one addition.
    return mean_of_few<kSamples>(map, visit.y, visit.x, row, column, [&](int bytes) {
      return *reinterpret_cast<const T*>(reinterpret_cast<const char*>(plane) + bytes);
    });
  } else {
    Box<Wide<T>> box{};
    box.y = visit.y;
    box.x = visit.x;
    return sum_samples<T>(one_plane(plane), map, box, {0, row, column}, all_terms()).at[0] / samples_per_bin(box);
  }
}

// `kSamples` is the sampling ratio, or 0 for any. The blocks of one image past the last take the boxes that name none.
template <class T, int kMethod, int kSamples>
__global__ void __launch_bounds__(kLarge.threads, 2)
    gather_staged_maps(const __grid_constant__ Params p, const __grid_constant__ Planes<T> planes) {
  cuda::await_turn();
  const Groups<Wide<T>>& groups = planes.groups;
  int image = blockIdx.x;
  const int first_channel = planes.slabs.peel(image) * planes.channels.divisor;
  const int part = groups.parts.peel(image);
  const int channels = min(planes.channels.divisor, planes.all_channels - first_channel);
  const bool is_real = image < p.images;
  const auto [begin, end] = is_real ? share_of(groups.of_image(image), part, groups.parts.divisor)
                                    : Range<unsigned>{groups.starts[image], static_cast<unsigned>(p.boxes)};
  if (begin == end || (!is_real && part > 0)) return;

  // The slab's width divides the block's, so a thread keeps its channel and its bin. It fetches each box a turn ahead.
  int first_box = threadIdx.x;
  const int channel = planes.channels.peel(first_box);
  const auto visit_at = [&, end = end](unsigned at) { return cuda::load_pack<1>(planes.visits + min(at, end - 1))[0]; };
  Visit<Wide<T>> next = visit_at(begin + first_box);

  const T* first = planes.map + image * p.maps[0].n + first_channel * p.maps[0].c;
  T* copy = cuda::pinned(cuda::dynamic_shared<T>() + cuda::skew_of(first));
  const NearMap map = is_real ? copy_planes(p.maps[0], planes, first, channels, copy) : NearMap{};
  if (channel >= channels) return;
  int rest = first_channel + channel;
  int row = planes.bins.peel(rest);
  const int column = planes.bins_x.peel(row);
  const T* plane = copy + channel * map.c;
  T* output = planes.output + first_channel + channel;
  const int step = blockDim.x >> planes.channels.shift;
  for (unsigned at = begin + first_box; at < end; at += step) {
    const Visit<Wide<T>> visit = next;
    next = visit_at(at + step);
    const Wide<T> value =
        visit.image >= 0 ? mean_of_bin<T, kMethod, kSamples>(plane, map, visit, row, column) : not_a_number();
    output[Long{visit.number} * planes.all_channels] = narrow<T>(value);
  }
}

int channels_within(const Problem& problem, Long bytes) {
  constexpr int kMostChannels = 16;
  const Long plane_bytes = problem.pixels(0) * size_of(problem.dtype);
  int channels = 1;
  while (channels < kMostChannels && 2 * channels * plane_bytes + cuda::kVectorBytes <= bytes) channels *= 2;
  return channels;
}

// A slab stores its channels side by side, and loads them so from a channels-last map. Too few waste each sector.
BlockSize block_size_for(const Context& context, const Problem& problem) {
  constexpr int kSectorBytes = 32;
  const Map& map = problem.params.maps[0];
  const int wanted = map.c < map.x ? kSectorBytes / static_cast<int>(size_of(problem.dtype)) : 2;
  if (channels_within(problem, kSmall.bytes) >= wanted) return kSmall;
  return {kLarge.threads, cuda::dynamic_shared_bytes(context, kLarge.bytes)};
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  const BlockSize block = block_size_for(context, problem);
  const int channels = channels_within(problem, block.bytes);
  const Long slabs = ceil_div<Long>(problem.map_channels(), channels);
  const Long parts = parts_for(p, p.images * slabs, /*wanted_blocks=*/2 * cuda::kBusyThreads / block.threads,
                               /*least_boxes=*/2 * block.threads / channels);
  Visit<Wide<T>>* visits = nullptr;
  const auto groups = make_groups<T>(context, problem, Grouping::kByImage, parts,
                                     [&](Carver& carver) { visits = carver.take<Visit<Wide<T>>>(p.boxes); });
  cuda::launch(context, list_visits<Wide<T>>, cuda::grid_for(p.boxes, cuda::kWarp), groups, visits);
  using cuda::Divider;
  const Planes<T> planes{typed<T>(problem.maps[0]),
                         typed<T>(problem.pooled),
                         groups,
                         visits,
                         Divider(slabs),
                         Divider(channels),
                         Divider(problem.pixels(0)),
                         Divider(p.maps[0].width),
                         Divider(problem.bins()),
                         Divider(p.bins_x),
                         static_cast<int>(problem.map_channels())};
  const auto kernel = p.method == kPsPool     ? gather_staged_maps<T, kPsPool, 0>
                      : p.sampling_ratio == 2 ? gather_staged_maps<T, kPsAlign, 2>
                                              : gather_staged_maps<T, kPsAlign, 0>;
  const std::size_t bytes = channels * problem.pixels(0) * sizeof(T) + cuda::kVectorBytes;  // With room for a skew.
  cuda::allow_shared_bytes(context, kernel, block.bytes);
  cuda::launch(context, kernel, {(p.images + 1) * parts * slabs, block.threads, bytes}, p, planes);
}

bool applies(const Problem& problem) {
  return is_upright_and_small(problem) && is_position_sensitive(problem.params.method) &&
         problem.pixels(0) * size_of(problem.dtype) + cuda::kVectorBytes <= cuda::kSharedBytes &&
         (problem.params.images + 1) * problem.map_channels() < kMaxInt;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kGatherStagedMaps = {"gather_staged_maps", applies, run};

}  // namespace millpond::roi
