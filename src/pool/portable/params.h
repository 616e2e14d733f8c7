// Every pooling problem is [batch, channels, depth, height, width]; 1-D and 2-D have unit axes in front.
#ifndef MILLPOND_POOL_PORTABLE_PARAMS_H
#define MILLPOND_POOL_PORTABLE_PARAMS_H

#include "pool/portable/windows.h"

namespace millpond {
namespace pool {

// Coordinates, lengths or strides.
struct Five {
  Long n, c, z, y, x;
};

MP_FN Long offset_of(Five at, Five strides) {
  return at.n * strides.n + at.c * strides.c + at.z * strides.z + at.y * strides.y + at.x * strides.x;
}

// How a maximum's winner is recorded: not at all, as one byte that counts the window's taps in row-major order (its
// "place"), or as an int64 index into the channel.
enum Positions : int { kNoPositions, kPlaces, kIndices };

struct Params {
  Long batch, channels;
  Axis<Long> z, y, x;
  Five input, output, positions;  // Strides. Gradients use those of the side that they belong to.
  Five extra;                     // Of the fractional samples, or of the Lp backward pass's input.
  Divisor divisor;
  Number norm;
  int placement, recorded;
  int rank;
  int channels_last;  // Whether the written tensor's channels are its fastest axis.
};

// Threads follow the written tensor's order in memory.
MP_FN Five element_at(Five shape, bool channels_last, Long id) {
  Five at = {0, 0, 0, 0, 0};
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

template <class P>
MP_FN Five output_at(P p, Long id) {
  return element_at({p->batch, p->channels, p->z.outputs, p->y.outputs, p->x.outputs}, p->channels_last != 0, id);
}

template <class P>
MP_FN Five input_at(P p, Long id) {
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

template <class P>
MP_FN Long flat_index(P p, Five at) {
  return (at.z * p->y.length + at.y) * p->x.length + at.x;
}

template <class P>
MP_FN Five at_flat_index(P p, Five channel, Long index) {
  const Long row = index / p->x.length;
  return {channel.n, channel.c, row / p->y.length, row % p->y.length, index % p->x.length};
}

struct Windows {
  Window<Long> z, y, x;
};

template <class P>
MP_FN Windows windows_at(P p, Five output) {
  return {window_at<Long>(p->placement, p->z, output.z), window_at<Long>(p->placement, p->y, output.y),
          window_at<Long>(p->placement, p->x, output.x)};
}

template <class P>
MP_FN Five tap_at(P p, Five channel, Windows w, Long z, Long y, Long x) {
  return {channel.n, channel.c, w.z.origin + z * p->z.dilation, w.y.origin + y * p->y.dilation,
          w.x.origin + x * p->x.dilation};
}

struct Neighbours {
  Range<Long> z, y, x;
};

template <class P>
MP_FN Neighbours neighbours_of(P p, Five input) {
  return {outputs_near<Long>(p->placement, p->z, input.z), outputs_near<Long>(p->placement, p->y, input.y),
          outputs_near<Long>(p->placement, p->x, input.x)};
}

// The place of `input` in one of its neighbours' windows, or -1 if a dilated window steps over it.
template <class P>
MP_FN Long place_in(P p, Windows w, Five input) {
  const Long z = tap_on<Long>(p->z, w.z, input.z);
  const Long y = tap_on<Long>(p->y, w.y, input.y);
  const Long x = tap_on<Long>(p->x, w.x, input.x);
  if ((z | y | x) < 0) return -1;
  return p->recorded == kPlaces ? (z * p->y.taps + y) * p->x.taps + x : 0;
}

}  // namespace pool
}  // namespace millpond

#endif
