// The upright ROI operators, forward, on maps of any strides, with threads over the bins.
// Owner:      a team owns a tile of one box's bins, for a slab of channels; a thread one bin of a few of them at a
//             time. A few threads share a wide bin.
// Repeatable: the shape and a bin's own size fix the order of its sum. A maximum is that of a scan, however it is
//             shared.
// Cost:       weights separate into rows and columns, so a tile's geometry is two short lists. If its bins share their
//             pixels, the team first copies those to shared memory, where one load brings four channels.
#include "roi/cuda/bin_maxima.cuh"
#include "roi/cuda/box_source.cuh"
#include "roi/cuda/tuning.h"
#include "runtime/cuda/teams.cuh"

namespace millpond::roi {
namespace {

using cuda::Divider;
using cuda::SmallDivider;
using cuda::Team;

constexpr int kMostThreads = 128;
constexpr int kQuad = 4;
constexpr int kLeastWideBin = 8, kLanesOfAWideBin = 4;

// Turns a thread's item into a bin.
template <class AnyDivider>
struct Numbering {
  AnyDivider bins, width;
};

struct Tiling {
  cuda::Teams teams;
  Divider slabs, across, down;   // Counts of tiles.
  Numbering<Divider> numbering;  // Of a tile.
  int height, slab_channels;
  int list_room;    // Taps of each axis.
  int patch_room;   // Quads of channels.
  int most_pixels;  // That are worth copying.
};

// A team's share of the output.
struct Tile {
  int number, first_channel, channels;
  Range<int> rows, columns;  // Of bins.

  __device__ int height() const { return rows.end - rows.begin; }
  __device__ int width() const { return columns.end - columns.begin; }

  __device__ Tile(const Params& p, const Tiling& tiling, int team) : number(team) {
    columns.begin = tiling.across.peel(number) * tiling.numbering.width.divisor;
    columns.end = min(columns.begin + tiling.numbering.width.divisor, p.bins_x);
    rows.begin = tiling.down.peel(number) * tiling.height;
    rows.end = min(rows.begin + tiling.height, p.bins_y);
    first_channel = tiling.slabs.peel(number) * tiling.slab_channels;
    channels = min(tiling.slab_channels, static_cast<int>(p.channels) - first_channel);
  }
};

// Calls `visit(group, row, column)` for this thread's bins of the tile, counted from its corner, in `groups` groups.
// kLanes neighbouring threads get the same. The next get the next bin, or with `groups_first` the next group.
template <int kLanes = 1, class AnyDivider, class Visit>
__device__ void for_each_bin(const Numbering<AnyDivider>& numbering, const Team& team, const Tile& tile, int groups,
                             Visit visit, bool groups_first = false) {
  const SmallDivider by_groups(groups);
#pragma unroll 1
  for (int item = team.member / kLanes; item < groups * numbering.bins.divisor; item += team.size / kLanes) {
    int group = item;
    int row = item;
    groups_first ? group = by_groups.peel(row) : row = numbering.bins.peel(group);
    const int column = numbering.width.peel(row);
    if (row < tile.height() && column < tile.width()) visit(group, row, column);
  }
}

template <class T, bool kTakesMax>
struct Pooling {
  using Real = Wide<T>;
  const Params& p;
  const Map& map;
  const Tile& tile;
  Lists<Real> rows, columns;
  T* output;  // At the tile's corner.
  int* winners;

  // Pools V channels from `channel` on. `step` has the strides that `load` expects.
  template <int V, int kDown, int kAcross, int kLanes = 1, class Load>
  __device__ void pool(int channel, int row, int column, int2 step, Load load) const {
    const int bins = p.bins_y * p.bins_x;
    const int first = channel * bins + row * p.bins_x + column;
    const auto store = [&](auto* to, const auto& values) {
      if (threadIdx.x % kLanes != 0) return;
      to = cuda::advanced(to, first);
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (v == 0 || channel + v < tile.channels) *cuda::advanced(to, v * bins) = values[v];
      }
    };
    if constexpr (kTakesMax) {
      const auto best = largest_in_bin_together<Real, V, kDown * kAcross, kLanes>(
          rows.spans[row], columns.spans[column], map.width,
          [&](int y, int x) { return load(y * step.y + x * step.x); });
      store(output, cuda::narrow_pack<T>(best.values));
      if (p.has_winners != 0) store(winners, best.pixels);
    } else if constexpr (kLanes > 1) {
      const auto mean = weighted_sum_together<V, kDown, kAcross, kLanes>(rows.of(row), columns.of(column), load);
      store(output, cuda::narrow_pack<T>(mean));
    } else {
      store(output, cuda::narrow_pack<T>(weighted_sum<V, kDown, kAcross>(rows.of(row), columns.of(column), load)));
    }
  }
};

template <int V, int kDown, int kAcross, int kLanes = 1, class AnyDivider, class T, bool kTakesMax>
__device__ void pool_from_map(const Numbering<AnyDivider>& numbering, const Team& team,
                              const Pooling<T, kTakesMax>& pooling, const T* image, bool groups_first = false) {
  const Params& p = pooling.p;
  const Map& map = pooling.map;
  const Tile& tile = pooling.tile;
  const int maps = maps_per_image(&p);
  const int channel_step = maps * map.c;
  const auto pool_bin = [&](int group, int row, int column) {
    const int own_map = maps > 1 ? (tile.rows.begin + row) * p.bins_x + tile.columns.begin + column : 0;
    const T* lanes[V];
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const int channel = tile.first_channel + min(group * V + v, tile.channels - 1);
      lanes[v] = cuda::advanced(image, channel * channel_step + own_map * static_cast<int>(map.c));
    }
    pooling.template pool<V, kDown, kAcross, kLanes>(group * V, row, column, {int(map.x), int(map.y)}, [&](int offset) {
      Pack<Wide<T>, V> values;
#pragma unroll
      for (int v = 0; v < V; ++v) values[v] = widen(*cuda::advanced(lanes[v], offset));
      return values;
    });
  };
  for_each_bin<kLanes>(numbering, team, tile, ceil_div(tile.channels, V), pool_bin, groups_first);
}

// The pixels that a tile reads, in shared memory: [quad of channels][row][column].
template <class Real>
struct Patch {
  Pack<Real, kQuad>* quads;
  Range<int> rows, columns;

  __device__ int width() const { return columns.end - columns.begin; }
  __device__ int pixels() const { return (rows.end - rows.begin) * width(); }
  __device__ int pitch() const { return pixels() | 1; }

  // Neighbouring threads read neighbouring elements of the map. Channels past the last repeat it.
  template <class T>
  __device__ void copy(const Team& team, const Map& map, const T* first_channel, int channels) const {
    constexpr int kInFlight = 2;
    const int3 step = {static_cast<int>(map.x), static_cast<int>(map.y), static_cast<int>(map.c)};
    const bool is_planar = map.c > map.x;
    const SmallDivider minor(is_planar ? pixels() : ceil_div(channels, kQuad));
    const SmallDivider across(width());
    const int items = pixels() * ceil_div(channels, kQuad);
    for (int item = team.member; item < items; item += kInFlight * team.size) {
      Pack<T, kQuad> values[kInFlight];
      int places[kInFlight];
#pragma unroll
      for (int t = 0; t < kInFlight; ++t) {
        int major = min(item + t * team.size, items - 1);
        const int rest = minor.peel(major);
        const int quad = is_planar ? major : rest;
        int y = is_planar ? rest : major;
        places[t] = quad * pitch() + y;
        const int x = across.peel(y);
        const int offset = (rows.begin + y) * step.y + (columns.begin + x) * step.x;
#pragma unroll
        for (int v = 0; v < kQuad; ++v)
          values[t][v] = *cuda::advanced(first_channel, min(quad * kQuad + v, channels - 1) * step.z + offset);
      }
#pragma unroll
      for (int t = 0; t < kInFlight; ++t) {
        if (item + t * team.size < items) cuda::store_pack(quads[places[t]].lane, cuda::widen_pack(values[t]));
      }
    }
  }
};

// As many channels at a time as fit. A thread takes kQuads quads of them.
template <int kQuads, class T, bool kTakesMax>
__device__ void pool_from_patch(const Tiling& tiling, const Team& team, const Pooling<T, kTakesMax>& pooling,
                                const Patch<Wide<T>>& patch, const T* image) {
  constexpr int V = kQuads * kQuad;
  const Tile& tile = pooling.tile;
  const int pitch = patch.pitch();
  const int at_once = static_cast<int>(__fdividef(tiling.patch_room + 0.5f, pitch * kQuads)) * V;
  const int corner = patch.rows.begin * patch.width() + patch.columns.begin;
  for (int first = 0; first < tile.channels; first += at_once) {
    const int channels = min(at_once, tile.channels - first);
    if (first > 0) team.sync();
    patch.copy(team, pooling.map, image + (tile.first_channel + first) * pooling.map.c, channels);
    team.sync();
    for_each_bin(tiling.numbering, team, tile, ceil_div(channels, V), [&](int group, int row, int column) {
      const int origin = group * kQuads * pitch - corner;
      const int next = group * V + kQuad < channels ? pitch : 0;
      pooling.template pool<V, 1, 1>(first + group * V, row, column, {1, patch.width()}, [&](int offset) {
        Pack<Pack<Wide<T>, kQuad>, kQuads> quads;
#pragma unroll
        for (int q = 0; q < kQuads; ++q)
          quads[q] = cuda::load_pack<kQuad>(patch.quads[origin + offset + q * next].lane);
        return bit_cast<Pack<Wide<T>, V>>(quads);
      });
    });
  }
}

template <class Real>
__device__ Range<int> reach_of(int method, BoxAxis<Real> axis, Range<int> bins, int size) {
  if (method == kPool) {
    const int begin = rounded_bin(kPool, axis, bins.begin, size).begin;
    return {begin, max(rounded_bin(kPool, axis, bins.end - 1, size).end, begin)};
  }
  const Real first = axis.start + static_cast<Real>(bins.begin) * axis.bin;
  const Real last = axis.start + static_cast<Real>(bins.end) * axis.bin;
  return pixels_reached(lesser(first, last), greater(first, last), size);
}

// Makes a tile's lists in the team's shared memory. `step` has the strides of what their taps will index.
template <class T, bool kTakesMax>
__device__ Pooling<T, kTakesMax> list_tile(const Params& p, const Tensors<T>& tensors, const Tiling& tiling, Team team,
                                           const Tile& tile, const Box<Wide<T>>& box, int2 taps_of_a_bin, int2 step) {
  using Real = Wide<T>;
  const Map& map = p.maps[box.level];
  const int height = tile.height();
  auto* taps = team.take<WeightedTap<Real>>(2 * tiling.list_room);
  auto* spans = team.take<Range<int>>(height + tile.width());
  const Lists<Real> rows{taps, spans, taps_of_a_bin.y};
  const Lists<Real> columns{taps + tiling.list_room, spans + height, taps_of_a_bin.x};
  fill_lists<kTakesMax>(p.method, map, box, {rows, tile.rows, step.y}, {columns, tile.columns, step.x}, team.member,
                        team.size);
  const Long first_output = (tile.number * p.channels + tile.first_channel) * (p.bins_y * p.bins_x) +
                            tile.rows.begin * p.bins_x + tile.columns.begin;
  return {p, map, tile, rows, columns, tensors.output + first_output, tensors.winners + first_output};
}

// For a box so large that the lists hold only some of a tile's bins at a time.
template <int V, class T>
__device__ __noinline__ void pool_in_pieces(const Params& p, const Tensors<T>& tensors, const Tiling& tiling, Team team,
                                            Tile tile, const Box<Wide<T>>& box, int2 taps_of_a_bin) {
  const Map& map = p.maps[box.level];
  const int2 most = {tiling.list_room / max(taps_of_a_bin.x, 1), tiling.list_room / max(taps_of_a_bin.y, 1)};
  Tile piece = tile;
  for (int top = tile.rows.begin; top < tile.rows.end; top += most.y) {
    for (int left = tile.columns.begin; left < tile.columns.end; left += most.x) {
      piece.rows = {top, min(top + most.y, tile.rows.end)};
      piece.columns = {left, min(left + most.x, tile.columns.end)};

      const auto pooling =
          list_tile<T, false>(p, tensors, tiling, team, piece, box, taps_of_a_bin, {int(map.x), int(map.y)});
      team.sync();
      const Numbering<SmallDivider> numbering{SmallDivider(piece.height() * piece.width()),
                                              SmallDivider(piece.width())};
      pool_from_map<V, 4, 1, kLanesOfAWideBin>(numbering, team, pooling, tensors.maps[box.level] + box.image * map.n);
      team.sync();
    }
  }
}

// What one member works out for its team.
template <class Real>
struct Survey {
  Box<Real> box;
  Range<int> rows, columns;  // Of the patch, if it is copied.
  int2 taps_of_a_bin;
  bool copies;
};

template <bool kTakesMax, bool kMayCopy, class Real>
__device__ Survey<Real> survey_tile(const Params& p, const Tiling& tiling, const Tile& tile, const Box<Real>& box) {
  const Map& map = p.maps[box.level];
  Survey<Real> survey{box};
  if (!kTakesMax) {
    survey.taps_of_a_bin = {taps_per_bin(p.method, box.x, p.sampling_ratio, map.width),
                            taps_per_bin(p.method, box.y, p.sampling_ratio, map.height)};
  }
  if (kMayCopy && tiling.patch_room > 0) {
    survey.rows = reach_of(p.method, box.y, tile.rows, map.height);
    survey.columns = reach_of(p.method, box.x, tile.columns, map.width);
    // Far from the origin a float is too coarse to say which pixels a tile's samples reach.
    const bool is_exact = magnitude(box.y.start) + magnitude(box.x.start) + map.height + map.width < 1 << 16;
    const int pixels = Patch<Real>{nullptr, survey.rows, survey.columns}.pixels();
    survey.copies = is_exact && pixels > 0 && pixels <= tiling.most_pixels;
  }
  return survey;
}

// Sums of quads spill with the 64 registers that eight blocks leave a thread.
template <class T, bool kTakesMax, bool kHasOneLane>
__global__ void __launch_bounds__(kMostThreads, sizeof(T) == 8             ? 4
                                                : kTakesMax || kHasOneLane ? 8
                                                                           : 7)
    gather_bins(const __grid_constant__ Params p, const __grid_constant__ Tensors<T> tensors,
                const __grid_constant__ Tiling tiling) {
  cuda::await_turn();
  using Real = Wide<T>;
  Team team(tiling.teams);
  if (team.number >= tiling.teams.count) return;
  const Tile tile(p, tiling, team.number);
  Survey<Real>& survey = *team.take<Survey<Real>>(1);
  if (team.member == 0)
    survey = survey_tile<kTakesMax, !kHasOneLane>(p, tiling, tile, tensors.boxes.at(p, tile.number));
  team.sync();
  const Box<Real>& box = survey.box;
  const Map& map = p.maps[box.level];
  const auto [per_column, per_row] = kTakesMax ? int2{} : survey.taps_of_a_bin;
  if (box.image < 0 || max(per_row, per_column) > tiling.list_room) {
    const int corner = tile.rows.begin * p.bins_x + tile.columns.begin;
    return for_each_bin(tiling.numbering, team, tile, tile.channels, [&](int channel, int row, int column) {
      pool_slowly(p, tensors, tile.number, tile.first_channel + channel, corner + row * p.bins_x + column);
    });
  }
  if (!kTakesMax && max(per_row * tile.height(), per_column * tile.width()) > tiling.list_room)
    return pool_in_pieces < kHasOneLane ? 1 : kQuad > (p, tensors, tiling, team, tile, box, {per_column, per_row});

  const Patch<Real> patch{team.take<Pack<Real, kQuad>>(tiling.patch_room), survey.rows, survey.columns};
  const bool copies = !kHasOneLane && survey.copies;
  const auto pooling = list_tile<T, kTakesMax>(p, tensors, tiling, team, tile, box, {per_column, per_row},
                                               copies ? int2{1, patch.width()} : int2{int(map.x), int(map.y)});

  const T* image = tensors.maps[box.level] + box.image * map.n;
  // Where bins lie far apart, neighbouring threads should read other channels of a pixel, or else other pixels of a
  // bin.
  const bool reads_along_channels =
      map.c < map.x && tile.channels > 2 * kQuad && magnitude(box.y.bin) + magnitude(box.x.bin) > 4;
  const bool has_dense_columns = kTakesMax || p.sampling_ratio <= 0;
  const bool lanes_share_sectors =
      has_dense_columns || (per_column >= kLanesOfAWideBin && (map.x == 1 || p.channels == 1));
  if (!copies && !reads_along_channels && box.x.bin >= kLeastWideBin && lanes_share_sectors) {
    team.sync();
    pool_from_map<kHasOneLane ? 1 : kQuad, 4, kHasOneLane ? (kTakesMax ? 4 : 2) : 1, kLanesOfAWideBin>(
        tiling.numbering, team, pooling, image);
  } else if constexpr (kHasOneLane) {
    team.sync();
    const bool has_large_bins = magnitude(box.y.bin) + magnitude(box.x.bin) > 4 && (kTakesMax || per_row > 2);
    has_large_bins ? pool_from_map<1, 4, 4>(tiling.numbering, team, pooling, image)
                   : pool_from_map<1, 2, 2>(tiling.numbering, team, pooling, image);
  } else if (!copies) {
    team.sync();
    pool_from_map<kQuad, 2, 2>(tiling.numbering, team, pooling, image, reads_along_channels);
  } else if (tile.channels > kQuad && 2 * patch.pitch() <= tiling.patch_room) {
    pool_from_patch<2>(tiling, team, pooling, patch, image);
  } else {
    pool_from_patch<1>(tiling, team, pooling, patch, image);
  }
}

// Room for the lists of any box that lies on the map, up to a limit.
Long list_room(const Params& p, Long height, Long width, Long most) {
  if (p.method == kPool) return 0;
  if (p.sampling_ratio > 0 && !is_rounded(p.method)) return lesser(2 * p.sampling_ratio * greater(height, width), most);
  return lesser(
      greater(p.maps[0].height * height / p.bins_y + 5 * height, p.maps[0].width * width / p.bins_x + 5 * width), most);
}

bool may_have_bins_of(const Params& p, double side) {
  return p.maps[0].height >= side * p.bins_y && p.maps[0].width >= side * p.bins_x;
}

bool may_have_large_bins(const Params& p) { return may_have_bins_of(p, 24); }

// Where a box is too large to stage, the idle lanes of a quad load every pixel of a maximum for nothing.
bool wastes_quads(const Params& p) {
  const bool idles_a_third = 2 * ceil_div<Long>(p.channels, kQuad) * kQuad > 3 * p.channels;
  return p.method == kPool && idles_a_third && may_have_bins_of(p, tuning.least_bin_side_to_waste_quads);
}

// Few outputs whose bins may be large are better spread over many threads, each with many loads in flight. The
// channels of a position-sensitive bin lie far apart anyway.
bool has_one_lane(const Problem& problem) {
  const Params& p = problem.params;
  return p.channels == 1 || is_position_sensitive(p.method) || wastes_quads(p) ||
         (may_have_large_bins(p) && problem.outputs() <= 4 * cuda::kBusyThreads);
}

// How many items a thread takes. A team's box and lists cost as much as a few, so all teams should run at once if they
// can. Large bins make items unequal, and want more of them to even out.
double turns_for(const Params& p, Long items) {
  return clamped(items / ((may_have_large_bins(p) ? 2 : 0.75) * cuda::kBusyThreads), 0.5, 8.0);
}

Tiling cut_tiles(const Problem& problem) {
  const Params& p = problem.params;
  const Long lanes = has_one_lane(problem) ? 1 : p.channels <= kQuad ? kQuad : 2 * kQuad;
  const Long groups = ceil_div(p.channels, lanes);
  const double turns = turns_for(p, p.boxes * problem.bins() * groups);
  const auto items = static_cast<Long>(turns * kMostThreads);

  const Long width = evenly<Long>(p.bins_x, problem.bins() <= items ? 256 : items >= 512 ? 64 : 32);
  const Long height = evenly<Long>(p.bins_y, lesser<Long>(items / width, 256));
  const Long slab_groups = evenly(groups, items / (height * width));
  Tiling tiling{cuda::Teams(),
                Divider(ceil_div(groups, slab_groups)),
                Divider(ceil_div<Long>(p.bins_x, width)),
                Divider(ceil_div<Long>(p.bins_y, height)),
                {Divider(height * width), Divider(width)},
                static_cast<int>(height),
                static_cast<int>(slab_groups * lanes)};

  const Long count = p.boxes * tiling.slabs.divisor * tiling.down.divisor * tiling.across.divisor;
  const Long threads =
      ceil_div<Long>(clamped<Long>(height * width * slab_groups / turns, 1, kMostThreads), cuda::kWarp) * cuda::kWarp;
  const auto real = wide_bytes(problem.dtype);
  tiling.list_room = static_cast<int>(list_room(p, height, width, lesser<Long>(8 * threads, 4096 / real)));
  // A pyramid gives most boxes more pixels than few bins would share. The room is then better left to the cache.
  const bool may_copy = lanes > 1 && (p.levels == 1 || problem.bins() > 64);
  if (may_copy) {
    const Long most_pixels = 4 * height * width + 16;
    tiling.patch_room =
        static_cast<int>(lesser((most_pixels + 1) * ceil_div<Long>(tiling.slab_channels, kQuad), threads * 30 / real));
    tiling.most_pixels = static_cast<int>(lesser<Long>(most_pixels, tiling.patch_room - 1));
  }
  tiling.teams = cuda::Teams(count, threads,
                             sizeof(Survey<double>) + (tiling.patch_room + tiling.list_room) * 4 * real +
                                 (height + width) * sizeof(Range<int>));
  return tiling;
}

bool applies(const Problem& problem) { return is_upright_and_small(problem) && problem.outputs() / 16 < kMaxInt; }

void run(const Context& context, const Problem& problem) {
  const Tiling tiling = cut_tiles(problem);
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    const Params& p = problem.params;
    const auto kernel = p.method == kPool
                            ? (has_one_lane(problem) ? gather_bins<T, true, true> : gather_bins<T, true, false>)
                            : (has_one_lane(problem) ? gather_bins<T, false, true> : gather_bins<T, false, false>);
    cuda::launch(context, kernel, tiling.teams.grid(), p,
                 prepare_forward<T>(context, problem, teams_repay_reading_ahead(problem), [](Carver&) {}), tiling);
  });
}

}  // namespace

const Kernel<Problem> kGatherBins = {"gather_bins", applies, run};

}  // namespace millpond::roi
