// The scatter kernels for CUDA, each in the file of its name, and what they share.
#pragma once

#include "core/dtype.h"
#include "runtime/cuda/faults.cuh"
#include "runtime/cuda/launch.cuh"
#include "runtime/cuda/pack.cuh"
#include "scatter/problem.h"

namespace millpond::scatter {

extern const Kernel<Problem> kSortGroups, kSearchIndex, kPushBins, kSelectRows, kPortable;
extern const Kernel<Problem> kAtomicIntegers, kAtomicFixedPoint, kAtomicClaims, kAtomicBuckets;

Long index_reads_of_a_search(const Problem& problem);

// A batch whose items each have their own index, as in scatter_add along the last axis, is many small problems: the
// members of one reach only its own targets. Returns their number.
inline Long independent_batches(const Params& p) {
  const Long batches = p.entries / greater<Long>(p.options.dim_length, 1);
  return p.outer == 1 && p.options.entry_step == 1 && batches * p.keying.limit == p.slots ? greater<Long>(batches, 1)
                                                                                          : 1;
}

// Whether only the targets that have members should be visited.
inline bool is_sparse(const Problem& problem) { return problem.params.slots > 4 * problem.params.entries; }

// For the kernels that do so: the record of a target without members is all zeros.
inline void clear_record(const Context& context, const Problem& problem) {
  cuda::clear(context, problem.tallies, problem.record_words * sizeof(unsigned));
}

// Whether every row of every tensor is whole, aligned 16-byte vectors.
inline bool rows_are_vectors(const Problem& problem) {
  const Params& p = problem.params;
  const Long lanes = cuda::kVectorBytes / size_of(problem.dtype);
  const std::array strides = {p.self, p.src, p.out, p.grad_out, p.result};
  for (int role = 0; role < kRoles; ++role) {
    if (problem.data[role] == nullptr) continue;
    // `self` is read once, by element, and is often a repeated zero.
    if (role == kSelf) continue;
    const Three s = strides[role];
    if (s.inner != 1 || s.row % lanes != 0 || s.outer % lanes != 0) return false;
    if (!cuda::is_aligned(problem.data[role], cuda::kVectorBytes)) return false;
  }
  for (int axis = 0; axis < p.outer_walk.rank; ++axis) {
    if ((p.outer_walk.from[axis] | p.outer_walk.to[axis]) % lanes != 0) return false;
  }
  return p.inner % lanes == 0;
}

// Calls `visit(element, lanes)`, where `lanes` is an integral constant: the length of a vector, or 1.
template <class Visit>
void with_float_rows(const Problem& problem, Visit&& visit) {
  with_float_type(problem.dtype, [&](auto element) {
    using Vector = std::integral_constant<int, cuda::kVectorLength<decltype(element)>>;
    rows_are_vectors(problem) ? visit(element, Vector{}) : visit(element, std::integral_constant<int, 1>{});
  });
}

// A template argument for the reductions that have no instantiation of their own.
inline constexpr int kAnyReduction = -1;

template <int kReduce>
__device__ int reduction_of(const Params& p) {
  return kReduce == kAnyReduction ? p.options.reduce : kReduce;
}

// The keys of N entries, or `slots` for those that are not wanted. Every load is issued before any value is checked.
template <int N, class EntryAt, class IsWanted>
__device__ void read_keys(const void* index, cuda::FaultFlag faults, const Keying& keying, EntryAt entry_at,
                          IsWanted is_wanted, unsigned (&keys)[N]) {
  Offsets at[N];
  Long values[N];
  if (keying.walk.rank > 1) {
#pragma unroll
    for (int n = 0; n < N; ++n) at[n] = offsets_at<unsigned>(&keying.walk, is_wanted(n) ? entry_at(n) : 0);
  } else {
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const unsigned entry = is_wanted(n) ? entry_at(n) : 0;
      at[n] = {entry * keying.walk.from[0], entry * keying.walk.to[0]};
    }
  }
  if (keying.is_int32 != 0) {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = static_cast<const int*>(index)[at[n].from];
  } else {
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = static_cast<const Long*>(index)[at[n].from];
  }
#pragma unroll
  for (int n = 0; n < N; ++n) {
    keys[n] = is_wanted(n) ? checked_key(faults, &keying, entry_at(n), at[n].to, values[n]) : keying.slots;
  }
}

}  // namespace millpond::scatter
