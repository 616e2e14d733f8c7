// Every pooling problem is [batch, channels, depth, height, width]; 1-D and 2-D have unit axes in front.
#ifndef MILLPOND_POOL_PORTABLE_PARAMS_H
#define MILLPOND_POOL_PORTABLE_PARAMS_H

#include "pool/portable/windows.h"

namespace millpond {
namespace pool {

// Coordinates, lengths or strides.
template <class Int>
struct FiveOf {
  Int n, c, z, y, x;
};
using Five = FiveOf<Long>;

template <class Int>
MP_FN Int offset_of(FiveOf<Int> at, FiveOf<Int> strides) {
  return at.n * strides.n + at.c * strides.c + at.z * strides.z + at.y * strides.y + at.x * strides.x;
}

// How a maximum's winner is recorded: not at all, as one byte that counts the window's taps in row-major order (its
// "place"), or as an int64 index into the channel.
enum Positions : int { kNoPositions, kPlaces, kIndices };

// How a portable kernel goes about a problem: in 64 bits, in 32, or in 32 with several channels for each thread.
enum Indexing : int { kLong, kInt, kIntRuns };

template <class Int>
struct ParamsOf {
  Int batch, channels;
  Axis<Int> z, y, x;
  FiveOf<Int> input, output, positions;  // Strides. Gradients use those of the side that they belong to.
  FiveOf<Int> extra;                     // Of the fractional samples, or of the Lp backward pass's input.
  Divisor divisor;
  Number norm;
  int placement, recorded;
  int rank;
  int channels_last;  // Whether the written tensor's channels are its fastest axis.
  int indexing, unused;
};
using Params = ParamsOf<Long>;

MP_FN FiveOf<int> narrowed(Five five) { return {int(five.n), int(five.c), int(five.z), int(five.y), int(five.x)}; }

template <class P>
MP_FN ParamsOf<int> narrowed(P p) {
  return {int(p->batch),
          int(p->channels),
          narrowed(p->z),
          narrowed(p->y),
          narrowed(p->x),
          narrowed(p->input),
          narrowed(p->output),
          narrowed(p->positions),
          narrowed(p->extra),
          p->divisor,
          p->norm,
          p->placement,
          p->recorded,
          p->rank,
          p->channels_last,
          kInt,
          0};
}

// Threads follow the written tensor's order in memory.
template <class Int>
MP_FN FiveOf<Int> element_at(FiveOf<Int> shape, bool channels_last, Int id) {
  Division<Int> inner = {id, 0};
  if (channels_last) inner = divide(id, shape.c);
  const Division<Int> x = divide(inner.quotient, shape.x);
  const Division<Int> y = divide(x.quotient, shape.y);
  Division<Int> z = {y.quotient, 0};
  if (shape.z > 1) z = divide(y.quotient, shape.z);
  if (channels_last) return {z.quotient, inner.remainder, z.remainder, y.remainder, x.remainder};
  const Division<Int> outer = divide(z.quotient, shape.c);
  return {outer.quotient, outer.remainder, z.remainder, y.remainder, x.remainder};
}

template <class P, class Int = Long>
MP_FN FiveOf<Int> output_at(P p, Int id) {
  return element_at({p->batch, p->channels, p->z.outputs, p->y.outputs, p->x.outputs}, p->channels_last != 0, id);
}

template <class P, class Int = Long>
MP_FN FiveOf<Int> input_at(P p, Int id) {
  return element_at({p->batch, p->channels, p->z.length, p->y.length, p->x.length}, p->channels_last != 0, id);
}

template <class P>
MP_FN Long input_plane(P p) {
  return p->z.length * p->y.length * p->x.length;
}
template <class P>
MP_FN Long output_plane(P p) {
  return p->z.outputs * p->y.outputs * p->x.outputs;
}

template <class P, class Int = Long>
MP_FN Int flat_index(P p, FiveOf<Int> at) {
  return (at.z * p->y.length + at.y) * p->x.length + at.x;
}

template <class P, class Int = Long>
MP_FN FiveOf<Int> at_flat_index(P p, FiveOf<Int> channel, Int index) {
  const Division<Int> x = divide(index, p->x.length);
  const Division<Int> y = divide(x.quotient, p->y.length);
  return {channel.n, channel.c, y.quotient, y.remainder, x.remainder};
}

template <class Int>
struct WindowsOf {
  Window<Int> z, y, x;
};
using Windows = WindowsOf<Long>;

template <class P, class Int = Long>
MP_FN WindowsOf<Int> windows_at(P p, FiveOf<Int> output) {
  return {window_at<Int>(p->placement, p->z, output.z), window_at<Int>(p->placement, p->y, output.y),
          window_at<Int>(p->placement, p->x, output.x)};
}

template <class P, class Int = Long>
MP_FN FiveOf<Int> tap_at(P p, FiveOf<Int> channel, WindowsOf<Int> w, Int z, Int y, Int x) {
  return {channel.n, channel.c, w.z.origin + z * p->z.dilation, w.y.origin + y * p->y.dilation,
          w.x.origin + x * p->x.dilation};
}

template <class Int>
struct NeighboursOf {
  Range<Int> z, y, x;
};
using Neighbours = NeighboursOf<Long>;

template <class P, class Int = Long>
MP_FN NeighboursOf<Int> neighbours_of(P p, FiveOf<Int> input) {
  return {outputs_near<Int>(p->placement, p->z, input.z), outputs_near<Int>(p->placement, p->y, input.y),
          outputs_near<Int>(p->placement, p->x, input.x)};
}

// The place of `input` in a window that holds it.
template <class P, class Int = Long>
MP_FN Int place_in(P p, WindowsOf<Int> w, FiveOf<Int> input) {
  const Int row = tap_on<Int>(p->z, w.z, input.z) * p->y.taps + tap_on<Int>(p->y, w.y, input.y);
  return row * p->x.taps + tap_on<Int>(p->x, w.x, input.x);
}

}  // namespace pool
}  // namespace millpond

#endif
