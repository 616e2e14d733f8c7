// The ROI gradients, written as a gather.
// Owner:      one thread per element of the map's gradient.
// Repeatable: it adds its image's boxes in row order, and their bins in row-major order.
// Cost:       a bit per box and tile says which boxes come near, so an element skips 32 distant ones at a time.
#ifndef MILLPOND_ROI_PORTABLE_BACKWARD_H
#define MILLPOND_ROI_PORTABLE_BACKWARD_H

#include "roi/portable/forward.h"
#include "runtime/portable/search.h"

namespace millpond {
namespace roi {

enum { kMaskTile = 8, kMaskBits = 32 };

MP_FN Long mask_tiles_across(Map map) { return ceil_div<Long>(map.width, kMaskTile); }
MP_FN Long mask_tiles(Map map) { return ceil_div<Long>(map.height, kMaskTile) * mask_tiles_across(map); }

MP_FN bool meets(Range<int> pixels, Long first, int count) {
  return pixels.begin < first + count && pixels.end > first;
}

// Where each image's boxes start in the sorted order, and where the last one's end.
template <class T, class Keys, class Out, class P>
MP_FN void roi_image_starts(Keys sorted_keys, Out starts, P p, Long id) {
  starts[id] = static_cast<unsigned>(first_at_least(sorted_keys, 0, p->boxes, id));
}

// One word per tile and 32 sorted boxes. All images share the tiles, each with its own run of bits.
template <class T, class Boxes, class Order, class Out, class P>
MP_FN void roi_mask_tiles(Boxes boxes, Order order, Out masks, P p, Long id) {
  const Long words = ceil_div<Long>(p->boxes, kMaskBits);
  const Long first = id % words * kMaskBits;
  const Long across = mask_tiles_across(p->maps[p->level]);
  const Long top = id / words / across * kMaskTile;
  const Long left = id / words % across * kMaskTile;
  unsigned mask = 0;
  for (Long at = first; at < lesser<Long>(first + kMaskBits, p->boxes); ++at) {
    const Range<int> rows = boxes[order[at]].rows;
    const Range<int> columns = boxes[order[at]].columns;
    if (meets(rows, top, kMaskTile) && meets(columns, left, kMaskTile)) mask |= 1u << (at - first);
  }
  masks[id] = mask;
}

struct Pixel {
  Long image, channel;
  int z, y, x;
};

template <class Real>
MP_FN Real sample_weight(Map map, Point<Real> sample, Pixel pixel) {
  return weight_on(tap_at(sample.y, map.height), pixel.y) * weight_on(tap_at(sample.x, map.width), pixel.x);
}

// What one output owes to one pixel. `winner` is only meaningful for the methods that record one.
template <class Real, class P>
MP_FN Real share_of(P p, Map map, Box<Real> box, Bin bin, Pixel pixel, int winner) {
  if (p->method == kPool) return winner == pixel.y * map.width + pixel.x ? Real(1) : Real(0);
  if (p->method == kAlignMax) {
    const SampleRanges near = samples_over(box, bin, map);
    const int per_row = near.x.end - near.x.begin;
    if (winner < 0 || per_row <= 0 || winner / per_row >= near.y.end - near.y.begin) return 0;
    return sample_weight(map, sample_point(box, bin, near.y.begin + winner / per_row, near.x.begin + winner % per_row),
                         pixel);
  }
  if (p->method == kAlignRotated) {
    const SampleRanges near =
        samples_around(box, bin, {static_cast<Real>(pixel.y), static_cast<Real>(pixel.x)}, {1, 1});
    Real sum = 0;
    for (int y = near.y.begin; y < near.y.end; ++y) {
      for (int x = near.x.begin; x < near.x.end; ++x) sum += sample_weight(map, sample_point(box, bin, y, x), pixel);
    }
    return sum / samples_per_bin(box);
  }
  const Real down = bin_weight(p->method, box.y, bin.y, pixel.y, map.height);
  if (down == 0) return 0;
  const Real deep = p->is_3d != 0 ? bin_weight(p->method, box.z, bin.z, pixel.z, map.depth) : Real(1);
  return deep * down * bin_weight(p->method, box.x, bin.x, pixel.x, map.width);
}

struct BinRanges {
  Range<int> z, y, x;
};

template <class Real, class P>
MP_FN BinRanges bins_around(P p, Box<Real> box, Pixel pixel) {
  if (is_position_sensitive(p->method)) {
    const auto number = static_cast<int>(pixel.channel % bins_per_box(p));
    return {{0, 1}, {number / p->bins_x, number / p->bins_x + 1}, {number % p->bins_x, number % p->bins_x + 1}};
  }
  const Point<Real> at = into_box(box, static_cast<Real>(pixel.y), static_cast<Real>(pixel.x));
  const Real reach = magnitude(box.cosine) + magnitude(box.sine);
  return {bins_near(box.z, p->bins_z, static_cast<Real>(pixel.z - 1), static_cast<Real>(pixel.z + 1)),
          bins_near(box.y, p->bins_y, at.y - reach, at.y + reach),
          bins_near(box.x, p->bins_x, at.x - reach, at.x + reach)};
}

template <class T, class In, class Winners, class P>
MP_FN Wide<T> gradient_from_box(In grad_output, Winners winners, P p, Box<Wide<T>> box, Long number, Pixel pixel) {
  const Map map = p->maps[p->level];
  const BinRanges near = bins_around(p, box, pixel);
  const Long channel = is_position_sensitive(p->method) ? pixel.channel / bins_per_box(p) : pixel.channel;
  const Long first_winner = (number * p->channels + channel) * bins_per_box(p);
  Wide<T> sum = 0;
  for (int z = near.z.begin; z < near.z.end; ++z) {
    for (int y = near.y.begin; y < near.y.end; ++y) {
      for (int x = near.x.begin; x < near.x.end; ++x) {
        const int winner = p->has_winners != 0 ? int(winners[first_winner + y * p->bins_x + x]) : -1;
        const Wide<T> share = share_of(p, map, box, {z, y, x}, pixel, winner);
        if (share == 0) continue;
        const T gradient = grad_output[number * p->k + channel * p->c + z * p->z + y * p->y + x * p->x];
        sum += share * widen(gradient);
      }
    }
  }
  return sum;
}

template <class P>
MP_FN Pixel pixel_at(P p, Map map, Long id) {
  const Long channels = is_position_sensitive(p->method) ? p->channels * bins_per_box(p) : p->channels;
  const Long plane = static_cast<Long>(map.depth) * map.height * map.width;
  const bool channels_last = map.c == 1;
  const auto flat = static_cast<int>(channels_last ? id / channels % plane : id % plane);
  return {id / (channels * plane), channels_last ? id % channels : id / plane % channels, flat / map.width / map.height,
          flat / map.width % map.height, flat % map.width};
}

template <class T, class In, class Winners, class Boxes, class Numbers, class Out, class P>
MP_FN void roi_backward(In grad_output, Winners winners, Boxes boxes, Numbers order, Numbers starts, Numbers masks,
                        Out grad_map, P p, Long id) {
  const Map map = p->maps[p->level];
  const Pixel pixel = pixel_at(p, map, id);
  const Long tile = pixel.y / kMaskTile * mask_tiles_across(map) + pixel.x / kMaskTile;
  const Long first_word = tile * ceil_div<Long>(p->boxes, kMaskBits);
  const Long end = starts[image_key(p, p->level, pixel.image) + 1];
  Wide<T> sum = 0;
  for (Long at = starts[image_key(p, p->level, pixel.image)]; at < end; ++at) {
    const unsigned rest = masks[first_word + at / kMaskBits] >> at % kMaskBits;
    if (rest == 0) {
      at |= kMaskBits - 1;
      continue;
    }
    at += trailing_zeros(rest);
    if (at >= end) break;
    const Box<Wide<T>> box = boxes[order[at]];
    if (!meets(box.rows, pixel.y, 1) || !meets(box.columns, pixel.x, 1)) continue;
    sum += gradient_from_box<T>(grad_output, winners, p, box, order[at], pixel);
  }
  grad_map[pixel.image * map.n + pixel.channel * map.c + pixel.z * map.z + pixel.y * map.y + pixel.x * map.x] =
      narrow<T>(sum);
}

}  // namespace roi
}  // namespace millpond

#endif
