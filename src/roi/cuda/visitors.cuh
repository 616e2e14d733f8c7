// Which boxes meet a tile of the map's gradient, and what a bin weighs on its rows or columns.
#pragma once

#include "roi/cuda/grouping.cuh"
#include "runtime/cuda/peers.cuh"

namespace millpond::roi {

inline constexpr int kTileWarps = 8;
inline constexpr int kTileThreads = kTileWarps * cuda::kWarp;
inline constexpr int kOffersPerThread = 2;
inline constexpr int kMostVisitors = (kOffersPerThread + 1) * kTileThreads;

// Fills `visitors`, in order, with the boxes from the front of `pending` that pass `visits(box)`, and returns their
// number. It stops early when there are enough to keep the block busy.
template <class Real, class Test>
__device__ int list_visitors(const Groups<Real>& groups, Range<unsigned>& pending, int* visitors, Test visits) {
  __shared__ int found[kTileWarps];
  const int warp = threadIdx.x / cuda::kWarp;
  int count = 0;
  for (; pending.begin < pending.end && count <= kTileThreads; pending.begin += kOffersPerThread * kTileThreads) {
    int numbers[kOffersPerThread];
    unsigned votes[kOffersPerThread];
    int in_warp = 0;
#pragma unroll
    for (int offer = 0; offer < kOffersPerThread; ++offer) {
      const unsigned at = pending.begin + (warp * kOffersPerThread + offer) * cuda::kWarp + cuda::lane_number();
      numbers[offer] = groups.order[min(at, pending.end - 1)];
      votes[offer] = visits(groups.boxes[numbers[offer]]) & (at < pending.end);
    }
#pragma unroll
    for (unsigned& vote : votes) in_warp += __popc(vote = __ballot_sync(cuda::kAllLanes, vote));
    if (cuda::lane_number() == 0) found[warp] = in_warp;
    __syncthreads();
    int position = count;
#pragma unroll
    for (int other = 0; other < kTileWarps; ++other) {
      position += other < warp ? found[other] : 0;
      count += found[other];
    }
#pragma unroll
    for (int offer = 0; offer < kOffersPerThread; ++offer) {
      if (votes[offer] >> cuda::lane_number() & 1)
        visitors[position + __popc(votes[offer] & cuda::lanes_below())] = numbers[offer];
      position += __popc(votes[offer]);
    }
    __syncthreads();
  }
  return count;
}

// bin_weight, for up to 32 pixels from `first` at once. Adds to `weights`, and returns a bit for each that it changed.
template <class Real>
__device__ unsigned weigh_pixels(int method, BoxAxis<Real> axis, int bin, int size, int first, int count,
                                 Real* weights) {
  unsigned touched = 0;
  const auto add = [&](int pixel, Real weight) {
    if (weight == 0 || static_cast<unsigned>(pixel - first) >= count) return;
    weights[pixel - first] += weight;
    touched |= 1u << (pixel - first);
  };
  if (is_rounded(method)) {
    const Range<int> pixels = rounded_bin(method, axis, bin, size);
    const Real share = 1 / static_cast<Real>(pixels.end - pixels.begin);
    for (int pixel = max(pixels.begin, first); pixel < min(pixels.end, first + count); ++pixel) add(pixel, share);
  } else {
    const Real share = 1 / static_cast<Real>(axis.samples);
    const Range<int> near = samples_near(axis, bin, static_cast<Real>(first - 1), static_cast<Real>(first + count));
    for (int sample = near.begin; sample < near.end; ++sample) {
      const Tap<Real> tap = tap_at(sample_position(axis, bin, sample), size);
      add(tap.low, tap.weights[0] * share);
      add(tap.low + 1, tap.weights[1] * share);
    }
  }
  return touched;
}

}  // namespace millpond::roi
