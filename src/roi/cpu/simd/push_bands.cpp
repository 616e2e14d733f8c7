// The gradients of the upright ROI operators, with lanes along the channels.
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
  Long y, x, lane;  // Strides.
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
      if (tap.offset < tile.rows.begin || tap.offset >= tile.rows.end) continue;
      rows.taps[span.end++] = {static_cast<int>((tap.offset - tile.rows.begin) * tile.y), tap.weight};
      kept = {lesser<Long>(kept.begin, bin), bin + 1};
    }
  }
  return kept;
}

template <int U, int N, class W>
void spread_bins(const W* gradients, const BoxTaps<W> taps, Range<Long> bin_rows, W* first, Long step) {
  for (Long i = bin_rows.begin; i < bin_rows.end; ++i) {
    const Range<int> rows = taps.y.spans[i];
    for (int j = 0; j < taps.x.bins; ++j, gradients += U * N) {
      const Range<int> columns = taps.x.spans[j];
      Vec<W, N> gradient[U];
      for (int u = 0; u < U; ++u) gradient[u] = load<N>(gradients + u * N);
      for (int column = columns.begin; column < columns.end; ++column) {
        const WeightedTap<W> across = taps.x.taps[column];
        for (int row = rows.begin; row < rows.end; ++row) {
          const WeightedTap<W> down = taps.y.taps[row];
          W* cell = first + down.offset + across.offset;
          for (int u = 0; u < U; ++u, cell += (N > 1 ? N : step))
            store<N>(cell, add_scaled(load<N>(cell), down.weight * across.weight, gradient[u]));
        }
      }
    }
  }
}

template <int N, class W>
void add_box(const Tasks& tasks, const Task& task, const Tile<W>& tile, Long number, const BoxTaps<W>& taps,
             W* gradients) {
  const Problem& problem = *tasks.problem;
  const Box<W>& box = static_cast<const Box<W>*>(tasks.boxes)[number];
  taps.y.list(problem.params, box.y, tasks.map().height, 1);
  const Range<Long> bin_rows = keep_rows(taps.y, tile);
  if (bin_rows.begin >= bin_rows.end) return;
  taps.x.list(problem.params, box.x, tasks.map().width, tile.x);
  for_each_group<N>(ceil_div<Long>(task.channels, N) * N, [&](auto vectors, Long lane) MP_INLINED {
    constexpr int U = vectors();
    const Range<Long> channels = {task.first_channel + lane, task.first_channel + lesser(lane + U * N, task.channels)};
    load_tile(bins_block(problem, taps, number, channels, bin_rows), gradients, U * N);
    spread_bins<U, N>(gradients, taps, bin_rows, tile.cells + lane * tile.lane, tile.lane);
  });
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
  const Long pixels = (rows.end - rows.begin) * map.width;
  const bool has_vectors = tasks.lanes != Lanes::kStrided;
  const Long lanes = has_vectors ? ceil_div<Long>(task.channels, N) * N : task.channels;
  const bool has_pixels = map.c == 1 && map.x == lanes && tasks.problem->params.method != kPsPool;
  const bool interleaves = has_vectors || has_pixels;
  const Long width = interleaves ? lanes : 1;
  const Tile<W> tile = {take<W>(scratch, pixels * lanes), rows, map.width * width, width, interleaves ? 1 : pixels};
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
