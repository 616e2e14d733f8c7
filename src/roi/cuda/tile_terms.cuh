// How a block of atomic_tiles.cu adds the outputs of the boxes that it has listed.
#pragma once

#include "roi/cuda/tile_visits.cuh"

namespace millpond::roi::tiled {

// A thread takes this many neighbouring outputs. They often have one winner.
constexpr int kRun = 4;

// What is left of a thread's share of one visit and plane. Outputs are numbered as if they were contiguous.
struct Strand {
  Range<int> outputs = {0, 0};
  int number, plane;
  int origin;  // The output of the first bin.

  __device__ bool is_spent() const { return outputs.begin >= outputs.end; }
};

template <class T>
__device__ Strand strand_numbered(const Params& p, const Tiling<T>& tiling, const Tile& tile, const Visit* visits,
                                  int item) {
  const int nth = tiling.threads_per_plane.peel(item);
  const int plane = tiling.planes.peel(item);
  if (plane >= tile.planes) return {};
  const auto [number, bins] = visits[item];
  const int origin = (number * static_cast<int>(p.channels) + tile.first_plane + plane) * tiling.bins.divisor;
  return {{((origin + bins.begin) & -kRun) + nth * kRun, origin + bins.end}, number, plane, origin};
}

// It starts at a multiple of kRun, so it may overhang its plane's bins at either end.
template <class T>
struct Run {
  Pack<int, kRun> winners;
  cuda::WordsOf<T, kRun> gradients;
  int first_bin, plane;
};

template <class T>
__device__ Run<T> take_run(const Params& p, const Tiling<T>& tiling, const Tile& tile, Strand& strand) {
  const int first = strand.outputs.begin;
  strand.outputs.begin += tiling.threads_per_plane.divisor * kRun;
  Run<T> run;
  run.first_bin = first - strand.origin;
  run.plane = strand.plane;
  const auto bin_at = [&](int t) { return clamped(run.first_bin + t, 0, tiling.bins.divisor - 1); };
  if (first < tiling.dense_winners) {
    run.winners = cuda::load_pack<kRun>(tiling.winners + first);
  } else {
#pragma unroll
    for (int t = 0; t < kRun; ++t) run.winners[t] = tiling.winners[strand.origin + bin_at(t)];
  }
  if (first < tiling.dense_gradients) {
    run.gradients = *reinterpret_cast<const cuda::WordsOf<T, kRun>*>(tiling.gradients + first);
  } else {
    Pack<T, kRun> gradients;
#pragma unroll
    for (int t = 0; t < kRun; ++t)
      gradients[t] = gradient_at(p, tiling, strand.number, tile.first_plane + strand.plane, bin_at(t));
    run.gradients = bit_cast<cuda::WordsOf<T, kRun>>(gradients);
  }
  return run;
}

template <class T>
__device__ void add_run(const Tiling<T>& tiling, const Tile& tile, const Run<T>& run, Sums<T>& sums) {
  const int map_width = tiling.map_width.divisor;
  Pack<int, kRun> cells;
  auto terms = cuda::widen_pack(bit_cast<Pack<T, kRun>>(run.gradients));
#pragma unroll
  for (int t = 0; t < kRun; ++t) {
    const unsigned pixel = run.winners[t] - unsigned(tile.rows.begin * map_width + tile.columns.begin);
    const unsigned y = tiling.map_width.quotient(pixel);
    const unsigned x = pixel - y * map_width;
    const bool counts = (unsigned(run.first_bin + t) < tiling.bins.divisor) &
                        (pixel < tiling.height.divisor * map_width) & (x < tiling.width.divisor);
    cells[t] = run.plane * tiling.pitch + y * tiling.width.divisor + x;
    terms[t] = counts ? terms[t] : 0;
    if (t > 0 && counts & (run.winners[t] == run.winners[t - 1])) terms[t] += terms[t - 1], terms[t - 1] = 0;
  }
  sums.add(cells, terms);
}

// Each thread loads its next run before it adds this one.
template <class T>
__device__ void add_winners(const Params& p, const Tiling<T>& tiling, const Tile& tile, const Visit* visits, int count,
                            Sums<T>& sums) {
  const int items = count * tiling.planes.divisor * tiling.threads_per_plane.divisor;
  int item = threadIdx.x;
  Strand strand;
  const auto has_next = [&] {
    for (; strand.is_spent() && item < items; item += blockDim.x)
      strand = strand_numbered(p, tiling, tile, visits, item);
    return !strand.is_spent();
  };
  if (!has_next()) return;
  Run<T> next = take_run(p, tiling, tile, strand);
#pragma unroll 1
  for (bool goes_on = true; goes_on && !sums.has_failed();) {
    const Run<T> run = next;
    if ((goes_on = has_next())) next = take_run(p, tiling, tile, strand);
    add_run(tiling, tile, run, sums);
  }
}

// The cells of a tile to which one output of ps_roi_pool adds its `term`.
template <class Real>
struct Rectangle {
  int corner, width, cells;
  Real term;
};

template <class T>
__device__ Rectangle<Wide<T>> rectangle_numbered(const Params& p, const Tiling<T>& tiling, const Tile& tile,
                                                 const Visit* visits, int count, int item) {
  const int plane = tiling.planes.peel(item);
  if (item >= count || plane >= tile.planes) return {};
  int channel = tile.first_plane + plane;
  const int bin = tiling.bins.peel(channel);
  const auto [number, bins] = visits[item];
  if (!meets(bins, bin, 1)) return {};
  const Wide<T> gradient = widen(gradient_at(p, tiling, number, channel, bin));
  int row = bin;
  const int column = tiling.bins_x.peel(row);
  const Range<int> down = rounded_bin(kPsPool, tiling.groups.boxes[number].y, row, p.maps[0].height);
  const Range<int> across = rounded_bin(kPsPool, tiling.groups.boxes[number].x, column, p.maps[0].width);
  const int top = max(down.begin, tile.rows.begin);
  const int left = max(across.begin, tile.columns.begin);
  const int width = max(min(across.end, tile.columns.end) - left, 0);
  return {plane * tiling.pitch + (top - tile.rows.begin) * tiling.width.divisor + left - tile.columns.begin, width,
          (min(down.end, tile.rows.end) - top) * width,
          gradient / static_cast<Wide<T>>((down.end - down.begin) * (across.end - across.begin))};
}

template <class T>
__device__ void add_rectangle(const Tiling<T>& tiling, const Rectangle<Wide<T>>& rectangle, int first, int step,
                              Sums<T>& sums) {
  const float per_row = __frcp_rn(rectangle.width);
#pragma unroll 1
  for (int at = first; at < rectangle.cells; at += step) {
    const auto y = static_cast<int>((at + 0.5f) * per_row);  // Exact for as many cells as a tile has.
    sums.template add<1>({rectangle.corner + at + y * (tiling.width.divisor - rectangle.width)}, {rectangle.term});
  }
}

// A lane adds a small rectangle itself, and shares a large one with its warp.
template <class T>
__device__ void add_rectangles(const Params& p, const Tiling<T>& tiling, const Tile& tile, const Visit* visits,
                               int count, Sums<T>& sums) {
  const int lane = cuda::lane_number();
#pragma unroll 1
  for (int item = threadIdx.x; item - lane < count * tiling.planes.divisor; item += blockDim.x) {
    const auto rectangle = rectangle_numbered(p, tiling, tile, visits, count, item);
    const bool is_large = rectangle.cells >= kWarp;
    if (!is_large) add_rectangle(tiling, rectangle, 0, 1, sums);
    for (unsigned lanes = __ballot_sync(cuda::kAllLanes, is_large); lanes != 0; lanes &= lanes - 1)
      add_rectangle(tiling, cuda::shuffle(rectangle, __ffs(lanes) - 1), lane, kWarp, sums);
  }
}

}  // namespace millpond::roi::tiled
