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
__device__ void clear_table(const Members<T>& members, const Directory& directory) {
  cuda::clear_in_grid(directory.columns);
  if (!directory.is_sparse()) return;
  cuda::for_each_in_grid(members.count, [&](int cell) {
    T value[1];
    unsigned target[1];
    unsigned entry[1];
    members.read(cell, 0, members.count, value, target, entry);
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
__device__ void meet_members(const Members<T>& members, const Directory& directory, Visit visit) {
  for (int first = blockIdx.x * kMembersPerBlock; first < members.count; first += gridDim.x * kMembersPerBlock) {
    Arrivals<T> own;
    unsigned entries[kMembersPerThread];
    members.read(first + threadIdx.x, cuda::kPhasedThreads, members.count, own.values, own.cells, entries);
#pragma unroll
    for (unsigned& cell : own.cells) cell = directory.cell_of(cell);
    visit(own);
  }
  cuda::end_phase();
}

inline bool needs_counts(const Params& p) { return p.options.reduce == kMean || p.options.include_self == 0; }

// The targets of a row all have as many members, so only its first counts them. Null for the others.
template <class T>
__device__ unsigned* row_count(unsigned* counts, const Members<T>& members, unsigned cell) {
  if (counts == nullptr) return nullptr;
  int row = cell & kMaxInt;
  return members.src.inner.peel(row) == 0 ? counts + row : nullptr;
}

// Atomics on one address take turns, so a warp whose lanes share cells, as with a sorted index, should add up first.
// The atomics of a longer row go together anyway.
__device__ inline bool crowds_its_cells(unsigned cell, int row_length) {
  const bool repeats = cell == __shfl_up_sync(cuda::kAllLanes, cell, row_length) && cell != kNoTarget;
  const int count = __popc(__ballot_sync(cuda::kAllLanes, repeats && cuda::lane_number() >= row_length));
  return count >= (row_length <= 2 ? cuda::kWarp / 4 : greater(cuda::kWarp - row_length, cuda::kWarp / 2));
}

// Leaves one lane with each cell, and with the sum of its peers' terms. Returns those peers.
template <class Word, int N>
__device__ unsigned add_up_peers(unsigned& cell, Pack<Word, N>& terms) {
  const unsigned peers = cuda::peers_of(cell, cell != kNoTarget);
  if (!cuda::combine_peers(peers, terms, [](auto a, const auto& b) { return cuda::add_to(a, b), a; })) cell = kNoTarget;
  return peers;
}

// An atomic instruction costs by the sectors that it touches, so two lanes carry the two limbs of one cell.
template <class Word>
__device__ void add_limb_pairs(Word* sums, unsigned cell, Pack<Word, 2> terms) {
  const int limb = cuda::lane_number() % 2;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int lane = (half * cuda::kWarp + cuda::lane_number()) / 2;
    const unsigned theirs = __shfl_sync(cuda::kAllLanes, cell, lane);
    const Word high = __shfl_sync(cuda::kAllLanes, terms[0], lane);
    const Word low = __shfl_sync(cuda::kAllLanes, terms[1], lane);
    if (theirs != kNoTarget) cuda::add_atomically(cuda::advanced(sums, theirs * 2 + limb), limb == 0 ? high : low);
  }
}

// Adds to a cell's sums, and to `count` if there is one. A warp's lanes call it together.
template <class Word, int N>
__device__ void add_to_cell(Word* sums, unsigned* count, unsigned cell, Pack<Word, N> terms, bool is_crowded) {
  const unsigned peers = is_crowded ? add_up_peers(cell, terms) : 1;
  if constexpr (N == 2) add_limb_pairs(sums, cell, terms);
  if (cell == kNoTarget) return;
  if (N == 1 && terms[0] != 0) cuda::add_atomically(cuda::advanced(sums, cell), terms[0]);
  if (count != nullptr) cuda::add_atomically(count, __popc(peers));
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
  run_with_stand_ins(launcher, given, carve, [&](const Problem& problem) {
    if (sparse) copy_self_to_out(launcher, problem), clear_record(context, problem);
    const Long blocks =
        greater(ceil_div<Long>(count, kMembersPerBlock), ceil_div<Long>(directory.cells, cuda::kPhasedThreads));
    cuda::launch_phases<kKernel>(context, blocks, problem.params, Members<T>(context, problem), table,
                                 Targets<T>(problem, 1));
  });
}

}  // namespace millpond::scatter
