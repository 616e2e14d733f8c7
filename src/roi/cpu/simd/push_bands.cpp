// The gradients of the ROI operators, with lanes along the channels.
// Owner:      a task owns a band of rows of a slab of one image's channels, sums it in a tile, and rounds it once.
// Repeatable: it adds the boxes in row order, and their bins in row-major order, wherever the bands are cut.
// Cost:       each band that a box meets lists its taps again.
#include "roi/cpu/simd/box_taps.h"
#include "roi/portable/backward.h"

namespace millpond::roi::tuned {
namespace {

using namespace simd;

// Vectors are interleaved in it; scalars each have a plane, unless the map interleaves just these.
template <class W>
struct Tile {
  W* cells;
  Range<Long> rows;
  Long z, y, x, lane;  // Strides.

  [[nodiscard]] MP_FN bool has_row(Long row) const { return row >= rows.begin && row < rows.end; }
  [[nodiscard]] MP_FN W* at(Long row, Long column) const { return cells + (row - rows.begin) * y + column * x; }
};

// Leaves each bin only its rows within the tile, counted from there. Returns the bins that have any.
template <class W>
Range<Long> keep_rows(const AxisTaps<W>& rows, const Tile<W>& tile) {
  Range<Long> kept = {rows.bins, 0};
  for (int bin = 0; bin < rows.bins; ++bin) {
    Range<int>& span = rows.spans[bin];
    const int end = span.end;
    span.end = span.begin;
    for (int at = span.begin; at < end; ++at) {
      const WeightedTap<W> tap = rows.taps[at];
      if (!tile.has_row(tap.offset)) continue;
      rows.taps[span.end++] = {static_cast<int>((tap.offset - tile.rows.begin) * tile.y), tap.weight};
      kept = {lesser<Long>(kept.begin, bin), bin + 1};
    }
  }
  return kept;
}

template <int U, int N, bool kIs3d, class W>
void spread_bins(const W* gradients, const BoxTaps<W> taps, int slice, Range<Long> bin_rows, W* first, Long step) {
  for (Long i = bin_rows.begin; i < bin_rows.end; ++i) {
    const Range<int> rows = taps.y.spans[i];
    for (int j = 0; j < taps.x.bins; ++j, gradients += U * N) {
      const Range<int> columns = taps.x.spans[j];
      Vec<W, N> gradient[U];
      for (int u = 0; u < U; ++u) gradient[u] = load<N>(gradients + u * N);
      for_each_slice<kIs3d>(taps.z, slice, [&](int offset, W deep) MP_INLINED {
        for (int column = columns.begin; column < columns.end; ++column) {
          const WeightedTap<W> across = taps.x.taps[column];
          for (int row = rows.begin; row < rows.end; ++row) {
            const WeightedTap<W> down = taps.y.taps[row];
            W* cell = first + offset + down.offset + across.offset;
            for (int u = 0; u < U; ++u, cell += (N > 1 ? N : step))
              store<N>(cell, add_scaled(load<N>(cell), deep * down.weight * across.weight, gradient[u]));
          }
        }
      });
    }
  }
}

template <int U, int N, class W>
void spread_rotated_bins(const W* gradients, const Params& p, const Map map, const Box<W> box, const Tile<W> tile,
                         Long lane) {
  const W share = 1 / samples_per_bin(box);
  for (Bin bin = {0, 0, 0}; bin.y < p.bins_y; ++bin.y) {
    for (bin.x = 0; bin.x < p.bins_x; ++bin.x, gradients += U * N) {
      const SampleRanges near = samples_over(box, bin, map);
      Vec<W, N> gradient[U];
      for (int u = 0; u < U; ++u) gradient[u] = load<N>(gradients + u * N) * share;
      for (int y = near.y.begin; y < near.y.end; ++y) {
        for (int x = near.x.begin; x < near.x.end; ++x) {
          for_each_corner(map, sample_point(box, bin, y, x), [&](Long row, Long column, W weight) MP_INLINED {
            if (!tile.has_row(row)) return;
            W* cell = tile.at(row, column) + lane * tile.lane;
            for (int u = 0; u < U; ++u, cell += (N > 1 ? N : tile.lane))
              store<N>(cell, add_scaled(load<N>(cell), weight, gradient[u]));
          });
        }
      }
    }
  }
}

template <int N, class W>
void add_box(const Tasks& tasks, const Task& task, const Tile<W>& tile, Long number, const BoxTaps<W>& taps,
             W* gradients) {
  const Problem& problem = *tasks.problem;
  const Params& p = problem.params;
  const Box<W>& box = static_cast<const Box<W>*>(tasks.boxes)[number];
  Range<Long> bin_rows = {0, p.bins_y};
  if (separates(p.method)) {
    taps.y.list(p, box.y, tasks.map().height, 1);
    bin_rows = keep_rows(taps.y, tile);
    if (bin_rows.begin >= bin_rows.end) return;
    taps.x.list(p, box.x, tasks.map().width, tile.x);
    if (p.is_3d != 0) taps.z.list(p, box.z, tasks.map().depth, tile.z);
  }
  for (int slice = 0; slice < p.bins_z; ++slice) {
    for_each_group<N>(ceil_div<Long>(task.channels, N) * N, [&](auto vectors, Long lane) MP_INLINED {
      constexpr int U = vectors();
      const Range<Long> channels = {task.first_channel + lane,
                                    task.first_channel + lesser(lane + U * N, task.channels)};
      load_tile(bins_block(problem, taps, number, channels, slice, bin_rows), gradients, U * N);
      if (p.method == kAlignRotated) return spread_rotated_bins<U, N>(gradients, p, tasks.map(), box, tile, lane);
      (p.is_3d != 0 ? spread_bins<U, N, true, W> : spread_bins<U, N, false, W>)(gradients, taps, slice, bin_rows,
                                                                                tile.cells + lane * tile.lane,
                                                                                tile.lane);
    });
  }
}

// For roi_align's maxima, where each channel names a sample of its own.
template <class T, class W = Wide<T>>
void add_winning_samples(const Tasks& tasks, const Task& task, const Tile<W> tile, Long number) {
  const Params& p = tasks.problem->params;
  const Map map = tasks.map();
  const Box<W> box = static_cast<const Box<W>*>(tasks.boxes)[number];
  const int* winners = tasks.problem->winners + (number * p.channels + task.first_channel) * bins_per_box(&p);
  const T* gradients = static_cast<const T*>(tasks.problem->pooled) + number * p.k + task.first_channel * p.c;
  for (Bin bin = {0, 0, 0}; bin.y < p.bins_y; ++bin.y) {
    for (bin.x = 0; bin.x < p.bins_x; ++bin.x, ++winners) {
      const SampleRanges near = samples_over(box, bin, map);
      for (Long lane = 0; lane < task.channels; ++lane) {
        const W gradient = load<1>(gradients + lane * p.c + bin.y * p.y + bin.x * p.x);
        for_each_corner(map, winning_sample(box, bin, near, winners[lane * bins_per_box(&p)]),
                        [&](Long row, Long column, W weight) MP_INLINED {
                          if (tile.has_row(row)) tile.at(row, column)[lane * tile.lane] += weight * gradient;
                        });
      }
    }
  }
}

// For planes of ps_roi_pool, whose one bin is a rectangle of equal weights and needs no lists.
template <class T, class W = Wide<T>>
MP_FN void add_rectangle(const Tasks& tasks, const Task& task, const Tile<W>& tile, Long number,
                         const BoxTaps<W>& taps) {
  const Rectangle<W> bin(tasks, task, taps, number);
  const T* gradient = static_cast<const T*>(tasks.problem->pooled) + bin.output;
  for (Long lane = 0; lane < task.channels; ++lane, gradient += tasks.problem->params.c) {
    const W share = load<1>(gradient) * bin.weight;
    for (Long y = greater<Long>(bin.rows.begin, tile.rows.begin); y < lesser<Long>(bin.rows.end, tile.rows.end); ++y) {
      W* cells = tile.cells + lane * tile.lane + (y - tile.rows.begin) * tile.y;
      for (Long x = bin.columns.begin; x < bin.columns.end; ++x) cells[x] += share;
    }
  }
}

// For roi_pool, whose outputs each name their pixel.
template <class T, class W = Wide<T>>
void add_winners(const Tasks& tasks, const Task& task, const Tile<W> tile, Long number) {
  const Params& p = tasks.problem->params;
  const auto first = static_cast<unsigned>(tile.rows.begin * tasks.map().width);
  const auto pixels = static_cast<unsigned>((tile.rows.end - tile.rows.begin) * tasks.map().width);
  Extent depth = {1, 0};
  Extent rows = {p.bins_y, p.y};
  Extent columns = {p.bins_x, p.x};
  merge_extents(depth, rows, columns);
  const int* winner = tasks.problem->winners + (number * p.channels + task.first_channel) * bins_per_box(&p);
  W elsewhere = 0;
  for (Long lane = 0; lane < task.channels; ++lane) {
    W* cells = tile.cells + lane * tile.lane;
    for (Long row = 0; row < rows.length; ++row) {
      const T* gradient = static_cast<const T*>(tasks.problem->pooled) + number * p.k +
                          (task.first_channel + lane) * p.c + row * rows.stride;
      update_in_batches(
          columns.length,
          [&]() MP_INLINED {
            const unsigned pixel = static_cast<unsigned>(*winner++) - first;
            return pixel < pixels ? cells + pixel * tile.x : &elsewhere;
          },
          [&](W* cell) MP_INLINED {
            *cell += load<1>(gradient);
            gradient += columns.stride;
          });
    }
  }
}

template <class T>
void sum_band(const Tasks& tasks, const Task& task, char* scratch) {
  using W = Wide<T>;
  constexpr int N = kLanes<W>;
  const Map& map = tasks.map();
  const Range<Long> rows = {task.part * tasks.band_rows(),
                            lesser<Long>((task.part + 1) * tasks.band_rows(), map.height)};
  const Long slice = (rows.end - rows.begin) * map.width;
  const Long pixels = map.depth * slice;
  const bool has_vectors = tasks.lanes != Lanes::kStrided;
  const Long lanes = has_vectors ? ceil_div<Long>(task.channels, N) * N : task.channels;
  const bool has_pixels = map.c == 1 && map.x == lanes && tasks.problem->params.method != kPsPool;
  const bool interleaves = has_vectors || has_pixels;
  const Long width = interleaves ? lanes : 1;
  const Tile<W> tile = {take<W>(scratch, pixels * lanes), rows, slice * width, map.width * width, width,
                        interleaves ? 1 : pixels};
  const BoxTaps<W> taps(tasks, task, scratch);
  __builtin_memset(tile.cells, 0, pixels * lanes * sizeof(W));

  const Range<Long> boxes = tasks.boxes_of(task.image);
  for (Long at = boxes.begin; at < boxes.end; ++at) {
    const Long number = tasks.order[at];
    if (!meets(static_cast<const Box<W>*>(tasks.boxes)[number].rows, rows.begin,
               static_cast<int>(rows.end - rows.begin)))
      continue;
    if (tasks.problem->params.method == kPool) {
      add_winners<T>(tasks, task, tile, number);
    } else if (tasks.problem->params.method == kAlignMax) {
      add_winning_samples<T>(tasks, task, tile, number);
    } else if (tasks.problem->params.method == kPsPool && !has_vectors) {
      add_rectangle<T>(tasks, task, tile, number, taps);
    } else {
      (has_vectors ? add_box<N, W> : add_box<1, W>)(tasks, task, tile, number, taps, reinterpret_cast<W*>(scratch));
    }
  }

  Block block = map_block(tasks, task, rows);
  if (interleaves) return store_tile(tile.cells, width, block);
  block.lanes.length = 1;
  for (Long lane = 0; lane < lanes; ++lane, block.offset += block.lanes.stride)
    store_tile(tile.cells + lane * pixels, 1, block);
}

}  // namespace

template <cpu::Isa>
void PushBandsJob::run(Range<Long> tasks, char* scratch) const {
  with_float(problem->dtype, [&](auto element) {
    for (Long task = tasks.begin; task < tasks.end; ++task) sum_band<decltype(element)>(*this, at(task), scratch);
  });
}
template void PushBandsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::roi::tuned
