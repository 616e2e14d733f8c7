// Large windows, forward.
// Owner:      a team of threads shares one output's window, for its lanes; a huge window has a team for each part.
// Repeatable: member m takes taps m, m + size, ...; members and parts are then combined in order. The sizes depend on
//             the shape alone.
// Cost:       each element is read once per window that holds it.
#include "core/workspace.h"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"

namespace millpond::pool {
namespace {

constexpr int kTeamBlock = 256;
constexpr int kLoadsInFlight = 4;
constexpr int kNoPlace = 0x7fffffff;

struct Teams {
  int size_bits, parts;
  int taps, taps_per_part;
  int count;  // Of teams in each part.
  int step;   // Between neighbouring taps if all are real and evenly spaced, as in global pooling; or else 0.
};

// The result for some of a window's taps, in one lane.
template <class Real>
struct Share {
  Real value;
  int place;

  // Shares interleave, so scan order has to be read from the places.
  template <bool kIsMax>
  __device__ void take(const Share& other) {
    if constexpr (kIsMax) {
      const bool wins = isnan(other.value) ? !isnan(value) || other.place > place
                                           : other.value > value || (other.value == value && other.place < place);
      if (wins) *this = other;
    } else {
      value += other.value;
    }
  }
};

__device__ OutputWindows windows_of(const Layout& layout, const Site& site) {
  return {window_at(layout.placement, layout.z, site.z), window_at(layout.placement, layout.y, site.y),
          window_at(layout.placement, layout.x, site.x)};
}

template <class T, bool kIsMax>
__device__ void finish_lane(const Layout& layout, const Buffers<T>& buffers, const Site& site, int lane,
                            Share<Wide<T>> all) {
  const int channel = site.group * layout.group_step + lane * layout.lane_step;
  if (channel >= layout.channels) return;
  const OutputWindows w = windows_of(layout, site);
  const auto element = [&](auto* data, const Strides& strides) -> auto& {
    return strides.channel(data, site.image, channel)[strides.at(site.z, site.y, site.x)];
  };
  if (!kIsMax) all.value /= divisor_of<Wide<T>>(layout.divisor, w.z, w.y, w.x);
  element(buffers.result, layout.output) = narrow<T>(all.value);
  if (layout.recorded == kPlaces) element(buffers.places, layout.positions) = all.place == kNoPlace ? 0 : all.place;
  if (layout.recorded == kIndices) element(buffers.indices, layout.positions) = index_of_place(layout, w, all.place);
}

// The offset of a tap from the start of its channel, or -1 if it is on padding.
__device__ int offset_of_tap(const Layout& layout, const OutputWindows& w, int tap) {
  const int x = layout.kernel_x.peel(tap);
  const int y = layout.kernel_y.peel(tap);
  const auto is_real = [](const Window<int>& window, int t) { return t >= window.real.begin && t < window.real.end; };
  if (!is_real(w.x, x) || !is_real(w.y, y) || !is_real(w.z, tap)) return -1;
  return layout.input.at(w.z.origin + tap * layout.z.dilation, w.y.origin + y * layout.y.dilation,
                         w.x.origin + x * layout.x.dilation);
}

// With kRuns, a tap is a whole vector along a run, and its lanes all belong to one output.
template <class Reducer, class L, bool kRuns>
__global__ void __launch_bounds__(kTeamBlock)
    teams_forward(const __grid_constant__ Layout layout, const Sites sites, const Teams teams,
                  const Buffers<typename Reducer::T> buffers, Share<Wide<typename Reducer::T>>* parts) {
  using T = typename Reducer::T;
  constexpr int V = L::kCount;
  constexpr int kOutputs = kRuns ? 1 : V;
  __shared__ Share<Wide<T>> shares[kOutputs][kTeamBlock];
  const int size = 1 << teams.size_bits;
  const int per_block = kTeamBlock >> teams.size_bits;
  const int part = blockIdx.x % teams.parts;
  const int first_team = blockIdx.x / teams.parts * per_block;
  // Neighbouring threads must read neighbouring addresses: other channels if those are adjacent, or else other taps.
  const int team = layout.channels_first ? threadIdx.x & (per_block - 1) : threadIdx.x >> teams.size_bits;
  const int member = layout.channels_first ? threadIdx.x / per_block : threadIdx.x & (size - 1);

  Share<Wide<T>> lanes[V];
  {
    const Site site(layout, sites, min(first_team + team, teams.count - 1));
    const LanePointers<const T, L> input(buffers.source, layout.input, L(layout, site.image, site.group));
    const OutputWindows w = windows_of(layout, site);
    const int begin = part * teams.taps_per_part + member;
    const int end = min((part + 1) * teams.taps_per_part, teams.taps);
    const int run_start = layout.input.at(w.z.origin, w.y.origin, w.x.origin);
    // Places count this member's turns, to fit in 16 bits.
    Reducer mine = Reducer::none(0);
    bool has_taps = false;
    for (int turn = 0; begin + turn * size < end; turn += kLoadsInFlight) {
      Reducer taps[kLoadsInFlight];
      int offsets[kLoadsInFlight];
#pragma unroll
      for (int t = 0; t < kLoadsInFlight; ++t) {
        const int tap = begin + (turn + t) * size;
        offsets[t] = tap >= end                ? -1
                     : kRuns || teams.step > 0 ? run_start + tap * teams.step
                                               : offset_of_tap(layout, w, tap);
        taps[t] = Reducer::read(input, max(offsets[t], 0), turn + t);
      }
#pragma unroll
      for (int t = 0; t < kLoadsInFlight; ++t) {
        if (offsets[t] < 0) continue;
        if (Reducer::kIsMax && !has_taps) mine = taps[t];
        mine.merge(taps[t]);
        has_taps = true;
      }
    }
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const int tap = begin + mine.place(v) * size;
      lanes[v] = {mine.value(v), !has_taps ? kNoPlace : kRuns ? tap * V + v : tap};
      if (kRuns && v > 0) lanes[0].template take<Reducer::kIsMax>(lanes[v]);
    }
  }

  // Members within a warp combine as a tree. The first of them passes the result on to the team's other warps.
  const int member_step = layout.channels_first ? per_block : 1;
  const int in_warp = clamped(cuda::kWarp / member_step, 1, size);
  for (int distance = member_step; distance < member_step * in_warp; distance *= 2) {
#pragma unroll
    for (int v = 0; v < kOutputs; ++v) {
      const Share<Wide<T>> other = {__shfl_xor_sync(cuda::kAllLanes, lanes[v].value, distance),
                                    Reducer::kIsMax ? __shfl_xor_sync(cuda::kAllLanes, lanes[v].place, distance) : 0};
      lanes[v].template take<Reducer::kIsMax>(other);
    }
  }
  if ((member & (in_warp - 1)) == 0) {
#pragma unroll
    for (int v = 0; v < kOutputs; ++v) shares[v][member * per_block + team] = lanes[v];
  }
  __syncthreads();

  for (int item = threadIdx.x; item < per_block * kOutputs; item += kTeamBlock) {
    const int lane = item % kOutputs;
    const int number = first_team + item / kOutputs;
    if (number >= teams.count) return;
    const Share<Wide<T>>* members = &shares[lane][item / kOutputs];
    Share<Wide<T>> all = members[0];
    for (int m = in_warp; m < size; m += in_warp) all.template take<Reducer::kIsMax>(members[m * per_block]);
    if (teams.parts > 1) {
      parts[(static_cast<Long>(number) * kOutputs + lane) * teams.parts + part] = all;
    } else {
      finish_lane<T, Reducer::kIsMax>(layout, buffers, Site(layout, sites, number), lane, all);
    }
  }
}

template <class T, bool kIsMax>
__global__ void join_parts(const __grid_constant__ Layout layout, const Sites sites, const Teams teams, int lanes,
                           const Buffers<T> buffers, const Share<Wide<T>>* parts) {
  const Long item = cuda::global_thread();
  if (item >= static_cast<Long>(teams.count) * lanes) return;
  Share<Wide<T>> all = parts[item * teams.parts];
#pragma unroll 8
  for (int part = 1; part < teams.parts; ++part) all.template take<kIsMax>(parts[item * teams.parts + part]);
  finish_lane<T, kIsMax>(layout, buffers, Site(layout, sites, item / lanes), item % lanes, all);
}

int even_step(const Layout& layout) {
  Long extent = layout.input.x;
  for (const auto& [axis, stride] : {std::pair{layout.x, layout.input.x}, std::pair{layout.y, layout.input.y},
                                     std::pair{layout.z, layout.input.z}}) {
    const bool inside = axis.before == 0 && (axis.outputs - 1) * axis.stride + axis.taps <= axis.length;
    if (!inside || (axis.taps > 1 && (axis.dilation != 1 || stride != extent))) return 0;
    extent *= axis.taps;
  }
  return layout.placement == kSliding ? layout.input.x : 0;
}

// A team grows until the GPU is busy, and then only while its members keep enough taps to repay their set-up. Short
// runs get 16 members sooner, which makes each load of a team longer.
Teams form_teams(const Layout& layout, int count, int taps, int step) {
  constexpr int kMostTurns = 512;
  // Interleaved channels need a line's worth of neighbouring teams.
  const int most_bits = layout.channels_first ? 5 : 8;
  Teams teams{2, 1, taps, 0, count, step};
  const auto threads = [&] { return (Long{count} << teams.size_bits) * teams.parts; };
  const auto turns = [&] { return taps / teams.parts >> teams.size_bits; };
  const auto should_grow = [&] {
    if (threads() < 2 * cuda::kBusyThreads) return turns() >= 4;
    const bool is_short_run = step > 1 && !layout.channels_first && teams.size_bits < 4 && turns() <= 64;
    return turns() >= (is_short_run ? 16 : 128);
  };
  while (teams.size_bits < most_bits && should_grow()) ++teams.size_bits;
  while (turns() > kMostTurns || (threads() < cuda::kBusyThreads && turns() >= 32)) teams.parts *= 2;
  teams.taps_per_part = ceil_div(taps, teams.parts);
  return teams;
}

template <class Reducer, class L, bool kRuns>
void launch(const Context& context, const Problem& problem) {
  using T = typename Reducer::T;
  constexpr int kOutputs = kRuns ? 1 : L::kCount;
  const Layout layout = layout_of(problem, kOutputs, L::kAdjacent && !kRuns);
  const Sites sites(layout, layout.z.outputs, layout.y.outputs, layout.x.outputs);
  const Teams teams =
      form_teams(layout, sites.count, static_cast<int>(kernel_volume(problem) / (kRuns ? L::kCount : 1)),
                 kRuns ? L::kCount : even_step(layout));
  const Buffers<T> buffers(problem);
  const Long outputs = Long{teams.count} * kOutputs;
  Share<Wide<T>>* parts = nullptr;
  carve_workspace(context, [&](Carver& carver) {
    parts = carver.take<Share<Wide<T>>>(teams.parts > 1 ? outputs * teams.parts : 0);
  });
  const Long blocks = ceil_div<Long>(teams.count, kTeamBlock >> teams.size_bits) * teams.parts;
  cuda::launch(context, teams_forward<Reducer, L, kRuns>, {blocks, kTeamBlock}, layout, sites, teams, buffers, parts);
  if (teams.parts == 1) return;
  cuda::launch(context, join_parts<T, Reducer::kIsMax>, cuda::grid_for(outputs, cuda::kWarp), layout, sites, teams,
               kOutputs, buffers, parts);
}

template <class T, class L, bool kRuns>
void launch_for_operation(const Context& context, const Problem& problem) {
  if (problem.operation == Operation::kMax) return launch<Largest<T, L, true>, L, kRuns>(context, problem);
  launch<Sum<T, L>, L, kRuns>(context, problem);
}

}  // namespace

// Teams visit taps on padding too, so a kernel far larger than the input is not for them.
bool teams_applies(const Problem& problem) {
  return kernel_volume(problem) <= lesser(8 * input_plane(&problem.params) + 1024, kMaxInt / 4);
}

void run_teams(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (windows_are_runs(problem)) return launch_for_operation<T, Lanes<T, true>, true>(context, problem);
    with_lanes<T>(problem, [&](auto* lanes) {
      launch_for_operation<T, std::remove_pointer_t<decltype(lanes)>, false>(context, problem);
    });
  });
}

}  // namespace millpond::pool
