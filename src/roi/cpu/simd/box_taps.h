// One box's tap lists, and its task's part of the tensors.
#pragma once

#include "roi/cpu/jobs.h"
#include "roi/tap_lists.h"
#include "runtime/cpu/simd/tiles.h"

namespace millpond::roi::tuned {
inline namespace MILLPOND_ISA {

// Along one axis, for the bins that a task has of each box.
template <class Real>
struct AxisTaps {
  int first_bin, bins;
  WeightedTap<Real>* taps;
  Range<int>* spans;  // Of each bin: its part of `taps`, or for roi_pool its pixels.

  MP_FN void list(const Params& p, BoxAxis<Real> axis, int size, Long stride) const {
    const int room = taps_per_bin(p.method, axis, p.sampling_ratio, size);
    for (int bin = 0, used = 0; bin < bins; ++bin) {
      const int begin = used;
      if (p.method != kPool)
        used += list_taps(p.method, axis, first_bin + bin, size, static_cast<int>(stride), room, taps + used);
      spans[bin] = p.method == kPool ? rounded_bin(kPool, axis, bin, size) : Range<int>{begin, used};
    }
  }
};

template <class Real>
struct BoxTaps {
  AxisTaps<Real> y, x;
  AxisTaps<Real> z = {0, 1, nullptr, nullptr};  // Listed only in 3-D.

  MP_FN BoxTaps(const Tasks& tasks, const Task& task, char*& scratch) {
    const Params& p = tasks.problem->params;
    const bool one_bin = is_position_sensitive(p.method);
    const auto along = [&](Long own, int bins) MP_INLINED {
      return AxisTaps<Real>{static_cast<int>(own), one_bin ? 1 : bins,
                            simd::take<WeightedTap<Real>>(scratch, tasks.most_taps),
                            simd::take<Range<int>>(scratch, bins)};
    };
    y = along(task.own_bin / p.bins_x, p.bins_y);
    x = along(task.own_bin % p.bins_x, p.bins_x);
    if (p.is_3d != 0) z = along(0, p.bins_z);
  }
};

// Calls `visit(offset, weight)` for each slice that a bin reads. A 2-D map is one slice, and the compiler drops its
// weight.
template <bool kIs3d, class Real, class Visit>
MP_FN void for_each_slice(const AxisTaps<Real>& z, int bin, Visit visit) {
  if constexpr (kIs3d) {
    for (int at = z.spans[bin].begin; at < z.spans[bin].end; ++at) visit(z.taps[at].offset, z.taps[at].weight);
  } else {
    visit(0, Real{1});
  }
}

// Calls `visit(y, x, weight)` for each pixel that one sample of a bin reads.
template <class Real, class Visit>
MP_FN void for_each_corner(const Map& map, Point<Real> sample, Visit visit) {
  const Tap<Real> y = tap_at(sample.y, map.height);
  const Tap<Real> x = tap_at(sample.x, map.width);
#pragma GCC unroll 4
  for (int corner = 0; corner < 4; ++corner) {
    const Real weight = y.weights[corner / 2] * x.weights[corner % 2];
    if (weight != 0) visit(Long{y.low} + corner / 2, Long{x.low} + corner % 2, weight);
  }
}

// The task's bin of one box of ps_roi_pool.
template <class Real>
struct Rectangle {
  Range<int> rows, columns;
  Real weight;  // Of each pixel.
  Long output;  // The offset of its first channel.

  MP_FN Rectangle(const Tasks& tasks, const Task& task, const BoxTaps<Real>& taps, Long number) {
    const Params& p = tasks.problem->params;
    const Box<Real>& box = static_cast<const Box<Real>*>(tasks.boxes)[number];
    rows = rounded_bin(kPsPool, box.y, taps.y.first_bin, tasks.map().height);
    columns = rounded_bin(kPsPool, box.x, taps.x.first_bin, tasks.map().width);
    weight = 1 / static_cast<Real>(greater<Long>(Long{rows.end - rows.begin} * (columns.end - columns.begin), 1));
    output = number * p.k + task.first_channel * p.c + taps.y.first_bin * p.y + taps.x.first_bin * p.x;
  }
};

// Some rows of the task's channels: of every slice of a volume, or of its maps, which are then the innermost axis.
MP_FN simd::Block map_block(const Tasks& tasks, const Task& task, Range<Long> rows) {
  const Map& map = tasks.map();
  const Long channel = task.first_channel * tasks.maps_per_image() + task.own_bin;
  const simd::Extent lanes = {task.channels, tasks.maps_per_image() * map.c};
  const simd::Extent down = {rows.end - rows.begin, map.y};
  const simd::Extent across = {map.width, map.x};
  const Long offset = task.image * map.n + channel * map.c + rows.begin * map.y;
  const void* data = tasks.problem->maps[tasks.level];
  if (map.depth > 1) return {data, tasks.problem->dtype, offset, lanes, {map.depth, map.z}, down, across};
  return {data, tasks.problem->dtype, offset, lanes, down, across, {task.maps, map.c}};
}

// Some rows of one slice of bins, for some channels of one box's output or its gradient.
template <class Real>
MP_FN simd::Block bins_block(const Problem& problem, const BoxTaps<Real>& taps, Long box, Range<Long> channels,
                             int slice, Range<Long> rows) {
  const Params& p = problem.params;
  return {
      problem.pooled,
      problem.dtype,
      box * p.k + channels.begin * p.c + slice * p.z + (taps.y.first_bin + rows.begin) * p.y + taps.x.first_bin * p.x,
      {channels.end - channels.begin, p.c},
      {1, 0},
      {rows.end - rows.begin, p.y},
      {taps.x.bins, p.x}};
}

}  // namespace MILLPOND_ISA
}  // namespace millpond::roi::tuned
