// The launches of portable/unpool.h.
#pragma once

#include "core/dtype.h"
#include "pool/portable/unpool.h"
#include "pool/problem.h"
#include "runtime/launcher.h"

namespace millpond::pool {

MP_KERNEL(UnpoolClear, unpool_clear);
MP_KERNEL(UnpoolClaim, unpool_claim);
MP_KERNEL(UnpoolWrite, unpool_write);

// `clear(claims)` sets one for each unpooled element to 0.
template <class Launcher, class Clear>
void launch_unpool(Launcher& launcher, const Problem& problem, Clear clear) {
  unsigned* claims = nullptr;
  carve_workspace(launcher.context(), [&](Carver& carver) { claims = carver.take<unsigned>(problem.inputs()); });
  clear(claims);
  launcher.template launch<UnpoolClaim, int>(problem.outputs(), problem.params, problem.indices(), claims,
                                             launcher.faults());
  launcher.raise_faults();
  with_type_of_size(size_of(problem.dtype), [&](auto element) {
    using T = decltype(element);
    launcher.template launch<UnpoolWrite, T>(problem.inputs(), problem.params, typed<T>(problem.source), claims,
                                             typed<T>(problem.result));
  });
}

}  // namespace millpond::pool
