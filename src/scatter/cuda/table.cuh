// A table of integers in global memory, in which the members of each target meet by atomics.
#pragma once

#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/peers.cuh"
#include "scatter/cuda/members.cuh"
#include "scatter/staging.h"

namespace millpond::scatter {

inline constexpr int kTableThreads = 256;
inline constexpr int kMembersPerThread = 4;

// Each target has a cell of its own number. But if few targets have members, those claim cells by a hash, so that the
// cost does not grow with the rest. Which cell a target gets cannot show in its result.
struct Directory {
  unsigned* owners;  // 1 + the target, or 0. Null without a hash.
  unsigned cells;

  __device__ unsigned cell_of(unsigned target) const {
    if (owners == nullptr || target == kNoTarget) return target;
    const unsigned mixed = target * 0x9e3779b1u;
    for (unsigned cell = __umulhi((mixed ^ mixed >> 15) * 0x85ebca6bu, cells);;
         cell = cell + 1 < cells ? cell + 1 : 0) {
      const unsigned owner = atomicCAS(owners + cell, 0, target + 1);
      if (owner == 0 || owner == target + 1) return cell;
    }
  }

  // The target of the cell that this thread concludes.
  __device__ unsigned own_target() const {
    if (cuda::global_thread() >= cells) return kNoTarget;
    return owners == nullptr ? cuda::global_thread() : owners[cuda::global_thread()] - 1;
  }
};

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
  Directory directory{nullptr, static_cast<unsigned>(is_sparse(given) ? 2 * count : target_count(&given.params))};
  char* table = nullptr;
  std::size_t bytes = 0;
  const auto carve_all = [&](Carver& carver) {
    table = carver.take<char>(1);
    directory.owners = carver.take<unsigned>(is_sparse(given) ? directory.cells : 0);
    carve(carver, directory.cells);
    bytes = carver.used();
  };
  cuda::Launcher launcher(context);
  run_staged(launcher, given, carve_all, [&](const Problem& problem) {
    if (is_sparse(problem)) copy_self_to_out(launcher, problem);
    cuda::check(cudaMemsetAsync(table, 0, bytes, cuda::stream_of(context)));
    body(problem, Members<T>(context, problem), directory,
         cuda::Grid{ceil_div<Long>(count, kTableThreads * kMembersPerThread), kTableThreads},
         cuda::grid_for(directory.cells, kTableThreads));
  });
}

}  // namespace millpond::scatter
