// Large windows, forward.
// Owner:      a team of threads shares one output's window, for its lanes; a huge window has a team for each part.
// Repeatable: member m takes real taps m, m + size, ...; members and parts are then combined in order. The sizes
//             depend on the shape alone, and a run's vectors on how it is aligned.
// Cost:       each element is read once per window that holds it.
//
// Neighbouring threads must read neighbouring addresses. With four teams (A to D) of three members, threads go:
//
//   planar                  A0 A1 A2 B0 B1 B2 C0 C1 C2 D0 D1 D2      neighbours read neighbouring taps
//   interleaved channels    A0 B0 C0 D0 A1 B1 C1 D1 A2 B2 C2 D2      neighbours read neighbouring channels
#include "core/workspace.h"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"
#include "runtime/cuda/peers.cuh"

namespace millpond::pool {
namespace {

constexpr int kTeamBlock = 256;
constexpr int kLoadsInFlight = 4;
constexpr int kNoPlace = 0x7fffffff;

struct Teams {
  int size_bits;            // A team has 1 << size_bits members.
  int parts;                // Of each window.
  int taps, taps_per_part;  // The most that are real.
  int count;                // Of teams in each part.
  int step;  // Between neighbouring taps if all are real and evenly spaced, as in global pooling; or else 0.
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

  template <bool kIsMax>
  __device__ void take_from_lane(int distance) {
    take<kIsMax>({__shfl_xor_sync(cuda::kAllLanes, value, distance),
                  kIsMax ? __shfl_xor_sync(cuda::kAllLanes, place, distance) : 0});
  }
};

// The taps of a window that are not on padding. They are numbered in scan order, and placed from the first of them.
struct RealTaps {
  int3 first, sides;

  __device__ explicit RealTaps(const OutputWindows& w) : first{w.x.real.begin, w.y.real.begin, w.z.real.begin} {
    sides = {max(w.x.real.end - first.x, 0), max(w.y.real.end - first.y, 0), max(w.z.real.end - first.z, 0)};
  }

  __device__ int count() const { return sides.x * sides.y * sides.z; }

  __device__ int3 at(unsigned number) const {
    const unsigned row = number / max(sides.x, 1), plane = row / max(sides.y, 1);
    return make_int3(number - row * sides.x, row - plane * sides.y, plane);
  }

  // Adds two numbers by their coordinates, without a division.
  __device__ void advance(int3& tap, int3 step) const {
    tap = {tap.x + step.x, tap.y + step.y, tap.z + step.z};
    if (tap.x >= sides.x) tap.x -= sides.x, ++tap.y;
    if (tap.y >= sides.y) tap.y -= sides.y, ++tap.z;
  }

  // The same tap's number among all of the window's.
  __device__ int place_of(const Layout& layout, int number) const {
    const int3 tap = at(number);
    return ((first.z + tap.z) * layout.y.taps + first.y + tap.y) * layout.x.taps + first.x + tap.x;
  }
};

template <class T, bool kIsMax, bool kIsLp>
__device__ void finish_lane(const Layout& layout, const Buffers<T>& buffers, const Site& site, int lane,
                            Share<Wide<T>> all) {
  const int channel = site.group * layout.group_step + lane * layout.lane_step;
  if (channel >= layout.channels) return;
  const OutputWindows w = windows_of(layout, site);
  if constexpr (kIsLp)
    return finish_lp(layout, buffers, OneLane(layout, site.image, channel), w, site.z, site.y, site.x, {{all.value}});
  const auto element = [&](auto* data, const Strides& strides) -> auto& {
    return strides.channel(data, site.image, channel)[strides.at(site.z, site.y, site.x)];
  };
  if (!kIsMax) all.value /= divisor_of<Wide<T>>(layout.divisor, w.z, w.y, w.x);
  element(buffers.result, layout.output) = narrow<T>(all.value);
  if (!kIsMax || layout.recorded == kNoPositions) return;
  const int place = all.place == kNoPlace ? 0 : RealTaps(w).place_of(layout, all.place);
  if (layout.recorded == kPlaces) element(buffers.places, layout.positions) = place;
  if (layout.recorded == kIndices) element(buffers.indices, layout.positions) = index_of_place(layout, w, place);
}

// A thread's place among the teams of its block.
struct Seat {
  int size, per_block;  // Members of a team, and teams.
  int part, first_team, team, member;

  __device__ Seat(const Layout& layout, const Teams& teams) {
    size = 1 << teams.size_bits;
    per_block = kTeamBlock >> teams.size_bits;
    part = blockIdx.x % teams.parts;
    first_team = blockIdx.x / teams.parts * per_block;
    team = layout.channels_inner ? threadIdx.x & (per_block - 1) : threadIdx.x >> teams.size_bits;
    member = layout.channels_inner ? threadIdx.x / per_block : threadIdx.x & (size - 1);
  }
};

// First stage: one member's taps. With kRuns, a tap is a whole vector along a run, and its lanes all belong to one
// output, whose share is left in the first. The loose elements at the run's ends then go one by one.
template <class Reducer, class L, bool kRuns, class T>
__device__ void scan_own_taps(const Layout& layout, const Teams& teams, const Seat& seat, const Site& site,
                              const T* source, Share<Wide<T>> (&lanes)[L::kCount]) {
  const LanePointers<const T, L> input(source, layout.input, L(layout, site.image, site.group));
  const OutputWindows w = windows_of(layout, site);
  const RealTaps real(w);
  const bool is_even = kRuns || teams.step > 0;
  const int begin = seat.part * teams.taps_per_part + seat.member;
  const int origin = layout.input.at(w.z.origin, w.y.origin, w.x.origin);
  const cuda::VectorSpan<T> span(kRuns ? cuda::skew_of(input.at(0, origin)) : 0,
                                 layout.z.taps * layout.y.taps * layout.x.taps);
  const int own_taps = kRuns ? (span.end - span.begin) / L::kCount : is_even ? teams.taps : real.count();
  const int end = min((seat.part + 1) * teams.taps_per_part, own_taps);
  const auto offset_at = [&](int3 tap) {
    return layout.input.at(tap.z * layout.z.dilation, tap.y * layout.y.dilation, tap.x * layout.x.dilation);
  };
  const int corner = kRuns ? origin + span.begin : is_even ? origin : origin + offset_at(real.first);
  int3 next = {}, step = {};
  if (!is_even) next = real.at(begin), step = real.at(seat.size);
  // Called for each of the member's taps in turn.
  const auto offset_of = [&](int tap) {
    if (tap >= end) return -1;
    if (is_even) return corner + tap * teams.step;
    const int3 own = next;
    real.advance(next, step);
    return corner + offset_at(own);
  };
  // Places count this member's turns, to fit in 16 bits.
  Reducer mine = Reducer::none(0);
  bool has_taps = false;
  for (int turn = 0; begin + turn * seat.size < end; turn += kLoadsInFlight) {
    Reducer taps[kLoadsInFlight];
    int offsets[kLoadsInFlight];
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      offsets[t] = offset_of(begin + (turn + t) * seat.size);
      taps[t] = Reducer::read(input, max(offsets[t], kRuns ? corner : 0), turn + t);
    }
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      if (offsets[t] < 0) continue;
      if (Reducer::kIsMax && !has_taps) mine = taps[t];
      mine.merge(taps[t].term(layout));
      has_taps = true;
    }
  }
#pragma unroll
  for (int v = 0; v < L::kCount; ++v) {
    const int tap = begin + mine.place(v) * seat.size;
    lanes[v] = {mine.value(v), !has_taps ? kNoPlace : kRuns ? span.begin + tap * L::kCount + v : tap};
    if (kRuns && v > 0) lanes[0].template take<Reducer::kIsMax>(lanes[v]);
  }
  const int loose = kRuns && seat.part == 0 ? span.loose : 0;
#pragma unroll 1
  for (int number = seat.member; number < loose; number += seat.size) {
    const int place = span.loose_at(number);
    const Sum<T, OneLane, Reducer::kIsLp> tap{{widen(*input.at(0, origin + place))}};
    lanes[0].template take<Reducer::kIsMax>({tap.term(layout).value(0), place});
  }
}

// Second stage: a team's members within one warp combine as a tree, and the first of them posts their share. Returns
// how many members that is.
template <bool kIsMax, int kOutputs, class Real>
__device__ int post_share_of_warp(const Layout& layout, const Seat& seat, Share<Real>* lanes,
                                  Share<Real> (&posted)[kOutputs][kTeamBlock]) {
  const int member_step = layout.channels_inner ? seat.per_block : 1;
  const int in_warp = clamped(cuda::kWarp / member_step, 1, seat.size);
  for (int distance = member_step; distance < member_step * in_warp; distance *= 2) {
#pragma unroll
    for (int v = 0; v < kOutputs; ++v) lanes[v].template take_from_lane<kIsMax>(distance);
  }
  if ((seat.member & (in_warp - 1)) == 0) {
#pragma unroll
    for (int v = 0; v < kOutputs; ++v) posted[v][seat.member * seat.per_block + seat.team] = lanes[v];
  }
  return in_warp;
}

// Left to itself, the compiler saves registers on a run by waiting for each load in turn.
template <class Reducer, class L, bool kRuns>
__global__ void __launch_bounds__(kTeamBlock, kRuns ? 4 : 0)
    split_windows(const __grid_constant__ Layout layout, const Sites sites, const Teams teams,
                  const Buffers<typename Reducer::T> buffers, Share<Wide<typename Reducer::T>>* parts) {
  cuda::await_turn();
  using T = typename Reducer::T;
  constexpr int kOutputs = kRuns ? 1 : L::kCount;  // Of a team.
  __shared__ Share<Wide<T>> posted[kOutputs][kTeamBlock];
  const Seat seat(layout, teams);
  Share<Wide<T>> lanes[L::kCount];
  const Site site(layout, sites, min(seat.first_team + seat.team, teams.count - 1));
  scan_own_taps<Reducer, L, kRuns>(layout, teams, seat, site, buffers.source, lanes);
  const int in_warp = post_share_of_warp<Reducer::kIsMax>(layout, seat, lanes, posted);
  __syncthreads();

  // Last stage: a thread joins what was posted for one output, and writes it, or leaves it for join_parts.
  for (int item = threadIdx.x; item < seat.per_block * kOutputs; item += kTeamBlock) {
    const int lane = item % kOutputs;
    const int number = seat.first_team + item / kOutputs;
    if (number >= teams.count) return;
    const Share<Wide<T>>* members = &posted[lane][item / kOutputs];
    Share<Wide<T>> all = members[0];
    for (int m = in_warp; m < seat.size; m += in_warp) all.template take<Reducer::kIsMax>(members[m * seat.per_block]);
    if (teams.parts > 1) {
      parts[(static_cast<Long>(number) * kOutputs + lane) * teams.parts + seat.part] = all;
    } else {
      finish_lane<T, Reducer::kIsMax, Reducer::kIsLp>(layout, buffers, Site(layout, sites, number), lane, all);
    }
  }
}

// A warp joins the parts of one output.
template <class T, bool kIsMax, bool kIsLp>
__global__ void join_parts(const __grid_constant__ Layout layout, const Sites sites, const Teams teams, int lanes,
                           const Buffers<T> buffers, const Share<Wide<T>>* parts) {
  cuda::await_turn();
  Share<Wide<T>> all = {kIsMax ? -infinity() : 0, kNoPlace};
#pragma unroll 4
  for (int part = threadIdx.x; part < teams.parts; part += cuda::kWarp)
    all.template take<kIsMax>(parts[Long{blockIdx.x} * teams.parts + part]);
  for (int distance = 1; distance < cuda::kWarp; distance *= 2) all.template take_from_lane<kIsMax>(distance);
  if (threadIdx.x == 0)
    finish_lane<T, kIsMax, kIsLp>(layout, buffers, Site(layout, sites, blockIdx.x / lanes), blockIdx.x % lanes, all);
}

// See Teams::step.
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

// A team grows until the GPU is busy, which loads of vectors make it sooner, and then only while its members keep
// enough taps to repay their set-up. Short runs get 16 members sooner, which makes each load of a team longer.
template <bool kRuns, bool kIsMax>
Teams form_teams(const Layout& layout, int count, int taps, int step) {
  constexpr int kBlockBits = 8, kLineBits = 3, kShortRunBits = 4;
  // A member's turns, one for each of its taps: the fewest at which its team or its window is halved.
  constexpr int kTurnsToGrowIfIdle = 4, kTurnsToGrowOnShortRun = 16, kTurnsToGrow = 128, kTurnsToPartIfIdle = 32;
  constexpr int kShortRunTurns = 64;
  constexpr int kMostTurns = 512;  // Which keeps a sum accurate, and a place within 16 bits.
  constexpr int kMostVectorsForOne = 4, kMostVectorsForTwo = kIsMax ? 24 : 11;
  static_assert(1 << kBlockBits == kTeamBlock);
  // Interleaved channels need a line's worth of neighbouring teams.
  const int most_bits =
      kBlockBits - (layout.channels_inner ? lesser(cuda::bits_for(layout.groups.divisor), kLineBits) : 0);
  const int least_bits = kRuns ? (taps > kMostVectorsForOne) + (taps > kMostVectorsForTwo) : 2;
  const Long busy_threads = kRuns ? cuda::kBusyThreads / 2 : 2 * cuda::kBusyThreads;
  Teams teams{least_bits, 1, taps, 0, count, step};
  const auto threads = [&] { return (Long{count} << teams.size_bits) * teams.parts; };
  const auto turns = [&] { return taps / teams.parts >> teams.size_bits; };
  const auto should_part = [&] {
    return turns() > kMostTurns || (threads() < cuda::kBusyThreads && turns() >= kTurnsToPartIfIdle);
  };
  const auto should_grow = [&] {
    if (threads() < busy_threads) return turns() >= kTurnsToGrowIfIdle;
    const bool takes_long_steps = step > 1 && !layout.channels_inner;  // Vectors along a run, or a strided row.
    const bool is_short_run = takes_long_steps && teams.size_bits < kShortRunBits && turns() <= kShortRunTurns;
    return should_part() || turns() >= (is_short_run ? kTurnsToGrowOnShortRun : kTurnsToGrow);
  };
  while (teams.size_bits < most_bits && should_grow()) ++teams.size_bits;
  while (should_part()) teams.parts *= 2;
  teams.taps_per_part = ceil_div(taps, teams.parts);
  return teams;
}

template <class Reducer, class L, bool kRuns>
void launch(const Context& context, const Problem& problem) {
  using T = typename Reducer::T;
  constexpr int kOutputs = kRuns ? 1 : L::kCount;
  const Layout layout = layout_of(problem, kOutputs, L::kAdjacent && !kRuns);
  const Sites sites(layout, layout.z.outputs, layout.y.outputs, layout.x.outputs);
  const auto most_real = [](const auto& axis) { return lesser(axis.taps, axis.length); };
  const int taps = most_real(layout.z) * most_real(layout.y) * most_real(layout.x) / (kRuns ? L::kCount : 1);
  const Teams teams =
      form_teams<kRuns, Reducer::kIsMax>(layout, sites.count, taps, kRuns ? L::kCount : even_step(layout));
  const Long outputs = Long{teams.count} * kOutputs;
  Share<Wide<T>>* parts = nullptr;
  carve_workspace(context, [&](Carver& carver) {
    parts = carver.take<Share<Wide<T>>>(teams.parts > 1 ? outputs * teams.parts : 0);
  });

  const Buffers<T> buffers(problem);
  const Long blocks = ceil_div<Long>(teams.count, kTeamBlock >> teams.size_bits) * teams.parts;
  cuda::launch(context, split_windows<Reducer, L, kRuns>, {blocks, kTeamBlock}, layout, sites, teams, buffers, parts);
  if (teams.parts == 1) return;
  cuda::launch(context, join_parts<T, Reducer::kIsMax, Reducer::kIsLp>, {outputs, cuda::kWarp}, layout, sites, teams,
               kOutputs, buffers, parts);
}

template <class T, class L, bool kRuns>
void launch_operation(const Context& context, const Problem& problem) {
  if (problem.operation == Operation::kMax) return launch<Largest<T, L, true>, L, kRuns>(context, problem);
  if (problem.operation == Operation::kLp) return launch<Sum<T, L, true>, L, kRuns>(context, problem);
  launch<Sum<T, L>, L, kRuns>(context, problem);
}

bool applies(const Problem& problem) { return kernel_volume(problem) <= kMaxInt / 4; }

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if (windows_are_runs(problem) && problem.outputs() < kMaxInt - kTeamBlock)
      return launch_operation<T, Lanes<T, true>, true>(context, problem);
    with_lanes<T>(problem, [&](auto* lanes) {
      launch_operation<T, std::remove_pointer_t<decltype(lanes)>, false>(context, problem);
    });
  });
}

}  // namespace

const Kernel<Problem> kSplitWindows = {"split_windows", applies, run};

}  // namespace millpond::pool
