// For kernels that write only the targets that have members.
#pragma once

#include "scatter/problem.h"

namespace millpond::scatter {

template <class Launcher>
void copy_self_to_out(Launcher& launcher, const Problem& problem) {
  const Params& p = problem.params;
  if (p.in_place != 0) return;
  const auto view = [&](Role role, Three strides) {
    return TensorView{
        problem.data[role], problem.dtype, {p.outer, p.slots, p.inner}, {strides.outer, strides.row, strides.inner}};
  };
  copy_tensor(launcher, view(kSelf, p.self), view(kOut, p.out));
}

}  // namespace millpond::scatter
