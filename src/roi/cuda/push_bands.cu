// The gradient of roi_pool. Each output names its one pixel, so no geometry is needed but to skip distant boxes.
// Owner:      a warp owns a band of rows of one channel of one image, in shared memory. A block is one warp, or several
//             if the channels are adjacent in the map, so that it can store whole sectors.
// Repeatable: it takes its boxes' bins in order, 32 at a time, and lanes that hit one pixel combine in lane order.
// Cost:       a row of a box's bins is read by every band that it meets.
#include "roi/cuda/grouping.cuh"
#include "runtime/cuda/peers.cuh"

namespace millpond::roi {
namespace {

constexpr int kBandBytes = 12 << 10;
constexpr int kSharedBandBytes = 5 << 10;  // In a block of several warps.
constexpr int kMostWarps = 8;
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

// The bins of one box that may have winners in a band, in row-major order.
struct Visit {
  int number, first, count;
};

// Lists the first candidates that meet the rows, until there are enough. Returns the number of their bins.
template <int kListed, class T>
__device__ int list_visits(const Params& p, const Bands<T>& bands, Candidates& candidates, Range<int> rows,
                           Visit* visits) {
  int count = 0;
  int bins = 0;
  while (count < kListed && candidates.are_left()) {
    const Range<unsigned> offered = candidates.take(cuda::kWarp);
    const unsigned candidate = offered.begin + cuda::lane_number();
    Visit visit{static_cast<int>(bands.groups.order[candidates.position_of(min(candidate, offered.end - 1))]), 0,
                bands.bins.divisor};
    if (const auto& box = bands.groups.boxes[visit.number]; bands.count.divisor > 1) {
      const Range<int> near = meets(box.rows, rows.begin, rows.end - rows.begin)
                                  ? bins_near<Wide<T>>(box.y, p.bins_y, rows.begin, rows.end)
                                  : Range<int>{0, 0};
      visit.first = near.begin * p.bins_x;
      visit.count = (near.end - near.begin) * p.bins_x;
    }
    const bool visits_band = candidate < offered.end && visit.count > 0;
    const unsigned visiting = __ballot_sync(cuda::kAllLanes, visits_band);
    if (visits_band) visits[count + __popc(visiting & cuda::lanes_below())] = visit, bins += visit.count;
    count += __popc(visiting);
  }
  __syncwarp();
  return cuda::sum_over_warp(bins);
}

template <class T, int kWarps, bool kIsDense, bool kHasBands>
__global__ void __launch_bounds__(kWarps* cuda::kWarp)
    push_bands(const __grid_constant__ Params p, const __grid_constant__ Bands<T> bands) {
  cuda::await_turn();
  using Real = Wide<T>;
  constexpr int kListed = kWarps > 1 ? 32 : 96;  // The lists share 48 KB with the bands.
  __shared__ Visit lists[kWarps][kListed + cuda::kWarp];
  const Map& map = p.maps[0];
  const int warp = kWarps > 1 ? threadIdx.x / cuda::kWarp : 0;
  const int lane = cuda::lane_number();
  Visit* visits = lists[warp];
  Real* sums = cuda::dynamic_shared<Real>() + warp * bands.pitch;
  int image = blockIdx.x;
  const int first_channel = bands.channels.peel(image) * kWarps;
  const int channel = min(first_channel + warp, static_cast<int>(p.channels) - 1);
  const int top = bands.count.peel(image) * bands.rows;
  const int part = bands.groups.parts.peel(image);
  const int pixels = min(bands.rows, map.height - top) * map.width;
  for (int at = lane; at < pixels; at += cuda::kWarp) sums[at] = 0;

  const Range<int> rows = {top, min(top + bands.rows, map.height)};
  Candidates candidates(bands.groups, image, rows, {0, map.width});
  candidates.keep_share(part, bands.groups.parts.divisor);
  while (candidates.are_left()) {
    const int items = list_visits<kListed>(p, bands, candidates, rows, visits);
    const Visit* next_visit = visits;
    Visit visit = {0, 0, 0};
    int visit_end = 0;  // Among the items.
    const auto load = [&](int first) {
      Batch<T> batch;
      int numbers[kLoadsInFlight], bins[kLoadsInFlight];
      const auto item_at = [&](int t) { return min(first + t * cuda::kWarp + lane, items - 1); };
      if constexpr (kHasBands) {
#pragma unroll
        for (int t = 0; t < kLoadsInFlight; ++t) {
          while (item_at(t) >= visit_end) visit_end += (visit = *next_visit++).count;
          numbers[t] = visit.number;
          bins[t] = visit.first + visit.count - (visit_end - item_at(t));
        }
      } else {
#pragma unroll
        for (int t = 0; t < kLoadsInFlight; ++t) {
          int listed = item_at(t);
          bins[t] = bands.bins.peel(listed);
          numbers[t] = visits[listed].number;
        }
      }
#pragma unroll
      for (int t = 0; t < kLoadsInFlight; ++t) {
        const int bin = bins[t];
        const Long dense = Long{numbers[t]} * bands.box_outputs + (channel * bands.bins.divisor + bin);
        batch.winners[t] = bands.winners[dense];
        if constexpr (kIsDense) {
          batch.gradients[t] = bands.gradients[dense];
        } else {
          int row = bin;
          const int column = bands.bins_x.peel(row);
          batch.gradients[t] = bands.gradients[numbers[t] * p.k + channel * p.c + row * p.y + column * p.x];
        }
      }
      return batch;
    };
    // Few warps fit beside their bands, so each loads its next batch before it adds this one.
    Batch<T> next = items > 0 ? load(0) : Batch<T>{};
    for (int first = 0; first < items; first += kLoadsInFlight * cuda::kWarp) {
      const Batch<T> batch = next;
      if (!kHasBands || first + kLoadsInFlight * cuda::kWarp < items) next = load(first + kLoadsInFlight * cuda::kWarp);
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
        if (first + t * cuda::kWarp >= items) break;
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
  // A box of many bins should be shared among several warps, however small it is.
  const Long tallest = problem.bins() < 1024 ? map.height : greater<Long>(16384 / problem.bins(), 1);
  const Long rows = lesser(ceil_div<Long>(map.height, greater(least_bands, kLeastWarps / (planes * parts))), tallest);
  const PartialMaps partial(problem);
  Wide<T>* sums = nullptr;
  const Groups<Wide<T>> groups = make_groups<T>(
      context, problem, grouping_for(problem, planes * ceil_div<Long>(map.height, rows) * (map.height > 64)), parts,
      [&](Carver& carver) { sums = carver.take<Wide<T>>(partial.room(parts)); });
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
  const auto kernel = !has_contiguous_outputs(problem) ? push_bands<T, kWarps, false, true>
                      : bands.count.divisor > 1        ? push_bands<T, kWarps, true, true>
                                                       : push_bands<T, kWarps, true, false>;
  cuda::launch(context, kernel, {blocks, kWarps * cuda::kWarp, kWarps * pitch * sizeof(Wide<T>)}, p, bands);
  join_parts<T>(context, problem, parts, partial, sums);
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  return is_upright_and_small(problem) && p.method == kPool && p.maps[0].width <= 4096 && problem.bins() < 1 << 20 &&
         p.images * p.channels * p.maps[0].height < kMaxInt;
}

void run(const Context& context, const Problem& problem) {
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

}  // namespace

const Kernel<Problem> kPushBands = {"push_bands", applies, run};

}  // namespace millpond::roi
