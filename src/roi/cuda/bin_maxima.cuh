// The largest pixel of one bin of roi_pool, for the few channels that `load(y, x)` reads of a pixel.
#pragma once

#include "roi/cuda/bins.cuh"
#include "runtime/cuda/maxima.cuh"

namespace millpond::roi {

template <class Element, int V>
struct Winners {
  Pack<Element, V> values;
  Pack<int, V> pixels;
};

// The largest values of V channels so far, and their places within a bin.
template <class Real, int V>
struct Maxima {
  Pack<Real, V> values;
  Pack<int, V> places = {};

  __device__ explicit Maxima(const Pack<Real, V>& pixel) : values(pixel) {}
  __device__ explicit Maxima(bool is_empty) {
#pragma unroll
    for (int v = 0; v < V; ++v) values[v] = is_empty ? 0 : -infinity();
  }
  __device__ static int row_step(int width) { return width; }

  __device__ void move_by(int distance) {
#pragma unroll
    for (int v = 0; v < V; ++v) places[v] += distance;
  }

  __device__ void offer(Maxima later, int distance) {
    later.move_by(distance);
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (cuda::beats(later.values[v], values[v])) values[v] = later.values[v], places[v] = later.places[v];
    }
  }

  __device__ Winners<Real, V> winners(int corner, int /*width*/) const {
    Maxima moved = *this;
    moved.move_by(corner);
    return {values, moved.places};
  }
};

// The same with 16-bit values left two to a register. A place is then a byte for each axis.
template <class T, int V>
struct PairedMaxima {
  static constexpr int kLargestBin = 250;
  static constexpr unsigned kBothHalves = 0x10001;
  Pack<unsigned, V / 2> values, places = {};

  __device__ explicit PairedMaxima(const Pack<T, V>& pixel) : values(bit_cast<Pack<unsigned, V / 2>>(pixel)) {}
  __device__ explicit PairedMaxima(bool is_empty) {
#pragma unroll
    for (int r = 0; r < V / 2; ++r) values[r] = is_empty ? 0 : lowest<T>().bits * kBothHalves;
  }
  __device__ static int row_step(int /*width*/) { return 256; }

  __device__ void offer(const PairedMaxima& later, int distance) {
#pragma unroll
    for (int r = 0; r < V / 2; ++r) {
      const unsigned wins = cuda::beating_halves<T>(later.values[r], values[r]);
      values[r] = cuda::blend(wins, later.values[r], values[r]);
      places[r] = cuda::blend(wins, later.places[r] + distance * kBothHalves, places[r]);
    }
  }

  __device__ Winners<T, V> winners(int corner, int width) const {
    Winners<T, V> found{bit_cast<Pack<T, V>>(values)};
    const auto bytes = bit_cast<Pack<Byte, 2 * V>>(places);
#pragma unroll
    for (int v = 0; v < V; ++v) found.pixels[v] = corner + bytes[2 * v + 1] * width + bytes[2 * v];
    return found;
  }
};

// Reads every kStep-th column, in row-major order. Past the end it offers the last pixel again.
template <class Best, int kInFlight, int kStep = 1, class Load>
__device__ auto largest_in_bin(Range<int> rows, Range<int> columns, int width, Load load) {
  const int count = max(rows.end - rows.begin, 0) * ceil_div(max(columns.end - columns.begin, 0), kStep);
  Best best(/*is_empty=*/count == 0);
  int y = rows.begin;
  int x = columns.begin;
#pragma unroll 1
  for (int left = count; left > 0; left -= kInFlight) {
    decltype(load(0, 0)) pixels[kInFlight];
    int places[kInFlight];
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      pixels[t] = load(y, x);
      places[t] = (y - rows.begin) * Best::row_step(width) + x - columns.begin;
      if ((kInFlight == 1 || t + 1 < left) && (x += kStep) >= columns.end) x = columns.begin, ++y;
    }
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) best.offer(Best(pixels[t]), places[t]);
  }
  return best.winners(count == 0 ? -1 : rows.begin * width + columns.begin, width);
}

// The same by kLanes lanes, which all get the result.
template <class Real, int V, int kInFlight, int kLanes, class Load>
__device__ Winners<Real, V> largest_in_bin_together(Range<int> rows, Range<int> columns, int width, Load load) {
  const BinLanes<kLanes> lanes;
  // A lane that has no column of its own repeats the last.
  columns.begin = max(columns.begin, min(columns.begin + lanes.own, columns.end - 1));
  auto best = largest_in_bin<Maxima<Real, V>, kInFlight, kLanes>(rows, columns, width, load);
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
