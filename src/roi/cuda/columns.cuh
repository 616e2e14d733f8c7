// A run of bins down one column of a box, for the few channels that `load` reads of a pixel. Each row of pixels is
// reduced across the column once, and kept in registers for all the bins that share it.
#pragma once

#include <climits>

#include "roi/cuda/bin_maxima.cuh"

namespace millpond::roi {

inline constexpr int kNoRow = INT_MIN;

template <int V, int kInFlight, class Real, class Load>
__device__ Pack<Real, V> weighted_row(int row_offset, TapList<Real> columns, Load load) {
  Pack<Real, V> sum = {};
  const WeightedTap<Real>* taps = columns.taps;
#pragma unroll 1
  for (int left = columns.count; left > 0; left -= kInFlight, taps += kInFlight) {
    Real weights[kInFlight];
    decltype(load(0)) pixels[kInFlight];
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      if (t >= left) continue;
      const WeightedTap<Real> tap = taps[t];
      weights[t] = tap.weight;
      pixels[t] = load(row_offset + tap.offset);
    }
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      if (t < left) cuda::add_scaled(sum, weights[t], cuda::widen_pack(pixels[t]));
    }
  }
  return sum;
}

// Calls `emit(bin, mean)` for each bin of `run`. A bin's first sample reads no row before the last two that were read.
template <int V, int kInFlight, class Real, class Load, class Emit>
__device__ void average_down_column(Lists<Real> rows, Range<int> run, TapList<Real> columns, Load load, Emit emit) {
  Pack<Real, V> older = {}, newer = {};
  Pack<Real, V> sum = {};
  int older_row = kNoRow, newer_row = kNoRow;
  TapList<Real> down = rows.of(run.begin);
  for (;;) {
    WeightedTap<Real> row;
    for (;; ++down.taps, --down.count) {  // As far as the two rows at hand reach.
      while (down.count == 0) {
        emit(run.begin, sum);
        if (++run.begin == run.end) return;
        sum = {};
        down = rows.of(run.begin);
      }
      row = *down.taps;
      if (row.offset == newer_row) {
        cuda::add_scaled(sum, row.weight, newer);
      } else if (row.offset == older_row) {
        cuda::add_scaled(sum, row.weight, older);
      } else {
        break;
      }
    }
    older = newer, older_row = newer_row;
    newer = weighted_row<V, kInFlight>(row.offset, columns, load), newer_row = row.offset;
  }
}

// Of `count` pixels, at least one, that `load(x)` reads.
template <class Best, int kInFlight, class Load>
__device__ Best largest_in_row(int count, Load load) {
  Best best(/*is_empty=*/false);
#pragma unroll 1
  for (int x = 0; x < count; x += kInFlight) {
    decltype(load(0)) pixels[kInFlight];
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      if (t == 0 || x + t < count) pixels[t] = load(x + t);
    }
#pragma unroll
    for (int t = 0; t < kInFlight; ++t) {
      if (t == 0 || x + t < count) best.offer(Best(pixels[t]), x + t);
    }
  }
  return best;
}

// Calls `emit(bin, winners)` for each bin of `run`, with the first largest in row-major order of what `load(y, x)`
// reads. A bin shares at most its first row with the bins before it.
template <class Best, int kInFlight, class Load, class Emit>
__device__ void maximize_down_column(const Range<int>* rows, Range<int> run, Range<int> columns, int width, Load load,
                                     Emit emit) {
  const auto rows_of = [&](int bin) { return columns.begin < columns.end ? rows[bin] : Range<int>{0, 0}; };
  Range<int> down = rows_of(run.begin);
  Best best(down.begin >= down.end), in_row = best;
  for (int y = down.begin, row_at_hand = kNoRow;; row_at_hand = y) {
    for (;; ++y) {
      while (y >= down.end) {
        emit(run.begin, best.winners(down.begin < down.end ? down.begin * width + columns.begin : -1, width));
        if (++run.begin == run.end) return;
        down = rows_of(run.begin);
        best = Best(down.begin >= down.end);
        y = down.begin;
      }
      if (y != row_at_hand) break;
      best.offer(in_row, (y - down.begin) * Best::row_step(width));
    }
    in_row =
        largest_in_row<Best, kInFlight>(columns.end - columns.begin, [&](int x) { return load(y, columns.begin + x); });
  }
}

}  // namespace millpond::roi
