// One bin of a forward pass, for the few channels that `load(offset)` reads of a pixel.
#pragma once

#include "roi/cuda/kernels.cuh"
#include "roi/tap_lists.h"
#include "runtime/cuda/pack.cuh"

namespace millpond::roi {

using cuda::Pack;

template <class Real>
struct TapList {
  const WeightedTap<Real>* taps;
  int count;
};

// For each row of bins, or each column: its taps, or for roi_pool its pixels.
template <class Real>
struct Lists {
  WeightedTap<Real>* taps;
  Range<int>* spans;
  int room;  // For each bin.

  __device__ TapList<Real> of(int bin) const { return {taps + bin * room, spans[bin].end}; }
};

// Some bins of one axis to be listed. `stride` is that of what their taps will index.
template <class Real>
struct AxisToList {
  Lists<Real> lists;
  Range<int> bins;
  int stride;
};

// For each `member` of a team of `size` threads.
template <bool kTakesMax, class Real>
__device__ void fill_lists(int method, const Map& map, const Box<Real>& box, AxisToList<Real> rows,
                           AxisToList<Real> columns, int member, int size) {
  const int height = rows.bins.end - rows.bins.begin;
  for (int at = member; at < height + columns.bins.end - columns.bins.begin; at += size) {
    const bool is_row = at < height;
    const auto [lists, bins, stride] = is_row ? rows : columns;
    const BoxAxis<Real> axis = is_row ? box.y : box.x;
    const int nth = is_row ? at : at - height;
    const int pixels = is_row ? map.height : map.width;
    lists.spans[nth] = kTakesMax ? rounded_bin(kPool, axis, bins.begin + nth, pixels)
                                 : Range<int>{0, list_taps(method, axis, bins.begin + nth, pixels, stride, lists.room,
                                                           lists.taps + nth * lists.room)};
  }
}

// The kLanes neighbouring lanes that share a bin. They take its columns in turn, and so read whole sectors.
template <int kLanes>
struct BinLanes {
  int own = threadIdx.x % kLanes;
  unsigned mask = ((1u << kLanes) - 1) << (threadIdx.x % cuda::kWarp - own);
};

// The next kCount of every kStep-th tap from `first`. Past the end of the list its last is repeated.
template <int kCount, int kStep = 1, class Real>
__device__ Pack<WeightedTap<Real>, kCount> next_taps(TapList<Real> list, int first) {
  Pack<WeightedTap<Real>, kCount> taps;
#pragma unroll
  for (int t = 0; t < kCount; ++t) taps[t] = list.taps[t == 0 ? first : min(first + t * kStep, list.count - 1)];
  return taps;
}

// Adds the first `rows` x `columns` of these taps. The rest are read too, to keep the loads together.
template <class Real, int V, int kDown, int kAcross, class Load>
__device__ void add_taps(Pack<Real, V>& sum, const Pack<WeightedTap<Real>, kDown>& down, int rows,
                         const Pack<WeightedTap<Real>, kAcross>& across, int columns, Load load) {
  Pack<Real, V> pixels[kDown * kAcross];
#pragma unroll
  for (int at = 0; at < kDown * kAcross; ++at)
    pixels[at] = load(down[at / kAcross].offset + across[at % kAcross].offset);
#pragma unroll
  for (int at = 0; at < kDown * kAcross; ++at) {
    const int y = at / kAcross;
    const int x = at % kAcross;
    if ((y == 0 || y < rows) && (x == 0 || x < columns))
      cuda::add_scaled(sum, down[y].weight * across[x].weight, pixels[at]);
  }
}

// With kDown x kAcross loads in flight.
template <int V, int kDown, int kAcross, class Real, class Load>
__device__ Pack<Real, V> weighted_sum(TapList<Real> rows, TapList<Real> columns, Load load) {
  Pack<Real, V> sum = {};
#pragma unroll 1
  for (int column = 0; column < columns.count; column += kAcross) {
    const auto across = next_taps<kAcross>(columns, column);
#pragma unroll 1
    for (int row = 0; row < rows.count; row += kDown)
      add_taps(sum, next_taps<kDown>(rows, row), rows.count - row, across, columns.count - column, load);
  }
  return sum;
}

// The same by kLanes lanes, which all get the result. They finish a row while its sectors are in the cache.
template <int V, int kDown, int kAcross, int kLanes, class Real, class Load>
__device__ Pack<Real, V> weighted_sum_together(TapList<Real> rows, TapList<Real> columns, Load load) {
  const BinLanes<kLanes> lanes;
  Pack<Real, V> sum = {};
#pragma unroll 1
  for (int row = 0; row < rows.count; row += kDown) {
    const auto down = next_taps<kDown>(rows, row);
#pragma unroll 1
    for (int column = lanes.own; column < columns.count; column += kAcross * kLanes) {
      add_taps(sum, down, rows.count - row, next_taps<kAcross, kLanes>(columns, column),
               ceil_div(columns.count - column, kLanes), load);
    }
  }
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
#pragma unroll
    for (int v = 0; v < V; ++v) sum[v] += __shfl_xor_sync(lanes.mask, sum[v], distance);
  }
  return sum;
}

}  // namespace millpond::roi
