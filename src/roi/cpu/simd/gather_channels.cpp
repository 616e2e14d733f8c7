// The ROI operators, forward, with lanes along the channels.
// Owner:      a task owns a slab of the channels of some of one image's boxes.
// Repeatable: each lane takes its bin's pixels, or its samples, in row-major order.
// Cost:       upright weights separate by axis, so a box's geometry is a short list for each. The output runs along the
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
  Long z, y, x, lane;  // Strides.
};

// Positions in `order`.
MP_FN Range<Long> boxes_of_part(const Tasks& tasks, const Task& task) {
  const Range<Long> all = tasks.boxes_of(task.image);
  const Long share = ceil_div(all.end - all.begin, tasks.parts);
  return {all.begin + task.part * share, lesser(all.begin + (task.part + 1) * share, all.end)};
}

template <int U, int N, bool kIs3d, class T, class W = Wide<T>>
void average_bins(const T* first, Long step, const BoxTaps<W> taps, int slice, W* results) {
  for (int i = 0; i < taps.y.bins; ++i) {
    const Range<int> rows = taps.y.spans[i];
    for (int j = 0; j < taps.x.bins; ++j, results += U * N) {
      const Range<int> columns = taps.x.spans[j];
      Vec<W, N> sums[U] = {};
      for_each_slice<kIs3d>(taps.z, slice, [&](int offset, W deep) MP_INLINED {
        for (int row = rows.begin; row < rows.end; ++row) {
          const WeightedTap<W> down = taps.y.taps[row];
          for (int column = columns.begin; column < columns.end; ++column) {
            const WeightedTap<W> across = taps.x.taps[column];
            const T* pixel = first + offset + down.offset + across.offset;
            for (int u = 0; u < U; ++u)
              sums[u] =
                  add_scaled(sums[u], deep * down.weight * across.weight, load<N>(pixel + u * (N > 1 ? N : step)));
          }
        }
      });
      for (int u = 0; u < U; ++u) store<N>(results + u * N, sums[u]);
    }
  }
}

// scan_samples, for the mean of a rotated bin or the largest sample of an upright one.
template <int U, int N, class T, class W = Wide<T>>
void sample_bins(const Planes<T> planes, const Params& p, const Map map, const Box<W> box, W* results,
                 Rank<W>* positions) {
  using V = Vec<W, N>;
  const bool takes_max = p.method == kAlignMax;
  const Long step = N > 1 ? N : planes.lane;
  for (Bin bin = {0, 0, 0}; bin.y < p.bins_y; ++bin.y) {
    for (bin.x = 0; bin.x < p.bins_x; ++bin.x, results += U * N, positions += U * N) {
      const SampleRanges near = samples_over(box, bin, map);
      V found[U] = {};
      Vec<Rank<W>, N> winners[U];
      for (int u = 0; u < U; ++u) winners[u] = splat<N>(Rank<W>{-1});
      Rank<W> number = 0;
      for (int y = near.y.begin; y < near.y.end; ++y) {
        for (int x = near.x.begin; x < near.x.end; ++x, ++number) {
          V values[U] = {};
          for_each_corner(map, sample_point(box, bin, y, x), [&](Long row, Long column, W weight) MP_INLINED {
            const T* pixel = planes.first + row * planes.y + column * planes.x;
            // Not fused, so that a near tie has the same winner on every back end.
            for (int u = 0; u < U; ++u) values[u] += weight * load<N>(pixel + u * step);
          });
          for (int u = 0; u < U; ++u) {
            // NOLINTNEXTLINE(misc-redundant-expression): NaN takes over.
            const auto takes = values[u] > found[u] || values[u] != values[u] || winners[u] < 0;
            if (takes_max) winners[u] = takes ? splat<N>(number) : winners[u];
            found[u] = takes_max ? (takes ? values[u] : found[u]) : found[u] + values[u];
          }
        }
      }
      const W least = takes_max && has_samples_off_map(map, box, bin) ? 0 : -infinity();
      for (int u = 0; u < U; ++u) {
        store<N>(results + u * N, takes_max ? (found[u] < least ? V{} : found[u]) : found[u] / samples_per_bin(box));
        store_bits(positions + u * N, found[u] < least ? splat<N>(Rank<W>{-1}) : winners[u]);
      }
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

constexpr int kLeastRowsOfATallBin = 2;

// The same for tall bins of one plane, with lanes along its rows: a vector of columns is reduced downwards first.
// Results are `step` apart.
template <class T, class W = Wide<T>>
void largest_of_tall_bins(const T* plane, Long row_stride, int width, const BoxTaps<W> taps, int step, W* results,
                          Rank<W>* positions) {
  constexpr int N = kLanes<W>;
  for (int i = 0; i < taps.y.bins; ++i) {
    const Range<int> rows = taps.y.spans[i];
    W values[N];
    Rank<W> row_starts[N];
    int first = -N;  // The column that those begin at.
    const auto reduce_columns = [&]() MP_INLINED {
      Vec<W, N> best[1];
      Vec<Rank<W>, N> winners[1];
      take_largest<1, N, true>(best, winners, numbered<N, W>(Long{rows.begin} * width), [&](auto offer) MP_INLINED {
        for (Long y = rows.begin; y < rows.end; ++y)
          offer(plane + y * row_stride + first, N, numbered<N, W>(y * width));
      });
      store_bits(values, best[0]), store_bits(row_starts, winners[0]);
    };
    for (int j = 0; j < taps.x.bins; ++j, results += step, positions += step) {
      Winner<W> best = {0, -1};
      for (int x = taps.x.spans[j].begin; rows.begin < rows.end && x < taps.x.spans[j].end; ++x) {
        if (x < first || x >= first + N) first = lesser(x, width - N), reduce_columns();
        const Winner<W> column = {values[x - first], static_cast<int>(row_starts[x - first]) + x};
        // Only ties, NaN and the first column need the whole rule.
        if (best.position < 0 || !(column.value < best.value || column.value > best.value))
          best = kept_of<W>(best, column);
        const int overtakes = -int{column.value > best.value};
        best = {column.value > best.value ? column.value : best.value,
                (column.position & overtakes) | (best.position & ~overtakes)};
      }
      *results = best.value, *positions = best.position;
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
template <int N, bool kIsUpright, class T>
void pool_each_box(const Tasks& tasks, const Task& task, Planes<T> planes, Long lanes, char* scratch) {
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
    if (kIsUpright || separates(p.method)) {
      taps.y.list(p, box.y, tasks.map().height, planes.y);
      taps.x.list(p, box.x, tasks.map().width, planes.x);
    }
    if (!kIsUpright && p.is_3d != 0) taps.z.list(p, box.z, tasks.map().depth, planes.z);
    for (int slice = 0; slice < (kIsUpright ? 1 : p.bins_z); ++slice) {
      for_each_group<N>(lanes, [&](auto vectors, Long lane) MP_INLINED {
        constexpr int U = vectors();
        const Planes<T> some = {planes.first + lane * planes.lane, planes.z, planes.y, planes.x, planes.lane};
        if (!kIsUpright && !separates(p.method)) {
          sample_bins<U, N>(some, p, tasks.map(), box, results, positions);
        } else if (!kIsUpright) {
          average_bins<U, N, true>(some.first, planes.lane, taps, slice, results);
        } else if (p.method != kPool) {
          average_bins<U, N, false>(some.first, planes.lane, taps, slice, results);
        } else if (N == 1 && planes.x == 1 && tasks.map().width >= kLanes<W> && box.y.bin >= kLeastRowsOfATallBin) {
          for (int u = 0; u < U; ++u)
            largest_of_tall_bins(some.first + u * some.lane, some.y, tasks.map().width, taps, U, results + u,
                                 positions + u);
        } else if (p.has_winners != 0) {
          largest_of_bins<U, N, true>(some, tasks.map().width, taps, results, positions);
        } else {
          largest_of_bins<U, N, false>(some, tasks.map().width, taps, results, positions);
        }
        const Range<Long> channels = {task.first_channel + lane,
                                      task.first_channel + lesser(lane + U * N, task.channels)};
        Block block = bins_block(problem, taps, number, channels, slice, {0, taps.y.bins});
        store_tile(results, U * N, block);
        if (p.has_winners == 0) return;
        block.data = problem.winners;
        block.dtype = DType::kInt32;
        store_tile(positions, U * N, block);
      });
    }
  }
}

// A position-sensitive box is a single bin, so the upright 2-D operators have a loop without the others' tests.
template <int N, class T>
void pool_boxes(const Tasks& tasks, const Task& task, Planes<T> planes, Long lanes, char* scratch) {
  const Params& p = tasks.problem->params;
  (separates(p.method) && p.is_3d == 0 ? pool_each_box<N, true, T> : pool_each_box<N, false, T>)(tasks, task, planes,
                                                                                                 lanes, scratch);
}

template <class T>
void pool_task(const Tasks& tasks, const Task& task, char* scratch) {
  using W = Wide<T>;
  constexpr int N = kLanes<W>;
  const Map& map = tasks.map();
  const Range<Long> boxes = boxes_of_part(tasks, task);
  if (boxes.begin >= boxes.end) return;
  const Block block = map_block(tasks, task, {0, map.height});
  const Planes<T> planes = {static_cast<const T*>(block.data) + block.offset, map.z, map.y, map.x, block.lanes.stride};
  if (tasks.lanes == Lanes::kStrided && tasks.problem->params.method == kPsPool && task.channels < kGroup)
    return average_rectangles(tasks, task, planes, scratch);
  if (tasks.lanes == Lanes::kStrided) return pool_boxes<1>(tasks, task, planes, task.channels, scratch);
  if (tasks.lanes == Lanes::kAdjacent) return pool_boxes<N>(tasks, task, planes, task.channels, scratch);
  const Long width = ceil_div<Long>(task.channels, N) * N;
  const Long pixel = task.maps * width;
  const Long slice = Long{map.height} * map.width * pixel;
  W* tile = take<W>(scratch, map.depth * slice);
  load_tile(block, tile, width);
  for (Task one = task; one.own_bin < task.own_bin + task.maps; ++one.own_bin, tile += width)
    pool_boxes<N, W>(tasks, one, {tile, slice, map.width * pixel, pixel, 1}, width, scratch);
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
