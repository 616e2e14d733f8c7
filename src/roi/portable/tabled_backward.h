// The gradients of upright 2-D boxes, in which a pixel's weight in a bin is its row's times its column's.
// Owner:      a group owns a tile of the map's gradient in four runs of channels, and a thread one pixel of one run. In
//             a team, each takes some of the boxes.
// Repeatable: a thread adds its boxes in row order, and their bins in row-major order. Teams meet in a fixed tree.
// Cost:       the group lists the boxes that come near, out of 256 at a time. For a batch of 16 of those, each thread
//             tables one of the tile's 8 rows and 8 columns. So a weight is worked out once, not by all that use it.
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
  unsigned marks[kGroupThreads / kMaskBits];  // A bit for each thread whose box comes near.
  unsigned listed[kGroupThreads];             // The numbers of those boxes.
  BoxAxis<Real> axes[kBatchBoxes][2];         // For the weights beyond a table's.
  Line<Real> lines[kBatchBoxes][kTileLines];
};

MP_FN Corner corner_of(Run run) { return {run.y - run.y % kMaskTile, run.x - run.x % kMaskTile}; }

// Each thread looks at one of the sorted positions in `candidates`. Returns how many boxes were listed.
template <class Real, class Boxes, class Numbers, class Shared, class P>
MP_FN int list_near_boxes(Boxes boxes, Numbers order, Numbers tile_masks, Range<unsigned> candidates, Shared shared,
                          P p, Run run, int place) {
  const unsigned at = candidates.begin + place;
  bool is_near = at < candidates.end && (tile_masks[at / kMaskBits] >> at % kMaskBits & 1) != 0;
  const unsigned number = is_near ? order[at] : 0;
  if (is_near && is_position_sensitive(p->method))
    is_near = sensitive_bin_may_reach<Real>(p, boxes[number].y, boxes[number].x, run, corner_of(run), kMaskTile);
  if (place < kGroupThreads / kMaskBits) shared->marks[place] = 0;
  MP_BARRIER();  // The marks are clear.
  const unsigned own_bit = 1u << place % kMaskBits;
  if (is_near) add_in_group(&shared->marks[place / kMaskBits], own_bit);
  MP_BARRIER();  // All have marked.
  int before = 0, all = 0;
  MP_UNROLL
  for (int word = 0; word < kGroupThreads / kMaskBits; ++word) {
    const unsigned marks = shared->marks[word];
    if (word == place / kMaskBits) before = all + ones_in(marks & (own_bit - 1));
    all += ones_in(marks);
  }
  if (is_near) shared->listed[before] = number;
  MP_BARRIER();  // The list is whole.
  return all;
}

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
MP_FN void table_own_line(int method, Boxes boxes, unsigned number, Shared shared, P p, Run run, int place) {
  const int slot = place / kTileLines, line = place % kTileLines;
  const bool is_row = line < kMaskTile;
  const BoxAxis<Real> rows = boxes[number].y, columns = boxes[number].x;
  const BoxAxis<Real> axis = is_row ? rows : columns;
  const int pixel = (is_row ? corner_of(run).y : corner_of(run).x) + line % kMaskTile;
  const int size = is_row ? p->maps[run.level].height : p->maps[run.level].width;
  Range<int> near = {0, 0};
  if (is_position_sensitive(method)) {
    const BinRanges bin = sensitive_bin_of(p, run);
    near = is_row ? bin.y : bin.x;
  } else {
    near = bins_near(axis, is_row ? p->bins_y : p->bins_x, static_cast<Real>(pixel - 1), static_cast<Real>(pixel + 1));
  }
  table_line(&shared->lines[slot][line], method, axis, near, pixel, size);
  if (line % kMaskTile == 0) shared->axes[slot][line / kMaskTile] = axis;
}

// The weight of a line in the `n`th bin that reads it.
template <class Real, class Shared, class P>
MP_FN Real weight_of_line(Shared shared, P p, int slot, int line, int n, int pixel, int size) {
  if (n < kTabledWeights) return shared->lines[slot][line].weights[n];
  const BoxAxis<Real> axis = shared->axes[slot][line / kMaskTile];
  return bin_weight(p->method, axis, shared->lines[slot][line].first_bin + n, pixel, size);
}

// `gradients` and `winners` point at the run's first channel of one bin.
template <class T, class In, class Winners, class P, int kChannels>
MP_FN Array<Wide<T>, kChannels> add_if_chosen(Array<Wide<T>, kChannels> sums, In gradients, Winners winners, P p,
                                              Run run) {
  const int pixel = run.y * p->maps[0].width + run.x;
  const auto terms = pixels_at<T>(ChannelPlanes<kChannels, In>{gradients, int(p->c)}, 0);
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    const Wide<T> term = terms.at[c];
    sums.at[c] += winners[Long(c) * (p->bins_y * p->bins_x)] == pixel ? term : Wide<T>(0);
  }
  return sums;
}

template <class T, bool kOfMaxima, class In, class Winners, class Shared, class P, int kChannels>
MP_FN Array<Wide<T>, kChannels> add_tabled_box(Array<Wide<T>, kChannels> sums, In grad_output, Winners winners,
                                               Shared shared, P p, Run run, Long number, int slot) {
  using Real = Wide<T>;
  const int row = run.y % kMaskTile, column = kMaskTile + run.x % kMaskTile;
  const int rows = shared->lines[slot][row].bins, columns = shared->lines[slot][column].bins;
  if (rows == 0 || columns == 0) return sums;
  const int top = shared->lines[slot][row].first_bin, left = shared->lines[slot][column].first_bin;
  const In gradients = grad_output + number * p->k + run.channel * p->c + top * p->y + left * p->x;
  const Long first_winner = (number * p->channels + run.channel) * (p->bins_y * p->bins_x) + top * p->bins_x + left;
  MP_NO_UNROLL
  for (int y = 0; y < rows; ++y) {
    const Real down = kOfMaxima ? 1 : weight_of_line<Real>(shared, p, slot, row, y, run.y, p->maps[run.level].height);
    MP_NO_UNROLL
    for (int x = 0; x < columns; ++x) {
      const In bin = gradients + y * p->y + x * p->x;
      if (kOfMaxima) {
        sums = add_if_chosen<T>(sums, bin, winners + first_winner + (y * p->bins_x + x), p, run);
        continue;
      }
      const Real weight = down * weight_of_line<Real>(shared, p, slot, column, x, run.x, p->maps[run.level].width);
      if (weight != 0) sums = plus_scaled(sums, weight, pixels_at<T>(ChannelPlanes<kChannels, In>{bin, int(p->c)}, 0));
    }
  }
  return sums;
}

template <class T, bool kOfMaxima, int kChannels, class In, class Winners, class Boxes, class Numbers, class Maps,
          class Parts, class Shared, class S, class P>
MP_FN void write_tile(In grad_output, Winners winners, Boxes boxes, Numbers order, Numbers starts, Numbers masks,
                      Maps grad_maps, Parts parts, Shared shared, S sharing, P p, Long id) {
  const Member me = member_of(sharing, id);
  // The tile's runs together are one that is four times as long.
  Run run = run_at(p, kRunsPerGroup * kChannels, me.result / kGroupThreads * kTilePixels + me.result % kTilePixels);
  const Long own_channel = run.channel + me.result / kTilePixels % kRunsPerGroup * kChannels;
  run.channel = whole_run_from(p, own_channel, kChannels);
  const bool has_work = own_channel < p->channels && is_on_map(p, run);

  const Long key = image_key(p, run.level, run.image);
  const int own_slot = me.place / kTileLines;
  Array<Wide<T>, kChannels> sums = {};
  for (Range<unsigned> left = {starts[key], starts[key + 1]}; left.begin < left.end; left.begin += kGroupThreads) {
    const int count =
        list_near_boxes<Wide<T>>(boxes, order, masks_of_tile(masks, p, run), left, shared, p, run, me.place);
    for (int first = 0; first < count; first += kBatchBoxes) {
      const int batch = lesser<int>(count - first, kBatchBoxes);
      if (own_slot < batch)
        table_own_line<Wide<T>>(kOfMaxima ? int(kPool) : p->method, boxes, shared->listed[first + own_slot], shared, p,
                                run, me.place);
      MP_BARRIER();  // The batch is tabled.
      for (int slot = me.place_in_team; has_work && slot < batch; slot += 1 << sharing->team_bits)
        sums = add_tabled_box<T, kOfMaxima>(sums, grad_output, winners, shared, p, run, shared->listed[first + slot],
                                            slot);
      MP_BARRIER();  // The next batch may use the tables.
    }
  }
  sums = meet(sums, parts, &shared->meeting, sharing, me);
  if (me.writes && has_work)
    write_run<T>(grad_maps, p, run, {static_cast<int>(own_channel - run.channel), kChannels}, sums);
}

#define MP_ROI_TILES(name, kOfMaxima, kChannels)                                                                     \
  template <class T, class In, class Winners, class Boxes, class Numbers, class Maps, class Parts, class Shared,     \
            class Given>                                                                                             \
  MP_FN void name(In grad_output, Winners winners, Boxes boxes, Numbers order, Numbers starts, Numbers masks,        \
                  Maps grad_maps, Parts parts, Shared shared, Given given, Long id) {                                \
    write_tile<T, kOfMaxima, kChannels>(grad_output, winners, boxes, order, starts, masks, grad_maps, parts, shared, \
                                        &given->sharing, &given->params, id);                                        \
  }

// A maximum's gradient loads a winner beside each term.
enum { kRunOfMeans = 16, kRunOfMaxima = 8 };
MP_ROI_TILES(roi_backward_means, false, kRunOfMeans)
MP_ROI_TILES(roi_backward_maxima, true, kRunOfMaxima)

}  // namespace roi
}  // namespace millpond

#endif
