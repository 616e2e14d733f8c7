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

// With kDown x kAcross loads in flight. Past the end of a list its last tap is read again, to keep the loads together,
// but not added.
template <int V, int kDown, int kAcross, class Real, class Load>
__device__ Pack<Real, V> weighted_sum(TapList<Real> rows, TapList<Real> columns, Load load) {
  Pack<Real, V> sum = {};
#pragma unroll 1
  for (int column = 0; column < columns.count; column += kAcross) {
    WeightedTap<Real> across[kAcross];
#pragma unroll
    for (int x = 0; x < kAcross; ++x) across[x] = columns.taps[x == 0 ? column : min(column + x, columns.count - 1)];
#pragma unroll 1
    for (int row = 0; row < rows.count; row += kDown) {
      WeightedTap<Real> down[kDown];
      Pack<Real, V> pixels[kDown][kAcross];
#pragma unroll
      for (int y = 0; y < kDown; ++y) {
        down[y] = rows.taps[y == 0 ? row : min(row + y, rows.count - 1)];
#pragma unroll
        for (int x = 0; x < kAcross; ++x) pixels[y][x] = load(down[y].offset + across[x].offset);
      }
#pragma unroll
      for (int at = 0; at < kDown * kAcross; ++at) {
        const int y = at / kAcross;
        const int x = at % kAcross;
        if ((y == 0 || row + y < rows.count) && (x == 0 || column + x < columns.count))
          cuda::add_scaled(sum, down[y].weight * across[x].weight, pixels[y][x]);
      }
    }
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

// The same by kLanes neighbouring lanes, which take the columns in turn and so read whole sectors. All get the result.
template <class Real, int V, int kInFlight, int kLanes, class Load>
__device__ Winners<Real, V> largest_pixel_together(Range<int> rows, Range<int> columns, int width, Load load) {
  const int lane = threadIdx.x % kLanes;
  const unsigned lanes = ((1u << kLanes) - 1) << (threadIdx.x % cuda::kWarp - lane);
  // A lane that has no column of its own repeats the last.
  columns.begin = max(columns.begin, min(columns.begin + lane, columns.end - 1));
  auto best = largest_pixel<Real, V, kInFlight, kLanes>(rows, columns, width, load);
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      const Real value = __shfl_xor_sync(lanes, best.values[v], distance);
      const int pixel = __shfl_xor_sync(lanes, best.pixels[v], distance);
      if (pixel > best.pixels[v] ? cuda::beats(value, best.values[v]) : !cuda::beats(best.values[v], value))
        best.values[v] = value, best.pixels[v] = pixel;
    }
  }
  return best;
}

}  // namespace millpond::roi
