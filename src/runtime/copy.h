// Copies between tensors of one shape and any strides.
#pragma once

#include "core/checks.h"
#include "runtime/launcher.h"
#include "runtime/portable/strided.h"

namespace millpond {

static_assert(kWalkAxes == kMaxRank);

// Walks the axes [begin, end), dropping unit axes and merging those that both sets of strides allow.
inline Walk walk_over(const Dims& shape, const Dims& from, const Dims& to, int begin, int end) {
  Walk walk{0, {1}, {}, {}};
  for (int axis = begin; axis < end; ++axis) {
    const Long length = shape[axis];
    if (length == 1) continue;
    const Long last = walk.rank - 1;
    const bool merges = last >= 0 && walk.from[last] == from[axis] * length && walk.to[last] == to[axis] * length;
    const Long at = merges ? last : walk.rank++;
    walk.shape[at] = merges ? walk.shape[at] * length : length;
    walk.from[at] = from[axis];
    walk.to[at] = to[axis];
  }
  return walk;
}

MP_KERNEL(CopyStrided, copy_strided);

template <class Launcher>
void copy_elements(Launcher& launcher, const ConstTensorView& from, const TensorView& to) {
  const Walk walk = walk_over(to.shape, from.strides, to.strides, 0, to.shape.size());
  with_type_of_size(size_of(to.dtype), [&](auto element) {
    using T = decltype(element);
    launcher.template launch<CopyStrided, T>(count_elements("tensor", to.shape), walk, typed<T>(from.data),
                                             typed<T>(to.data));
  });
}

template <class Launcher>
void copy_tensor(Launcher& launcher, const ConstTensorView& from, const TensorView& to) {
  copy_elements(launcher, from, to);
}

}  // namespace millpond
