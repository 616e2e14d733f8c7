// The gradient of a maximum over any windows, where a gather would compare every window with every element in it.
// Owner:      a block owns a brick of the input gradient, in shared memory; a thread moves one output's gradient.
// Repeatable: outputs go in phases, with a barrier between them. Windows of one phase are too far apart to overlap, so
//             no two threads meet, and an element's terms arrive in the order of the phases.
// Cost:       one step per output, and a barrier for each window that can lie over one element.
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/layout.cuh"

namespace millpond::pool {
namespace {

constexpr int kThreads = 256;
constexpr int kBrickElements = 6144;

// Channels are a fourth axis, along which windows are single elements.
enum { kX, kY, kZ, kChannel, kAxes };

struct Bricks {
  Divider counts[kAxes];  // Of bricks.
  Divider sides[kAxes];
  Divider turns[kAxes];  // The most outputs of one phase that meet a brick.
  int phases[kAxes];
  int pitches[kAxes];  // In shared memory.
};

// Coordinates in the order of the tensors in memory.
__device__ void split(const Layout& layout, const Divider (&sizes)[kAxes], int& number, int (&at)[kAxes]) {
  if (layout.channels_first) at[kChannel] = sizes[kChannel].peel(number);
#pragma unroll
  for (int axis = kX; axis <= kZ; ++axis) at[axis] = sizes[axis].peel(number);
  if (!layout.channels_first) at[kChannel] = sizes[kChannel].peel(number);
}

MP_FN int volume_of(const Divider (&sizes)[kAxes]) {
  return sizes[kX].divisor * sizes[kY].divisor * sizes[kZ].divisor * sizes[kChannel].divisor;
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    add_in_phases(const __grid_constant__ Layout layout, const __grid_constant__ Bricks bricks,
                  const Buffers<T> buffers) {
  Wide<T>* sums = cuda::dynamic_shared<Wide<T>>();
  const Axis<int> axes[] = {layout.x, layout.y, layout.z};
  int image = blockIdx.x;
  int corner[kAxes];
  split(layout, bricks.counts, image, corner);
  int sides[kAxes];
  Range<int> near[kChannel];
#pragma unroll
  for (int axis = 0; axis < kAxes; ++axis) {
    corner[axis] *= bricks.sides[axis].divisor;
    sides[axis] =
        min(bricks.sides[axis].divisor, (axis == kChannel ? layout.channels : axes[axis].length) - corner[axis]);
    if (axis == kChannel) continue;
    near[axis] = bricks.counts[axis].divisor == 1
                     ? Range<int>{0, axes[axis].outputs}
                     : Range<int>{outputs_near(layout.placement, axes[axis], corner[axis]).begin,
                                  outputs_near(layout.placement, axes[axis], corner[axis] + sides[axis] - 1).end};
  }
  const int elements = volume_of(bricks.sides);
  for (int at = threadIdx.x; at < elements; at += kThreads) sums[at] = 0;

  const T* gradients = layout.output.channel(buffers.source, image, corner[kChannel]);
  const Byte* places = layout.positions.channel(buffers.places, image, corner[kChannel]);
  const int turns = volume_of(bricks.turns);
  int phase[kChannel] = {};
  while (phase[kZ] < bricks.phases[kZ]) {
    __syncthreads();
    for (int number = threadIdx.x; number < turns; number += kThreads) {
      int at[kAxes];
      int rest = number;
      split(layout, bricks.turns, rest, at);
      bool is_inside = at[kChannel] < sides[kChannel];
#pragma unroll
      for (int axis = kX; axis <= kZ; ++axis) {
        at[axis] = near[axis].begin + at[axis] * bricks.phases[axis] + phase[axis];
        is_inside &= at[axis] < near[axis].end;
      }
      if (!is_inside) continue;
      const T gradient = gradients[Long{at[kChannel]} * layout.output.c + layout.output.at(at[kZ], at[kY], at[kX])];
      int taps[kChannel];
      taps[kZ] = places[Long{at[kChannel]} * layout.positions.c + layout.positions.at(at[kZ], at[kY], at[kX])];
      taps[kX] = layout.kernel_x.peel(taps[kZ]);
      taps[kY] = layout.kernel_y.peel(taps[kZ]);
      int target = at[kChannel] * bricks.pitches[kChannel];
#pragma unroll
      for (int axis = kX; axis <= kZ; ++axis) {
        const int within =
            window_at(layout.placement, axes[axis], at[axis]).origin + taps[axis] * axes[axis].dilation - corner[axis];
        is_inside &= unsigned(within) < unsigned(sides[axis]);
        target += within * bricks.pitches[axis];
      }
      if (is_inside) sums[target] += widen(gradient);
    }
    if (++phase[kX] == bricks.phases[kX]) phase[kX] = 0, ++phase[kY];
    if (phase[kY] == bricks.phases[kY]) phase[kY] = 0, ++phase[kZ];
  }
  __syncthreads();

  // A brick is one stretch of the gradient, which is dense in the same order.
  T* result = layout.input.channel(buffers.result, image, corner[kChannel]) +
              layout.input.at(corner[kZ], corner[kY], corner[kX]);
  const int length = sides[kX] * sides[kY] * sides[kZ] * sides[kChannel];
#pragma unroll 4
  for (int at = threadIdx.x; at < length; at += kThreads) result[at] = narrow<T>(sums[at]);
}

// Takes whole axes from the fastest on, and then as much of the next as fits. No bricks if the gradient is not dense.
Bricks cut_bricks(const Layout& layout) {
  const Axis<int> axes[] = {layout.x, layout.y, layout.z, {layout.channels, layout.channels, 1, 1, 1, 0, 0}};
  const int strides[] = {layout.input.x, layout.input.y, layout.input.z, layout.input.c};
  Bricks bricks{};
  Long pitch = 1;
  int room = kBrickElements;
  for (int step = 0; step < kAxes; ++step) {
    const int number = layout.channels_first ? (step + kChannel) % kAxes : step;
    const Axis<int>& axis = axes[number];
    if (axis.length > 1 && strides[number] != pitch) return {};
    const int count = ceil_div(axis.length, room);
    const int side = ceil_div(axis.length, count);
    const bool slides = layout.placement == kSliding || number == kChannel;
    const int extent = (axis.taps - 1) * axis.dilation + 1;
    const int outputs = count == 1 ? axis.outputs
                        : slides   ? (side + extent - 2) / axis.stride + 1
                                   : ceil_div(side * axis.outputs, axis.length) + 2;
    const int phases = slides ? ceil_div(extent, axis.stride) : ceil_div(axis.outputs, axis.length) + 1;
    bricks.phases[number] = lesser(phases, lesser(outputs, axis.outputs));
    bricks.counts[number] = Divider(ceil_div(axis.length, side));
    bricks.sides[number] = Divider(side);
    bricks.turns[number] = Divider(ceil_div(lesser(outputs, axis.outputs), bricks.phases[number]));
    bricks.pitches[number] = static_cast<int>(lesser<Long>(pitch, kBrickElements));
    pitch *= axis.length;
    room = count == 1 ? room / side : 1;
  }
  return bricks;
}

// The steps of one block, of which those for windows that only graze its brick are wasted.
Long steps_of(const Bricks& bricks) {
  Long turns = 1;
  for (const Divider& each : bricks.turns) turns = lesser(turns * each.divisor, kMaxInt);
  return greater<Long>(turns, kThreads / 2) * lesser(Long{bricks.phases[kX]} * bricks.phases[kY], kMaxInt >> 16) *
         lesser(bricks.phases[kZ], 1 << 12);
}

}  // namespace

bool phases_applies(const Problem& problem) {
  if (problem.params.recorded != kPlaces) return false;
  const Bricks bricks = cut_bricks(layout_of(problem, 1, false));
  return bricks.phases[kX] > 0 && steps_of(bricks) <= 2 * kBrickElements;
}

void run_phases(const Context& context, const Problem& problem) {
  const Layout layout = layout_of(problem, 1, false);
  const Bricks bricks = cut_bricks(layout);
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    cuda::launch(context, add_in_phases<T>,
                 {layout.batch * volume_of(bricks.counts), kThreads, volume_of(bricks.sides) * sizeof(Wide<T>)}, layout,
                 bricks, Buffers<T>(problem));
  });
}

}  // namespace millpond::pool
