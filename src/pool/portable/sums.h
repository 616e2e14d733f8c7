// Average and Lp pooling.
// Owner:      a thread owns a run of written elements, or a share of their terms; see runs.h.
// Repeatable: terms are added in row-major order, and shares meet in a fixed tree.
#ifndef MILLPOND_POOL_PORTABLE_SUMS_H
#define MILLPOND_POOL_PORTABLE_SUMS_H

#include "pool/portable/runs.h"

namespace millpond {
namespace pool {

// A long sum is taken in batches, or its last terms would be rounded away.
enum { kBatchTerms = 256 };

template <class Real>
MP_RARE_FN Real any_power(Real base, Real exponent) {
  if (exponent == Real(-0.5f) && base > 0) return 1 / sqrt(base);
  return exponent == Real(0.5f) ? sqrt(base) : pow(base, exponent);
}

template <class Real>
MP_FN Real power(Real base, Real exponent) {
  if (exponent == 1) return base;
  if (exponent == 2) return base * base;
  return exponent == 3 ? base * base * base : any_power(base, exponent);
}
MP_FN Long power(Long base, Long /*exponent*/) { return base; }

template <class T, class In, class P, int kChannels, class Int>
MP_FN Array<Wide<T>, kChannels> sum_powers(In input, FiveOf<Int> strides, P p, ChannelRun<kChannels, Int> run,
                                           WindowsOf<Int> w, Share share, Wide<T> exponent) {
  const Array<Wide<T>, kChannels> zeros = {};
  Array<Wide<T>, kChannels> total = zeros, batch = zeros;
  int terms = 0;
  MP_FOR_SHARE(Int, z, w.z.real, share.along[kAlongZ]) {
    MP_FOR_SHARE(Int, y, w.y.real, share.along[kAlongY]) {
      const Int row = offset_of(tap_at(p, run.at, w, z, y, Int(0)), strides);
      MP_FOR_SHARE(Int, x, w.x.real, share.along[kAlongX]) {
        MP_UNROLL
        for (int c = 0; c < kChannels; ++c) {
          const T value = input[row + x * p->x.dilation * strides.x + channel_offset(p, run, c, strides)];
          batch.at[c] = plus(batch.at[c], power(widen(value), exponent));
        }
        if (++terms < kBatchTerms) continue;
        total = plus_each(total, batch);
        batch = zeros;
        terms = 0;
      }
    }
  }
  return plus_each(total, batch);
}

template <class Real, class Int>
MP_FN Real average(Real sum, Divisor divisor, WindowsOf<Int> w) {
  return sum / divisor_of<Real>(divisor, w.z, w.y, w.x);
}
// Dividing by one factor at a time truncates to the same result, and cannot overflow.
template <class Int>
MP_FN Long average(Long sum, Divisor divisor, WindowsOf<Int> w) {
  if (divisor.fixed != 0) return divisor.fixed == -1 ? times(sum, Long(-1)) : sum / divisor.fixed;
  return sum / counted_taps(divisor, w.z) / counted_taps(divisor, w.y) / counted_taps(divisor, w.x);
}

template <class T, int kChannels, class In, class Out, class Parts, class Shared, class S, class P, class Int>
MP_FN void write_averages(In input, Out output, Parts parts, Shared shared, S sharing, Member me, P p, Int number) {
  const auto run = output_run<kChannels>(p, number);
  const WindowsOf<Int> w = windows_at(p, run.at);
  Array<Wide<T>, kChannels> sums = {};
  if (me.gathers) sums = sum_powers<T>(input, p->input, p, run, w, me.share, 1);
  sums = meet(sums, parts, shared, sharing, me);
  if (!me.writes) return;
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) sums.at[c] = average(sums.at[c], p->divisor, w);
  write_run<T>(output, p, p->output, run, sums);
}

template <class T, class In, class Out, class Parts, class Shared, class Given>
MP_FN void avg_pool_forward(In input, Out output, Parts parts, Shared shared, Given given, Long id) {
  MP_WITH_INDEXING(write_averages, input, output, parts, shared)
}

// Sums each covering window's value over its divisor.
template <class T, class In, class P, int kChannels, class Int>
MP_FN Array<Wide<T>, kChannels> sum_portions(In values, P p, ChannelRun<kChannels, Int> run, Share share) {
  const NeighboursOf<Int> near = neighbours_of(p, run.at);
  Array<Wide<T>, kChannels> total = {};
  MP_FOR_SHARE(Int, z, near.z, share.along[kAlongZ]) {
    const Window<Int> deep = window_at<Int>(p->placement, p->z, z);
    MP_FOR_SHARE(Int, y, near.y, share.along[kAlongY]) {
      const Window<Int> down = window_at<Int>(p->placement, p->y, y);
      if ((tap_on<Int>(p->z, deep, run.at.z) | tap_on<Int>(p->y, down, run.at.y)) < 0) continue;
      Array<Wide<T>, kChannels> row = {};
      MP_FOR_SHARE(Int, x, near.x, share.along[kAlongX]) {
        const Window<Int> across = window_at<Int>(p->placement, p->x, x);
        if (tap_on<Int>(p->x, across, run.at.x) < 0) continue;
        const Wide<T> portion = 1 / divisor_of<Wide<T>>(p->divisor, deep, down, across);
        const Int output = offset_of({run.at.n, run.at.c, z, y, x}, p->output);
        MP_UNROLL
        for (int c = 0; c < kChannels; ++c)
          row.at[c] += portion * widen(T(values[output + channel_offset(p, run, c, p->output)]));
      }
      total = plus_each(total, row);
    }
  }
  return total;
}

template <class T, int kChannels, class In, class Out, class Parts, class Shared, class S, class P, class Int>
MP_FN void write_portions(In grad_output, Out grad_input, Parts parts, Shared shared, S sharing, Member me, P p,
                          Int number) {
  const auto run = input_run<kChannels>(p, number);
  Array<Wide<T>, kChannels> sums = {};
  if (me.gathers) sums = sum_portions<T>(grad_output, p, run, me.share);
  sums = meet(sums, parts, shared, sharing, me);
  if (me.writes) write_run<T>(grad_input, p, p->input, run, sums);
}

template <class T, class In, class Out, class Parts, class Shared, class Given>
MP_FN void avg_pool_backward(In grad_output, Out grad_input, Parts parts, Shared shared, Given given, Long id) {
  MP_WITH_INDEXING(write_portions, grad_output, grad_input, parts, shared)
}

template <class Real, class P>
MP_FN Real kernel_volume(P p) {
  return static_cast<Real>(p->z.taps) * static_cast<Real>(p->y.taps) * static_cast<Real>(p->x.taps);
}

// The norm to the power of its order: the sum, scaled up if the window hangs over the end.
template <class Real, class P, class Int>
MP_FN Real lp_total(P p, Real sum, WindowsOf<Int> w) {
  return sum * average(kernel_volume<Real>(p), p->divisor, w);
}

// The part of the gradient that a window's elements share. It starts from the total, as the output is rounded.
template <class Real, class P>
MP_FN Real lp_factor(P p, Real total, Real gradient) {
  const Real slope = total == 0 ? Real(0) : power(total, 1 / as_wide(p->norm, total) - 1);
  return gradient * slope * kernel_volume<Real>(p);
}

template <class T, class In, class Parts, class Shared, class S, class P, int kChannels, class Int>
MP_FN Array<Wide<T>, kChannels> lp_totals(In input, FiveOf<Int> strides, Parts parts, Shared shared, S sharing,
                                          Member me, P p, ChannelRun<kChannels, Int> run) {
  const WindowsOf<Int> w = windows_at(p, run.at);
  Array<Wide<T>, kChannels> sums = {};
  if (me.gathers) sums = sum_powers<T>(input, strides, p, run, w, me.share, as_wide(p->norm, Wide<T>(0)));
  sums = meet(sums, parts, shared, sharing, me);
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) sums.at[c] = lp_total(p, sums.at[c], w);
  return sums;
}

template <class T, int kChannels, class In, class Out, class Parts, class Shared, class S, class P, class Int>
MP_FN void write_norms(In input, Out output, Parts parts, Shared shared, S sharing, Member me, P p, Int number) {
  const auto run = output_run<kChannels>(p, number);
  const Wide<T> norm = as_wide(p->norm, Wide<T>(0));
  auto totals = lp_totals<T>(input, p->input, parts, shared, sharing, me, p, run);
  if (!me.writes) return;
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) totals.at[c] = power(totals.at[c], 1 / norm);
  write_run<T>(output, p, p->output, run, totals);
}

template <class T, class In, class Out, class Parts, class Shared, class Given>
MP_FN void lp_pool_forward(In input, Out output, Parts parts, Shared shared, Given given, Long id) {
  MP_WITH_INDEXING(write_norms, input, output, parts, shared)
}

template <class T, int kChannels, class In, class Out, class Parts, class Shared, class S, class P, class Int>
MP_FN void write_factors(In grad_output, In input, Out factors, Parts parts, Shared shared, S sharing, Member me, P p,
                         Int number) {
  const auto run = output_run<kChannels>(p, number);
  auto totals = lp_totals<T>(input, p->extra, parts, shared, sharing, me, p, run);
  if (!me.writes) return;
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    const T gradient = grad_output[offset_of(run.at, p->output) + channel_offset(p, run, c, p->output)];
    totals.at[c] = lp_factor(p, totals.at[c], widen(gradient));
  }
  write_run<Wide<T>>(factors, p, p->positions, run, totals);
}

template <class T, class In, class Out, class Parts, class Shared, class Given>
MP_FN void lp_pool_factors(In grad_output, In input, Out factors, Parts parts, Shared shared, Given given, Long id) {
  MP_WITH_INDEXING(write_factors, grad_output, input, factors, parts, shared)
}

template <class T, int kChannels, class Factors, class In, class Out, class Parts, class Shared, class S, class P,
          class Int>
MP_FN void write_slopes(Factors factors, In input, Out grad_input, Parts parts, Shared shared, S sharing, Member me,
                        P p, Int number) {
  const auto run = input_run<kChannels>(p, number);
  Array<Wide<T>, kChannels> sums = {};
  if (me.gathers) sums = sum_portions<Wide<T>>(factors, p, run, me.share);
  sums = meet(sums, parts, shared, sharing, me);
  if (!me.writes) return;
  MP_UNROLL
  for (int c = 0; c < kChannels; ++c) {
    const T value = input[offset_of(run.at, p->extra) + channel_offset(p, run, c, p->extra)];
    sums.at[c] *= power(widen(value), as_wide(p->norm, sums.at[c]) - 1);
  }
  write_run<T>(grad_input, p, p->input, run, sums);
}

template <class T, class Factors, class In, class Out, class Parts, class Shared, class Given>
MP_FN void lp_pool_backward(Factors factors, In input, Out grad_input, Parts parts, Shared shared, Given given,
                            Long id) {
  MP_WITH_INDEXING(write_slopes, factors, input, grad_input, parts, shared)
}

}  // namespace pool
}  // namespace millpond

#endif
