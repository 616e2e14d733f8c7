// For a kernel that hands part of its problem to another. A call may ask for workspace only once.
#pragma once

#include "core/workspace.h"

namespace millpond {

// carve_workspace, with `lent_bytes` more. Returns the context in which the other kernel finds those.
template <class Divide>
Context carve_and_lend(const Context& context, std::size_t lent_bytes, Divide&& divide) {
  void* lent = nullptr;
  carve_workspace(context, [&](Carver& carver) {
    divide(carver);
    lent = carver.take<char>(static_cast<Long>(lent_bytes));
  });
  Context inner = context;
  inner.workspace = [=](std::size_t bytes) { return bytes <= lent_bytes ? lent : nullptr; };
  return inner;
}

}  // namespace millpond
