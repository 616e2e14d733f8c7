// The gradient of a maximum over windows that overlap widely, where push_phased_bricks.cu would need a barrier for each
// overlap.
// Owner:      a warp owns a brick of the input gradient, in shared memory.
// Repeatable: it takes the outputs in order, 32 at a time, and lanes that hit one element combine in lane order.
// Cost:       an output is read by every brick that its window meets, whatever the size of the window.
#include "pool/cuda/bricks.cuh"
#include "pool/cuda/kernels.cuh"
#include "runtime/cuda/peers.cuh"

namespace millpond::pool {
namespace {

constexpr int kWarps = 2;
constexpr int kLoadsInFlight = 4;

struct Visits : Bricks {
  Divider outputs[kAxes];  // The most that meet a brick.
  int count;               // Of bricks.
};

__device__ int slot_of_index(const Layout& layout, const Visits& visits, const Brick& brick, int channel, Long index) {
  int input[kChannel];
  input[kZ] = index >= 0 && index < kMaxInt ? index : kMaxInt;
  input[kX] = layout.x.by_length.peel(input[kZ]);
  input[kY] = layout.y.by_length.peel(input[kZ]);
  return brick.slot_of(visits, channel, input);
}

// `Position` is a place or an index.
template <class T, class Position>
__global__ void __launch_bounds__(kWarps* cuda::kWarp)
    push_warp_bricks(const __grid_constant__ Layout layout, const __grid_constant__ Visits visits,
                     const Position* positions, const Buffers<T> buffers) {
  cuda::await_turn();
  using Real = Wide<T>;
  const int warp = threadIdx.x / cuda::kWarp;
  if (blockIdx.x * kWarps + warp >= visits.count) return;
  const Brick brick(layout, visits, blockIdx.x * kWarps + warp);
  const int elements = volume_of(visits.sides);
  Real* sums = cuda::dynamic_shared<Real>() + warp * elements;
  for (int at = cuda::lane_number(); at < elements; at += cuda::kWarp) sums[at] = 0;
  __syncwarp();

  for (int first = 0; first < volume_of(visits.outputs); first += kLoadsInFlight * cuda::kWarp) {
    int outputs[kLoadsInFlight][kAxes];
    bool is_near[kLoadsInFlight];
    T gradients[kLoadsInFlight];
    Position winners[kLoadsInFlight];
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      int(&at)[kAxes] = outputs[t];
      int beyond = first + t * cuda::kWarp + cuda::lane_number();
      split(layout, visits.outputs, beyond, at);
      is_near[t] = beyond == 0 && at[kChannel] < brick.sides[kChannel];
#pragma unroll
      for (int axis = kX; axis <= kZ; ++axis) is_near[t] &= (at[axis] += brick.near[axis].begin) < brick.near[axis].end;
      gradients[t] = is_near[t] ? brick.read(buffers.source, layout.output, at) : T{};
      winners[t] = is_near[t] ? brick.read(positions, layout.positions, at) : 0;
    }
#pragma unroll
    for (int t = 0; t < kLoadsInFlight; ++t) {
      const int slot = sizeof(Position) == 1 ? brick.slot_of_place(layout, visits, outputs[t], winners[t])
                                             : slot_of_index(layout, visits, brick, outputs[t][kChannel], winners[t]);
      const bool hits = is_near[t] && slot >= 0;
      if (!__any_sync(cuda::kAllLanes, hits)) continue;
      Real gradient = widen(gradients[t]);
      const unsigned peers = cuda::peers_of(hits ? slot : -1, hits);
      if (cuda::combine_peers(peers, gradient, [](Real a, Real b) { return a + b; }) && hits) sums[slot] += gradient;
      __syncwarp();
    }
  }

  T* result = layout.input.channel(buffers.result, brick.image, brick.corner[kChannel]) +
              layout.input.at(brick.corner[kZ], brick.corner[kY], brick.corner[kX]);
  for (int slot = cuda::lane_number(); slot < elements; slot += cuda::kWarp) {
    int at[kAxes];
    int rest = slot;
    split(layout, visits.sides, rest, at);
    bool is_inside = true;
#pragma unroll
    for (int axis = 0; axis < kAxes; ++axis) is_inside &= at[axis] < brick.sides[axis];
    if (is_inside)
      result[Long{at[kChannel]} * layout.input.c + layout.input.at(at[kZ], at[kY], at[kX])] = narrow<T>(sums[slot]);
  }
}

// A brick grows along whichever axis spares the most visits. Short stretches of memory count as more.
Visits cut_bricks(const Problem& problem, const Layout& layout) {
  constexpr Long kBusyWarps = 4096;
  constexpr double kSectorElements = 8;
  const Long room = clamped<Long>(problem.inputs() / kBusyWarps, 128, 2048);
  const int fastest = layout.channels_inner ? kChannel : kX;
  const auto outputs_for = [&](int axis, Long side) {
    if (axis == kChannel) return side;
    // A brick that spans an axis visits all its windows, even those that lie on padding alone.
    const QuickAxis& along = axis_of(layout, axis);
    return side == along.length ? Long{along.outputs} : most_read(layout.placement, along, side, true);
  };
  const auto cost = [&](int axis, Long side) {
    return (outputs_for(axis, side) + (axis == fastest ? kSectorElements / 2 : 0)) *
           ceil_div<Long>(length_of(layout, axis), side);
  };
  Long sides[kAxes] = {1, 1, 1, 1};
  for (double gain = 1; gain > 0;) {
    const Long volume = sides[kX] * sides[kY] * sides[kZ] * sides[kChannel];
    int best = 0;
    Long best_side = sides[best];
    gain = 0;
    for (int axis = 0; axis < kAxes; ++axis) {
      const Long length = length_of(layout, axis);
      const Long side = evenly(length, lesser(2 * sides[axis], room * sides[axis] / volume));
      const double saved = cost(axis, sides[axis]) / cost(axis, side);
      if (side > sides[axis] && saved > gain) gain = saved, best = axis, best_side = side;
    }
    sides[best] = best_side;
  }

  Visits visits{};
  Long pitch = 1;
  Long count = layout.batch;
  for (int step = 0; step < kAxes; ++step) {
    const int axis = (step + fastest) % kAxes;
    visits.sides[axis] = Divider(sides[axis]);
    visits.counts[axis] = Divider(ceil_div<Long>(length_of(layout, axis), sides[axis]));
    visits.outputs[axis] = Divider(outputs_for(axis, sides[axis]));
    visits.pitches[axis] = static_cast<int>(pitch);
    pitch *= sides[axis];
    count *= visits.counts[axis].divisor;
  }
  visits.count = static_cast<int>(count);
  return visits;
}

bool applies(const Problem& problem) {
  return problem.operation == Operation::kMaxBackward && problem.params.placement != kFractional &&
         problem.outputs() < kMaxCoordinate;
}

void run(const Context& context, const Problem& problem) {
  const Layout layout = layout_of(problem, 1, false);
  const Visits visits = cut_bricks(problem, layout);
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    const Buffers<T> buffers(problem);
    const cuda::Grid grid{ceil_div(visits.count, kWarps), kWarps * cuda::kWarp,
                          kWarps * volume_of(visits.sides) * sizeof(Wide<T>)};
    layout.recorded == kPlaces
        ? cuda::launch(context, push_warp_bricks<T, Byte>, grid, layout, visits, buffers.places, buffers)
        : cuda::launch(context, push_warp_bricks<T, Long>, grid, layout, visits, buffers.indices, buffers);
  });
}

}  // namespace

const Kernel<Problem> kPushWarpBricks = {"push_warp_bricks", applies, run};

}  // namespace millpond::pool
