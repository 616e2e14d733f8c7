// Gives a kernel its workspace, and contiguous stand-ins for the tensors that it cannot address.
//
// A problem has `data`, an address for each role of a tensor; `staged`; and `written_role()`.
#pragma once

#include <optional>

#include "runtime/copy.h"

namespace millpond {

struct Staged {
  int role;
  TensorView original;
};

// These two are kept out of line, as every instantiation of every kernel would have a copy.
template <class Problem>
__attribute__((noinline)) void carve_stand_ins(Carver& carver, Problem& direct) {
  for (const Staged& tensor : direct.staged) {
    const auto element_bytes = static_cast<Long>(size_of(tensor.original.dtype));
    direct.data[tensor.role] = carver.take<char>(count_elements("tensor", tensor.original.shape) * element_bytes);
  }
}

template <class Launcher, class Problem>
__attribute__((noinline)) void copy_stand_ins(Launcher& launcher, const Problem& direct, bool written) {
  for (const Staged& tensor : direct.staged) {
    if ((tensor.role == direct.written_role()) != written) continue;
    const Dims& shape = tensor.original.shape;
    const TensorView stand_in{direct.data[tensor.role], tensor.original.dtype, shape, contiguous_strides(shape)};
    copy_tensor(launcher, written ? stand_in : tensor.original, written ? tensor.original : stand_in);
  }
}

// `carve(Carver&)` takes the kernel's own scratch memory; `body(const Problem&)` launches it.
template <class Launcher, class Problem, class Carve, class Body>
void run_with_stand_ins(Launcher& launcher, const Problem& problem, Carve&& carve, Body&& body) {
  std::optional<Problem> direct;
  if (!problem.staged.empty()) direct.emplace(problem);
  carve_workspace(launcher.context(), [&](Carver& carver) {
    carve(carver);
    if (direct) carve_stand_ins(carver, *direct);
  });
  if (direct) copy_stand_ins(launcher, *direct, /*written=*/false);
  body(direct ? *direct : problem);
  if (direct) copy_stand_ins(launcher, *direct, /*written=*/true);
}

template <class Launcher, class Problem, class Body>
void run_with_stand_ins(Launcher& launcher, const Problem& problem, Body&& body) {
  run_with_stand_ins(
      launcher, problem, [](Carver& /*carver*/) {}, body);
}

}  // namespace millpond
