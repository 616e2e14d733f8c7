// How the ROI gradients cut the maps into tiles, and find the boxes that come near one: a bit for each box and tile, so
// that a thread skips 32 distant boxes at a time.
#ifndef MILLPOND_ROI_PORTABLE_TILES_H
#define MILLPOND_ROI_PORTABLE_TILES_H

#include "roi/portable/bins.h"
#include "runtime/portable/search.h"

namespace millpond {
namespace roi {

enum { kMaskTile = 8, kTilePixels = kMaskTile * kMaskTile, kMaskBits = 32 };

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

// A position-sensitive operator has a map for each bin, their channels interleaved.
template <class P>
MP_FN Long maps_per_image(P p) {
  return is_position_sensitive(p->method) ? bins_per_box(p) : 1;
}

// One pixel in `channels` of the output's channels, from `channel` on.
struct Run {
  Long image, channel, tile;  // The tile is among those of all levels.
  int channels, sensitive_bin;
  int level, z, y, x;
};

template <class P>
MP_FN Long runs_per_pixel(P p, int length) {
  return divide(p->channels + length - 1, Long(length)).quotient * maps_per_image(p);
}

// Threads that run in step share a tile, and so visit the same boxes. Those past the map's edge write nothing. Only a
// 3-D problem has depth, and that has one level.
template <class P>
MP_FN Long count_runs(P p, int length) {
  return p->images * runs_per_pixel(p, length) * p->maps[0].depth * tiles_before(p, p->levels) * kTilePixels;
}

template <class P>
MP_FN Run run_at(P p, int length, Long number) {
  const auto within = static_cast<int>(number % kTilePixels);
  const Division<Long> of_tiles = divide(number / kTilePixels, tiles_before(p, p->levels));
  const Division<Long> of_depth = divide(of_tiles.quotient, Long(p->maps[0].depth));
  const Division<Long> of_runs = divide(of_depth.quotient, runs_per_pixel(p, length));
  const Division<Long> of_maps = divide(of_runs.remainder, maps_per_image(p));
  const LevelTile tile = level_tile(p, of_tiles.remainder);
  const Corner corner = corner_of_tile(p->maps[tile.level], tile.number);
  const Long channel = of_maps.quotient * length;
  return {of_runs.quotient,
          channel,
          of_tiles.remainder,
          static_cast<int>(lesser<Long>(p->channels - channel, length)),
          static_cast<int>(of_maps.remainder),
          tile.level,
          static_cast<int>(of_depth.remainder),
          corner.y + within / kMaskTile,
          corner.x + within % kMaskTile};
}

template <class Masks, class P>
MP_FN Masks masks_of_tile(Masks masks, P p, Run run) {
  return masks + run.tile * ceil_div<Long>(p->boxes, kMaskBits);
}

struct BinRanges {
  Range<int> z, y, x;
};

template <class P>
MP_FN BinRanges sensitive_bin_of(P p, Run run) {
  const Division<int> bin = divide(run.sensitive_bin, p->bins_x);
  return {{0, 1}, {bin.quotient, bin.quotient + 1}, {bin.remainder, bin.remainder + 1}};
}

// Whether the bin that reads a run's map may reach a square of pixels.
template <class Real, class P>
MP_FN bool sensitive_bin_may_reach(P p, BoxAxis<Real> rows, BoxAxis<Real> columns, Run run, Corner corner, int side) {
  const BinRanges bin = sensitive_bin_of(p, run);
  return may_reach(rows, bin.y.begin, corner.y, side) && may_reach(columns, bin.x.begin, corner.x, side);
}

template <class P>
MP_FN bool is_on_map(P p, Run run) {
  return run.y < p->maps[run.level].height && run.x < p->maps[run.level].width;
}

// Writes the sums in `owned`, which count from the run's first channel.
template <class T, class Maps, class P, int kChannels>
MP_FN void write_run(Maps grad_maps, P p, Run run, Range<int> owned, Array<Wide<T>, kChannels> sums) {
  const Map map = p->maps[run.level];
  const Long step = maps_per_image(p) * map.c;
  const auto first = map_of(grad_maps, run.level) + run.image * map.n + run.channel * step + run.sensitive_bin * map.c +
                     run.z * map.z + run.y * map.y + run.x * map.x;
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    if (c >= owned.begin && c < owned.end) first[c * step] = narrow<T>(sums.at[c]);
  }
}

}  // namespace roi
}  // namespace millpond

#endif
