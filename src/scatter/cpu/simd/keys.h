#pragma once

#include "runtime/cpu/simd/vectors.h"
#include "scatter/cpu/jobs.h"

namespace millpond::scatter::tuned {
inline namespace MILLPOND_ISA {

// key_of, for a run of entries. Returns whether all are good.
bool read_keys(const Problem& problem, cpu::FaultLog* faults, Range<Long> entries, unsigned* keys);

}  // namespace MILLPOND_ISA
}  // namespace millpond::scatter::tuned
