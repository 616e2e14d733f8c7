// Gives a kernel its workspace, and contiguous stand-ins for the tensors that it cannot address.
//
// A problem has `data`, an address for each role of a tensor; `staged`; and `written_role()`.
#pragma once

#include "runtime/copy.h"

namespace millpond {

struct Staged {
  int role;
  TensorView original;
};

// `carve(Carver&)` takes the kernel's own scratch memory; `body(const Problem&)` launches it.
template <class Launcher, class Problem, class Carve, class Body>
void run_with_stand_ins(Launcher& launcher, const Problem& problem, Carve&& carve, Body&& body) {
  if (problem.staged.empty()) {
    carve_workspace(launcher.context(), carve);
    return body(problem);
  }
  Problem direct = problem;
  carve_workspace(launcher.context(), [&](Carver& carver) {
    carve(carver);
    for (const Staged& tensor : problem.staged) {
      const auto element_bytes = static_cast<Long>(size_of(tensor.original.dtype));
      direct.data[tensor.role] = carver.take<char>(count_elements("tensor", tensor.original.shape) * element_bytes);
    }
  });
  const auto stand_in = [&](const Staged& tensor) {
    const Dims& shape = tensor.original.shape;
    return TensorView{direct.data[tensor.role], tensor.original.dtype, shape, contiguous_strides(shape)};
  };
  for (const Staged& tensor : problem.staged) {
    if (tensor.role != problem.written_role()) copy_tensor(launcher, tensor.original, stand_in(tensor));
  }
  body(direct);
  for (const Staged& tensor : problem.staged) {
    if (tensor.role == problem.written_role()) copy_tensor(launcher, stand_in(tensor), tensor.original);
  }
}

template <class Launcher, class Problem, class Body>
void run_with_stand_ins(Launcher& launcher, const Problem& problem, Body&& body) {
  run_with_stand_ins(
      launcher, problem, [](Carver& /*carver*/) {}, body);
}

}  // namespace millpond
