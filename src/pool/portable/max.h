// Max pooling.
// Owner:      a thread owns a run of written elements, or a share of their terms; see runs.h.
// Repeatable: windows are scanned in row-major order, and shares meet in a fixed tree.
#ifndef MILLPOND_POOL_PORTABLE_MAX_H
#define MILLPOND_POOL_PORTABLE_MAX_H

#include "pool/portable/runs.h"

namespace millpond {
namespace pool {

// A channel's sample for each pooled axis.
template <class T, class Samples, class P, class Int>
MP_FN FiveOf<Wide<T>> samples_of(Samples samples, P p, FiveOf<Int> channel) {
  const Int first = channel.n * p->extra.n + channel.c * p->extra.c;
  const Int step = p->extra.x;
  const T z = samples[first];
  const T y = samples[first + step];
  const T x = samples[first + (p->rank == 3 ? 2 * step : 0)];
  return {0, 0, widen(z), widen(y), widen(x)};
}

// The position is a place or an index, as the problem records it, or -1 if there was no real tap.
template <class T, class Int = Long>
struct Best {
  T value;
  Int position;
};

template <class T>
MP_FN Best<T> merged(Best<T> a, Best<T> b) {
  return kept_of<T>(a, b);
}

template <class T, class In, class P, int kChannels, class Int>
MP_FN Array<Best<T, Int>, kChannels> scan_for_max(In input, P p, ChannelRun<kChannels, Int> run, WindowsOf<Int> w,
                                                  Share share) {
  Array<Best<T, Int>, kChannels> best;
  Rank<T> best_rank[kChannels];
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    best.at[c] = {lowest<T>(), -1};
    best_rank[c] = -highest_int<Rank<T>>() - 1;  // Below every float's, but an integer may equal it.
  }
  const bool counts_places = p->recorded == kPlaces;
  MP_FOR_SHARE(Int, z, w.z.real, share.along[kAlongZ]) {
    MP_FOR_SHARE(Int, y, w.y.real, share.along[kAlongY]) {
      const FiveOf<Int> first = tap_at(p, run.at, w, z, y, Int(0));
      const Int row = offset_of(first, p->input);
      const Int first_position = counts_places ? (z * p->y.taps + y) * p->x.taps : flat_index(p, first);
      MP_FOR_SHARE(Int, x, w.x.real, share.along[kAlongX]) {
        const Int position = first_position + (counts_places ? x : x * p->x.dilation);
        MP_UNROLL
        for (int c = 0; c < kChannels; ++c) {
          const T value = input[row + x * p->x.dilation * p->input.x + channel_offset(p, run, c, p->input)];
          const Rank<T> rank = rank_of(value);
          if (!takes_over<T>(rank, best_rank[c]) && (Scalar<T>::kIsFloat || best.at[c].position >= 0)) continue;
          best.at[c] = {value, position};
          best_rank[c] = rank;
        }
      }
    }
  }
  return best;
}

template <class T, class Out, class Places, class Indices, class P, class Int, class Position>
MP_FN void write_best(Out output, Places places, Indices indices, P p, FiveOf<Int> at, Best<T, Position> best) {
  output[offset_of(at, p->output)] = best.value;
  const Int record = offset_of(at, p->positions);
  // With no real tap, place 0 is padding and so matches no input.
  if (p->recorded == kPlaces) places[record] = static_cast<Byte>(greater<Position>(best.position, 0));
  if (p->recorded == kIndices) indices[record] = best.position;
}

// One whole window, for the tuned kernels.
template <class T, class In, class Out, class Places, class Indices, class P, class Int>
MP_FN void write_max(In input, Out output, Places places, Indices indices, P p, FiveOf<Int> at, WindowsOf<Int> w) {
  write_best(output, places, indices, p, at,
             scan_for_max<T>(input, p, ChannelRun<1, Int>{at, 0}, w, all_terms()).at[0]);
}

// Each channel draws its own fractional windows, so those have runs of one.
template <class T, int kChannels, class Samples, class P, class Int>
MP_FN WindowsOf<Int> placed_windows(Samples samples, P p, FiveOf<Int> at) {
  if (!Scalar<T>::kIsFloat || kChannels > 1 || p->placement != kFractional) return windows_at(p, at);
  const FiveOf<Wide<T>> drawn = samples_of<T>(samples, p, at);
  return {fractional_window<Int>(p->z, at.z, drawn.z), fractional_window<Int>(p->y, at.y, drawn.y),
          fractional_window<Int>(p->x, at.x, drawn.x)};
}

template <class T, int kChannels, class In, class Out, class Places, class Indices, class Parts, class Shared, class S,
          class P, class Int>
MP_FN void write_maxima(In input, In samples, Out output, Places places, Indices indices, Parts parts, Shared shared,
                        S sharing, Member me, P p, Int number) {
  const auto run = output_run<kChannels>(p, number);
  Array<Best<T>, kChannels> best = {};
  if (me.gathers) {
    const auto found = scan_for_max<T>(input, p, run, placed_windows<T, kChannels>(samples, p, run.at), me.share);
    MP_UNROLL
    for (int c = 0; c < kChannels; ++c) best.at[c] = {found.at[c].value, found.at[c].position};
  }
  best = meet(best, parts, shared, sharing, me);
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    if (me.writes && has_channel(p, run, c)) write_best(output, places, indices, p, in_channel(run, c), best.at[c]);
  }
}

template <class T, class In, class Out, class Places, class Indices, class Parts, class Shared, class Given>
MP_FN void max_pool_forward(In input, In samples, Out output, Places places, Indices indices, Parts parts,
                            Shared shared, Given given, Long id) {
  MP_WITH_INDEXING(write_maxima, input, samples, output, places, indices, parts, shared)
}

// Adds one window's gradient in the channels where its record, a place or an index, is `own`.
template <class T, class In, class Records, class Position, class P, int kChannels, class Int>
MP_FN Array<Wide<T>, kChannels> add_if_chosen(Array<Wide<T>, kChannels> sums, In grad_output, Records records,
                                              Position own, P p, ChannelRun<kChannels, Int> run, FiveOf<Int> window) {
  const Int record = offset_of(window, p->positions), output = offset_of(window, p->output);
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    const Position winner = records[record + channel_offset(p, run, c, p->positions)];
    // Widened before the choice, or the compiler makes this load wait for the winner.
    const Wide<T> gradient = widen(T(grad_output[output + channel_offset(p, run, c, p->output)]));
    sums.at[c] += winner == own ? gradient : Wide<T>(0);
  }
  return sums;
}

// Sums the gradients of the windows that chose this input.
template <class T, class In, class Places, class Indices, class P, int kChannels, class Int>
MP_FN Array<Wide<T>, kChannels> sum_chosen_gradients(In grad_output, Places places, Indices indices, P p,
                                                     ChannelRun<kChannels, Int> run, Share share) {
  const NeighboursOf<Int> near = neighbours_of(p, run.at);
  const bool counts_places = p->recorded == kPlaces;
  Array<Wide<T>, kChannels> sums = {};
  MP_FOR_SHARE(Int, z, near.z, share.along[kAlongZ]) {
    const Int tap_z = counts_places ? tap_in<Int>(p->placement, p->z, z, run.at.z) : 0;
    MP_FOR_SHARE(Int, y, near.y, share.along[kAlongY]) {
      const Int tap_y = counts_places ? tap_in<Int>(p->placement, p->y, y, run.at.y) : 0;
      if ((tap_z | tap_y) < 0) continue;
      MP_FOR_SHARE(Int, x, near.x, share.along[kAlongX]) {
        const FiveOf<Int> window = {run.at.n, run.at.c, z, y, x};
        if (!counts_places) {
          sums = add_if_chosen<T>(sums, grad_output, indices, Long(flat_index(p, run.at)), p, run, window);
          continue;
        }
        const Int tap_x = tap_in<Int>(p->placement, p->x, x, run.at.x);
        const auto place = static_cast<int>((tap_z * p->y.taps + tap_y) * p->x.taps + tap_x);
        if (tap_x >= 0) sums = add_if_chosen<T>(sums, grad_output, places, place, p, run, window);
      }
    }
  }
  return sums;
}

template <class T, int kChannels, class In, class Places, class Indices, class Out, class Parts, class Shared, class S,
          class P, class Int>
MP_FN void write_chosen_gradients(In grad_output, Places places, Indices indices, Out grad_input, Parts parts,
                                  Shared shared, S sharing, Member me, P p, Int number) {
  const auto run = input_run<kChannels>(p, number);
  Array<Wide<T>, kChannels> sums = {};
  if (me.gathers) sums = sum_chosen_gradients<T>(grad_output, places, indices, p, run, me.share);
  sums = meet(sums, parts, shared, sharing, me);
  if (me.writes) write_run<T>(grad_input, p, p->input, run, sums);
}

template <class T, class In, class Places, class Indices, class Out, class Parts, class Shared, class Given>
MP_FN void max_pool_backward(In grad_output, Places places, Indices indices, Out grad_input, Parts parts, Shared shared,
                             Given given, Long id) {
  MP_WITH_INDEXING(write_chosen_gradients, grad_output, places, indices, grad_input, parts, shared)
}

// Reads the input at a recorded winner, or gives 0 if that is outside the input. T only has the element's size.
template <class T, class In, class Places, class Indices, class Out, class P>
MP_FN void max_pool_select(In input, Places places, Indices indices, Out output, P p, Long id) {
  const Five at = output_at(p, id);
  const Long position = offset_of(at, p->positions);
  Five from = {at.n, at.c, -1, -1, -1};
  if (p->recorded == kPlaces) {
    const Division<Long> x = divide(Long(places[position]), p->x.taps);
    const Division<Long> y = divide(x.quotient, p->y.taps);
    from = tap_at(p, at, windows_at(p, at), y.quotient, y.remainder, x.remainder);
  } else if (indices[position] >= 0) {
    from = at_flat_index(p, at, Long(indices[position]));
  }
  const bool inside =
      (from.z | from.y | from.x) >= 0 && from.z < p->z.length && from.y < p->y.length && from.x < p->x.length;
  output[offset_of(at, p->output)] = inside ? T(input[offset_of(from, p->input)]) : T(0);
}

}  // namespace pool
}  // namespace millpond

#endif
