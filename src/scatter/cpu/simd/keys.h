#pragma once

#include "runtime/cpu/simd/streams.h"
#include "scatter/cpu/jobs.h"

namespace millpond::scatter::tuned {
inline namespace MILLPOND_ISA {

// key_of, for a run of at most kKeyBlock entries. Returns whether all are good.
bool read_keys(const Problem& problem, cpu::FaultLog* faults, Range<Long> entries, unsigned* keys);

inline constexpr int kKeyPiece = 32;

// Calls `work(first, count)` for pieces of a block of entries, and meanwhile fetches the next block of an index that
// is dense. Otherwise the processor would wait for the index and for the values in turn.
template <class Work>
MP_FN void while_fetching_keys(const Problem& problem, Long first_entry, Long count, Work work) {
  const Long bytes = problem.params.keying.is_int32 != 0 ? 4 : 8;
  const char* next = static_cast<const char*>(problem.index) + (first_entry + count) * bytes;
  for (Long done = 0; done < count; done += kKeyPiece, next += kKeyPiece * bytes) {
    simd::prefetch<kKeyPiece * sizeof(Long)>(next);
    work(done, lesser<Long>(kKeyPiece, count - done));
  }
}

}  // namespace MILLPOND_ISA
}  // namespace millpond::scatter::tuned
