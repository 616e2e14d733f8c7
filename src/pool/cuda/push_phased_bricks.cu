// The gradient of a maximum over any windows, where a gather would compare every window with every element in it.
// Owner:      a block owns a brick of the input gradient, in shared memory; a thread moves one output's gradient.
// Repeatable: outputs go in phases, with a barrier between them. Windows of one phase are too far apart to overlap, so
//             no two threads meet, and an element's terms arrive in the order of the phases.
// Cost:       one step per output, and a barrier for each window that can lie over one element.
#include "pool/cuda/bricks.cuh"
#include "pool/cuda/kernels.cuh"

namespace millpond::pool {
namespace {

constexpr int kThreads = 256;
constexpr int kBrickElements = 6144;

struct Phases : Bricks {
  Divider turns[kAxes];  // The most outputs of one phase that meet a brick.
  int phases[kAxes];
};

template <class T>
__global__ void __launch_bounds__(kThreads)
    push_phased_bricks(const __grid_constant__ Layout layout, const __grid_constant__ Phases bricks,
                       const Buffers<T> buffers) {
  cuda::await_turn();
  Wide<T>* sums = cuda::dynamic_shared<Wide<T>>();
  const Brick brick(layout, bricks, blockIdx.x);
  const int elements = volume_of(bricks.sides);
  for (int at = threadIdx.x; at < elements; at += kThreads) sums[at] = 0;

  const int turns = volume_of(bricks.turns);
  int phase[kChannel] = {};
  while (phase[kZ] < bricks.phases[kZ]) {
    __syncthreads();
    for (int number = threadIdx.x; number < turns; number += kThreads) {
      int at[kAxes];
      int rest = number;
      split(layout, bricks.turns, rest, at);
      bool is_near = at[kChannel] < brick.sides[kChannel];
#pragma unroll
      for (int axis = kX; axis <= kZ; ++axis) {
        at[axis] = brick.near[axis].begin + at[axis] * bricks.phases[axis] + phase[axis];
        is_near &= at[axis] < brick.near[axis].end;
      }
      if (!is_near) continue;
      const T gradient = brick.read(buffers.source, layout.output, at);
      const int slot = brick.slot_of_place(layout, bricks, at, brick.read(buffers.places, layout.positions, at));
      if (slot >= 0) sums[slot] += widen(gradient);
    }
    if (++phase[kX] == bricks.phases[kX]) phase[kX] = 0, ++phase[kY];
    if (phase[kY] == bricks.phases[kY]) phase[kY] = 0, ++phase[kZ];
  }
  __syncthreads();

  // A brick is one stretch of the gradient, which is dense in the same order.
  T* result = layout.input.channel(buffers.result, brick.image, brick.corner[kChannel]) +
              layout.input.at(brick.corner[kZ], brick.corner[kY], brick.corner[kX]);
  const int length = brick.sides[kX] * brick.sides[kY] * brick.sides[kZ] * brick.sides[kChannel];
#pragma unroll 4
  for (int at = threadIdx.x; at < length; at += kThreads) result[at] = narrow<T>(sums[at]);
}

// Takes whole axes from the fastest on, and then as much of the next as fits. No bricks if the gradient is not dense.
Phases cut_bricks(const Layout& layout) {
  const Axis<int> axes[] = {layout.x, layout.y, layout.z, {layout.channels, layout.channels, 1, 1, 1, 0, 0}};
  const int strides[] = {layout.input.x, layout.input.y, layout.input.z, layout.input.c};
  Phases bricks{};
  Long pitch = 1;
  int room = kBrickElements;
  for (int step = 0; step < kAxes; ++step) {
    const int number = layout.channels_inner ? (step + kChannel) % kAxes : step;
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
Long steps_of(const Phases& bricks) {
  Long turns = 1;
  for (const Divider& each : bricks.turns) turns = lesser(turns * each.divisor, kMaxInt);
  return greater<Long>(turns, kThreads / 2) * lesser(Long{bricks.phases[kX]} * bricks.phases[kY], kMaxInt >> 16) *
         lesser(bricks.phases[kZ], 1 << 12);
}

bool applies(const Problem& problem) {
  if (problem.params.recorded != kPlaces) return false;
  const Phases bricks = cut_bricks(layout_of(problem, 1, false));
  return bricks.phases[kX] > 0 && steps_of(bricks) <= 2 * kBrickElements;
}

void run(const Context& context, const Problem& problem) {
  const Layout layout = layout_of(problem, 1, false);
  const Phases bricks = cut_bricks(layout);
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    cuda::launch(context, push_phased_bricks<T>,
                 {layout.batch * volume_of(bricks.counts), kThreads, volume_of(bricks.sides) * sizeof(Wide<T>)}, layout,
                 bricks, Buffers<T>(problem));
  });
}

}  // namespace

const Kernel<Problem> kPushPhasedBricks = {"push_phased_bricks", applies, run};

}  // namespace millpond::pool
