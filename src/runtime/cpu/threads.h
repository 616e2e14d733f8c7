// Loops over the caller's threads, or over a pool of our own.
#pragma once

#include "core/portable/dialect.h"
#include "millpond/context.h"

namespace millpond::cpu {

// The size of our own pool, and the most workers that a call has: the number of cores, or MILLPOND_THREADS.
int most_threads();

// The ParallelFor for callers who bring none.
void default_parallel_for(std::int64_t begin, std::int64_t end, std::int64_t grain,
                          void (*body)(std::int64_t, std::int64_t, void*), void* state);

// Calls `body(begin, end)`, which must not throw, on ranges that cover [0, count). All work on the CPU starts here.
template <class Body>
void parallel_for(const Context& context, Long count, Long grain, Body body) {
  if (context.dry_run != nullptr) return;
  grain = greater(grain, ceil_div<Long>(count, most_threads()));  // So that the caller's pool is capped too.
  if (count <= grain) return body(Long{0}, count);
  const ParallelFor threads = context.parallel_for != nullptr ? context.parallel_for : default_parallel_for;
  threads(
      0, count, grain,
      [](std::int64_t begin, std::int64_t end, void* state) { (*static_cast<Body*>(state))(begin, end); }, &body);
}

}  // namespace millpond::cpu
