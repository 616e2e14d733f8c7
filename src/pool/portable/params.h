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

// The cheapest index arithmetic that is enough for a problem. kPlain is kInt, 2-D at most, sliding and not dilated.
enum Indexing : int { kLong, kInt, kPlain };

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

// What is known of a plain problem is restated as constants, which the compiler folds.
template <class P>
MP_FN ParamsOf<int> narrowed(P p, bool is_plain) {
  ParamsOf<int> near = {int(p->batch),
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
  if (is_plain) {
    near.z = {1, 1, 1, 1, 1, 0, 0};
    near.y.dilation = near.x.dilation = 1;
    near.placement = kSliding;
  }
  return near;
}

// Calls `function<T>(buffers..., p, id)` with the problem's indexing. GPUs take several instructions for each in 64
// bits.
#define MP_WITH_INDEXING(function, ...)                     \
  if (Scalar<T>::kIsFloat && p->indexing == kPlain) {       \
    const ParamsOf<int> plain = narrowed(p, true);          \
    function<T>(__VA_ARGS__, &plain, static_cast<int>(id)); \
  } else if (Scalar<T>::kIsFloat && p->indexing == kInt) {  \
    const ParamsOf<int> small = narrowed(p, false);         \
    function<T>(__VA_ARGS__, &small, static_cast<int>(id)); \
  } else {                                                  \
    function<T>(__VA_ARGS__, p, id);                        \
  }

// Threads follow the written tensor's order in memory.
template <class Int>
MP_FN FiveOf<Int> element_at(FiveOf<Int> shape, bool channels_last, Int id) {
  FiveOf<Int> at = {0, 0, 0, 0, 0};
  if (channels_last) {
    at.c = id % shape.c;
    id /= shape.c;
  }
  at.x = id % shape.x;
  id /= shape.x;
  at.y = id % shape.y;
  id /= shape.y;
  if (shape.z > 1) {
    at.z = id % shape.z;
    id /= shape.z;
  }
  at.n = channels_last ? id : id / shape.c;
  if (!channels_last) at.c = id % shape.c;
  return at;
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
  const Int row = index / p->x.length;
  return {channel.n, channel.c, row / p->y.length, row % p->y.length, index % p->x.length};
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

// The place of `input` in one of its neighbours' windows, or -1 if a dilated window steps over it.
template <class P, class Int = Long>
MP_FN Int place_in(P p, WindowsOf<Int> w, FiveOf<Int> input) {
  const Int z = tap_on<Int>(p->z, w.z, input.z);
  const Int y = tap_on<Int>(p->y, w.y, input.y);
  const Int x = tap_on<Int>(p->x, w.x, input.x);
  if ((z | y | x) < 0) return -1;
  return p->recorded == kPlaces ? (z * p->y.taps + y) * p->x.taps + x : 0;
}

}  // namespace pool
}  // namespace millpond

#endif
