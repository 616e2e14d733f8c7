// Fills the slots of patches.cuh.
// Owner:      a team owns a band of one box's slot, for a slab of channels; a thread four channels of one element.
// Repeatable: a patch is summed down the columns of bins, into shared memory, and then along the rows; each in order.
// Cost:       a bin is read for each of the two or three rows of pixels that it weighs on, mostly from the cache.
#include "roi/cuda/box_source.cuh"
#include "roi/cuda/patches.cuh"
#include "roi/cuda/weights.cuh"
#include "runtime/cuda/prefetch.cuh"
#include "runtime/cuda/teams.cuh"

namespace millpond::roi {
namespace {

using cuda::Divider;
using cuda::Pack;
using cuda::Team;

constexpr int kMostThreads = 256;
constexpr int kLinesBytes = 20 << 10;

// What the weights of one axis may take.
struct AxisRoom {
  int pixels, weights;

  AxisRoom() = default;
  explicit AxisRoom(int bins) : pixels(greater(bins + bins / 4, 40) + 4), weights(2 * (pixels + 3 * bins)) {}

  [[nodiscard]] double largest_bin(int bins) const { return (pixels - 4.0) / bins; }
  [[nodiscard]] Long bytes(Long real) const { return weights * real + pixels * Long{sizeof(Range<int>)}; }
};

template <class T>
struct Filling {
  const T* gradients;
  int c, y, x;  // Their strides.
  BoxSource<T> source;
  Groups<Wide<T>> groups;
  Slots<Wide<T>> slots;
  cuda::Teams teams;
  Divider bands, slabs, bins_x;
  Divider packs;  // Of channels, in a slab.
  int line_room;  // Packs in shared memory.
  int rows_at_once;
  AxisRoom down, across;
  unsigned* counters;
  int counter_count;
};

// The part of a slot that a team owns.
template <class T>
struct Share {
  const T* gradients;  // Of the slab's first channel.
  int slot, band, first_channel;
  int channels;  // Real ones, from the first on.
};

// What each bin of an axis weighs on the pixels of a patch. A bin reaches only a few neighbouring pixels, so it keeps
// them by the low bits of their numbers.
template <class Real>
struct AxisWeights {
  Real* weights;
  Range<int>* bins_on;  // For each pixel, from the first bin that weighs on it to the last.
  int span;

  __device__ AxisWeights(Team& team, AxisRoom room, BoxAxis<Real> axis)
      : weights(team.take<Real>(room.weights)), bins_on(team.take<Range<int>>(room.pixels)) {
    span = 1 << (32 - __clz(static_cast<int>(magnitude(axis.bin)) + 2));
  }

  __device__ Real* of(int bin, int pixel) const { return weights + bin * span + (pixel & (span - 1)); }

  __device__ void clear(const Team& team, int bins, Range<int> pixels) const {
    for (int at = team.member; at < bins * span; at += team.size) weights[at] = 0;
    for (int at = team.member; at < pixels.end - pixels.begin; at += team.size) bins_on[at] = {bins, 0};
  }

  __device__ void weigh(BoxAxis<Real> axis, int bin, int size, Range<int> pixels) const {
    for_each_weight(kAlign, axis, bin, size, pixels, [&](int pixel, Real weight) {
      *of(bin, pixel) += weight;
      atomicMin(&bins_on[pixel].begin, bin);
      atomicMax(&bins_on[pixel].end, bin + 1);
    });
  }

  // The weighted sum of `read(bin)`. A weight of 0 is skipped, or an infinite gradient would spread.
  template <int V, int kInFlight, class Read>
  __device__ Pack<Real, V> sum_on(int pixel, Read read) const {
    const Range<int> bins = bins_on[pixel];
    Pack<Real, V> sum = {};
    for (int first = bins.begin; first < bins.end; first += kInFlight) {
      Pack<Real, V> terms[kInFlight];
#pragma unroll
      for (int t = 0; t < kInFlight; ++t) terms[t] = read(min(first + t, bins.end - 1));
#pragma unroll
      for (int t = 0; t < kInFlight; ++t) {
        const Real weight = first + t < bins.end ? *of(first + t, pixel) : 0;
        if (weight != 0) cuda::add_scaled(sum, weight, terms[t]);
      }
    }
    return sum;
  }
};

// V channels of the gradient. Those past the last repeat it.
template <class T, int V>
struct Channels {
  const T* lanes[V];

  __device__ Channels(const Filling<T>& f, const Share<T>& share, int first, int offset) {
#pragma unroll
    for (int v = 0; v < V; ++v)
      lanes[v] = cuda::advanced(share.gradients, min(first + v, share.channels - 1) * f.c + offset);
  }

  __device__ Pack<T, V> load(int offset) const {
    Pack<T, V> values;
#pragma unroll
    for (int v = 0; v < V; ++v) values[v] = *cuda::advanced(lanes[v], offset);
    return values;
  }
};

template <class T, int V>
__device__ void make_patch(const Params& p, const Filling<T>& f, Team& team, const Share<T>& share,
                           const Box<Wide<T>>& box) {
  using Real = Wide<T>;
  const int height = box.rows.end - box.rows.begin;
  const int each = f.bands.quotient(height + f.bands.divisor - 1);
  const Range<int> rows = {box.rows.begin + share.band * each,
                           min(box.rows.begin + (share.band + 1) * each, box.rows.end)};
  if (rows.begin >= rows.end || box.columns.begin >= box.columns.end) return;
  auto* lines = team.take<Pack<Real, V>>(f.line_room);  // [row of pixels][column of bins][pack]
  const AxisWeights<Real> down(team, f.down, box.y);
  const AxisWeights<Real> across(team, f.across, box.x);
  down.clear(team, p.bins_y, rows);
  across.clear(team, p.bins_x, box.columns);
  team.sync();
  const Map& map = p.maps[box.level];
  for (int at = team.member; at < p.bins_y + p.bins_x; at += team.size) {
    const bool is_row = at < p.bins_y;
    (is_row ? down : across)
        .weigh(is_row ? box.y : box.x, is_row ? at : at - p.bins_y, is_row ? map.height : map.width,
               is_row ? rows : box.columns);
  }

  const int pitch = f.packs.divisor | 1;
  const cuda::SmallDivider width(box.columns.end - box.columns.begin);
  Real* patch = f.slots.template at<Real>(share.slot) + share.first_channel +
                Long{rows.begin - box.rows.begin} * width.divisor * f.slots.padded;
  for (int top = 0; top < rows.end - rows.begin; top += f.rows_at_once) {
    const cuda::SmallDivider count(min(f.rows_at_once, rows.end - rows.begin - top));
    team.sync();
    for (int item = team.member; item < count.divisor * p.bins_x * f.packs.divisor; item += team.size) {
      // Neighbouring threads read neighbouring gradients.
      int rest = item;
      int pack = f.c == 1 ? f.packs.peel(rest) : 0;
      const int column = f.bins_x.peel(rest);
      const int row = count.peel(rest);
      pack += rest;
      const Channels<T, V> channels(f, share, pack * V, column * f.x);
      lines[(row * p.bins_x + column) * pitch + pack] = down.template sum_on < V,
                                                V == 1 ? 4 : 3 > (top + row, [&](int bin) {
                                                               return cuda::widen_pack(channels.load(bin * f.y));
                                                             });
    }
    team.sync();
    for (int item = team.member; item < count.divisor * width.divisor * f.packs.divisor; item += team.size) {
      int row = item;
      const int pack = f.packs.peel(row);
      const int pixel = top * width.divisor + row;
      const int x = width.peel(row);
      if (share.first_channel + pack * V >= f.slots.padded) continue;
      const Pack<Real, V>* line = lines + row * p.bins_x * pitch + pack;
      cuda::store_pack(cuda::advanced(patch, pixel * f.slots.padded + pack * V),
                       across.template sum_on<V, 1>(x, [&](int bin) { return line[bin * pitch]; }));
    }
  }
}

// Threads load along the bins and store along the channels, 16 bytes at a time.
template <class T>
__device__ void copy_bins(const Params& p, const Filling<T>& f, Team& team, const Share<T>& share) {
  constexpr int V = cuda::kVectorLength<T>;
  constexpr int kInFlight = 16 / greater(V, 4);
  auto* turned = team.take<Pack<T, V>>(f.line_room);
  const cuda::SmallDivider vectors(min(4 * f.packs.divisor, f.slots.padded - share.first_channel) / V);
  const int pitch = vectors.divisor | 1;
  const int each = f.bands.quotient(p.bins_y * p.bins_x + f.bands.divisor - 1);
  const int end = min((share.band + 1) * each, p.bins_y * p.bins_x);
  const int at_once = __fdividef(f.line_room + 0.5f, pitch);
  T* slot = f.slots.template at<T>(share.slot) + share.first_channel;
  for (int first = share.band * each; first < end; first += at_once) {
    const cuda::SmallDivider bins(min(at_once, end - first));
    const int items = bins.divisor * vectors.divisor;
    team.sync();
    for (int item = team.member; item < items; item += kInFlight * team.size) {
      Pack<T, V> loaded[kInFlight];
      int places[kInFlight];
#pragma unroll
      for (int t = 0; t < kInFlight; ++t) {
        int rest = min(item + t * team.size, items - 1);
        const int minor = f.c == 1 ? vectors.peel(rest) : bins.peel(rest);
        const int vector = f.c == 1 ? minor : rest;
        const int bin = f.c == 1 ? rest : minor;
        int row = first + bin;
        const int offset = f.bins_x.peel(row) * f.x + row * f.y;
#pragma unroll
        for (int v = 0; v < V; ++v)
          loaded[t][v] = *cuda::advanced(share.gradients, min(vector * V + v, share.channels - 1) * f.c + offset);
        places[t] = bin * pitch + vector;
      }
#pragma unroll
      for (int t = 0; t < kInFlight; ++t) {
        if (item + t * team.size < items) cuda::store_pack(turned[places[t]].lane, loaded[t]);
      }
    }
    team.sync();
    for (int item = team.member; item < items; item += team.size) {
      int bin = item;
      const int vector = vectors.peel(bin);
      cuda::store_pack(cuda::advanced(slot, (first + bin) * f.slots.padded + vector * V),
                       cuda::load_pack<V>(turned[bin * pitch + vector].lane));
    }
  }
}

template <class T, int V>
__global__ void __launch_bounds__(kMostThreads, sizeof(T) == 8 ? 2 : 4)
    fill(const __grid_constant__ Params p, const __grid_constant__ Filling<T> f) {
  cuda::await_turn();
  for (Long at = cuda::global_thread(); at < f.counter_count; at += Long{gridDim.x} * blockDim.x) f.counters[at] = 0;
  Team team(f.teams);
  if (team.number >= f.teams.count) return;
  Share<T> share;
  share.slot = team.number;
  share.band = f.bands.peel(share.slot);
  share.first_channel = f.slabs.peel(share.slot) * f.packs.divisor * V;
  share.channels = p.channels - share.first_channel;
  const unsigned number = f.groups.number_at(f.groups.round.begin + share.slot);
  share.gradients = f.gradients + number * p.k + share.first_channel * p.c;
  if (f.bands.divisor == 1 && f.c == p.bins_y * p.bins_x) {
    constexpr int kLine = 128 / sizeof(T);
    for (int at = team.member * kLine; at < min(f.packs.divisor * V, share.channels) * f.c; at += team.size * kLine)
      cuda::prefetch(share.gradients + at, 1);
  }

  const Box<Wide<T>>& box = f.source.at(p, number, team);
  if (f.groups.order == nullptr && share.band + share.first_channel + team.member == 0) f.groups.boxes[number] = box;
  if (f.slots.has_patch(box)) return make_patch<T, V>(p, f, team, share, box);
  if constexpr (V > 1) {
    if (f.slots.holds_bins) copy_bins(p, f, team, share);
  }
}

Long geometry_bytes(const Params& p, Long real) {
  return sizeof(Box<double>) + AxisRoom(p.bins_y).bytes(real) + AxisRoom(p.bins_x).bytes(real);
}

// Slabs and bands are as large as repay a team's weights, while there are enough of them to fill the GPU.
template <class T, int V>
void launch(const Context& context, const Problem& problem, Filling<T> f) {
  constexpr Long kElementsPerTeam = 12288;
  constexpr Long kBusyTeams = 1024;
  constexpr Long kPackBytes = V * sizeof(Wide<T>);
  const Params& p = problem.params;
  const Long boxes = f.groups.round.end - f.groups.round.begin;
  const Long work = greater<Long>(problem.bins(), f.slots.most_pixels / (boxes < 2048 ? 4 : 16));
  const Long elements = clamped<Long>(boxes * f.slots.padded * work / kBusyTeams, 2048, kElementsPerTeam);
  const Long room = lesser<Long>(kLinesBytes, cuda::kSharedBytes - geometry_bytes(p, sizeof(Wide<T>))) / kPackBytes;

  // A slab is whole sectors of the slot, and with bins whole vectors.
  const Long all_packs = f.slots.padded / V;
  const Long most_packs =
      clamped<Long>(lesser(elements / work / V, room / p.bins_x - 1), f.slots.holds_bins ? 4 : 2, 32);
  const Long slabs = ceil_div(all_packs, most_packs / 2 * 2);
  const Long packs = lesser(ceil_div(all_packs, 2 * slabs) * 2, all_packs);
  const Long bands = clamped<Long>(packs * V * work / elements, 1, p.bins_y);
  f.slabs = Divider(ceil_div(all_packs, packs));
  f.packs = Divider(packs);
  f.bands = Divider(bands);

  const Long line = p.bins_x * (packs | 1);
  const Long usual_rows =
      ceil_div<Long>(greater<Long>(p.bins_y, std::sqrt(lesser<Long>(4 * work, f.slots.most_pixels))), bands);
  f.rows_at_once = static_cast<int>(clamped<Long>(room / line, 1, usual_rows));
  const bool makes_patches = f.slots.most_pixels > 0;
  f.line_room =
      static_cast<int>(makes_patches ? greater(f.rows_at_once * line, 2 * packs + 1) : kLinesBytes / kPackBytes);
  const Long items = packs * work / bands;
  f.teams = cuda::Teams(
      boxes * f.slabs.divisor * bands,
      clamped<Long>(items / (boxes * slabs * bands < 4 * kBusyTeams ? 2 : 8), 1, kMostThreads),
      f.line_room * kPackBytes + (makes_patches ? geometry_bytes(p, sizeof(Wide<T>)) : sizeof(Box<double>)));
  cuda::launch(context, fill<T, V>, f.teams.grid(), p, f);
}

}  // namespace

template <class T>
Slots<Wide<T>> plan_slots(const Problem& problem, int padded, Long most_pixels, bool holds_bins) {
  using Real = Wide<T>;
  const Params& p = problem.params;
  const Long least_lines_bytes = p.bins_x * (holds_bins ? 5L : 3L) * 4 * sizeof(Real);
  const bool fits = greater(p.bins_y, p.bins_x) < 1 << 12 &&
                    geometry_bytes(p, sizeof(Real)) + least_lines_bytes <= cuda::kSharedBytes;
  most_pixels = fits ? lesser(most_pixels, problem.pixels(0)) : 0;
  const Long bytes = greater<Long>(most_pixels * sizeof(Real), holds_bins ? problem.bins() * sizeof(T) : 0) * padded;
  return {nullptr,
          bytes,
          padded,
          holds_bins,
          static_cast<int>(most_pixels),
          static_cast<Real>(fits ? AxisRoom(p.bins_y).largest_bin(p.bins_y) : -1),
          static_cast<Real>(fits ? AxisRoom(p.bins_x).largest_bin(p.bins_x) : -1)};
}

template <class T>
void fill_slots(const Context& context, const Problem& problem, const Groups<Wide<T>>& groups,
                const Slots<Wide<T>>& slots, unsigned* counters, Long counter_count) {
  const Params& p = problem.params;
  Filling<T> f{typed<T>(problem.pooled), static_cast<int>(p.c), static_cast<int>(p.y), static_cast<int>(p.x)};
  f.source = {context, problem, groups.order != nullptr ? groups.boxes : nullptr};
  f.groups = groups;
  f.slots = slots;
  f.bins_x = Divider(p.bins_x);
  f.down = AxisRoom(p.bins_y);
  f.across = AxisRoom(p.bins_x);
  f.counters = counters;
  f.counter_count = static_cast<int>(counter_count);
  slots.padded == 1 ? launch<T, 1>(context, problem, f) : launch<T, 4>(context, problem, f);
}

#define MP_INSTANTIATE(T)                                                                                    \
  template Slots<Wide<T>> plan_slots<T>(const Problem&, int, Long, bool);                                    \
  template void fill_slots<T>(const Context&, const Problem&, const Groups<Wide<T>>&, const Slots<Wide<T>>&, \
                              unsigned*, Long)
MP_INSTANTIATE(Half);
MP_INSTANTIATE(BFloat16);
MP_INSTANTIATE(float);
MP_INSTANTIATE(double);

}  // namespace millpond::roi
