// The ROI operators, one thread per output.
#ifndef MILLPOND_ROI_PORTABLE_FORWARD_H
#define MILLPOND_ROI_PORTABLE_FORWARD_H

#include "roi/portable/boxes.h"

namespace millpond {
namespace roi {

struct Bin {
  int z, y, x;
};

// In the functions below, `plane` points at one channel of one image. M is Map, or the same with narrower strides.
template <class T, class In, class M>
MP_FN Wide<T> interpolate(In plane, M map, Tap<Wide<T>> y, Tap<Wide<T>> x) {
  Wide<T> sum = 0;
  for (int corner = 0; corner < 4; ++corner) {
    const Wide<T> weight = y.weights[corner / 2] * x.weights[corner % 2];
    if (weight == 0) continue;
    const T value = plane[(y.low + corner / 2) * map.y + (x.low + corner % 2) * map.x];
    sum += weight * widen(value);
  }
  return sum;
}

template <class Real>
MP_FN Real samples_per_bin(Box<Real> box) {
  return greater(static_cast<Real>(box.y.samples) * static_cast<Real>(box.x.samples), Real(1));
}

struct SampleRanges {
  Range<int> y, x;
};

// The samples of a bin that may land within `reach` of a point on the map, along both of the map's axes.
template <class Real>
MP_FN SampleRanges samples_around(Box<Real> box, Bin bin, Point<Real> centre, Point<Real> reach) {
  const Point<Real> at = into_box(box, centre.y, centre.x);
  const Real y = magnitude(reach.y * box.cosine) + magnitude(reach.x * box.sine);
  const Real x = magnitude(reach.y * box.sine) + magnitude(reach.x * box.cosine);
  return {samples_near(box.y, bin.y, at.y - y, at.y + y), samples_near(box.x, bin.x, at.x - x, at.x + x)};
}

template <class Real>
MP_FN SampleRanges samples_over(Box<Real> box, Bin bin, Map map) {
  const Point<Real> half_size = {static_cast<Real>(map.height) / 2, static_cast<Real>(map.width) / 2};
  return samples_around(box, bin, half_size, {half_size.y + 1, half_size.x + 1});
}

template <class Real>
MP_FN Point<Real> sample_point(Box<Real> box, Bin bin, int y, int x) {
  return onto_map(box, sample_position(box.y, bin.y, y), sample_position(box.x, bin.x, x));
}

template <class T, class In, class M>
MP_FN Wide<T> mean_of_samples(In plane, M map, Box<Wide<T>> box, Bin bin) {
  const Range<int> rows = samples_on_map(box.y, bin.y, map.height);
  const Range<int> columns = samples_on_map(box.x, bin.x, map.width);
  Wide<T> sum = 0;
  for (int x = columns.begin; x < columns.end; ++x) {
    const Tap<Wide<T>> across = tap_at(sample_position(box.x, bin.x, x), map.width);
    Wide<T> column = 0;
    for (int y = rows.begin; y < rows.end; ++y) {
      column += interpolate<T>(plane, map, tap_at(sample_position(box.y, bin.y, y), map.height), across);
    }
    sum += column;
  }
  return sum / samples_per_bin(box);
}

template <class T, class In>
MP_FN Wide<T> mean_over_depth(In volume, Map map, Box<Wide<T>> box, Bin bin) {
  const Range<int> near = samples_on_map(box.z, bin.z, map.depth);
  Wide<T> sum = 0;
  for (int z = near.begin; z < near.end; ++z) {
    const Tap<Wide<T>> tap = tap_at(sample_position(box.z, bin.z, z), map.depth);
    for (int side = 0; side < 2; ++side) {
      if (tap.weights[side] == 0) continue;
      sum += tap.weights[side] * mean_of_samples<T>(volume + (tap.low + side) * map.z, map, box, bin);
    }
  }
  return sum / static_cast<Wide<T>>(greater(box.z.samples, 1));
}

template <class Real>
struct Winner {
  Real value;
  int position;  // -1 if no pixel takes the gradient.
};

// The mean of a rotated bin, or the largest sample of an upright one with its number among samples_over.
template <class T, class In>
MP_FN Winner<Wide<T>> scan_samples(In plane, Map map, Box<Wide<T>> box, Bin bin, bool takes_max) {
  const SampleRanges near = samples_over(box, bin, map);
  const int per_row = near.x.end - near.x.begin;
  Winner<Wide<T>> best = {0, -1};
  Wide<T> sum = 0;
  for (int y = near.y.begin; y < near.y.end; ++y) {
    for (int x = near.x.begin; x < near.x.end; ++x) {
      const Point<Wide<T>> at = sample_point(box, bin, y, x);
      const Wide<T> value = interpolate<T>(plane, map, tap_at(at.y, map.height), tap_at(at.x, map.width));
      sum += value;
      if (takes_max && (best.position < 0 || takes_over<Wide<T>>(rank_of(value), rank_of(best.value)))) {
        best = {value, (y - near.y.begin) * per_row + x - near.x.begin};
      }
    }
  }
  if (!takes_max) return {sum / samples_per_bin(box), -1};
  // The samples that were not visited lie off the map, and are 0.
  const bool visited_all = near.y.end - near.y.begin == box.y.samples && per_row == box.x.samples;
  if (!visited_all && best.value < 0) return {0, -1};
  return best;
}

// The largest pixel of a rounded bin with its flat index, or for ps_roi_pool their mean.
template <class T, class In, class M>
MP_FN Winner<Wide<T>> scan_pixels(In plane, M map, Box<Wide<T>> box, Bin bin, int method) {
  const Range<int> rows = rounded_bin(method, box.y, bin.y, map.height);
  const Range<int> columns = rounded_bin(method, box.x, bin.x, map.width);
  Winner<Wide<T>> best = {0, -1};
  if (rows.begin >= rows.end || columns.begin >= columns.end) return best;
  for (int y = rows.begin; y < rows.end; ++y) {
    for (int x = columns.begin; x < columns.end; ++x) {
      const T value = plane[y * map.y + x * map.x];
      if (method == kPsPool) {
        best.value += widen(value);
      } else if (best.position < 0 || takes_over<Wide<T>>(rank_of(widen(value)), rank_of(best.value))) {
        best = {widen(value), y * map.width + x};
      }
    }
  }
  if (method == kPsPool) best.value /= static_cast<Wide<T>>((rows.end - rows.begin) * (columns.end - columns.begin));
  return best;
}

template <class T, class In, class P>
MP_FN Winner<Wide<T>> pool_bin(In plane, Map map, Box<Wide<T>> box, Bin bin, P p) {
  if (is_rounded(p->method)) return scan_pixels<T>(plane, map, box, bin, p->method);
  if (p->method == kAlignMax || p->method == kAlignRotated) {
    return scan_samples<T>(plane, map, box, bin, p->method == kAlignMax);
  }
  return {p->is_3d != 0 ? mean_over_depth<T>(plane, map, box, bin) : mean_of_samples<T>(plane, map, box, bin), -1};
}

template <class P>
MP_FN Long bins_per_box(P p) {
  return static_cast<Long>(p->bins_z) * p->bins_y * p->bins_x;
}

// `input` is the map of the box's level.
template <class T, class In, class Out, class Winners, class P>
MP_FN void pool_element(In input, Box<Wide<T>> box, Out output, Winners winners, P p, Long id) {
  const Long within = id % (p->channels * bins_per_box(p));
  const auto number = static_cast<int>(within % bins_per_box(p));
  const Bin bin = {number / p->bins_x / p->bins_y, number / p->bins_x % p->bins_y, number % p->bins_x};
  const Long channel = is_position_sensitive(p->method) ? within : within / bins_per_box(p);
  const Map map = p->maps[box.level];
  Winner<Wide<T>> result = {not_a_number(), -1};
  if (box.image >= 0) result = pool_bin<T>(input + box.image * map.n + channel * map.c, map, box, bin, p);
  output[id] = narrow<T>(result.value);
  if (p->has_winners != 0) winners[id] = result.position;
}

template <class T, class In, class Boxes, class Out, class Winners, class P>
MP_FN void roi_forward(In input, Boxes boxes, Out output, Winners winners, P p, Long id) {
  const Box<Wide<T>> box = boxes[id / (p->channels * bins_per_box(p))];
  if (box.level == p->level) pool_element<T>(input, box, output, winners, p, id);
}

}  // namespace roi
}  // namespace millpond

#endif
