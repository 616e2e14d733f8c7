// Max pooling, one thread per written element.
#ifndef MILLPOND_POOL_PORTABLE_MAX_H
#define MILLPOND_POOL_PORTABLE_MAX_H

#include "pool/portable/params.h"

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

template <class T, class In, class Out, class Places, class Indices, class P, class Int>
MP_FN void write_max(In input, Out output, Places places, Indices indices, P p, FiveOf<Int> at, WindowsOf<Int> w) {
  T best = lowest<T>();
  Rank<T> best_rank = 0;
  FiveOf<Int> winner = {0, 0, 0, 0, 0};  // Taps, not coordinates.
  bool found = false;
  for (Int z = w.z.real.begin; z < w.z.real.end; ++z) {
    for (Int y = w.y.real.begin; y < w.y.real.end; ++y) {
      const Int row = offset_of(tap_at(p, at, w, z, y, Int(0)), p->input);
      for (Int x = w.x.real.begin; x < w.x.real.end; ++x) {
        const T value = input[row + x * p->x.dilation * p->input.x];
        const Rank<T> rank = rank_of(value);
        if (found && !takes_over<T>(rank, best_rank)) continue;
        best = value;
        best_rank = rank;
        winner = {0, 0, z, y, x};
        found = true;
      }
    }
  }
  output[offset_of(at, p->output)] = best;
  const Int position = offset_of(at, p->positions);
  // With no real tap, place 0 is padding and so matches no input.
  if (p->recorded == kPlaces) {
    places[position] = static_cast<Byte>((winner.z * p->y.taps + winner.y) * p->x.taps + winner.x);
  } else if (p->recorded == kIndices) {
    indices[position] = found ? flat_index(p, tap_at(p, at, w, winner.z, winner.y, winner.x)) : -1;
  }
}

template <class T, class In, class Out, class Places, class Indices, class P, class Int>
MP_FN void write_placed_max(In input, In samples, Out output, Places places, Indices indices, P p, Int id) {
  const FiveOf<Int> at = output_at(p, id);
  if (!Scalar<T>::kIsFloat || p->placement != kFractional)
    return write_max<T>(input, output, places, indices, p, at, windows_at(p, at));
  const FiveOf<Wide<T>> drawn = samples_of<T>(samples, p, at);
  const WindowsOf<Int> w = {fractional_window<Int>(p->z, at.z, drawn.z), fractional_window<Int>(p->y, at.y, drawn.y),
                            fractional_window<Int>(p->x, at.x, drawn.x)};
  write_max<T>(input, output, places, indices, p, at, w);
}

template <class T, class In, class Out, class Places, class Indices, class P>
MP_FN void max_pool_forward(In input, In samples, Out output, Places places, Indices indices, P p, Long id) {
  MP_WITH_INDEXING(write_placed_max, input, samples, output, places, indices)
}

// Sums, in row-major order, the gradients of the windows that chose this input.
template <class T, class In, class Places, class Indices, class Out, class P, class Int>
MP_FN void write_chosen_gradients(In grad_output, Places places, Indices indices, Out grad_input, P p, Int id) {
  const FiveOf<Int> at = input_at(p, id);
  const NeighboursOf<Int> near = neighbours_of(p, at);
  Wide<T> sum = 0;
  for (Int z = near.z.begin; z < near.z.end; ++z) {
    for (Int y = near.y.begin; y < near.y.end; ++y) {
      for (Int x = near.x.begin; x < near.x.end; ++x) {
        const FiveOf<Int> output = {at.n, at.c, z, y, x};
        const Int position = offset_of(output, p->positions);
        const bool chosen = p->recorded == kPlaces ? places[position] == place_in(p, windows_at(p, output), at)
                                                   : indices[position] == flat_index(p, at);
        if (!chosen) continue;
        const T gradient = grad_output[offset_of(output, p->output)];
        sum += widen(gradient);
      }
    }
  }
  grad_input[offset_of(at, p->input)] = narrow<T>(sum);
}

template <class T, class In, class Places, class Indices, class Out, class P>
MP_FN void max_pool_backward(In grad_output, Places places, Indices indices, Out grad_input, P p, Long id) {
  MP_WITH_INDEXING(write_chosen_gradients, grad_output, places, indices, grad_input)
}

// Reads the input at a recorded winner, or gives 0 if that is outside the input. T only has the element's size.
template <class T, class In, class Places, class Indices, class Out, class P>
MP_FN void max_pool_select(In input, Places places, Indices indices, Out output, P p, Long id) {
  const Five at = output_at(p, id);
  const Long position = offset_of(at, p->positions);
  Five from = {at.n, at.c, -1, -1, -1};
  if (p->recorded == kPlaces) {
    const Long row = places[position] / p->x.taps;
    from = tap_at(p, at, windows_at(p, at), row / p->y.taps, row % p->y.taps, places[position] % p->x.taps);
  } else if (indices[position] >= 0) {
    from = at_flat_index(p, at, indices[position]);
  }
  const bool inside =
      (from.z | from.y | from.x) >= 0 && from.z < p->z.length && from.y < p->y.length && from.x < p->x.length;
  output[offset_of(at, p->output)] = inside ? T(input[offset_of(from, p->input)]) : T(0);
}

}  // namespace pool
}  // namespace millpond

#endif
