// The gradient of roi_pool. Each output names its one pixel, so no geometry is needed but to skip distant boxes.
// Owner:      a warp owns a band of rows of one channel of one image, in shared memory. A block is one warp, or several
//             if the channels are adjacent in the map, so that it can store whole sectors.
// Repeatable: it takes its boxes' bins in order, 32 at a time, and lanes that hit one pixel combine in lane order.
// Cost:       a box's gradient and winners are read by every band that it meets.
#include "roi/cuda/grouping.cuh"
#include "runtime/cuda/peers.cuh"

namespace millpond::roi {
namespace {

constexpr int kBandBytes = 12 << 10;
constexpr int kSharedBandBytes = 5 << 10;  // In a block of several warps.
constexpr int kMostWarps = 8;
constexpr int kListed = 128;
constexpr int kLoadsInFlight = 8;

template <class T>
struct Bands {
  const T* gradients;
  const int* winners;
  T* map;
  Groups<Wide<T>> groups;
  Wide<T>* parts;
  PartialMaps partial;
  cuda::Divider count, channels, bins, bins_x, width;
  int rows, pitch, box_outputs;
};

template <class T>
struct Batch {
  T gradients[kLoadsInFlight];
  int winners[kLoadsInFlight];
};

template <class T, int kWarps, bool kIsDense>
__global__ void __launch_bounds__(kWarps* cuda::kWarp)
    add_to_bands(const __grid_constant__ Params p, const __grid_constant__ Bands<T> bands) {
  using Real = Wide<T>;
  __shared__ int lists[kWarps][kListed + cuda::kWarp];
  const Map& map = p.maps[0];
  const int warp = kWarps > 1 ? threadIdx.x / cuda::kWarp : 0;
  const int lane = cuda::lane_number();
  int* listed = lists[warp];
  Real* sums = cuda::dynamic_shared<Real>() + warp * bands.pitch;
  int image = blockIdx.x;
  const int first_channel = bands.channels.peel(image) * kWarps;
  const int channel = min(first_channel + warp, static_cast<int>(p.channels) - 1);
  const int top = bands.count.peel(image) * bands.rows;
  const int part = bands.groups.parts.peel(image);
  const int pixels = min(bands.rows, map.height - top) * map.width;
  for (int at = lane; at < pixels; at += cuda::kWarp) sums[at] = 0;

  const auto [begin, end] = bands.groups.part_of(image, part);
  for (unsigned at = begin; at < end;) {
    int count = 0;
    for (; at < end && count < kListed; at += cuda::kWarp) {
      const int number = bands.groups.order[min(at + lane, end - 1)];
      const bool visits =
          at + lane < end && (bands.count.divisor == 1 || meets(bands.groups.boxes[number].rows, top, bands.rows));
      const unsigned visiting = __ballot_sync(cuda::kAllLanes, visits);
      if (visits) listed[count + __popc(visiting & cuda::lanes_below())] = number;
      count += __popc(visiting);
    }
    __syncwarp();
    const int items = count * bands.bins.divisor;
    const auto load = [&](int first) {
      Batch<T> batch;
#pragma unroll
      for (int t = 0; t < kLoadsInFlight; ++t) {
        int box = min(first + t * cuda::kWarp + lane, items - 1);
        const int bin = bands.bins.peel(box);
        const Long dense = Long{listed[box]} * bands.box_outputs + channel * bands.bins.divisor + bin;
        batch.winners[t] = bands.winners[dense];
        if constexpr (kIsDense) {
          batch.gradients[t] = bands.gradients[dense];
        } else {
          int row = bin;
          const int column = bands.bins_x.peel(row);
          batch.gradients[t] = bands.gradients[listed[box] * p.k + channel * p.c + row * p.y + column * p.x];
        }
      }
      return batch;
    };
    // Few warps fit beside their bands, so each loads its next batch before it adds this one.
    Batch<T> next = items > 0 ? load(0) : Batch<T>{};
    for (int first = 0; first < items; first += kLoadsInFlight * cuda::kWarp) {
      const Batch<T> batch = next;
      next = load(first + kLoadsInFlight * cuda::kWarp);
      int targets[kLoadsInFlight];
      unsigned peers[kLoadsInFlight];
#pragma unroll
      for (int t = 0; t < kLoadsInFlight; ++t) {
        const int pixel = max(batch.winners[t], -1) - top * map.width;
        targets[t] = first + t * cuda::kWarp + lane < items && pixel < pixels ? pixel : -1;
        peers[t] = cuda::peers_of(targets[t], targets[t] >= 0);
      }
#pragma unroll
      for (int t = 0; t < kLoadsInFlight; ++t) {
        Real gradient = widen(batch.gradients[t]);
        const bool leads = cuda::combine_peers(peers[t], gradient, [](Real a, Real b) { return a + b; });
        if (leads && targets[t] >= 0) sums[targets[t]] += gradient;
        __syncwarp();
      }
    }
  }

  __syncwarp();
  if (const PartialMaps& to = bands.partial; bands.groups.parts.divisor > 1) {
    Real* band = bands.parts + part * to.part + image * to.n + channel * to.c + top * to.y;
    for (int at = lane; at < pixels; at += cuda::kWarp) band[at] = sums[at];
    return;
  }
  __syncthreads();
  const int own = threadIdx.x % kWarps;
  if (first_channel + own >= p.channels) return;
  T* plane = bands.map + image * map.n + (first_channel + own) * map.c;
  for (int at = threadIdx.x / kWarps; at < pixels; at += cuda::kWarp) {
    int y = at;
    const int x = bands.width.peel(y);
    plane[(top + y) * map.y + x * map.x] = narrow<T>(cuda::dynamic_shared<Real>()[own * bands.pitch + at]);
  }
}

template <class T, int kWarps>
void launch(const Context& context, const Problem& problem) {
  constexpr Long kLeastWarps = 2048;
  const Params& p = problem.params;
  const Map& map = p.maps[0];
  // Bands are as tall as fit. Too few warps are made up for by splitting the boxes, and then by shorter bands.
  const Long band_bytes = kWarps > 1 ? kSharedBandBytes : kBandBytes;
  const Long least_bands = ceil_div<Long>(map.height, greater<Long>(band_bytes / sizeof(Wide<T>) / map.width, 1));
  const Long planes = p.images * p.channels;
  const Long parts = parts_for(p, planes * least_bands, kLeastWarps, ceil_div<Long>(1024, problem.bins()));
  const Long rows = ceil_div<Long>(map.height, greater(least_bands, kLeastWarps / (planes * parts)));
  const PartialMaps partial(problem);
  Wide<T>* sums = nullptr;
  const Groups<Wide<T>> groups = make_groups<T>(
      context, problem, parts, [&](Carver& carver) { sums = carver.take<Wide<T>>(partial.room(parts)); });
  const Long pitch = rows * map.width | 1;
  const Bands<T> bands{typed<T>(problem.pooled),
                       problem.winners,
                       typed<T>(problem.maps[0]),
                       groups,
                       sums,
                       partial,
                       cuda::Divider(ceil_div<Long>(p.maps[0].height, rows)),
                       cuda::Divider(ceil_div<Long>(p.channels, kWarps)),
                       cuda::Divider(problem.bins()),
                       cuda::Divider(p.bins_x),
                       cuda::Divider(p.maps[0].width),
                       static_cast<int>(rows),
                       static_cast<int>(pitch),
                       static_cast<int>(p.channels * problem.bins())};
  const Long blocks = p.images * bands.channels.divisor * parts * bands.count.divisor;
  const bool is_dense = p.x == 1 && p.y == p.bins_x && p.c == problem.bins() && p.k == bands.box_outputs;
  cuda::launch(context, is_dense ? add_to_bands<T, kWarps, true> : add_to_bands<T, kWarps, false>,
               {blocks, kWarps * cuda::kWarp, kWarps * pitch * sizeof(Wide<T>)}, p, bands);
  join_parts<T>(context, problem, parts, partial, sums);
}

}  // namespace

bool planes_applies(const Problem& problem) {
  const Params& p = problem.params;
  return is_upright_and_small(problem) && p.method == kPool && p.maps[0].width <= 4096 && problem.bins() < 1 << 20 &&
         p.images * p.channels * p.maps[0].height < kMaxInt;
}

void run_planes(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    const Map& map = problem.params.maps[0];
    // Shorter bands read more boxes twice, so they pay only while the stores are most of the work.
    const bool shares = map.c == 1 && problem.params.channels >= kMostWarps &&
                        map.width * sizeof(Wide<T>) <= kSharedBandBytes &&
                        problem.outputs() < 4 * problem.map_elements(0);
    shares ? launch<T, kMostWarps>(context, problem) : launch<T, 1>(context, problem);
  });
}

}  // namespace millpond::roi
