// For the kernels that add gradients to their winners within a brick of the input gradient, in shared memory.
#pragma once

#include "pool/cuda/layout.cuh"

namespace millpond::pool {

// Channels are a fourth axis, along which windows are single elements.
enum { kX, kY, kZ, kChannel, kAxes };

MP_FN const QuickAxis& axis_of(const Geometry& g, int axis) { return axis == kX ? g.x : axis == kY ? g.y : g.z; }
MP_FN int length_of(const Layout& layout, int axis) {
  return axis == kChannel ? layout.channels : axis_of(layout, axis).length;
}

// Coordinates in the order of the tensors in memory.
__device__ inline void split(const Layout& layout, const Divider (&sizes)[kAxes], int& number, int (&at)[kAxes]) {
  if (layout.channels_inner) at[kChannel] = sizes[kChannel].peel(number);
#pragma unroll
  for (int axis = kX; axis <= kZ; ++axis) at[axis] = sizes[axis].peel(number);
  if (!layout.channels_inner) at[kChannel] = sizes[kChannel].peel(number);
}

MP_FN int volume_of(const Divider (&sizes)[kAxes]) {
  return sizes[kX].divisor * sizes[kY].divisor * sizes[kZ].divisor * sizes[kChannel].divisor;
}

struct Bricks {
  Divider counts[kAxes];
  Divider sides[kAxes];
  int pitches[kAxes];  // In shared memory.
};

struct Brick {
  int image;
  int corner[kAxes], sides[kAxes];
  Range<int> near[kChannel];  // The outputs whose windows may meet it.

  __device__ Brick(const Layout& layout, const Bricks& bricks, int number) : image(number) {
    split(layout, bricks.counts, image, corner);
#pragma unroll
    for (int n = 0; n < kAxes; ++n) {
      corner[n] *= bricks.sides[n].divisor;
      sides[n] = min(bricks.sides[n].divisor, length_of(layout, n) - corner[n]);
      if (n == kChannel) continue;
      const QuickAxis& axis = axis_of(layout, n);
      near[n] = bricks.counts[n].divisor == 1
                    ? Range<int>{0, axis.outputs}
                    : Range<int>{outputs_near(layout.placement, axis, corner[n]).begin,
                                 outputs_near(layout.placement, axis, corner[n] + sides[n] - 1).end};
    }
  }

  // Of an output in this brick's image, whose channel counts from the brick's first.
  template <class Element>
  __device__ Element read(const Element* data, const Strides& strides, const int (&at)[kAxes]) const {
    return strides.channel(data, image,
                           corner[kChannel])[Long{at[kChannel]} * strides.c + strides.at(at[kZ], at[kY], at[kX])];
  }

  // Where an input lies in shared memory, or -1 if it is not in this brick.
  __device__ int slot_of(const Bricks& bricks, int channel, const int (&input)[kChannel]) const {
    int slot = channel * bricks.pitches[kChannel];
    bool is_inside = true;
#pragma unroll
    for (int n = kX; n <= kZ; ++n) {
      const int within = input[n] - corner[n];
      is_inside &= unsigned(within) < unsigned(sides[n]);
      slot += within * bricks.pitches[n];
    }
    return is_inside ? slot : -1;
  }

  __device__ int slot_of_place(const Layout& layout, const Bricks& bricks, const int (&output)[kAxes],
                               int place) const {
    int input[kChannel];
#pragma unroll
    for (int n = kX; n <= kZ; ++n) {
      const QuickAxis& axis = axis_of(layout, n);
      const int tap = n == kZ ? place : axis.by_taps.peel(place);
      input[n] = window_at(layout.placement, axis, output[n]).origin + tap * axis.dilation;
    }
    return slot_of(bricks, output[kChannel], input);
  }
};

}  // namespace millpond::pool
