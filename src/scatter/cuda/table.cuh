// A table of integers in global memory, in which the members of each target meet by atomics. A kernel clears it,
// fills it and concludes from it in the phases of one launch.
#pragma once

#include "runtime/cuda/cooperative.cuh"
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/peers.cuh"
#include "scatter/cuda/members.cuh"
#include "scatter/keep_self.h"

namespace millpond::scatter {

inline constexpr int kMembersPerThread = 4;
inline constexpr int kMembersPerBlock = kMembersPerThread * cuda::kPhasedThreads;

// Each target has a cell of its own number. But if few targets have members, each member has a cell, and a target
// uses that of any one of its members, so that nothing is cleared or read for the rest.
struct Directory {
  unsigned* cell_by_target;  // Null unless it is sparse.
  unsigned* target_by_cell;
  unsigned cells;
  Carver::Span columns;  // All that must start as zeros.

  __device__ bool is_sparse() const { return cell_by_target != nullptr; }
  __device__ unsigned cell_of(unsigned target) const {
    return is_sparse() && target != kNoTarget ? cell_by_target[target] : target;
  }

  // Calls `visit(cell, target)` for the cells that are in use.
  template <class Visit>
  __device__ void for_each_cell(Visit visit) const {
    cuda::for_each_in_grid(cells, [&](unsigned cell) {
      const unsigned target = is_sparse() ? target_by_cell[cell] : cell;
      if (cell_of(target) == cell) visit(cell, target);
    });
  }
};

template <class T>
__device__ void clear_table(const Params& p, const Members<T>& members, const Directory& directory) {
  cuda::for_each_in_grid(static_cast<Long>(directory.columns.bytes / sizeof(uint4)),
                         [&](Long at) { static_cast<uint4*>(directory.columns.memory)[at] = {}; });
  if (!directory.is_sparse()) return;
  cuda::for_each_in_grid(members.count, [&](int cell) {
    T value[1];
    unsigned target[1];
    unsigned entry[1];
    members.read(p, cell, 0, members.count, value, target, entry);
    directory.target_by_cell[cell] = target[0];
    if (target[0] != kNoTarget) directory.cell_by_target[target[0]] = cell;
  });
}

template <class T>
struct Arrivals {
  T values[kMembersPerThread];
  unsigned cells[kMembersPerThread];

  // What each member's cell holds, past the L1 cache, which does not see other blocks' atomics.
  template <class Word>
  __device__ Pack<Word, kMembersPerThread> look_up(const Word* column) const {
    Pack<Word, kMembersPerThread> seen;
#pragma unroll
    for (int n = 0; n < kMembersPerThread; ++n) seen[n] = __ldcg(column + (cells[n] == kNoTarget ? 0 : cells[n]));
    return seen;
  }
};

// A whole phase: calls `visit(arrivals)` until every member has arrived. A warp's lanes call it together.
template <class T, class Visit>
__device__ void meet_members(const Params& p, const Members<T>& members, const Directory& directory, Visit visit) {
  for (int first = blockIdx.x * kMembersPerBlock; first < members.count; first += gridDim.x * kMembersPerBlock) {
    Arrivals<T> own;
    unsigned entries[kMembersPerThread];
    members.read(p, first + threadIdx.x, cuda::kPhasedThreads, members.count, own.values, own.cells, entries);
#pragma unroll
    for (unsigned& cell : own.cells) cell = directory.cell_of(cell);
    visit(own);
  }
  cuda::end_phase();
}

// The targets of a row all have as many members, so where their cells are side by side only the first counts them.
template <class T>
__device__ unsigned counting_cell(const Members<T>& members, const Directory& directory, unsigned cell) {
  return directory.is_sparse() ? cell : members.inner.quotient(cell) * members.inner.divisor;
}

// Adds to a cell's sums, and to its count if there is one. Atomics on one address take turns, so a warp whose lanes
// share cells, as with a sorted index, adds up first. Every lane must call it.
template <class Word, int N>
__device__ void add_to_cell(Word* sums, unsigned* counts, unsigned cell, Pack<Word, N> terms, int row_length) {
  const bool repeats = cell == __shfl_up_sync(cuda::kAllLanes, cell, row_length) && cuda::lane_number() >= row_length;
  unsigned peers = 1;
  if (__popc(__ballot_sync(cuda::kAllLanes, repeats)) >= cuda::kWarp / 4) {
    peers = cuda::peers_of(cell, cell != kNoTarget);
    if (!cuda::combine_peers(peers, terms, [](auto a, const auto& b) { return cuda::add_to(a, b), a; })) return;
  }
  if (cell == kNoTarget) return;
#pragma unroll
  for (int n = 0; n < N; ++n) {
    if (terms[n] != 0) cuda::add_atomically(sums + Long{cell} * N + n, terms[n]);
  }
  if (counts != nullptr) cuda::add_atomically(counts + cell, __popc(peers));
}

template <class T>
__device__ void conclude_target(int reduce, const Params& p, const Members<T>& members, const Targets<T>& targets,
                                unsigned target, Partial<Wide<T>> partial, unsigned arrived) {
  const Three at = members.target_at(target);
  const Partial<Wide<T>> all[1] = {partial};
  targets.template store<true>(reduce, p, at, targets.template load_self<1>(p, at, arrived > 0), all, arrived);
}

// `table.carve(carver)` takes the table's columns, once its directory has the number of cells.
template <auto kKernel, class T, class Table>
void run_with_table(const Context& context, const Problem& given, Table table) {
  const Long count = given.params.entries * given.lanes();
  const Long targets = target_count(&given.params);
  const bool sparse = is_sparse(given);
  Directory& directory = table.directory;
  directory.cells = static_cast<unsigned>(sparse ? count : targets);
  const auto carve = [&](Carver& carver) {
    table.carve(carver, given.params);
    directory.cell_by_target = carver.take<unsigned>(sparse ? targets : 0);
    directory.target_by_cell = carver.take<unsigned>(sparse ? count : 0);
  };
  cuda::Launcher launcher(context);
  run_staged(launcher, given, carve, [&](const Problem& problem) {
    if (sparse) copy_self_to_out(launcher, problem);
    const Long blocks =
        greater(ceil_div<Long>(count, kMembersPerBlock), ceil_div<Long>(directory.cells, cuda::kPhasedThreads));
    cuda::launch_phases<kKernel>(context, blocks, problem.params, Members<T>(context, problem), table,
                                 Targets<T>(problem, 1));
  });
}

}  // namespace millpond::scatter
