// One bin of a forward pass, for the few channels that `load(offset)` reads of a pixel.
#pragma once

#include "roi/cuda/kernels.cuh"
#include "roi/tap_lists.h"
#include "runtime/cuda/maxima.cuh"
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

  // Lists `bin` of the axis as this one's `nth`. `stride` is that of what the taps will index.
  template <bool kTakesMax>
  __device__ void fill(int nth, int method, BoxAxis<Real> axis, int bin, int size, int stride) const {
    spans[nth] = kTakesMax ? rounded_bin(kPool, axis, bin, size)
                           : Range<int>{0, list_taps(method, axis, bin, size, stride, room, taps + nth * room)};
  }
};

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

// Calls `visit(y, x, pixel)` in row-major order for what `load(y, x)` reads in every kStep-th column, with kInFlight
// loads in flight. Past the end the last pixel is visited again.
template <int kInFlight, int kStep = 1, class Load, class Visit>
__device__ void scan_bin(Range<int> rows, Range<int> columns, Load load, Visit visit) {
  int y = rows.begin;
  int x = columns.begin;
#pragma unroll 1
  for (int left = max(rows.end - y, 0) * ceil_div(max(columns.end - x, 0), kStep); left > 0; left -= kInFlight) {
    decltype(load(0, 0)) pixels[kInFlight];
    int2 places[kInFlight];
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      pixels[t] = load(y, x);
      places[t] = {x, y};
      if ((kInFlight == 1 || t + 1 < left) && (x += kStep) >= columns.end) x = columns.begin, ++y;
    }
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) visit(places[t].y, places[t].x, pixels[t]);
  }
}

template <class Element, int V>
struct Winners {
  Pack<Element, V> values;
  Pack<int, V> pixels;
};

template <class Real, int V, int kInFlight, int kStep = 1, class Load>
__device__ Winners<Real, V> largest_pixel(Range<int> rows, Range<int> columns, int width, Load load) {
  const bool is_empty = rows.begin >= rows.end || columns.begin >= columns.end;
  Winners<Real, V> best;
#pragma unroll
  for (int v = 0; v < V; ++v) {
    best.values[v] = is_empty ? 0 : -infinity();
    best.pixels[v] = is_empty ? -1 : rows.begin * width + columns.begin;
  }
  scan_bin<kInFlight, kStep>(rows, columns, load, [&](int y, int x, const Pack<Real, V>& values) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (cuda::beats(values[v], best.values[v])) best.values[v] = values[v], best.pixels[v] = y * width + x;
    }
  });
  return best;
}

// The same by kLanes lanes, which all get the result.
template <class Real, int V, int kInFlight, int kLanes, class Load>
__device__ Winners<Real, V> largest_pixel_together(Range<int> rows, Range<int> columns, int width, Load load) {
  const BinLanes<kLanes> lanes;
  // A lane that has no column of its own repeats the last.
  columns.begin = max(columns.begin, min(columns.begin + lanes.own, columns.end - 1));
  auto best = largest_pixel<Real, V, kInFlight, kLanes>(rows, columns, width, load);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const Real value = __shfl_xor_sync(lanes.mask, best.values[v], distance);
      const int pixel = __shfl_xor_sync(lanes.mask, best.pixels[v], distance);
      if (pixel > best.pixels[v] ? cuda::beats(value, best.values[v]) : !cuda::beats(best.values[v], value))
        best.values[v] = value, best.pixels[v] = pixel;
    }
  }
  return best;
}

}  // namespace millpond::roi
