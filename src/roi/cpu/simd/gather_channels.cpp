// The upright ROI operators, forward, with lanes along the channels.
// Owner:      a task owns a slab of the channels of some of one image's boxes.
// Repeatable: each lane takes its bin's pixels in row-major order.
// Cost:       weights separate into rows and columns, so a box's geometry is two short lists. The output runs along the
//             bins, so results are turned in a small tile.
#include "roi/cpu/simd/box_taps.h"
#include "runtime/cpu/simd/maxima.h"

namespace millpond::roi::tuned {
namespace {

using namespace simd;

// Channels of the map or of its tile.
template <class T>
struct Planes {
  const T* first;
  Long y, x, lane;  // Strides.
};

// Positions in `order`.
MP_FN Range<Long> boxes_of_part(const Tasks& tasks, const Task& task) {
  const Range<Long> all = tasks.boxes_of(task.image);
  const Long share = ceil_div(all.end - all.begin, tasks.parts);
  return {all.begin + task.part * share, lesser(all.begin + (task.part + 1) * share, all.end)};
}

template <int U, int N, class T, class W = Wide<T>>
void average_bins(const T* first, Long step, const BoxTaps<W> taps, W* results) {
  for (int i = 0; i < taps.y.bins; ++i) {
    const Range<int> rows = taps.y.spans[i];
    for (int j = 0; j < taps.x.bins; ++j, results += U * N) {
      const Range<int> columns = taps.x.spans[j];
      Vec<W, N> sums[U] = {};
      for (int row = rows.begin; row < rows.end; ++row) {
        const WeightedTap<W> down = taps.y.taps[row];
        for (int column = columns.begin; column < columns.end; ++column) {
          const WeightedTap<W> across = taps.x.taps[column];
          const T* pixel = first + down.offset + across.offset;
          for (int u = 0; u < U; ++u)
            sums[u] = add_scaled(sums[u], down.weight * across.weight, load<N>(pixel + u * (N > 1 ? N : step)));
        }
      }
      for (int u = 0; u < U; ++u) store<N>(results + u * N, sums[u]);
    }
  }
}

template <int U, int N, bool kTracks, class T, class W = Wide<T>>
void largest_of_bins(const Planes<T> planes, int width, const BoxTaps<W> taps, W* results, Rank<W>* positions) {
  for (int i = 0; i < taps.y.bins; ++i) {
    const Range<int> rows = taps.y.spans[i];
    for (int j = 0; j < taps.x.bins; ++j, results += U * N, positions += U * N) {
      const Range<int> columns = taps.x.spans[j];
      const bool is_empty = rows.begin >= rows.end || columns.begin >= columns.end;
      Vec<W, N> best[U];
      Vec<Rank<W>, N> winners[U];
      take_largest<U, N, kTracks>(best, winners,
                                  numbered<N, W>(is_empty ? -1 : Long{rows.begin} * width + columns.begin),
                                  [&](auto offer) MP_INLINED {
                                    for (Long y = rows.begin; y < rows.end; ++y) {
                                      for (Long x = columns.begin; x < columns.end; ++x)
                                        offer(planes.first + y * planes.y + x * planes.x, N > 1 ? N : planes.lane,
                                              numbered<N, W>(y * width + x));
                                    }
                                  });
      for (int u = 0; u < U; ++u) {
        store<N>(results + u * N, is_empty ? Vec<W, N>{} : best[u]);
        if (kTracks) store_bits(positions + u * N, winners[u]);
      }
    }
  }
}

// For planes of ps_roi_pool, whose one bin is a rectangle of equal weights and needs no lists.
template <class T>
void average_rectangles(const Tasks& tasks, const Task& task, Planes<T> planes, char* scratch) {
  using W = Wide<T>;
  const BoxTaps<W> taps(tasks, task, scratch);
  const Range<Long> boxes = boxes_of_part(tasks, task);
  for (Long at = boxes.begin; at < boxes.end; ++at) {
    const Rectangle<W> bin(tasks, task, taps, tasks.order[at]);
    T* result = static_cast<T*>(tasks.problem->pooled) + bin.output;
    for (Long lane = 0; lane < task.channels; ++lane, result += tasks.problem->params.c) {
      W total = 0;
      for (Long y = bin.rows.begin; y < bin.rows.end; ++y) {
        const T* row = planes.first + lane * planes.lane + y * planes.y;
        W sum = 0;
        for (Long x = bin.columns.begin; x < bin.columns.end; ++x) sum += load<1>(row + x * planes.x);
        total += sum;
      }
      store<1>(result, total * bin.weight);
    }
  }
}

// `planes` starts at the task's first channel, and has `lanes`, which is at least a vector.
template <int N, class T>
void pool_boxes(const Tasks& tasks, const Task& task, Planes<T> planes, Long lanes, char* scratch) {
  using W = Wide<T>;
  const Problem& problem = *tasks.problem;
  const Params& p = problem.params;
  const BoxTaps<W> taps(tasks, task, scratch);
  W* results = take<W>(scratch, Long{taps.y.bins} * taps.x.bins * kGroup * N);
  auto* positions = reinterpret_cast<Rank<W>*>(scratch);
  const Range<Long> boxes = boxes_of_part(tasks, task);
  for (Long at = boxes.begin; at < boxes.end; ++at) {
    const Long number = tasks.order[at];
    const Box<W>& box = static_cast<const Box<W>*>(tasks.boxes)[number];
    taps.y.list(p, box.y, tasks.map().height, planes.y);
    taps.x.list(p, box.x, tasks.map().width, planes.x);
    for_each_group<N>(lanes, [&](auto vectors, Long lane) MP_INLINED {
      constexpr int U = vectors();
      const Planes<T> some = {planes.first + lane * planes.lane, planes.y, planes.x, planes.lane};
      if (p.method != kPool) {
        average_bins<U, N>(some.first, planes.lane, taps, results);
      } else if (p.has_winners != 0) {
        largest_of_bins<U, N, true>(some, tasks.map().width, taps, results, positions);
      } else {
        largest_of_bins<U, N, false>(some, tasks.map().width, taps, results, positions);
      }
      const Range<Long> channels = {task.first_channel + lane,
                                    task.first_channel + lesser(lane + U * N, task.channels)};
      Block block = bins_block(problem, taps, number, channels, {0, taps.y.bins});
      store_tile(results, U * N, block);
      if (p.has_winners == 0) return;
      block.data = problem.winners;
      block.dtype = DType::kInt32;
      store_tile(positions, U * N, block);
    });
  }
}

template <class T>
void pool_task(const Tasks& tasks, const Task& task, char* scratch) {
  using W = Wide<T>;
  constexpr int N = kLanes<W>;
  const Map& map = tasks.map();
  const Range<Long> boxes = boxes_of_part(tasks, task);
  if (boxes.begin >= boxes.end) return;
  const Block block = map_block(tasks, task, {0, map.height});
  const Planes<T> planes = {static_cast<const T*>(block.data) + block.offset, map.y, map.x, block.lanes.stride};
  if (tasks.lanes == Lanes::kStrided && tasks.problem->params.method == kPsPool && task.channels < kGroup)
    return average_rectangles(tasks, task, planes, scratch);
  if (tasks.lanes == Lanes::kStrided) return pool_boxes<1>(tasks, task, planes, task.channels, scratch);
  if (tasks.lanes == Lanes::kAdjacent) return pool_boxes<N>(tasks, task, planes, task.channels, scratch);
  const Long width = ceil_div<Long>(task.channels, N) * N;
  const Long pixel = task.maps * width;
  W* tile = take<W>(scratch, Long{map.height} * map.width * pixel);
  load_tile(block, tile, width);
  for (Task one = task; one.own_bin < task.own_bin + task.maps; ++one.own_bin, tile += width)
    pool_boxes<N, W>(tasks, one, {tile, map.width * pixel, pixel, 1}, width, scratch);
}

}  // namespace

template <cpu::Isa>
void GatherChannelsJob::run(Range<Long> tasks, char* scratch) const {
  with_float(problem->dtype, [&](auto element) {
    for (Long task = tasks.begin; task < tasks.end; ++task) pool_task<decltype(element)>(*this, at(task), scratch);
  });
}
template void GatherChannelsJob::run<kIsa>(Range<Long>, char*) const;

}  // namespace millpond::roi::tuned
