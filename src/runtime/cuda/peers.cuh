// Lets a warp add to a table that it alone owns, in a fixed order: lanes with equal keys combine before one writes.
#pragma once

#include <functional>

#include "runtime/cuda/launch.cuh"
#include "runtime/cuda/pack.cuh"

namespace millpond::cuda {

__device__ inline int lane_number() { return threadIdx.x % kWarp; }
__device__ inline unsigned lanes_below() { return (1u << lane_number()) - 1; }

template <class T>
__device__ T shuffle(const T& value, int from_lane) {
  auto words = bit_cast<Pack<unsigned, sizeof(T) / 4>>(value);
#pragma unroll
  for (int word = 0; word < int{sizeof(T) / 4}; ++word) words[word] = __shfl_sync(kAllLanes, words[word], from_lane);
  return bit_cast<T>(words);
}

// Every lane gets the result, so `join` must not care about order.
template <class Int, class Join>
__device__ Int join_over_warp(Int value, Join join) {
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2)
    value = join(value, __shfl_xor_sync(kAllLanes, value, distance));
  return value;
}

__device__ inline int sum_over_warp(int value) { return join_over_warp(value, std::plus<>()); }

__device__ inline unsigned sum_over_lanes_below(unsigned value) {
  unsigned sum = value;
#pragma unroll
  for (int distance = 1; distance < kWarp; distance *= 2) {
    const unsigned lower = __shfl_up_sync(kAllLanes, sum, distance);
    sum += lane_number() >= distance ? lower : 0;
  }
  return sum - value;
}

// In shared memory. A barrier must lie between two sums.
template <int kThreads>
struct BlockScan {
  unsigned by_warp[kThreads / kWarp];

  __device__ unsigned sum_over_threads_below(unsigned value) {
    const int warp = threadIdx.x / kWarp;
    const unsigned within_warp = sum_over_lanes_below(value);
    if (lane_number() == kWarp - 1) by_warp[warp] = within_warp + value;
    __syncthreads();
    return within_warp + sum_over_warp(lane_number() < warp ? by_warp[lane_number()] : 0);
  }
};

// The last lane whose `first` is at most this lane's `wanted`. The firsts start at 0 and do not fall.
template <class Int>
__device__ int last_lane_within(Int first, Int wanted) {
  int lane = 0;
#pragma unroll
  for (int step = kWarp / 2; step > 0; step /= 2)
    lane += __shfl_sync(kAllLanes, first, lane + step) <= wanted ? step : 0;
  return lane;
}

// The active lanes whose key equals this lane's, or this lane alone if it is not active.
__device__ inline unsigned peers_of(unsigned key, bool active) {
  const unsigned peers = __match_any_sync(kAllLanes, key) & __ballot_sync(kAllLanes, active);
  return active ? peers : 1u << lane_number();
}

// The same by one vote per bit, which has the higher throughput for keys of up to ten bits.
__device__ inline unsigned peers_of(unsigned key, int key_bits, bool active) {
  unsigned peers = __ballot_sync(kAllLanes, active);
#pragma unroll 4
  for (int bit = 0; bit < key_bits; ++bit) {
    const bool is_set = key >> bit & 1;
    const unsigned set = __ballot_sync(kAllLanes, is_set);
    peers &= is_set ? set : ~set;
  }
  return active ? peers : 1u << lane_number();
}

// Combines the values of each set of peers in lane order, as a tree. Returns true in the lane that holds the result.
template <class T, class Combine>
__device__ bool combine_peers(unsigned peers, T& value, Combine combine) {
  unsigned rank = __popc(peers & lanes_below());
  const bool leads = rank == 0;
  unsigned later = peers & ~lanes_below() << 1;
  while (__any_sync(kAllLanes, later != 0)) {
    const T next = shuffle(value, __ffs(later) - 1);
    if (later != 0) value = combine(value, next);
    const bool absorbed = rank % 2 == 1;
    later &= ~__ballot_sync(kAllLanes, absorbed);
    if (absorbed) later = 0;
    rank /= 2;
  }
  return leads;
}

}  // namespace millpond::cuda
