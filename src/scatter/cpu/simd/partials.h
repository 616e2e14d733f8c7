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

// kReduce is kSum, kProd, kMax or kFirstMax. The compiler drops the fields that it does not use.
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
    return {kReduce == kSum ? member : mirrored<N, W>(member, mirror), V{},
            simd::splat<N>(static_cast<Rank<W>>(kReduce == kFirstMax ? entry : 1))};
  }

  // Ties with NaN are miscounted, but its gradient does not depend on them.
  MP_FN void add(const Partials& later) {
    if constexpr (kReduce == kSum) {
      value = plus(value, later.value);
    } else if constexpr (kReduce == kProd) {
      *this = {times(value, later.value), times(factor, later.factor), tally + later.tally};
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
