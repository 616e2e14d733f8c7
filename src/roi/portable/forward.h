// The ROI operators.
// Owner:      a thread owns one bin of a run of channels, which share its geometry; or a share of that bin's samples.
// Repeatable: samples are taken in a fixed order, and shares meet in a fixed tree.
#ifndef MILLPOND_ROI_PORTABLE_FORWARD_H
#define MILLPOND_ROI_PORTABLE_FORWARD_H

#include "roi/portable/bins.h"

namespace millpond {
namespace roi {

// Each has a kernel of its own, since a kernel pays for the registers of its hungriest branch.
enum Gathering : int { kUprightSamples, kWholePixels, kAnySamples };

template <class P>
MP_FN Gathering gathering_of(P p) {
  if (!separates(p->method) || p->is_3d != 0) return kAnySamples;
  return is_rounded(p->method) ? kWholePixels : kUprightSamples;
}

template <class T, Gathering kGathering, int kChannels, class In, class P>
MP_FN Array<Winner<Wide<T>>, kChannels> pool_bin(ChannelPlanes<kChannels, In> planes, Map map, Box<Wide<T>> box,
                                                 Bin bin, P p, Share share) {
  if (kGathering == kUprightSamples) return pool_upright_bin<T>(planes, map, box, bin, kAlign, share);
  if (kGathering == kWholePixels) return scan_pixels<T>(planes, map, box, bin, p->method, share);
  if (p->is_3d == 0) return scan_samples<T>(planes, map, box, bin, p->method == kAlignMax, share);
  return means_of(sum_over_depth<T>(planes, map, box, bin, share),
                  samples_per_bin(box) * static_cast<Wide<T>>(greater(box.z.samples, 1)));
}

// Samples need more registers than whole pixels do.
enum { kRunOfSamples = 8, kRunOfPixels = 16 };

template <class P>
MP_FN int forward_run_length(P p) {
  const int longest = gathering_of(p) == kWholePixels ? int(kRunOfPixels) : int(kRunOfSamples);
  return p->channels >= longest ? longest : 1;
}

struct BinRun {
  Long box, channel;
  int bin;
};

// The output's bins are adjacent in memory. If the map's channels are too, a few neighbouring threads take one bin of
// neighbouring runs, so that both the loads and the stores fill their cache lines fairly well.
template <class P>
MP_FN int run_bits_side_by_side(P p) {
  return p->maps[0].c == 1 && p->channels >= 4 * kRunOfPixels && !is_position_sensitive(p->method) ? 2 : 0;
}

// The channels of the runs that are side by side are a block.
template <class P>
MP_FN Long channel_blocks(P p) {
  const Long block = forward_run_length(p) << run_bits_side_by_side(p);
  return divide(p->channels + block - 1, block).quotient;
}

template <class P>
MP_FN BinRun bin_run_at(P p, Long number) {
  const int bits = run_bits_side_by_side(p);
  const Division<Long> of_bins = divide(number >> bits, bins_per_box(p));
  const Division<Long> of_blocks = divide(of_bins.quotient, channel_blocks(p));
  const Long run = of_blocks.remainder << bits | (number & ((1 << bits) - 1));
  return {of_blocks.quotient, run * forward_run_length(p), static_cast<int>(of_bins.remainder)};
}

template <class T, Gathering kGathering, int kChannels, class Maps, class Boxes, class Out, class Winners, class Parts,
          class Shared, class S, class P>
MP_FN void write_bins(Maps maps, Boxes boxes, Out output, Winners winners, Parts parts, Shared shared, S sharing, P p,
                      Long id) {
  const Member me = member_of(sharing, id);
  const BinRun own = bin_run_at(p, me.result);
  const Long first_channel = whole_run_from(p, own.channel, kChannels);
  const Bin bin = bin_numbered(p, own.bin);
  const Box<Wide<T>> box = boxes[own.box];
  const Map map = p->maps[box.level];
  const bool sees_zero =
      kGathering == kAnySamples && p->method == kAlignMax && box.image >= 0 && has_samples_off_map(map, box, bin);
  auto found = no_winners<Wide<T>, kChannels>(not_a_number());
  if (me.gathers && box.image >= 0) {
    const auto planes = planes_of<kChannels>(map_of(maps, box.level), p, map, box.image, first_channel, own.bin);
    found = pool_bin<T, kGathering>(planes, map, box, bin, p, me.share);
  }
  found = meet(found, parts, shared, sharing, me);
  const Long first_element = (own.box * p->channels + first_channel) * bins_per_box(p) + own.bin;
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    if (!me.writes || c < static_cast<int>(own.channel - first_channel)) continue;
    if (sees_zero && found.at[c].value < 0) found.at[c] = {0, -1};
    write_winner<T>(output, winners, p, first_element + c * bins_per_box(p), found.at[c]);
  }
}

#define MP_ROI_FORWARD(name, kGathering, kRun)                                                                  \
  template <class T, class Maps, class Boxes, class Out, class Winners, class Parts, class Shared, class Given> \
  MP_FN void name(Maps maps, Boxes boxes, Out output, Winners winners, Parts parts, Shared shared, Given given, \
                  Long id) {                                                                                    \
    const auto p = &given->params;                                                                              \
    if (forward_run_length(p) == 1)                                                                             \
      return write_bins<T, kGathering, 1>(maps, boxes, output, winners, parts, shared, &given->sharing, p, id); \
    write_bins<T, kGathering, kRun>(maps, boxes, output, winners, parts, shared, &given->sharing, p, id);       \
  }

MP_ROI_FORWARD(roi_gather_upright, kUprightSamples, kRunOfSamples)
MP_ROI_FORWARD(roi_gather_pixels, kWholePixels, kRunOfPixels)
MP_ROI_FORWARD(roi_gather_any, kAnySamples, kRunOfSamples)

}  // namespace roi
}  // namespace millpond

#endif
