// A dry run goes the way of a real call, but the few functions that ask for workspace or start work only note it.
#pragma once

#include "millpond/context.h"

namespace millpond {

// What `call(const Context&)` would do.
template <class Call>
DryRun dry_run_of(Context context, Call&& call) {
  DryRun noted;
  context.dry_run = &noted;
  call(context);
  return noted;
}

// For whatever launches on a GPU. Returns whether it should not.
inline bool only_counts_launch(const Context& context) {
  if (context.dry_run != nullptr) ++context.dry_run->launches;
  return context.dry_run != nullptr;
}

// In a dry run, the data of a tensor that has no memory. It overlaps nothing.
inline void* unallocated() {
  alignas(256) static char nothing;
  return &nothing;
}

}  // namespace millpond
