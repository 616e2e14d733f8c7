// What one bin of a box comes to, in some channels that share its geometry; or a share of that.
#ifndef MILLPOND_ROI_PORTABLE_BINS_H
#define MILLPOND_ROI_PORTABLE_BINS_H

#include "roi/portable/boxes.h"
#include "runtime/portable/sharing.h"

namespace millpond {
namespace roi {

struct Bin {
  int z, y, x;
};

// Some channels of one image.
template <int kChannels, class In>
struct ChannelPlanes {
  In first;
  Long step;
};

template <class In>
MP_FN ChannelPlanes<1, In> one_plane(In plane) {
  return {plane, 0};
}

template <class T, int kChannels, class In, class Int>
MP_FN Array<Wide<T>, kChannels> pixels_at(ChannelPlanes<kChannels, In> planes, Int offset) {
  const In first = planes.first + offset;
  Array<Wide<T>, kChannels> pixels;
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) pixels.at[c] = widen(T(first[c * planes.step]));
  return pixels;
}

template <class Real, int kChannels>
MP_FN Array<Real, kChannels> plus_scaled(Array<Real, kChannels> sums, Real scale, Array<Real, kChannels> values) {
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) sums.at[c] += scale * values.at[c];
  return sums;
}

// In the functions below, M is Map, or the same with narrower strides.
template <class T, int kChannels, class In, class M>
MP_FN Array<Wide<T>, kChannels> interpolate(ChannelPlanes<kChannels, In> planes, M map, Tap<Wide<T>> y,
                                            Tap<Wide<T>> x) {
  Array<Wide<T>, kChannels> sums = {};
  MP_UNROLL
  for (int corner = 0; corner < 4; ++corner) {
    const Wide<T> weight = y.weights[corner / 2] * x.weights[corner % 2];
    if (weight == 0) continue;
    const auto offset = (y.low + corner / 2) * map.y + (x.low + corner % 2) * map.x;
    sums = plus_scaled(sums, weight, pixels_at<T>(planes, offset));
  }
  return sums;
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

// What a thread has found of one output: a maximum, or its share of a mean.
template <class Real>
struct Winner {
  Real value;
  int position;  // -1 for a mean, and if no pixel takes the gradient.
};

template <class Real>
MP_FN Winner<Real> merged(Winner<Real> a, Winner<Real> b) {
  if (a.position < 0 && b.position < 0) return {a.value + b.value, -1};
  return kept_of<Real>(a, b);
}

template <class Real, int kChannels>
MP_FN Array<Winner<Real>, kChannels> means_of(Array<Real, kChannels> sums, Real count) {
  Array<Winner<Real>, kChannels> means;
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) means.at[c] = {sums.at[c] / count, -1};
  return means;
}

template <class Real, int kChannels>
MP_FN Array<Winner<Real>, kChannels> no_winners(Real value) {
  Array<Winner<Real>, kChannels> none;
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) none.at[c] = {value, -1};
  return none;
}

// The maxima of a scan so far. Their ranks are kept beside them, to be worked out only once.
template <class Real, int kChannels>
struct Leaders {
  Array<Winner<Real>, kChannels> winners;
  Rank<Real> ranks[kChannels];
};

template <class Real, int kChannels>
MP_FN Leaders<Real, kChannels> no_leaders() {
  Leaders<Real, kChannels> none = {no_winners<Real, kChannels>(0), {}};
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) none.ranks[c] = -highest_int<Rank<Real>>();
  return none;
}

template <class Real, int kChannels>
MP_FN Leaders<Real, kChannels> after_seeing(Leaders<Real, kChannels> so_far, Array<Real, kChannels> values,
                                            int position) {
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    const Rank<Real> rank = rank_of(values.at[c]);
    if (!takes_over<Real>(rank, so_far.ranks[c])) continue;
    so_far.winners.at[c] = {values.at[c], position};
    so_far.ranks[c] = rank;
  }
  return so_far;
}

template <class T, int kChannels, class In, class M>
MP_FN Array<Wide<T>, kChannels> sum_samples(ChannelPlanes<kChannels, In> planes, M map, Box<Wide<T>> box, Bin bin,
                                            Share share) {
  const Range<int> rows = samples_on_map(box.y, bin.y, map.height);
  const Range<int> columns = samples_on_map(box.x, bin.x, map.width);
  Array<Wide<T>, kChannels> sums = {};
  MP_FOR_SHARE(int, x, columns, share.along[kAlongX]) {
    const Tap<Wide<T>> across = tap_at(sample_position(box.x, bin.x, x), map.width);
    Array<Wide<T>, kChannels> column = {};
    MP_FOR_SHARE(int, y, rows, share.along[kAlongY]) {
      column =
          plus_each(column, interpolate<T>(planes, map, tap_at(sample_position(box.y, bin.y, y), map.height), across));
    }
    sums = plus_each(sums, column);
  }
  return sums;
}

template <class T, int kChannels, class In>
MP_FN Array<Wide<T>, kChannels> sum_over_depth(ChannelPlanes<kChannels, In> volumes, Map map, Box<Wide<T>> box, Bin bin,
                                               Share share) {
  const Range<int> near = samples_on_map(box.z, bin.z, map.depth);
  Array<Wide<T>, kChannels> sums = {};
  MP_FOR_SHARE(int, z, near, share.along[kAlongZ]) {
    const Tap<Wide<T>> tap = tap_at(sample_position(box.z, bin.z, z), map.depth);
    MP_NO_UNROLL
    for (int side = 0; side < 2; ++side) {
      const Wide<T> weight = weight_on(tap, tap.low + side);
      if (weight == 0) continue;
      const ChannelPlanes<kChannels, In> planes = {volumes.first + (tap.low + side) * map.z, volumes.step};
      sums = plus_scaled(sums, weight, sum_samples<T>(planes, map, box, bin, share));
    }
  }
  return sums;
}

template <class T, int kChannels, class In>
MP_FN Array<Wide<T>, kChannels> sample_at(ChannelPlanes<kChannels, In> planes, Map map, Point<Wide<T>> at) {
  return interpolate<T>(planes, map, tap_at(at.y, map.height), tap_at(at.x, map.width));
}

// The mean of a rotated bin, or the largest sample of an upright one with its number among samples_over.
template <class T, int kChannels, class In>
MP_FN Array<Winner<Wide<T>>, kChannels> scan_samples(ChannelPlanes<kChannels, In> planes, Map map, Box<Wide<T>> box,
                                                     Bin bin, bool takes_max, Share share) {
  const SampleRanges near = samples_over(box, bin, map);
  auto leaders = no_leaders<Wide<T>, kChannels>();
  Array<Wide<T>, kChannels> sums = {};
  MP_FOR_SHARE(int, y, near.y, share.along[kAlongY]) {
    MP_FOR_SHARE(int, x, near.x, share.along[kAlongX]) {
      const auto values = sample_at<T>(planes, map, sample_point(box, bin, y, x));
      if (takes_max) {
        leaders = after_seeing(leaders, values, (y - near.y.begin) * (near.x.end - near.x.begin) + x - near.x.begin);
      } else {
        sums = plus_each(sums, values);
      }
    }
  }
  if (takes_max) return leaders.winners;
  return means_of(sums, samples_per_bin(box));
}

// The samples that scan_samples does not visit lie off the map, and are 0.
template <class Real>
MP_FN bool has_samples_off_map(Map map, Box<Real> box, Bin bin) {
  const SampleRanges near = samples_over(box, bin, map);
  return near.y.end - near.y.begin != box.y.samples || near.x.end - near.x.begin != box.x.samples;
}

// The largest pixel of a rounded bin with its flat index, or for ps_roi_pool their mean.
template <class T, int kChannels, class In, class M>
MP_FN Array<Winner<Wide<T>>, kChannels> scan_pixels(ChannelPlanes<kChannels, In> planes, M map, Box<Wide<T>> box,
                                                    Bin bin, int method, Share share) {
  const Range<int> rows = rounded_bin(method, box.y, bin.y, map.height);
  const Range<int> columns = rounded_bin(method, box.x, bin.x, map.width);
  auto leaders = no_leaders<Wide<T>, kChannels>();
  if (rows.begin >= rows.end || columns.begin >= columns.end) return leaders.winners;
  Array<Wide<T>, kChannels> sums = {};
  MP_FOR_SHARE(int, y, rows, share.along[kAlongY]) {
    MP_FOR_SHARE(int, x, columns, share.along[kAlongX]) {
      const auto values = pixels_at<T>(planes, y * map.y + x * map.x);
      if (method == kPool) {
        leaders = after_seeing(leaders, values, y * map.width + x);
      } else {
        sums = plus_each(sums, values);
      }
    }
  }
  if (method == kPool) return leaders.winners;
  return means_of(sums, static_cast<Wide<T>>((rows.end - rows.begin) * (columns.end - columns.begin)));
}

template <class P>
MP_FN Long bins_per_box(P p) {
  return static_cast<Long>(p->bins_z) * p->bins_y * p->bins_x;
}

template <class P>
MP_FN Bin bin_numbered(P p, int number) {
  const Division<int> x = divide(number, p->bins_x);
  const Division<int> y = divide(x.quotient, p->bins_y);
  return {y.quotient, y.remainder, x.remainder};
}

// Where a run of channels starts to read. A short one at the end starts early, so that no load needs a test, and leaves
// unwritten what the one before it owns.
template <class P>
MP_FN Long whole_run_from(P p, Long channel, int length) {
  return lesser<Long>(channel, p->channels - length);
}

// What one bin of the output's channels from `channel` on reads. `input` is the map of the box's level.
template <int kChannels, class In, class P>
MP_FN ChannelPlanes<kChannels, In> planes_of(In input, P p, Map map, Long image, Long channel, int bin_number) {
  const bool is_sensitive = is_position_sensitive(p->method);
  const Long step = is_sensitive ? bins_per_box(p) * map.c : map.c;
  return {input + image * map.n + channel * step + (is_sensitive ? bin_number * map.c : 0), step};
}

// For the four operators that torchvision has.
template <class T, int kChannels, class In>
MP_FN Array<Winner<Wide<T>>, kChannels> pool_upright_bin(ChannelPlanes<kChannels, In> planes, Map map, Box<Wide<T>> box,
                                                         Bin bin, int method, Share share) {
  if (is_rounded(method)) return scan_pixels<T>(planes, map, box, bin, method, share);
  return means_of(sum_samples<T>(planes, map, box, bin, share), samples_per_bin(box));
}

template <class T, class Out, class Winners, class P>
MP_FN void write_winner(Out output, Winners winners, P p, Long element, Winner<Wide<T>> winner) {
  output[element] = narrow<T>(winner.value);
  if (p->has_winners != 0) winners[element] = winner.position;
}

}  // namespace roi
}  // namespace millpond

#endif
