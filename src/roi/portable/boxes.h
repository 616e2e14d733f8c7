// From rows of coordinates to checked boxes on their map.
#ifndef MILLPOND_ROI_PORTABLE_BOXES_H
#define MILLPOND_ROI_PORTABLE_BOXES_H

#include "roi/portable/geometry.h"

namespace millpond {
namespace roi {

enum { kMostLevels = 8 };

// A 2-D map has depth 1.
struct Map {
  Long n, c, z, y, x;  // Strides.
  Number scale;
  int depth, height, width, unused;
};

struct Params {
  Long boxes, images, channels;  // Channels of the output.
  Long box_row, box_column;      // Strides.
  Long k, c, z, y, x;            // Strides of the output's gradient.
  int bins_z, bins_y, bins_x;
  int method, sampling_ratio, aligned, clockwise, is_3d;
  int levels, unused;
  int canonical_level, has_winners;
  Number canonical_size;
  Map maps[kMostLevels];
};

// The map of a level, from those of all. An array that is indexed by a variable would leave a GPU's registers.
template <class Pointer>
MP_FN Pointer map_of(Array<Pointer, kMostLevels> maps, int level) {
  Pointer map = maps.at[0];
  MP_UNROLL
  for (int other = 1; other < kMostLevels; ++other) map = other == level ? maps.at[other] : map;
  return map;
}

// Aligned, so that the two ranges are one load on a GPU.
template <class Real>
struct alignas(16) Box {
  Range<int> rows, columns;  // At least the pixels that it reads.
  BoxAxis<Real> y, x, z;     // A rotated box's axes are its own, and start from its centre.
  Real centre_y, centre_x, cosine, sine;
  int level;
  int image;  // -1 for a box that gives NaN.
};

template <class Real>
struct Point {
  Real y, x;
};

template <class Real>
MP_FN Point<Real> onto_map(Box<Real> box, Real y, Real x) {
  return {y * box.cosine - x * box.sine + box.centre_y, y * box.sine + x * box.cosine + box.centre_x};
}

template <class Real>
MP_FN Point<Real> into_box(Box<Real> box, Real y, Real x) {
  return {(y - box.centre_y) * box.cosine + (x - box.centre_x) * box.sine,
          (x - box.centre_x) * box.cosine - (y - box.centre_y) * box.sine};
}

template <class Real>
MP_FN Real magnitude(Real value) {
  return greater(value, -value);
}

template <class Real>
MP_FN bool is_finite(BoxAxis<Real> axis) {
  return axis.start * 0 + axis.bin * 0 == 0;
}

template <class Real, class P>
MP_FN BoxAxis<Real> upright_axis(P p, Real low, Real high, int bins) {
  // Only the sum of the corners is sure to keep a NaN: taking a length of at least 1 may drop it.
  if ((low + high) * 0 != 0) return {low + high, 0, 0};
  if (is_rounded(p->method)) return rounded_axis(p->method, low, high, bins);
  const Real shift = p->aligned != 0 ? Real(0.5f) : Real(0);
  return sampled_axis(low - shift, (high - shift) - (low - shift), bins, p->sampling_ratio, p->aligned != 0);
}

template <class Real>
MP_FN Range<int> axis_reach(BoxAxis<Real> axis, int bins, int size) {
  const Real end = axis.start + static_cast<Real>(bins) * axis.bin;
  return pixels_reached(lesser(axis.start, end), greater(axis.start, end), size);
}

// The columns after the image number, in map pixels but for a rotated box's angle.
template <class Real>
struct Coordinates {
  Real at[6];
};

template <class Real, class P>
MP_FN Box<Real> upright_box(P p, Map map, Coordinates<Real> corners) {
  const bool is_3d = p->is_3d != 0;
  Box<Real> box = {{0, 0}, {0, 0}, {0, 0, 0}, {0, 0, 0}, {0, 0, 1}, 0, 0, 1, 0, 0, 0};
  box.x = upright_axis(p, corners.at[0], is_3d ? Real(corners.at[3]) : Real(corners.at[2]), p->bins_x);
  box.y = upright_axis(p, corners.at[1], is_3d ? Real(corners.at[4]) : Real(corners.at[3]), p->bins_y);
  if (is_3d) box.z = upright_axis(p, corners.at[2], corners.at[5], p->bins_z);
  box.rows = axis_reach(box.y, p->bins_y, map.height);
  box.columns = axis_reach(box.x, p->bins_x, map.width);
  return box;
}

template <class Real, class P>
MP_FN Box<Real> rotated_box(P p, Map map, Coordinates<Real> shape) {
  const bool aligned = p->aligned != 0;
  const Real shift = aligned ? Real(0.5f) : Real(0);
  const Real angle = p->clockwise != 0 ? -shape.at[4] : shape.at[4];
  const Real width = aligned ? shape.at[2] : greater(shape.at[2], Real(1));
  const Real height = aligned ? shape.at[3] : greater(shape.at[3], Real(1));
  // Any coordinate that is not finite must show in the axes.
  const Real poison = (shape.at[0] + shape.at[1] + shape.at[2] + shape.at[3] + angle) * 0;
  Box<Real> box = {{0, 0}, {0, 0}, {0, 0, 0}, {0, 0, 0}, {poison, 0, 1}, 0, 0, cos(angle), sin(angle), 0, 0};
  box.centre_x = shape.at[0] - shift;
  box.centre_y = shape.at[1] - shift;
  box.x = sampled_axis(-width / 2, width, p->bins_x, p->sampling_ratio, true);
  box.y = sampled_axis(-height / 2, height, p->bins_y, p->sampling_ratio, true);
  const Real half_y = (magnitude(height * box.cosine) + magnitude(width * box.sine)) / 2;
  const Real half_x = (magnitude(height * box.sine) + magnitude(width * box.cosine)) / 2;
  box.rows = pixels_reached(box.centre_y - half_y, box.centre_y + half_y, map.height);
  box.columns = pixels_reached(box.centre_x - half_x, box.centre_x + half_x, map.width);
  return box;
}

template <class Real>
MP_FN Real area_of(Coordinates<Real> corners) {
  return (corners.at[2] - corners.at[0]) * (corners.at[3] - corners.at[1]);
}

template <class Real, class P>
MP_FN int pyramid_level(P p, Real area) {
  const Real octaves = log2(sqrt(area) / as_wide(p->canonical_size, area));
  return held(floor(static_cast<Real>(p->canonical_level) + octaves + Real(1e-6f)), 0, p->levels - 1);
}

// In the functions below, T is the type of the rows.
template <class T, class In, class P>
MP_FN Coordinates<Wide<T>> read_coordinates(In rows, P p, Long number) {
  const int columns = p->is_3d != 0 ? 6 : p->method == kAlignRotated ? 5 : 4;
  Coordinates<Wide<T>> given = {{0, 0, 0, 0, 0, 0}};
  for (int column = 0; column < 6; ++column) {
    if (column >= columns) break;
    const T value = rows[number * p->box_row + (column + 1) * p->box_column];
    given.at[column] = widen(value);
  }
  return given;
}

// The image that the first column names, or -1 if the batch has none such.
template <class Real, class P>
MP_FN int image_named(P p, Real value) {
  const bool in_batch = value > -1 && value < static_cast<Real>(p->images) && p->images > 0;
  return in_batch ? held(value, 0, static_cast<int>(p->images) - 1) : -1;
}

template <class T, class In, class Faults, class P>
MP_FN Box<Wide<T>> read_box(In rows, Faults faults, P p, Long number) {
  using Real = Wide<T>;
  const bool rotated = p->method == kAlignRotated;
  const T first = rows[number * p->box_row];
  Coordinates<Real> given = read_coordinates<T>(rows, p, number);
  const Real area = area_of(given);
  const int level = p->levels > 1 ? pyramid_level(p, area) : 0;
  const Map map = p->maps[level];
  for (int column = 0; column < 6; ++column) {
    if (column < 4 || !rotated) given.at[column] *= as_wide(map.scale, area);
  }

  Box<Real> box = rotated ? rotated_box(p, map, given) : upright_box(p, map, given);
  box.level = level;
  if (p->levels > 1 && area < 0) box.y.samples = 0;  // It has no level, and so gives zeros.

  box.image = image_named(p, widen(first));
  if (box.image < 0) {
    report_fault(faults, Fault{bit_cast<int>(static_cast<float>(widen(first))), p->images, number, true});
  }
  if (!is_finite(box.z) || !is_finite(box.y) || !is_finite(box.x)) box.image = -1;
  if (box.image < 0) {  // It reaches no pixel.
    box.rows = {0, 0};
    box.y = {-2, 0, 0};
  }
  return box;
}

// Boxes are sorted by this for the backward pass. Unusable ones come last.
template <class P>
MP_FN Long image_key(P p, int level, Long image) {
  return image < 0 ? p->levels * p->images : level * p->images + image;
}

template <class T, class In, class Boxes, class Faults, class P>
MP_FN void roi_read_boxes(In rows, Boxes boxes, Faults faults, P p, Long id) {
  boxes[id] = read_box<T>(rows, faults, p, id);
}

template <class T, class In, class Boxes, class Keys, class Faults, class P>
MP_FN void roi_key_boxes(In rows, Boxes boxes, Keys keys, Keys numbers, Faults faults, P p, Long id) {
  const Box<Wide<T>> box = read_box<T>(rows, faults, p, id);
  boxes[id] = box;
  keys[id] = static_cast<unsigned>(image_key(p, box.level, box.image));
  numbers[id] = static_cast<unsigned>(id);
}

}  // namespace roi
}  // namespace millpond

#endif
