// The ROI gradients, written as a gather.
// Owner:      a thread owns a pixel of the map's gradient in a run of channels, which share the geometry; or, if there
//             are very many bins in all, a share of them.
// Repeatable: it adds its image's boxes in row order, and their bins in row-major order. Shares meet in a fixed tree.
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

// The tiles of all levels are numbered together.
struct LevelTile {
  int level;
  Long number;  // Within the level.
};

template <class P>
MP_FN Long tiles_before(P p, int level) {
  Long tiles = 0;
  for (int below = 0; below < level; ++below) tiles += mask_tiles(p->maps[below]);
  return tiles;
}

template <class P>
MP_FN LevelTile level_tile(P p, Long tile) {
  int level = 0;
  for (; level + 1 < p->levels && tile >= mask_tiles(p->maps[level]); ++level) tile -= mask_tiles(p->maps[level]);
  return {level, tile};
}

struct Corner {
  int y, x;
};

MP_FN Corner corner_of_tile(Map map, Long tile) {
  const Division<Long> at = divide(tile, mask_tiles_across(map));
  return {static_cast<int>(at.quotient) * kMaskTile, static_cast<int>(at.remainder) * kMaskTile};
}

// One word per tile and 32 sorted boxes. All images share the tiles, each with its own run of bits.
template <class T, class Boxes, class Order, class Out, class P>
MP_FN void roi_mask_tiles(Boxes boxes, Order order, Out masks, P p, Long id) {
  const Division<Long> word = divide(id, ceil_div<Long>(p->boxes, kMaskBits));
  const LevelTile tile = level_tile(p, word.quotient);
  const Corner corner = corner_of_tile(p->maps[tile.level], tile.number);
  const Long first = word.remainder * kMaskBits;
  unsigned mask = 0;
  for (Long at = first; at < lesser<Long>(first + kMaskBits, p->boxes); ++at) {
    const Range<int> rows = boxes[order[at]].rows;
    const Range<int> columns = boxes[order[at]].columns;
    if (meets(rows, corner.y, kMaskTile) && meets(columns, corner.x, kMaskTile)) mask |= 1u << (at - first);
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
  Long image, channel, tile;  // The tile is among those of all levels.
  int channels, sensitive_bin;
  int level, z, y, x;
};

template <class Real>
using RunSums = Array<Real, kLongestRun>;

// The axes of a Share.
enum { kAlongBoxes, kAlongBinRows, kAlongBinColumns };

template <class P>
MP_FN Long runs_per_pixel(P p) {
  return (run_length(p) == 1 ? p->channels : ceil_div<Long>(p->channels, kLongestRun)) * maps_per_image(p);
}

// Threads that run in step share a tile, and so visit the same boxes. Those past the map's edge do nothing. Only a 3-D
// problem has depth, and that has one level.
template <class P>
MP_FN Long backward_runs(P p) {
  return p->images * runs_per_pixel(p) * p->maps[0].depth * tiles_before(p, p->levels) * kMaskTile * kMaskTile;
}

template <class P>
MP_FN Run run_at(P p, Long number) {
  const auto within = static_cast<int>(number % (kMaskTile * kMaskTile));
  const Division<Long> of_tiles = divide(number / (kMaskTile * kMaskTile), tiles_before(p, p->levels));
  const Division<Long> of_depth = divide(of_tiles.quotient, Long(p->maps[0].depth));
  const Division<Long> of_runs = divide(of_depth.quotient, runs_per_pixel(p));
  const Division<Long> of_maps = divide(of_runs.remainder, maps_per_image(p));
  const LevelTile tile = level_tile(p, of_tiles.remainder);
  const Corner corner = corner_of_tile(p->maps[tile.level], tile.number);
  const Long channel = of_maps.quotient * run_length(p);
  return {of_runs.quotient,
          channel,
          of_tiles.remainder,
          static_cast<int>(lesser<Long>(p->channels - channel, run_length(p))),
          static_cast<int>(of_maps.remainder),
          tile.level,
          static_cast<int>(of_depth.remainder),
          corner.y + within / kMaskTile,
          corner.x + within % kMaskTile};
}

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
  const BinRanges bin = sensitive_bin_of(p, run);
  return may_reach(box.y, bin.y.begin, run.y, 1) && may_reach(box.x, bin.x.begin, run.x, 1);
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
  const Numbers tile_masks = masks + run.tile * ceil_div<Long>(p->boxes, kMaskBits);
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
MP_FN void roi_backward(In grad_output, Winners winners, Boxes boxes, Numbers order, Numbers starts, Numbers masks,
                        Maps grad_maps, Parts parts, Shared shared, Given given, Long id) {
  const auto p = &given->params;
  const Member me = member_of(&given->sharing, id);
  const Run run = run_at(p, me.result);
  const Map map = p->maps[run.level];
  const bool is_on_map = run.y < map.height && run.x < map.width;
  RunSums<Wide<T>> sums = {};
  if (me.gathers && is_on_map) sums = sum_boxes<T>(grad_output, winners, boxes, order, starts, masks, p, run, me.share);
  sums = meet(sums, parts, shared, &given->sharing, me);
  if (!me.writes || !is_on_map) return;
  const auto grad_map = map_of(grad_maps, run.level);
  const Long pixel = run.image * map.n + run.sensitive_bin * map.c + run.z * map.z + run.y * map.y + run.x * map.x;
  MP_UNROLL
  for (int c = 0; c < kLongestRun; ++c) {
    if (c < run.channels) grad_map[pixel + (run.channel + c) * maps_per_image(p) * map.c] = narrow<T>(sums.at[c]);
  }
}

}  // namespace roi
}  // namespace millpond

#endif
