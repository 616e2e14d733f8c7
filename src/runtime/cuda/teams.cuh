// For work that comes in units of any size: a large unit takes a block, and small ones take a warp each.
#pragma once

#include "runtime/cuda/launch.cuh"

namespace millpond::cuda {

struct Teams {
  int count, size;
  int shared_bytes;  // Of each.

  Teams() = default;
  Teams(Long count, Long threads, Long bytes)
      : count(static_cast<int>(count)),
        size(static_cast<int>(ceil_div<Long>(threads, kWarp) * kWarp)),
        shared_bytes(static_cast<int>(ceil_div<Long>(bytes, sizeof(uint4)) * sizeof(uint4))) {}

  [[nodiscard]] Grid grid() const {
    const int per_block = size == kWarp ? clamped(kSharedBytes / greater(shared_bytes, 1), 1, 4) : 1;
    return {ceil_div(count, per_block), per_block * size, static_cast<std::size_t>(per_block * shared_bytes)};
  }
};

struct Team {
  int number, size, member;
  char* shared;

  __device__ explicit Team(const Teams& teams) : size(teams.size) {
    const int within = size == kWarp ? threadIdx.x / kWarp : 0;
    number = size == kWarp ? blockIdx.x * (blockDim.x / kWarp) + within : blockIdx.x;
    member = threadIdx.x - within * kWarp;
    shared = dynamic_shared<char>() + within * teams.shared_bytes;
  }

  __device__ void sync() const { size == kWarp ? __syncwarp() : __syncthreads(); }

  // The next `count` elements of the team's shared memory. The most aligned type must be taken first.
  template <class T>
  __device__ T* take(int count) {
    T* taken = reinterpret_cast<T*>(shared);
    shared += count * sizeof(T);
    return taken;
  }
};

// A Divider that a kernel can make for itself. Exact for numbers under 2^20.
struct SmallDivider {
  int divisor;
  float inverse;

  __device__ explicit SmallDivider(int value) : divisor(value) { inverse = __fdividef(1, value); }

  __device__ int peel(int& number) const {
    const int rest = (number + 0.5f) * inverse;
    const int digit = number - rest * divisor;
    number = rest;
    return digit;
  }
};

}  // namespace millpond::cuda
