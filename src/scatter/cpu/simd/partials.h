// The arithmetic of portable/reduction.h without branches, for N lanes. A minimum is the maximum of mirrored values.
#pragma once

#include "runtime/cpu/simd/maxima.h"
#include "scatter/portable/params.h"

namespace millpond::scatter::tuned {
inline namespace MILLPOND_ISA {

using simd::Vec;

// Reverses the order of values if `mirror` is from mirror_for a minimum, and is its own inverse.
template <int N, class W>
MP_FN Vec<W, N> mirrored(Vec<W, N> values, Rank<W> mirror) {
  return bit_cast<Vec<W, N>>(bit_cast<Vec<Rank<W>, N>>(values) ^ mirror);
}

template <class W>
MP_FN Rank<W> mirror_for(int reduce) {
  return !seeks_least(reduce) ? 0 : Scalar<W>::kIsFloat ? ~highest_int<Rank<W>>() : -1;
}

// exp_below for each lane. Vectors of floats take 2^n from the exponent's bits and the rest from Taylor's series, which
// is within a rounding or two; a subnormal result becomes 0.
template <int N, class W>
MP_FN Vec<W, N> each_exp_below(Vec<W, N> a, Vec<W, N> b) {
  using V = Vec<W, N>;
  if constexpr (N > 1 && std::is_same_v<W, float>) {
    constexpr float kRounder = 0x1.8p23f;  // Adding it leaves the nearest integer in the lowest bits.
    const V x = a == b ? V{} : a - b;
    const V rounded = x * 1.44269504f + kRounder;
    const V n = rounded - kRounder;
    const V rest =
        x - n * 0.693359375f + n * 2.12194440e-4f;  // The first part of ln 2 is short, so its product is exact.
    V series = V{} + 1.f / 5040;
    for (const float term : {1.f / 720, 1.f / 120, 1.f / 24, 1.f / 6, 1.f / 2, 1.f, 1.f}) series = series * rest + term;
    const V power = bit_cast<V>((bit_cast<Vec<unsigned, N>>(rounded) << 23) + bit_cast<unsigned>(1.f));
    return x < -87.f ? V{} : series * power;
  } else {
    W lanes[N];
    for (int lane = 0; lane < N; ++lane) lanes[lane] = exp_below(simd::lane_of<W>(a, lane), simd::lane_of<W>(b, lane));
    return simd::load_bits<V>(lanes);
  }
}

// kReduce is kSum, kProd, kMax, kFirstMax or kLogSumExp. The compiler drops the fields that it does not use.
template <int kReduce, class W, int N>
struct Partials {
  using V = Vec<W, N>;
  using Tallies = Vec<Rank<W>, N>;
  // Integer sums and products wrap, which is only defined for unsigned types.
  using Ring = Vec<std::conditional_t<Scalar<W>::kIsFloat, W, unsigned long>, N>;
  V value, factor;
  Tallies tally;

  static MP_FN V plus(V a, V b) { return bit_cast<V>(bit_cast<Ring>(a) + bit_cast<Ring>(b)); }
  static MP_FN V times(V a, V b) { return bit_cast<V>(bit_cast<Ring>(a) * bit_cast<Ring>(b)); }

  static MP_FN Partials none() {
    const Partial<W> one = no_members<W>(kReduce);
    return {simd::splat<N>(one.value), simd::splat<N>(one.factor),
            simd::splat<N>(Rank<W>{kReduce == kFirstMax ? -1 : 0})};
  }

  static MP_FN Partials of(V member, unsigned entry, Rank<W> mirror) {
    if constexpr (kReduce == kProd)
      return {times(member, V{}), member == 0 ? V{} + 1 : member, member == 0 ? Tallies{} + 1 : Tallies{}};
    if constexpr (kReduce == kLogSumExp) return {member, V{} + 1, Tallies{}};
    return {kReduce == kSum ? member : mirrored<N, W>(member, mirror), V{},
            simd::splat<N>(static_cast<Rank<W>>(kReduce == kFirstMax ? entry : 1))};
  }

  // Ties with NaN are miscounted, but its gradient does not depend on them.
  MP_FN void add(const Partials& later) {
    if constexpr (kReduce == kSum) {
      value = plus(value, later.value);
    } else if constexpr (kReduce == kProd) {
      *this = {times(value, later.value), times(factor, later.factor), tally + later.tally};
    } else if constexpr (kReduce == kLogSumExp) {
      const auto leads = value >= later.value;
      const V lower = leads ? later.value : value;
      value = simd::larger(later.value, value);
      const V scale = each_exp_below<N, W>(lower, value);
      factor = leads ? factor + later.factor * scale : factor * scale + later.factor;
    } else if constexpr (kReduce == kMax) {
      if constexpr (N == 1) {
        tally = (tally & -Tallies{!(later.value > value)}) + (later.tally & -Tallies{!(later.value < value)});
      } else {
        tally = (later.value > value ? Tallies{} : tally) + (later.value < value ? Tallies{} : later.tally);
      }
      value = simd::larger(later.value, value);
    } else {
      const auto takes = (!(later.value <= value) && value == value) || tally < 0;  // NOLINT(misc-redundant-expression)
      value = takes ? later.value : value;
      tally = takes ? later.tally : tally;
    }
  }
};

}  // namespace MILLPOND_ISA
}  // namespace millpond::scatter::tuned
