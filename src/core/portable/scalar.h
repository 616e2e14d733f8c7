// Element types: what each one is summed in, how it is rounded back, and how it is ordered.
#ifndef MILLPOND_CORE_PORTABLE_SCALAR_H
#define MILLPOND_CORE_PORTABLE_SCALAR_H

#include "core/portable/dialect.h"

#ifdef __CUDACC__
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#endif

namespace millpond {

using Byte = unsigned char;
using Int8 = signed char;
struct Half {
  unsigned short bits;
};
struct BFloat16 {
  unsigned short bits;
};

template <class T>
struct Scalar {
  using Wide = Long;
  using Rank = Long;
  enum : bool { kIsFloat = false };
};
template <>
struct Scalar<Half> {
  using Wide = float;
  using Rank = int;
  enum : bool { kIsFloat = true };
};
template <>
struct Scalar<BFloat16> {
  using Wide = float;
  using Rank = int;
  enum : bool { kIsFloat = true };
};
template <>
struct Scalar<float> {
  using Wide = float;
  using Rank = int;
  enum : bool { kIsFloat = true };
};

// The type in which T is summed.
template <class T>
using Wide = typename Scalar<T>::Wide;
// An integer that orders T; see rank_of.
template <class T>
using Rank = typename Scalar<T>::Rank;

// A parameter in each form that a kernel may want, since Metal has no 64-bit float.
struct Number {
  Long integer, wide_bits;
  float single, unused;
};
MP_FN Long as_wide(Number number, Long /*type*/) { return number.integer; }
MP_FN float as_wide(Number number, float /*type*/) { return number.single; }

#ifndef __METAL_VERSION__
template <>
struct Scalar<double> {
  using Wide = double;
  using Rank = Long;
  enum : bool { kIsFloat = true };
};
MP_FN double as_wide(Number number, double /*type*/) { return bit_cast<double>(number.wide_bits); }
inline Number number_of(double real, Long integer = 0) {
  return {integer, bit_cast<Long>(real), static_cast<float>(real), 0.f};
}
#endif

// The 16-bit formats in integer arithmetic. `Bits` and `Real` are unsigned and float, or CPU vectors of them.
// Between 0.5 and 1 a float has exactly the precision of a subnormal float16, so the adder converts those.
template <class Real, class Bits>
MP_FN Real float_of_half(Bits half_bits) {
  const Bits magnitude = half_bits & 0x7fffu;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Real>(magnitude | 0x3f000000u) - 0.5f);
  const Bits normal = (magnitude << 13) + (112u << 23);
  const Bits large = magnitude < 0x7c00u ? normal : normal + (112u << 23);
  return bit_cast<Real>((half_bits & 0x8000u) << 16 | (magnitude < 0x400u ? subnormal : large));
}

template <class Bits, class Real>
MP_FN Bits half_of_float(Real value) {
  const Bits magnitude = bit_cast<Bits>(value) & 0x7fffffffu;
  const Bits subnormal = bit_cast<Bits>(bit_cast<Real>(magnitude) + 0.5f) - 0x3f000000u;
  const Bits normal = (magnitude - (112u << 23) + 0xfffu + (magnitude >> 13 & 1u)) >> 13;
  const Bits rounded = magnitude < 113u << 23 ? subnormal : normal < 0x7c00u ? normal : 0x7c00u;
  return magnitude > 0x7f800000u ? 0x7fffu : (bit_cast<Bits>(value) >> 16 & 0x8000u) | rounded;
}

// The result is in the upper 16 bits.
template <class Bits, class Real>
MP_FN Bits bfloat16_of_float(Real value) {
  const Bits bits = bit_cast<Bits>(value);
  return value == value ? bits + 0x7fffu + (bits >> 16 & 1u) : 0x7fff0000u;  // NOLINT(misc-redundant-expression)
}

template <class T>
MP_FN Wide<T> widen(T value) {
  return static_cast<Wide<T>>(value);
}
MP_FN float widen(BFloat16 value) { return bit_cast<float>(static_cast<unsigned>(value.bits) << 16); }
MP_FN float widen(Half value) {
#ifdef __CUDA_ARCH__
  return __half2float(__ushort_as_half(value.bits));
#else
  return float_of_half<float>(static_cast<unsigned>(value.bits));
#endif
}

// Floats round to nearest even and keep NaN; integers wrap.
template <class T>
MP_FN T narrow(Wide<T> value) {
  return static_cast<T>(value);
}
template <>
MP_FN BFloat16 narrow<BFloat16>(float value) {
#ifdef __CUDA_ARCH__
  return {__bfloat16_as_ushort(__float2bfloat16_rn(value))};
#else
  return {static_cast<unsigned short>(bfloat16_of_float<unsigned>(value) >> 16)};
#endif
}
template <>
MP_FN Half narrow<Half>(float value) {
#ifdef __CUDA_ARCH__
  return {__half_as_ushort(__float2half_rn(value))};
#else
  return {static_cast<unsigned short>(half_of_float<unsigned>(value))};
#endif
}

template <class Int>
MP_FN constexpr Int highest_int() {
  return static_cast<Int>(~0ul >> (65 - 8 * sizeof(Int)));
}

template <class Int>
MP_FN Int rank_of_bits(Int bits, Int infinity) {
  const Int magnitude = bits & highest_int<Int>();
  if (magnitude > infinity) return highest_int<Int>();
  return bits < 0 ? -magnitude : magnitude;
}

// Orders values as integers, so that a GPU which flushes subnormals still compares them. -0 equals +0; NaN is highest.
template <class T>
MP_FN Rank<T> rank_of(T value) {
  return static_cast<Rank<T>>(value);
}
MP_FN int rank_of(float value) { return rank_of_bits(bit_cast<int>(value), 0x7f800000); }
MP_FN int rank_of(BFloat16 value) { return rank_of(widen(value)); }
MP_FN int rank_of(Half value) { return rank_of_bits(static_cast<int>(unsigned(value.bits) << 16), 0x7c000000); }
#ifndef __METAL_VERSION__
MP_FN Long rank_of(double value) { return rank_of_bits(bit_cast<Long>(value), 0x7ff0000000000000); }
#endif

template <class T>
MP_FN bool is_nan_rank(Rank<T> rank) {
  return Scalar<T>::kIsFloat && rank == highest_int<Rank<T>>();
}

// The rule of every maximum that has a position: in scan order, the first of equals wins, or else the last NaN.
template <class T>
MP_FN bool takes_over(Rank<T> rank, Rank<T> best) {
  return rank > best || is_nan_rank<T>(rank);
}

MP_FN float infinity() { return bit_cast<float>(0x7f800000); }
MP_FN float not_a_number() { return bit_cast<float>(0x7fc00000); }

// -inf, or the least integer.
template <class T>
MP_FN T lowest() {
  if (Scalar<T>::kIsFloat) return narrow<T>(static_cast<Wide<T>>(-infinity()));
  const bool is_signed = widen(narrow<T>(-1)) < 0;
  return narrow<T>(static_cast<Wide<T>>(is_signed ? static_cast<Long>(~0ul << (8 * sizeof(T) - 1)) : 0));
}

// Integer sums and products wrap, which is only defined for unsigned types.
template <class W>
MP_FN W plus(W a, W b) {
  return a + b;
}
MP_FN Long plus(Long a, Long b) {
  return static_cast<Long>(static_cast<unsigned long>(a) + static_cast<unsigned long>(b));
}
template <class W>
MP_FN W times(W a, W b) {
  return a * b;
}
MP_FN Long times(Long a, Long b) {
  return static_cast<Long>(static_cast<unsigned long>(a) * static_cast<unsigned long>(b));
}

}  // namespace millpond

#endif
