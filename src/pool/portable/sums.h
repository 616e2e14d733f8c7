// Average and Lp pooling, one thread per written element.
#ifndef MILLPOND_POOL_PORTABLE_SUMS_H
#define MILLPOND_POOL_PORTABLE_SUMS_H

#include "pool/portable/params.h"

namespace millpond {
namespace pool {

// A long sum is taken in batches, or its last terms would be rounded away.
enum { kBatchTerms = 256 };

template <class Real>
MP_FN Real power(Real base, Real exponent) {
  if (exponent == 1) return base;
  if (exponent == 2) return base * base;
  if (exponent == 3) return base * base * base;
  if (exponent == Real(-0.5f) && base > 0) return 1 / sqrt(base);
  return exponent == Real(0.5f) ? sqrt(base) : pow(base, exponent);
}
MP_FN Long power(Long base, Long /*exponent*/) { return base; }

template <class T, class In, class P, class Int>
MP_FN Wide<T> sum_of_powers(In input, FiveOf<Int> strides, P p, FiveOf<Int> channel, WindowsOf<Int> w,
                            Wide<T> exponent) {
  Wide<T> total = 0;
  Wide<T> batch = 0;
  int terms = 0;
  for (Int z = w.z.real.begin; z < w.z.real.end; ++z) {
    for (Int y = w.y.real.begin; y < w.y.real.end; ++y) {
      const Int row = offset_of(tap_at(p, channel, w, z, y, Int(0)), strides);
      for (Int x = w.x.real.begin; x < w.x.real.end; ++x) {
        const T value = input[row + x * p->x.dilation * strides.x];
        batch = plus(batch, power(widen(value), exponent));
        if (++terms < kBatchTerms) continue;
        total = plus(total, batch);
        batch = 0;
        terms = 0;
      }
    }
  }
  return plus(total, batch);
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

template <class T, class In, class Out, class P, class Int>
MP_FN void write_average(In input, Out output, P p, Int id) {
  const FiveOf<Int> at = output_at(p, id);
  const WindowsOf<Int> w = windows_at(p, at);
  output[offset_of(at, p->output)] = narrow<T>(average(sum_of_powers<T>(input, p->input, p, at, w, 1), p->divisor, w));
}

template <class T, class In, class Out, class P>
MP_FN void avg_pool_forward(In input, Out output, P p, Long id) {
  MP_WITH_INDEXING(write_average, input, output)
}

// Sums, in row-major order, each covering window's value over its divisor.
template <class T, class In, class P, class Int>
MP_FN Wide<T> sum_of_shares(In values, P p, FiveOf<Int> input) {
  const NeighboursOf<Int> near = neighbours_of(p, input);
  Wide<T> total = 0;
  for (Int z = near.z.begin; z < near.z.end; ++z) {
    for (Int y = near.y.begin; y < near.y.end; ++y) {
      Wide<T> row = 0;
      for (Int x = near.x.begin; x < near.x.end; ++x) {
        const FiveOf<Int> output = {input.n, input.c, z, y, x};
        const WindowsOf<Int> w = windows_at(p, output);
        if (place_in(p, w, input) < 0) continue;
        const T value = values[offset_of(output, p->output)];
        row += average(widen(value), p->divisor, w);
      }
      total += row;
    }
  }
  return total;
}

template <class T, class In, class Out, class P, class Int>
MP_FN void write_shares(In grad_output, Out grad_input, P p, Int id) {
  const FiveOf<Int> at = input_at(p, id);
  grad_input[offset_of(at, p->input)] = narrow<T>(sum_of_shares<T>(grad_output, p, at));
}

template <class T, class In, class Out, class P>
MP_FN void avg_pool_backward(In grad_output, Out grad_input, P p, Long id) {
  MP_WITH_INDEXING(write_shares, grad_output, grad_input)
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

template <class T, class In, class P>
MP_FN Wide<T> lp_total_at(In input, Five strides, P p, Five output) {
  const Windows w = windows_at(p, output);
  return lp_total(p, sum_of_powers<T>(input, strides, p, output, w, as_wide(p->norm, Wide<T>(0))), w);
}

// The part of the gradient that a window's elements share. It starts from the total, as the output is rounded.
template <class Real, class P>
MP_FN Real lp_factor(P p, Real total, Real gradient) {
  const Real slope = total == 0 ? Real(0) : power(total, 1 / as_wide(p->norm, total) - 1);
  return gradient * slope * kernel_volume<Real>(p);
}

template <class T, class In, class Out, class P>
MP_FN void lp_pool_forward(In input, Out output, P p, Long id) {
  const Five at = output_at(p, id);
  const Wide<T> norm = as_wide(p->norm, Wide<T>(0));
  output[offset_of(at, p->output)] = narrow<T>(power(lp_total_at<T>(input, p->input, p, at), 1 / norm));
}

template <class T, class In, class Out, class P>
MP_FN void lp_pool_factors(In grad_output, In input, Out factors, P p, Long id) {
  const Five at = output_at(p, id);
  const T gradient = grad_output[offset_of(at, p->output)];
  factors[offset_of(at, p->positions)] = lp_factor(p, lp_total_at<T>(input, p->extra, p, at), widen(gradient));
}

template <class T, class Factors, class In, class Out, class P>
MP_FN void lp_pool_backward(Factors factors, In input, Out grad_input, P p, Long id) {
  const Five at = input_at(p, id);
  const T value = input[offset_of(at, p->extra)];
  const Wide<T> shared = sum_of_shares<Wide<T>>(factors, p, at);
  grad_input[offset_of(at, p->input)] = narrow<T>(shared * power(widen(value), as_wide(p->norm, shared) - 1));
}

}  // namespace pool
}  // namespace millpond

#endif
