// Gives a kernel its workspace, and contiguous stand-ins for the tensors that it cannot address.
#pragma once

#include "runtime/copy.h"
#include "scatter/problem.h"

namespace millpond::scatter {

// `carve(Carver&)` takes the kernel's own scratch memory; `body(const Problem&)` launches it.
template <class Launcher, class Carve, class Body>
void run_staged(Launcher& launcher, const Problem& problem, Carve&& carve, Body&& body) {
  if (problem.staged.empty()) {
    carve_workspace(launcher.context(), carve);
    return body(problem);
  }
  Problem direct = problem;
  carve_workspace(launcher.context(), [&](Carver& carver) {
    carve(carver);
    for (const Staged& tensor : problem.staged) {
      const auto element_bytes = static_cast<Long>(size_of(problem.dtype));
      direct.data[tensor.role] = carver.take<char>(count_elements("tensor", tensor.original.shape) * element_bytes);
    }
  });
  const auto stand_in = [&](const Staged& tensor) {
    const Dims& shape = tensor.original.shape;
    return TensorView{direct.data[tensor.role], problem.dtype, shape, contiguous_strides(shape)};
  };
  for (const Staged& tensor : problem.staged) {
    if (tensor.role != problem.written_role()) copy_tensor(launcher, tensor.original, stand_in(tensor));
  }
  body(direct);
  for (const Staged& tensor : problem.staged) {
    if (tensor.role == problem.written_role()) copy_tensor(launcher, stand_in(tensor), tensor.original);
  }
}

template <class Launcher, class Body>
void run_staged(Launcher& launcher, const Problem& problem, Body&& body) {
  run_staged(
      launcher, problem, [](Carver& /*carver*/) {}, body);
}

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
