// For a kernel that hands part of its problem to another. A call may ask for workspace only once.
#pragma once

#include "core/dry_run.h"
#include "core/workspace.h"

namespace millpond {

// carve_workspace, with as much more as `borrow(const Context&)` will ask for. Returns the context for that.
template <class Borrow, class Divide>
Context carve_and_lend(const Context& context, Borrow&& borrow, Divide&& divide) {
  const std::size_t lent_bytes = dry_run_of(context, borrow).workspace_bytes;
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
