// Walks tensors of any rank and strides.
#ifndef MILLPOND_RUNTIME_PORTABLE_STRIDED_H
#define MILLPOND_RUNTIME_PORTABLE_STRIDED_H

#include "core/portable/dialect.h"

namespace millpond {

enum { kWalkAxes = 16 };

// One shape with two sets of strides.
struct Walk {
  Long rank;
  Long shape[kWalkAxes], from[kWalkAxes], to[kWalkAxes];
};

struct Offsets {
  Long from, to;
};

// The offsets of element `id`, counted in row-major order.
template <class Int, class WalkPointer>
MP_FN Offsets offsets_at(WalkPointer walk, Int id) {
  Offsets offsets = {0, 0};
  MP_NO_UNROLL
  for (auto axis = static_cast<int>(walk->rank) - 1; axis > 0; --axis) {
    const Long coordinate = id % static_cast<Int>(walk->shape[axis]);
    id /= static_cast<Int>(walk->shape[axis]);
    offsets.from += coordinate * walk->from[axis];
    offsets.to += coordinate * walk->to[axis];
  }
  return {offsets.from + id * walk->from[0], offsets.to + id * walk->to[0]};
}

template <class T, class In, class Out, class Params>
MP_FN void copy_strided(In from, Out to, Params walk, Long id) {
  const Offsets at = offsets_at(walk, id);
  to[at.to] = from[at.from];
}

}  // namespace millpond

#endif
