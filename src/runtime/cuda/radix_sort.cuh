// A stable radix sort in one launch, with the making of its keys and the use of its results. CUB's takes a dozen, which
// is most of the time of a short sort.
// Owner:      a block owns a stretch of the pairs. In each pass it counts their digits, learns from the other blocks'
//             counts where its pairs of each digit go, and moves them there.
// Repeatable: a stable sort has one result.
// Cost:       two or three barriers for every nine bits. Keys that are in order already are only read.
#pragma once

#include "runtime/cuda/cooperative.cuh"
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/peers.cuh"
#include "runtime/sorting.h"

namespace millpond::cuda {
namespace radix {

inline constexpr int kThreads = kPhasedThreads;
inline constexpr int kWarps = kThreads / kWarp;
inline constexpr int kDigitBits = 9;
inline constexpr int kDigits = 1 << kDigitBits;
static_assert(kDigits == kThreads, "thread d looks after digit d");
inline constexpr int kPairsPerThread = 8;
inline constexpr int kTile = kPairsPerThread * kThreads;

struct Pairs {
  unsigned* keys;
  unsigned* numbers;
};

struct Ledger {
  unsigned counts[kMostPhasedBlocks][kDigits];
  unsigned totals[kDigits];
  unsigned is_in_order[kMostPhasedBlocks];
};

struct Sort {
  int count, passes, digit_bits;  // No passes if it is short.
  Pairs first, second;            // The passes go back and forth between these.
  Ledger* ledger;
};

struct Digit {
  int shift, bits;

  __device__ unsigned of(unsigned key) const { return key >> shift & ((1u << bits) - 1); }
};

struct Shared {
  union {
    unsigned counts[kDigits];
    unsigned short by_warp[kWarps][kDigits];
    uint2 pairs[kTile];  // A tile in the order of its digits.
  };
  unsigned tile_starts[kDigits];
  unsigned offsets[kDigits];  // From a pair's place in the tile to its place among all.
  BlockScan<kThreads> scan;

  __device__ unsigned sum_over_lower_digits(unsigned count) {
    const unsigned sum = scan.sum_over_threads_below(count);
    __syncthreads();
    return sum;
  }
};

__device__ inline Range<int> stretch_of(int block, int count) {
  const int length = ceil_div<int>(count, gridDim.x * kWarp) * kWarp;
  return {min(block * length, count), min((block + 1) * length, count)};
}

__device__ inline void count_digits(const Sort& sort, const unsigned* keys, Digit digit, Shared& shared) {
  const Range<int> own = stretch_of(blockIdx.x, sort.count);
  shared.counts[threadIdx.x] = 0;
  __syncthreads();
  bool is_in_order = true;
#pragma unroll 4
  for (int at = own.begin + threadIdx.x; at < own.end; at += kThreads) {
    atomicAdd(&shared.counts[digit.of(keys[at])], 1);
    is_in_order &= keys[max(at - 1, own.begin)] <= keys[at];
  }
  is_in_order = __syncthreads_and(is_in_order);
  sort.ledger->counts[blockIdx.x][threadIdx.x] = shared.counts[threadIdx.x];
  if (threadIdx.x == 0) sort.ledger->is_in_order[blockIdx.x] = is_in_order;
}

__device__ inline bool all_are_in_order(const Sort& sort, const unsigned* keys) {
  const Range<int> stretch = stretch_of(threadIdx.x, sort.count);
  return __syncthreads_and(stretch.begin == stretch.end || (sort.ledger->is_in_order[threadIdx.x] != 0 &&
                                                            keys[max(stretch.begin - 1, 0)] <= keys[stretch.begin]));
}

// Replaces each block's count of a digit by that of the blocks before it. A warp takes a digit.
__device__ inline void add_up_blocks(Ledger& ledger, Digit digit) {
  constexpr int kBlocksPerLane = kMostPhasedBlocks / kWarp;
  const int first = lane_number() * kBlocksPerLane;
  for (int value = threadIdx.x / kWarp * gridDim.x + blockIdx.x; value < 1 << digit.bits; value += gridDim.x * kWarps) {
    unsigned counts[kBlocksPerLane];
    unsigned own = 0;
#pragma unroll
    for (int n = 0; n < kBlocksPerLane; ++n)
      own += counts[n] = first + n < gridDim.x ? ledger.counts[first + n][value] : 0;
    unsigned before = sum_over_lanes_below(own);
#pragma unroll
    for (int n = 0; n < kBlocksPerLane; before += counts[n++]) {
      if (first + n < gridDim.x) ledger.counts[first + n][value] = before;
    }
    if (lane_number() == kWarp - 1) ledger.totals[value] = before;
  }
}

// Where the block's first pair of this thread's digit goes.
__device__ inline unsigned first_place(Ledger& ledger, Digit digit, Shared& shared) {
  constexpr int kFewBlocks = 64;  // Each reads the counts of all sooner than it would pass another barrier.
  const bool exists = threadIdx.x < 1 << digit.bits;
  unsigned before = 0;
  unsigned total = 0;
  if (gridDim.x > kFewBlocks) {
    add_up_blocks(ledger, digit);
    end_phase();
    before = ledger.counts[blockIdx.x][threadIdx.x];
    total = exists ? ledger.totals[threadIdx.x] : 0;
  } else if (exists) {
#pragma unroll 16
    for (int block = 0; block < gridDim.x; ++block) {
      const unsigned count = ledger.counts[block][threadIdx.x];
      before += block < blockIdx.x ? count : 0;
      total += count;
    }
  }
  return shared.sum_over_lower_digits(total) + before;
}

// Orders the tile in shared memory first, so that pairs of one digit are written side by side. Advances `place`.
__device__ inline void move_tile(Pairs from, Pairs to, Range<int> tile, Digit digit, unsigned& place, Shared& shared) {
  const int warp = threadIdx.x / kWarp;
  const int turns = ceil_div(tile.end - tile.begin, kThreads);
  const auto position = [&](int turn) { return tile.begin + (warp * turns + turn) * kWarp + lane_number(); };
  const auto exists = [&](int turn) { return turn < turns && position(turn) < tile.end; };
  uint2 pairs[kPairsPerThread];
#pragma unroll
  for (int n = 0; n < kPairsPerThread; ++n)
    pairs[n] = exists(n) ? uint2{from.keys[position(n)], from.numbers[position(n)]} : uint2{};

  // Each pair's rank among its warp's pairs of that digit.
  for (int value = lane_number(); value < 1 << digit.bits; value += kWarp) shared.by_warp[warp][value] = 0;
  unsigned ranks[kPairsPerThread];
#pragma unroll
  for (int n = 0; n < kPairsPerThread; ++n) {
    if (n >= turns) break;
    unsigned short& seen = shared.by_warp[warp][digit.of(pairs[n].x)];
    const unsigned peers = peers_of(digit.of(pairs[n].x), digit.bits, exists(n));
    __syncwarp();
    ranks[n] = seen + __popc(peers & lanes_below());
    __syncwarp();
    if (exists(n) && peers >> lane_number() == 1) seen = ranks[n] + 1;
  }
  __syncthreads();

  // And then among all of the tile's.
  unsigned count = 0;
  if (threadIdx.x < 1 << digit.bits) {
#pragma unroll
    for (int other = 0; other < kWarps; ++other) {
      const unsigned theirs = shared.by_warp[other][threadIdx.x];
      shared.by_warp[other][threadIdx.x] = count;
      count += theirs;
    }
  }
  const unsigned start = shared.sum_over_lower_digits(count);
  shared.tile_starts[threadIdx.x] = start;
  shared.offsets[threadIdx.x] = place - start;
  place += count;
  __syncthreads();
#pragma unroll
  for (int n = 0; n < kPairsPerThread; ++n) {
    if (exists(n)) ranks[n] += shared.by_warp[warp][digit.of(pairs[n].x)] + shared.tile_starts[digit.of(pairs[n].x)];
  }
  __syncthreads();

#pragma unroll
  for (int n = 0; n < kPairsPerThread; ++n) {
    if (exists(n)) shared.pairs[ranks[n]] = pairs[n];
  }
  __syncthreads();
#pragma unroll 4
  for (int at = threadIdx.x; at < tile.end - tile.begin; at += kThreads) {
    const uint2 pair = shared.pairs[at];
    to.keys[at + shared.offsets[digit.of(pair.x)]] = pair.x;
    to.numbers[at + shared.offsets[digit.of(pair.x)]] = pair.y;
  }
  __syncthreads();
}

__device__ inline void run_passes(const Sort& sort, Shared& shared) {
  const Range<int> own = stretch_of(blockIdx.x, sort.count);
  for (int pass = 0; pass < sort.passes; ++pass) {
    const Pairs from = pass % 2 == 0 ? sort.first : sort.second;
    const Pairs to = pass % 2 == 0 ? sort.second : sort.first;
    const Digit digit{pass * sort.digit_bits, sort.digit_bits};
    count_digits(sort, from.keys, digit, shared);
    end_phase();
    if (pass == 0 && all_are_in_order(sort, from.keys)) {
      if (sort.passes % 2 == 0) return;
      for_each_in_grid(sort.count, [&](int at) { to.keys[at] = from.keys[at], to.numbers[at] = at; });
      return end_phase();
    }
    unsigned place = first_place(*sort.ledger, digit, shared);
    const int tile = ceil_div(own.end - own.begin, greater(ceil_div(own.end - own.begin, kTile), 1));
    for (int first = own.begin; first < own.end; first += tile)
      move_tile(from, to, {first, min(first + tile, own.end)}, digit, place, shared);
    end_phase();
  }
}

// A short sort needs no passes: a pair's place is the number of pairs that come before it. A warp counts them for a
// few of its block's pairs.
inline constexpr int kMostCountedPairs = 2 * kTile;

__device__ inline void place_by_counting(const Sort& sort, Shared& shared) {
  constexpr int kAtOnce = 4;
  auto* keys = reinterpret_cast<unsigned*>(shared.pairs);
  end_phase();
#pragma unroll 8
  for (int at = threadIdx.x; at < sort.count; at += kThreads) keys[at] = sort.first.keys[at];
  __syncthreads();
  const Range<int> own = stretch_of(blockIdx.x, sort.count);
  for (int first = own.begin + threadIdx.x / kWarp * kAtOnce; first < own.end; first += kWarps * kAtOnce) {
    const auto pair_at = [&](int at) { return static_cast<unsigned long long>(keys[at]) << 32 | at; };
    unsigned long long pairs[kAtOnce];
    int before[kAtOnce] = {};
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) pairs[n] = pair_at(min(first + n, own.end - 1));
#pragma unroll 4
    for (int other = lane_number(); other < sort.count; other += kWarp) {
#pragma unroll
      for (int n = 0; n < kAtOnce; ++n) before[n] += pair_at(other) < pairs[n];
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      const int place = sum_over_warp(before[n]);
      if (lane_number() == n && first + n < own.end)
        sort.second.keys[place] = pairs[n] >> 32, sort.second.numbers[place] = first + n;
    }
  }
}

template <class Fill, class After>
__global__ void __launch_bounds__(kThreads, 2)
    radix_sort(const Sort sort, const __grid_constant__ Fill fill, const __grid_constant__ After after) {
  await_turn();
  const Range<int> own = stretch_of(blockIdx.x, sort.count);
  for (int at = own.begin + threadIdx.x; at < own.end; at += kThreads) fill.run(at);
  __shared__ Shared shared;
  sort.passes > 0 ? run_passes(sort, shared) : place_by_counting(sort, shared);
  if (sort.passes == 0 && after.count > 0) end_phase();
  for_each_in_grid(after.count, [&](Long id) { after.run(id); });
}

// Beyond this CUB's passes, which read each pair once less, make up for its launches. On an H100, this sort and CUB's
// take 21 and 39 us for 5,000 pairs, 166 and 160 us for 2.3 million, and 636 and 523 us for 8 million.
inline constexpr Long kMostPairs = 1 << 22;

}  // namespace radix

template <class Fill, class After>
void sort_between(Launcher& launcher, const SortJob& job, const Fill& fill, const After& after) {
  if (job.count == 0 || job.count > radix::kMostPairs || forced_kernel() == "portable")
    return sort_in_turn(launcher, job, fill, after);
  const bool is_short = job.count <= radix::kMostCountedPairs;
  const int passes = ceil_div(job.key_bits(), radix::kDigitBits);
  radix::Sort sort{static_cast<int>(job.count), is_short ? 0 : passes,        ceil_div(job.key_bits(), passes),
                   {job.keys, job.numbers},     {job.sorted_keys, job.order}, static_cast<radix::Ledger*>(job.scratch)};
  if (!is_short && passes % 2 == 0) std::swap(sort.first, sort.second);
  const auto filling = fill(sort.first.keys, sort.first.numbers);
  launch_phases<radix::radix_sort<std::decay_t<decltype(filling)>, After>>(
      launcher.context(),
      greater(ceil_div<Long>(job.count, is_short ? 2 * kWarp : 2 * radix::kThreads),
              ceil_div<Long>(after.count, 2 * radix::kThreads)),
      sort, filling, after);
}

}  // namespace millpond::cuda
