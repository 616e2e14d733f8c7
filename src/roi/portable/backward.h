// The ROI gradients of any method, written as a gather.
// Owner:      a thread owns a pixel of the map's gradient in a run of channels, which share the geometry; or, if there
//             are very many bins in all, a share of them.
// Repeatable: it adds its image's boxes in row order, and their bins in row-major order. Shares meet in a fixed tree.
// Cost:       each thread works out every weight that it uses; tabled_backward.h shares that work where it can.
#ifndef MILLPOND_ROI_PORTABLE_BACKWARD_H
#define MILLPOND_ROI_PORTABLE_BACKWARD_H

#include "roi/portable/tiles.h"

namespace millpond {
namespace roi {

enum { kLongestRun = 16 };

template <class Real>
using RunSums = Array<Real, kLongestRun>;

// In max mode each channel has a sample of its own, so there is no geometry to share.
template <class P>
MP_FN int run_length(P p) {
  return p->method == kAlignMax ? 1 : kLongestRun;
}

// The axes of a Share.
enum { kAlongBoxes, kAlongBinRows, kAlongBinColumns };

template <class Real>
MP_FN Real sample_weight(Map map, Point<Real> sample, Run run) {
  return weight_on(tap_at(sample.y, map.height), run.y) * weight_on(tap_at(sample.x, map.width), run.x);
}

// The sample that scan_samples numbered so, or a point off the map if there is none such.
template <class Real>
MP_FN Point<Real> winning_sample(Box<Real> box, Bin bin, SampleRanges near, int winner) {
  const int per_row = near.x.end - near.x.begin;
  if (winner < 0 || per_row <= 0 || winner / per_row >= near.y.end - near.y.begin) return {-2, -2};
  return sample_point(box, bin, near.y.begin + winner / per_row, near.x.begin + winner % per_row);
}

template <class Real>
MP_FN Real winning_sample_weight(Map map, Box<Real> box, Bin bin, Run run, int winner) {
  return sample_weight(map, winning_sample(box, bin, samples_over(box, bin, map), winner), run);
}

template <class Real>
MP_FN Real rotated_bin_weight(Map map, Box<Real> box, Bin bin, Run run) {
  const SampleRanges near = samples_around(box, bin, {static_cast<Real>(run.y), static_cast<Real>(run.x)}, {1, 1});
  Real sum = 0;
  for (int y = near.y.begin; y < near.y.end; ++y) {
    for (int x = near.x.begin; x < near.x.end; ++x) sum += sample_weight(map, sample_point(box, bin, y, x), run);
  }
  return sum / samples_per_bin(box);
}

template <class Real, class P>
MP_FN BinRanges bins_around(P p, Box<Real> box, Run run) {
  if (is_position_sensitive(p->method)) return sensitive_bin_of(p, run);
  const Point<Real> at = into_box(box, static_cast<Real>(run.y), static_cast<Real>(run.x));
  const Real reach = magnitude(box.cosine) + magnitude(box.sine);
  return {bins_near(box.z, p->bins_z, static_cast<Real>(run.z - 1), static_cast<Real>(run.z + 1)),
          bins_near(box.y, p->bins_y, at.y - reach, at.y + reach),
          bins_near(box.x, p->bins_x, at.x - reach, at.x + reach)};
}

// `gradients` and `winners` point at the run's first channel of one bin. A short run reads its last channel again,
// since loads without branches between them are in flight together.
template <class T, class In>
MP_FN RunSums<Wide<T>> add_weighted(RunSums<Wide<T>> sums, In gradients, Long step, Run run, Wide<T> weight) {
  MP_UNROLL
  for (int c = 0; c < kLongestRun; ++c) {
    const T gradient = gradients[lesser(c, run.channels - 1) * step];
    sums.at[c] += weight * widen(gradient);
  }
  return sums;
}

template <class T, class In, class Winners, class P>
MP_FN RunSums<Wide<T>> add_winners(RunSums<Wide<T>> sums, In gradients, Winners winners, P p, Run run) {
  const int pixel = run.y * p->maps[0].width + run.x;
  MP_UNROLL
  for (int c = 0; c < kLongestRun; ++c) {
    const T gradient = gradients[lesser(c, run.channels - 1) * p->c];
    const int winner = winners[lesser(c, run.channels - 1) * bins_per_box(p)];
    sums.at[c] += winner == pixel ? widen(gradient) : Wide<T>(0);
  }
  return sums;
}

template <class T, class In, class Winners, class P>
MP_FN RunSums<Wide<T>> add_box(RunSums<Wide<T>> sums, In grad_output, Winners winners, P p, Box<Wide<T>> box,
                               Long number, Run run, Share share) {
  using Real = Wide<T>;
  const Map map = p->maps[run.level];
  const BinRanges near = bins_around(p, box, run);
  const bool by_axes = separates(p->method);
  for (int z = near.z.begin; z < near.z.end; ++z) {
    const Real deep = p->is_3d != 0 ? bin_weight(p->method, box.z, z, run.z, map.depth) : Real(1);
    MP_FOR_SHARE(int, y, near.y, share.along[kAlongBinRows]) {
      const Real down = by_axes ? deep * bin_weight(p->method, box.y, y, run.y, map.height) : Real(1);
      if (down == 0) continue;
      MP_FOR_SHARE(int, x, near.x, share.along[kAlongBinColumns]) {
        const Long winner = ((number * p->channels + run.channel) * p->bins_y + y) * p->bins_x + x;
        const Real weight = by_axes                  ? down * bin_weight(p->method, box.x, x, run.x, map.width)
                            : p->method == kAlignMax ? winning_sample_weight(map, box, {z, y, x}, run, winners[winner])
                                                     : rotated_bin_weight(map, box, {z, y, x}, run);
        if (weight == 0) continue;
        const In gradients = grad_output + number * p->k + run.channel * p->c + z * p->z + y * p->y + x * p->x;
        sums = p->method == kPool ? add_winners<T>(sums, gradients, winners + winner, p, run)
                                  : add_weighted<T>(sums, gradients, p->c, run, weight);
      }
    }
  }
  return sums;
}

template <class Real, class P>
MP_FN bool reaches(P p, Box<Real> box, Run run) {
  if (!is_position_sensitive(p->method)) return meets(box.rows, run.y, 1) && meets(box.columns, run.x, 1);
  return sensitive_bin_may_reach(p, box.y, box.x, run, {run.y, run.x}, 1);
}

// A share of boxes is one stretch of them, so that it reads only its own words of the masks.
MP_FN Range<unsigned> stretch_of_boxes(unsigned begin, unsigned end, Steps share) {
  const Long count = end - begin;
  const int bits = trailing_zeros(unsigned(share.step));
  return {begin + unsigned(count * share.first >> bits), begin + unsigned(count * (share.first + 1) >> bits)};
}

template <class T, class In, class Winners, class Boxes, class Numbers, class P>
MP_FN RunSums<Wide<T>> sum_boxes(In grad_output, Winners winners, Boxes boxes, Numbers order, Numbers starts,
                                 Numbers masks, P p, Run run, Share share) {
  const Numbers tile_masks = masks_of_tile(masks, p, run);
  const Long key = image_key(p, run.level, run.image);
  const Range<unsigned> own = stretch_of_boxes(starts[key], starts[key + 1], share.along[kAlongBoxes]);
  RunSums<Wide<T>> sums = {};
  for (unsigned at = own.begin; at < own.end; ++at) {
    const unsigned rest = tile_masks[at / kMaskBits] >> at % kMaskBits;
    at = rest == 0 ? at | (kMaskBits - 1) : at + trailing_zeros(rest);
    if (rest == 0 || at >= own.end) continue;
    const Box<Wide<T>> box = boxes[order[at]];
    if (reaches(p, box, run)) sums = add_box<T>(sums, grad_output, winners, p, box, order[at], run, share);
  }
  return sums;
}

template <class T, class In, class Winners, class Boxes, class Numbers, class Maps, class Parts, class Shared,
          class Given>
MP_FN void roi_backward_any(In grad_output, Winners winners, Boxes boxes, Numbers order, Numbers starts, Numbers masks,
                            Maps grad_maps, Parts parts, Shared shared, Given given, Long id) {
  const auto p = &given->params;
  const Member me = member_of(&given->sharing, id);
  const Run run = run_at(p, run_length(p), me.result);
  RunSums<Wide<T>> sums = {};
  if (me.gathers && is_on_map(p, run))
    sums = sum_boxes<T>(grad_output, winners, boxes, order, starts, masks, p, run, me.share);
  sums = meet(sums, parts, shared, &given->sharing, me);
  if (me.writes && is_on_map(p, run)) write_run<T>(grad_maps, p, run, {0, run.channels}, sums);
}

}  // namespace roi
}  // namespace millpond

#endif
