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

constexpr int kThreads = 256;
constexpr int kPlanesBytes = 40 << 10;

template <class T>
struct Planes {
  const T* map;
  T* output;
  Groups<Wide<T>> groups;
  cuda::Divider slabs, channels, pixels, width, bins, bins_x;
  int all_channels;
};

// Copies `count` elements, a block's width apart from this thread's, each from `offset_of` its number.
template <int kLoadsInFlight, class T, class Offset>
__device__ void copy_elements(const T* first, T* copy, int begin, int count, Offset offset_of) {
  for (int at = begin + threadIdx.x; at < count; at += kLoadsInFlight * kThreads) {
    T values[kLoadsInFlight];
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t)
      values[t] = *cuda::advanced(first, offset_of(min(at + t * kThreads, count - 1)));
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      if (at + t * kThreads < count) copy[at + t * kThreads] = values[t];
    }
  }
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
    const int channel = min(static_cast<int>(threadIdx.x) & (slab - 1), channels - 1);
    copy_elements<16>(first + channel * step.z, copy, 0, slab * pixels,
                      [&](int at) { return (at >> planes.channels.shift) * step.x; });
  } else if (rows_continue && map.x == 1 && map.c == pixels) {
    const int words = cuda::is_aligned(first, sizeof(unsigned)) ? channels * pixels * sizeof(T) / sizeof(unsigned) : 0;
    for (int word = threadIdx.x; word < words; word += kThreads) {
      __pipeline_memcpy_async(reinterpret_cast<unsigned*>(copy) + word, reinterpret_cast<const unsigned*>(first) + word,
                              sizeof(unsigned));
    }
    copy_elements<16>(first, copy, words * sizeof(unsigned) / sizeof(T), channels * pixels, [](int at) { return at; });
  } else {
    copy_elements<8>(first, copy, 0, slab * pixels, [&](int at) {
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

// All that a position-sensitive bin needs of its box.
template <class Real>
struct Visit {
  unsigned number;
  bool is_usable;
  BoxAxis<Real> y, x;
};

template <class Real>
__device__ Visit<Real> visit_of(const Groups<Real>& groups, unsigned number) {
  const Box<Real>& box = groups.boxes[number];
  return {number, box.image >= 0, box.y, box.x};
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
    return mean_of_few<kSamples>(map, visit.y, visit.x, row, column, [&](int offset) { return plane[offset]; });
  } else {
    Box<Wide<T>> box{};
    box.y = visit.y;
    box.x = visit.x;
    return sum_samples<T>(one_plane(plane), map, box, {0, row, column}, all_terms()).at[0] / samples_per_bin(box);
  }
}

// `kSamples` is the sampling ratio, or 0 for any. The blocks of one image past the last take the boxes that name none.
template <class T, int kMethod, int kSamples>
__global__ void __launch_bounds__(kThreads, 5)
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
  T* copy = cuda::dynamic_shared<T>();
  const T* first = planes.map + image * p.maps[0].n + first_channel * p.maps[0].c;
  const NearMap map = is_real ? copy_planes(p.maps[0], planes, first, channels, copy) : NearMap{};

  // The slab's width divides the block's, so a thread keeps its channel and its bin.
  int first_box = threadIdx.x;
  const int channel = planes.channels.peel(first_box);
  if (channel >= channels) return;
  int rest = first_channel + channel;
  int row = planes.bins.peel(rest);
  const int column = planes.bins_x.peel(row);
  const T* plane = copy + channel * map.c;
  const int step = kThreads / planes.channels.divisor;
  // A box's number is fetched two turns ahead, and the box itself one.
  const auto number_at = [&, end = end](unsigned at) { return groups.order[min(at, end - 1)]; };
  Visit<Wide<T>> next = visit_of(groups, number_at(begin + first_box));
  unsigned after_next = number_at(begin + first_box + step);
  for (unsigned at = begin + first_box; at < end; at += step) {
    const Visit<Wide<T>> visit = next;
    next = visit_of(groups, after_next);
    after_next = number_at(at + 2 * step);
    const Wide<T> value =
        visit.is_usable ? mean_of_bin<T, kMethod, kSamples>(plane, map, visit, row, column) : not_a_number();
    planes.output[Long{visit.number} * planes.all_channels + first_channel + channel] = narrow<T>(value);
  }
}

template <class T>
void launch(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  const Long plane_bytes = problem.pixels(0) * sizeof(T);
  int channels = 1;
  while (channels < 16 && 2 * channels * plane_bytes <= kPlanesBytes) channels *= 2;
  const Long slabs = ceil_div<Long>(problem.map_channels(), channels);
  const Long parts = parts_for(p, p.images * slabs, /*wanted_blocks=*/1024, /*least_boxes=*/2 * kThreads / channels);
  using cuda::Divider;
  const Planes<T> planes{typed<T>(problem.maps[0]),
                         typed<T>(problem.pooled),
                         make_groups<T>(context, problem, Grouping::kByImage, parts, [](Carver&) {}),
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
  cuda::launch(context, kernel,
               {(p.images + 1) * parts * slabs, kThreads, static_cast<std::size_t>(channels * plane_bytes)}, p, planes);
}

bool applies(const Problem& problem) {
  return is_upright_and_small(problem) && is_position_sensitive(problem.params.method) &&
         problem.pixels(0) * size_of(problem.dtype) <= cuda::kSharedBytes &&
         (problem.params.images + 1) * problem.map_channels() < kMaxInt;
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace

const Kernel<Problem> kGatherStagedMaps = {"gather_staged_maps", applies, run};

}  // namespace millpond::roi
