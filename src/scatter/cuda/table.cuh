// A table of integers in global memory, in which the members of each target meet by atomics.
#pragma once

#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/peers.cuh"
#include "scatter/cuda/members.cuh"
#include "scatter/staging.h"

namespace millpond::scatter {

inline constexpr int kTableThreads = 256;
inline constexpr int kMembersPerThread = 4;

// Each target has a cell of its own number. But if few targets have members, each member has a cell, and a target
// uses that of any one of its members, so that nothing is cleared or read for the rest.
struct Directory {
  unsigned* cell_by_target;  // Null unless it is sparse.
  unsigned* target_by_cell;
  unsigned cells;

  __device__ unsigned cell_of(unsigned target) const {
    return cell_by_target == nullptr || target == kNoTarget ? target : cell_by_target[target];
  }

  // The target of the cell that this thread concludes.
  __device__ unsigned own_target() const {
    const Long cell = cuda::global_thread();
    if (cell >= cells) return kNoTarget;
    if (cell_by_target == nullptr) return cell;
    return cell_of(target_by_cell[cell]) == cell ? target_by_cell[cell] : kNoTarget;
  }
};

template <class T>
__global__ void __launch_bounds__(kTableThreads)
    offer_cells(const __grid_constant__ Params p, const __grid_constant__ Members<T> members,
                const Directory directory) {
  const int cell = cuda::global_thread();
  if (cell >= members.count) return;
  T value[1];
  unsigned target[1];
  unsigned entry[1];
  members.read(p, cell, 0, members.count, value, target, entry);
  directory.target_by_cell[cell] = target[0];
  if (target[0] != kNoTarget) directory.cell_by_target[target[0]] = cell;
}

template <class T>
struct Arrivals {
  T values[kMembersPerThread];
  unsigned cells[kMembersPerThread];

  __device__ Arrivals(const Params& p, const Members<T>& members, const Directory& directory) {
    unsigned entries[kMembersPerThread];
    members.read(p, blockIdx.x * kTableThreads * kMembersPerThread + threadIdx.x, kTableThreads, members.count, values,
                 cells, entries);
#pragma unroll
    for (unsigned& cell : cells) cell = directory.cell_of(cell);
  }

  // What each member's cell holds, past the L1 cache, which does not see other blocks' atomics.
  template <class Word>
  __device__ Pack<Word, kMembersPerThread> look_up(const Word* column) const {
    Pack<Word, kMembersPerThread> seen;
#pragma unroll
    for (int n = 0; n < kMembersPerThread; ++n) seen[n] = __ldcg(column + (cells[n] == kNoTarget ? 0 : cells[n]));
    return seen;
  }
};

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
  for (int n = 0; n < N; ++n) atomicAdd(sums + Long{cell} * N + n, terms[n]);
  if (counts != nullptr) atomicAdd(counts + cell, __popc(peers));
}

template <class T>
__device__ void conclude_target(int reduce, const Params& p, const Members<T>& members, const Targets<T>& targets,
                                unsigned target, Partial<Wide<T>> partial, unsigned arrived) {
  const Three at = members.target_at(target);
  const Partial<Wide<T>> all[1] = {partial};
  targets.template store<true>(reduce, p, at, targets.template load_self<1>(p, at, arrived > 0), all, arrived);
}

// Carves the table's columns by `carve(Carver&, cells)` and clears them. Then it calls
// `body(problem, members, directory, grid over the members, grid over the cells)`.
template <class T, class Carve, class Body>
void run_with_table(const Context& context, const Problem& given, Carve&& carve, Body&& body) {
  const Long count = given.params.entries * given.lanes();
  const Long targets = target_count(&given.params);
  const bool sparse = is_sparse(given);
  Directory directory{nullptr, nullptr, static_cast<unsigned>(sparse ? count : targets)};
  Carver::Span table{};
  const auto carve_all = [&](Carver& carver) {
    carve(carver, directory.cells);
    table = carver.taken();
    directory.cell_by_target = carver.take<unsigned>(sparse ? targets : 0);
    directory.target_by_cell = carver.take<unsigned>(sparse ? count : 0);
  };
  cuda::Launcher launcher(context);
  run_staged(launcher, given, carve_all, [&](const Problem& problem) {
    const Members<T> members(context, problem);
    const cuda::Grid over_cells = cuda::grid_for(directory.cells, kTableThreads);
    cuda::check(cudaMemsetAsync(table.memory, 0, table.bytes, cuda::stream_of(context)));
    if (sparse) {
      copy_self_to_out(launcher, problem);
      cuda::launch(context, offer_cells<T>, over_cells, problem.params, members, directory);
    }
    body(problem, members, directory, cuda::grid_for(ceil_div<Long>(count, kMembersPerThread), kTableThreads),
         over_cells);
  });
}

}  // namespace millpond::scatter
