#pragma once

#include "core/portable/dialect.h"

namespace millpond::cpu {

// `update(locate())`, `count` times. Several places are found before any is updated: a processor that does not guess
// past stores, as in many virtual machines, would wait at each load until the address before it was known.
template <class Locate, class Update>
MP_FN void update_in_batches(Long count, Locate&& locate, Update&& update) {
  constexpr int kBatch = 8;
  for (; count >= kBatch; count -= kBatch) {
    decltype(locate()) places[kBatch];
#pragma GCC unroll 8
    for (auto& place : places) place = locate();
#pragma GCC unroll 8
    for (const auto& place : places) update(place);
  }
  for (; count > 0; --count) update(locate());
}

}  // namespace millpond::cpu
