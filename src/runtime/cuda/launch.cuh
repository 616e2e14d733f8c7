// Launching kernels, and the index arithmetic that all of them need.
#pragma once

#include <cuda_runtime.h>

#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "core/checks.h"
#include "core/dry_run.h"

namespace millpond::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = ~0u;
// Every architecture gives a block this much shared memory without being asked.
inline constexpr int kSharedBytes = 48 << 10;
// Enough threads to fill a large GPU. A constant, so that the split of a sum depends on the shape alone.
inline constexpr Long kBusyThreads = 128 << 10;

inline void check(cudaError_t error) {
  if (error == cudaSuccess) return;
  cudaGetLastError();  // Or the next call would report it again.
  fail(StatusCode::kDeviceError, "CUDA error: ", cudaGetErrorString(error));
}

inline cudaStream_t stream_of(const Context& context) { return static_cast<cudaStream_t>(context.stream); }

inline int device_attribute(const Context& context, cudaDeviceAttr attribute) {
  int value = 0;
  check(cudaDeviceGetAttribute(&value, attribute, context.device_index));
  return value;
}

// As many of the `wanted` as the device allows a block.
inline int dynamic_shared_bytes(const Context& context, int wanted) {
  if (context.dry_run != nullptr) return wanted;
  return lesser(wanted, device_attribute(context, cudaDevAttrMaxSharedMemoryPerBlockOptin));
}

// Threads may launch a kernel at once, so each must name the same number for it.
template <class... Parameters>
void allow_shared_bytes(const Context& context, void (*kernel)(Parameters...), int bytes) {
  if (bytes > kSharedBytes && context.dry_run == nullptr)
    check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes));
}

struct Grid {
  Long blocks;
  int threads;
  std::size_t shared_bytes = 0;
  int layers = 1;  // Of blocks, counted by blockIdx.y.
};

inline Grid grid_for(Long threads, int per_block) { return {ceil_div<Long>(threads, per_block), per_block}; }

// The first statement of every kernel. From compute capability 9.0, a kernel is launched while the one before it in the
// stream still finishes, and waits here for that one's results. Letting it start any earlier costs more than it saves.
// No pointer may be both const and restricted, or its loads may be moved above this.
__device__ inline void await_turn() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

// devices.cu. Returns the error, for a caller that can mend it.
cudaError_t try_launch(const Context& context, const void* kernel, Grid grid, void** arguments, bool is_cooperative);

template <class... Parameters>
cudaError_t try_launch(const Context& context, void (*kernel)(Parameters...), Grid grid, bool is_cooperative,
                       const std::decay_t<Parameters>&... arguments) {
  void* addresses[] = {const_cast<Parameters*>(&arguments)...};
  return try_launch(context, reinterpret_cast<const void*>(kernel), grid, addresses, is_cooperative);
}

template <class... Parameters, class... Arguments>
void launch(const Context& context, void (*kernel)(Parameters...), Grid grid, const Arguments&... arguments) {
  require(grid.blocks >= 0 && grid.blocks <= kMaxInt, "the problem needs ", grid.blocks,
          " thread blocks, but CUDA allows 2^31 - 1");
  if (grid.blocks == 0 || only_counts_launch(context)) return;
  check(try_launch(context, kernel, grid, /*is_cooperative=*/false, arguments...));
}

inline void clear(const Context& context, void* memory, std::size_t bytes) {
  if (bytes > 0 && !only_counts_launch(context)) check(cudaMemsetAsync(memory, 0, bytes, stream_of(context)));
}

MP_FN bool is_aligned(const void* address, std::size_t bytes) {
  return reinterpret_cast<std::uintptr_t>(address) % bytes == 0;
}

inline int bits_for(Long count) { return count > 1 ? 64 - __builtin_clzl(count - 1) : 0; }

// Divides numbers below 2^31 by a multiplication and a shift.
struct Divider {
  int divisor = 1;
  unsigned multiplier = 1;
  int shift = 0;

  Divider() = default;
  explicit Divider(Long value) : divisor(static_cast<int>(greater<Long>(value, 1))), shift(bits_for(divisor)) {
    multiplier = static_cast<unsigned>((((Long{1} << shift) - divisor) << 32) / divisor + 1);
  }

  __device__ int quotient(int number) const { return (__umulhi(number, multiplier) + number) >> shift; }
  // Takes the lowest digit off a mixed-radix number.
  __device__ int peel(int& number) const {
    const int rest = quotient(number);
    const int digit = number - rest * divisor;
    number = rest;
    return digit;
  }
};

__device__ inline Long global_thread() { return static_cast<Long>(blockIdx.x) * blockDim.x + threadIdx.x; }

template <class T>
__device__ T* dynamic_shared() {
  extern __shared__ uint4 shared_memory[];
  return reinterpret_cast<T*>(shared_memory);
}

// An address in shared memory, held in a register. From compute capability 9.0 the compiler may otherwise read a
// special register to work it out again, even for each load of an inner loop. Some kernels are slower with it, so
// measure.
template <class T>
__device__ T* pinned(T* shared) {
  unsigned address = __cvta_generic_to_shared(shared);
  asm("" : "+r"(address));
  return static_cast<T*>(__cvta_shared_to_generic(address));
}

// The block's one T in shared memory.
template <class T>
__device__ T& pinned_shared() {
  __shared__ T value;
  return *pinned(&value);
}

}  // namespace millpond::cuda
