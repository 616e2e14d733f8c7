// The gradients of upright 2-D boxes, in which a pixel's weight in a bin is its row's times its column's.
// Owner:      a group owns a tile of the map's gradient in four runs of channels, and a thread one pixel of one run. In
//             a team, each takes some of the boxes.
// Repeatable: a thread adds its boxes in row order, and their bins in row-major order. Teams meet in a fixed tree.
// Cost:       the group takes 16 boxes at a time, and each thread tables one of the tile's 8 rows and 8 columns for one
//             of them. So a weight is worked out once, and not by all 32 threads that use it.
#ifndef MILLPOND_ROI_PORTABLE_TABLED_BACKWARD_H
#define MILLPOND_ROI_PORTABLE_TABLED_BACKWARD_H

#include "roi/portable/tiles.h"

namespace millpond {
namespace roi {

enum {
  kTileLines = 2 * kMaskTile,  // The rows, then the columns.
  kBatchBits = 4,
  kBatchBoxes = 1 << kBatchBits,
  kRunsPerGroup = kGroupThreads / kTilePixels,
  kTabledWeights = 7,  // It makes a Line an odd number of words, which spreads a tile's over the memory's banks.
};
static_assert(kBatchBoxes * kTileLines == kGroupThreads, "a thread tables one line");

// The bins of one box that read a row or a column of pixels, and its weights in the first of them.
template <class Real>
struct Line {
  int first_bin, bins;
  Real weights[kTabledWeights];
};

template <class Real>
struct TileTables {
  using Partial = Real;
  Meeting<Real> meeting;
  unsigned numbers[kBatchBoxes];
  BoxAxis<Real> axes[kBatchBoxes][2];  // For the weights beyond a table's.
  Line<Real> lines[kBatchBoxes][kTileLines];
};

// `line` points into the group's memory.
template <class LinePointer, class Real>
MP_FN void table_line(LinePointer line, int method, BoxAxis<Real> axis, Range<int> near, int pixel, int size) {
  Range<int> reading = {near.begin, near.begin};
  int bin = near.begin;
  for (; bin < near.end && bin - reading.begin < kTabledWeights; ++bin) {
    const Real weight = bin_weight(method, axis, bin, pixel, size);
    line->weights[bin - reading.begin] = weight;
    if (weight != 0) reading.end = bin + 1;
    if (reading.end == reading.begin) reading = {bin + 1, bin + 1};
  }
  line->first_bin = reading.begin;
  line->bins = (bin < near.end ? near.end : reading.end) - reading.begin;
}

template <class Real, class Boxes, class Shared, class P>
MP_FN void table_own_line(Boxes boxes, unsigned number, Shared shared, P p, Run run, int place) {
  const int slot = place / kTileLines, line = place % kTileLines;
  const bool is_row = line < kMaskTile;
  const BoxAxis<Real> rows = boxes[number].y, columns = boxes[number].x;
  const BoxAxis<Real> axis = is_row ? rows : columns;
  const int pixel = (is_row ? run.y : run.x) / kMaskTile * kMaskTile + line % kMaskTile;
  const int size = is_row ? p->maps[run.level].height : p->maps[run.level].width;
  Range<int> near = {0, 0};
  if (is_position_sensitive(p->method)) {
    const BinRanges bin = sensitive_bin_of(p, run);
    near = is_row ? bin.y : bin.x;
  } else {
    near = bins_near(axis, is_row ? p->bins_y : p->bins_x, static_cast<Real>(pixel - 1), static_cast<Real>(pixel + 1));
  }
  table_line(&shared->lines[slot][line], p->method, axis, near, pixel, size);
  if (line % kMaskTile == 0) shared->axes[slot][line / kMaskTile] = axis;
  if (line == 0) shared->numbers[slot] = number;
}

// The weight of a line in the `n`th bin that reads it.
template <class Real, class Shared, class P>
MP_FN Real weight_of_line(Shared shared, P p, int slot, int line, int n, int pixel, int size) {
  if (n < kTabledWeights) return shared->lines[slot][line].weights[n];
  const BoxAxis<Real> axis = shared->axes[slot][line / kMaskTile];
  return bin_weight(p->method, axis, shared->lines[slot][line].first_bin + n, pixel, size);
}

// `gradients` and `winners` point at the run's first channel of one bin.
template <class T, class In, class Winners, class P>
MP_FN RunSums<Wide<T>> add_bin(RunSums<Wide<T>> sums, In gradients, Winners winners, P p, Run run, Wide<T> weight) {
  if (p->method != kPool) {
    MP_UNROLL
    for (int c = 0; c < kLongestRun; ++c) sums.at[c] += weight * widen(T(gradients[Long(c) * int(p->c)]));
    return sums;
  }
  const int pixel = run.y * p->maps[0].width + run.x;
  MP_UNROLL
  for (int c = 0; c < kLongestRun; ++c) {
    const T gradient = gradients[Long(c) * int(p->c)];
    if (winners[Long(c) * (p->bins_y * p->bins_x)] == pixel) sums.at[c] += widen(gradient);
  }
  return sums;
}

template <class T, class In, class Winners, class Shared, class P>
MP_FN RunSums<Wide<T>> add_tabled_box(RunSums<Wide<T>> sums, In grad_output, Winners winners, Shared shared, P p,
                                      Run run, int slot) {
  using Real = Wide<T>;
  const int row = run.y % kMaskTile, column = kMaskTile + run.x % kMaskTile;
  const int rows = shared->lines[slot][row].bins, columns = shared->lines[slot][column].bins;
  if (rows == 0 || columns == 0) return sums;
  const Long number = shared->numbers[slot];
  const int top = shared->lines[slot][row].first_bin, left = shared->lines[slot][column].first_bin;
  const In gradients = grad_output + number * p->k + run.channel * p->c + top * p->y + left * p->x;
  const Long first_winner = ((number * p->channels + run.channel) * p->bins_y + top) * p->bins_x + left;
  MP_NO_UNROLL
  for (int y = 0; y < rows; ++y) {
    const Real down = weight_of_line<Real>(shared, p, slot, row, y, run.y, p->maps[run.level].height);
    MP_NO_UNROLL
    for (int x = 0; x < columns; ++x) {
      const Real weight = down * weight_of_line<Real>(shared, p, slot, column, x, run.x, p->maps[run.level].width);
      if (weight == 0) continue;
      const Long winner = p->method == kPool ? first_winner + y * p->bins_x + x : 0;
      sums = add_bin<T>(sums, gradients + y * p->y + x * p->x, winners + winner, p, run, weight);
    }
  }
  return sums;
}

template <class T, class In, class Winners, class Boxes, class Numbers, class Maps, class Parts, class Shared,
          class Given>
MP_FN void roi_backward_tabled(In grad_output, Winners winners, Boxes boxes, Numbers order, Numbers starts,
                               Numbers masks, Maps grad_maps, Parts parts, Shared shared, Given given, Long id) {
  const auto p = &given->params;
  const Member me = member_of(&given->sharing, id);
  // The tile's runs together are one that is four times as long.
  Run run = run_at(p, kRunsPerGroup * kLongestRun, me.result / kGroupThreads * kTilePixels + me.result % kTilePixels);
  const Long own_channel = run.channel + me.result / kTilePixels % kRunsPerGroup * kLongestRun;
  run.channel = whole_run_from(p, own_channel, kLongestRun);
  const bool has_work = own_channel < p->channels && is_on_map(p, run);

  const Numbers tile_masks = masks_of_tile(masks, p, run);
  const Long key = image_key(p, run.level, run.image);
  RunSums<Wide<T>> sums = {};
  for (NearBoxes near = near_boxes_from(tile_masks, starts[key], starts[key + 1]); near.at < near.end;) {
    int batch = 0;
    unsigned to_table = 0;
    for (; batch < kBatchBoxes && near.at < near.end; ++batch, near = next_near_box(tile_masks, near)) {
      if (batch == me.place / kTileLines) to_table = near.at;
    }
    if (me.place / kTileLines < batch) table_own_line<Wide<T>>(boxes, order[to_table], shared, p, run, me.place);
    MP_BARRIER();  // The batch is tabled.
    for (int slot = me.place_in_team; has_work && slot < batch; slot += 1 << given->sharing.team_bits)
      sums = add_tabled_box<T>(sums, grad_output, winners, shared, p, run, slot);
    MP_BARRIER();  // The next batch may use the tables.
  }
  sums = meet(sums, parts, &shared->meeting, &given->sharing, me);
  if (me.writes && has_work)
    write_run<T>(grad_maps, p, run, {static_cast<int>(own_channel - run.channel), kLongestRun}, sums);
}

}  // namespace roi
}  // namespace millpond

#endif
