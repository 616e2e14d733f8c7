// The ROI gradients, written as a gather.
// Owner:      one thread per pixel of the map's gradient and run of channels, which share the geometry.
// Repeatable: it adds its image's boxes in row order, and their bins in row-major order.
// Cost:       a bit per box and tile says which boxes come near, so an element skips 32 distant ones at a time.
#ifndef MILLPOND_ROI_PORTABLE_BACKWARD_H
#define MILLPOND_ROI_PORTABLE_BACKWARD_H

#include "roi/portable/forward.h"
#include "runtime/portable/search.h"

namespace millpond {
namespace roi {

enum { kMaskTile = 8, kMaskBits = 32, kLongestRun = 16 };

MP_FN Long mask_tiles_across(Map map) { return ceil_div<Long>(map.width, kMaskTile); }
MP_FN Long mask_tiles(Map map) { return ceil_div<Long>(map.height, kMaskTile) * mask_tiles_across(map); }

template <class Int>
MP_FN bool meets(Range<int> pixels, Int first, int count) {
  return bool(int(pixels.begin < first + count) & int(pixels.end > first));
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

// In max mode each channel has a sample of its own, so there is no geometry to share.
template <class P>
MP_FN int run_length(P p) {
  return p->method == kAlignMax ? 1 : kLongestRun;
}

// A position-sensitive operator has a map for each bin, their channels interleaved.
template <class P>
MP_FN Long maps_per_image(P p) {
  return is_position_sensitive(p->method) ? bins_per_box(p) : 1;
}

// What one thread writes: `channels` of the output's channels from `channel` on, at one pixel.
struct Run {
  Long image, channel;
  int channels, sensitive_bin;
  int z, y, x;
};

template <class Real>
struct RunSums {
  Real at[kLongestRun];
};

template <class P>
MP_FN Long runs_per_pixel(P p) {
  return ceil_div<Long>(p->channels, run_length(p)) * maps_per_image(p);
}

// Threads that run in step share a tile, and so visit the same boxes. Those past the map's edge do nothing.
template <class P>
MP_FN Long backward_threads(P p, Map map) {
  return p->images * runs_per_pixel(p) * map.depth * mask_tiles(map) * kMaskTile * kMaskTile;
}

template <class P>
MP_FN Run run_at(P p, Map map, Long id) {
  const auto within = static_cast<int>(id % (kMaskTile * kMaskTile));
  const Long tile = id / (kMaskTile * kMaskTile) % mask_tiles(map);
  const Long plane = id / (kMaskTile * kMaskTile) / mask_tiles(map);
  const Long number = plane / map.depth % runs_per_pixel(p);
  const Long channel = number / maps_per_image(p) * run_length(p);
  return {plane / map.depth / runs_per_pixel(p),
          channel,
          static_cast<int>(lesser<Long>(p->channels - channel, run_length(p))),
          static_cast<int>(number % maps_per_image(p)),
          static_cast<int>(plane % map.depth),
          static_cast<int>(tile / mask_tiles_across(map)) * kMaskTile + within / kMaskTile,
          static_cast<int>(tile % mask_tiles_across(map)) * kMaskTile + within % kMaskTile};
}

template <class Real>
MP_FN Real sample_weight(Map map, Point<Real> sample, Run run) {
  return weight_on(tap_at(sample.y, map.height), run.y) * weight_on(tap_at(sample.x, map.width), run.x);
}

template <class Real>
MP_FN Real winning_sample_weight(Map map, Box<Real> box, Bin bin, Run run, int winner) {
  const SampleRanges near = samples_over(box, bin, map);
  const int per_row = near.x.end - near.x.begin;
  if (winner < 0 || per_row <= 0 || winner / per_row >= near.y.end - near.y.begin) return 0;
  return sample_weight(map, sample_point(box, bin, near.y.begin + winner / per_row, near.x.begin + winner % per_row),
                       run);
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

struct BinRanges {
  Range<int> z, y, x;
};

template <class P>
MP_FN BinRanges sensitive_bin_of(P p, Run run) {
  const int y = run.sensitive_bin / p->bins_x;
  const int x = run.sensitive_bin % p->bins_x;
  return {{0, 1}, {y, y + 1}, {x, x + 1}};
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
MP_FN RunSums<Wide<T>> add_shares(RunSums<Wide<T>> sums, In gradients, Long step, Run run, Wide<T> share) {
  MP_UNROLL
  for (int c = 0; c < kLongestRun; ++c) {
    const T gradient = gradients[lesser(c, run.channels - 1) * step];
    sums.at[c] += share * widen(gradient);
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
                               Long number, Run run) {
  using Real = Wide<T>;
  const Map map = p->maps[p->level];
  const BinRanges near = bins_around(p, box, run);
  const bool separates = p->method != kAlignMax && p->method != kAlignRotated;
  for (int z = near.z.begin; z < near.z.end; ++z) {
    const Real deep = p->is_3d != 0 ? bin_weight(p->method, box.z, z, run.z, map.depth) : Real(1);
    for (int y = near.y.begin; y < near.y.end; ++y) {
      const Real down = separates ? deep * bin_weight(p->method, box.y, y, run.y, map.height) : Real(1);
      for (int x = near.x.begin; x < near.x.end && down != 0; ++x) {
        const Long winner = ((number * p->channels + run.channel) * p->bins_y + y) * p->bins_x + x;
        const Real share = separates                ? down * bin_weight(p->method, box.x, x, run.x, map.width)
                           : p->method == kAlignMax ? winning_sample_weight(map, box, {z, y, x}, run, winners[winner])
                                                    : rotated_bin_weight(map, box, {z, y, x}, run);
        if (share == 0) continue;
        const In gradients = grad_output + number * p->k + run.channel * p->c + z * p->z + y * p->y + x * p->x;
        sums = p->method == kPool ? add_winners<T>(sums, gradients, winners + winner, p, run)
                                  : add_shares<T>(sums, gradients, p->c, run, share);
      }
    }
  }
  return sums;
}

template <class Real, class P>
MP_FN bool reaches(P p, Box<Real> box, Run run) {
  if (!is_position_sensitive(p->method)) return meets(box.rows, run.y, 1) && meets(box.columns, run.x, 1);
  const BinRanges bin = sensitive_bin_of(p, run);
  return may_reach(box.y, bin.y.begin, run.y, 1) && may_reach(box.x, bin.x.begin, run.x, 1);
}

template <class T, class In, class Winners, class Boxes, class Numbers, class Out, class P>
MP_FN void roi_backward(In grad_output, Winners winners, Boxes boxes, Numbers order, Numbers starts, Numbers masks,
                        Out grad_map, P p, Long id) {
  const Map map = p->maps[p->level];
  const Run run = run_at(p, map, id);
  if (run.y >= map.height || run.x >= map.width) return;
  const Long tile = run.y / kMaskTile * mask_tiles_across(map) + run.x / kMaskTile;
  const Numbers tile_masks = masks + tile * ceil_div<Long>(p->boxes, kMaskBits);
  const unsigned end = starts[image_key(p, p->level, run.image) + 1];
  RunSums<Wide<T>> sums = {};
  for (unsigned at = starts[image_key(p, p->level, run.image)]; at < end; ++at) {
    const unsigned rest = tile_masks[at / kMaskBits] >> at % kMaskBits;
    at = rest == 0 ? at | (kMaskBits - 1) : at + trailing_zeros(rest);
    if (rest == 0 || at >= end) continue;
    const Box<Wide<T>> box = boxes[order[at]];
    if (reaches(p, box, run)) sums = add_box<T>(sums, grad_output, winners, p, box, order[at], run);
  }
  const Long pixel = run.image * map.n + run.sensitive_bin * map.c + run.z * map.z + run.y * map.y + run.x * map.x;
  MP_UNROLL
  for (int c = 0; c < kLongestRun; ++c) {
    if (c < run.channels) grad_map[pixel + (run.channel + c) * maps_per_image(p) * map.c] = narrow<T>(sums.at[c]);
  }
}

}  // namespace roi
}  // namespace millpond

#endif
