// Kernels of several phases. All their blocks are resident at once, so a barrier, which costs the host nothing, takes
// the place of a launch. The number of blocks depends on the device, and so may not show in a result.
#pragma once

#include <cooperative_groups.h>

#include <array>
#include <atomic>

#include "core/workspace.h"
#include "runtime/call.h"
#include "runtime/cuda/launch.cuh"

namespace millpond::cuda {

// For workspace that holds something of each block.
inline constexpr int kMostPhasedBlocks = 512;
// Large blocks, as a barrier takes longer for each block that meets it.
inline constexpr int kPhasedThreads = 512;

__device__ inline void end_phase() { cooperative_groups::this_grid().sync(); }

// Ends a phase, and tells every thread whether `holds` was true in all. `votes` has a word for each block.
__device__ inline bool end_phase_and(bool holds, unsigned* votes) {
  static_assert(kMostPhasedBlocks <= kPhasedThreads, "a thread reads one vote");
  holds = __syncthreads_and(holds);
  if (threadIdx.x == 0) votes[blockIdx.x] = holds;
  end_phase();
  return __syncthreads_and(threadIdx.x >= gridDim.x || votes[threadIdx.x] != 0);
}

// In a kernel with barriers the compiler has atomicAdd and atomicMax fetch the old value, even if nothing reads it.
__device__ inline void add_atomically(unsigned* to, unsigned value) {
  asm volatile("red.global.add.u32 [%0], %1;" : : "l"(to), "r"(value));
}
__device__ inline void add_atomically(unsigned long long* to, unsigned long long value) {
  asm volatile("red.global.add.u64 [%0], %1;" : : "l"(to), "l"(value));
}
__device__ inline void raise_atomically(unsigned* to, unsigned value) {
  asm volatile("red.global.max.u32 [%0], %1;" : : "l"(to), "r"(value));
}
__device__ inline void raise_atomically(unsigned long long* to, unsigned long long value) {
  asm volatile("red.global.max.u64 [%0], %1;" : : "l"(to), "l"(value));
}

// Shares the numbers [0, count) among the grid's threads.
template <class Int, class Visit>
__device__ void for_each_in_grid(Int count, Visit visit) {
  for (Long id = global_thread(); id < count; id += Long{gridDim.x} * kPhasedThreads) visit(static_cast<Int>(id));
}

__device__ inline void clear_in_grid(Carver::Span span) {
  for_each_in_grid(static_cast<Long>(span.bytes / sizeof(uint4)),
                   [&](Long at) { static_cast<uint4*>(span.memory)[at] = {}; });
}

struct PhasedGrid {
  Long wanted_blocks;
  int shared_bytes;  // The same in every launch of a kernel on a device.

  PhasedGrid(Long wanted_blocks, int shared_bytes = 0) : wanted_blocks(wanted_blocks), shared_bytes(shared_bytes) {}
};

// With as many of the wanted blocks as fit.
template <auto kKernel, class... Arguments>
void launch_phases(const Context& context, PhasedGrid grid, const Arguments&... arguments) {
  if (only_counts_launch(context)) return;
  static std::array<std::atomic<int>, kMaxDevices> resident_blocks{};
  std::atomic<int>& resident = resident_blocks[context.device_index];
  if (resident == 0) {
    int each = 0;
    allow_shared_bytes(context, kKernel, grid.shared_bytes);
    check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kKernel, kPhasedThreads, grid.shared_bytes));
    resident = lesser(each * device_attribute(context, cudaDevAttrMultiProcessorCount), kMostPhasedBlocks);
  }
  // A stream may be confined to a part of the device.
  for (Long blocks = clamped<Long>(grid.wanted_blocks, 1, resident);; blocks /= 2) {
    const cudaError_t error = try_launch(context, kKernel, {blocks, kPhasedThreads, std::size_t(grid.shared_bytes)},
                                         /*is_cooperative=*/true, arguments...);
    if (error != cudaErrorCooperativeLaunchTooLarge || blocks == 1) return check(error);
    cudaGetLastError();
  }
}

}  // namespace millpond::cuda
