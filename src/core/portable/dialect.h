// What differs between host C++, CUDA and Metal. Everything under a portable/ folder is written over these names.
#ifndef MILLPOND_CORE_PORTABLE_DIALECT_H
#define MILLPOND_CORE_PORTABLE_DIALECT_H

#ifndef __METAL_VERSION__
#include <cmath>
#include <cstring>
#endif

#if defined(__CUDACC__)
#define MP_FN __host__ __device__ __forceinline__
#elif defined(__METAL_VERSION__)
#define MP_FN inline
#else
#define MP_FN inline __attribute__((always_inline))
#endif

// For a template that is long and seldom called. nvcc would take seconds over its copies.
#ifdef __CUDACC__
#define MP_RARE_FN __host__ __device__ __noinline__
#else
#define MP_RARE_FN MP_FN
#endif

#ifdef __CUDA_ARCH__
#define MP_UNROLL _Pragma("unroll")
#define MP_NO_UNROLL _Pragma("unroll 1")
#elif defined(__METAL_VERSION__)
#define MP_UNROLL _Pragma("clang loop unroll(full)")
#define MP_NO_UNROLL
#else
#define MP_UNROLL
#define MP_NO_UNROLL
#endif

namespace millpond {

using Long = long;  // Metal has no other name for 64 bits.
static_assert(sizeof(Long) == 8, "millpond needs a 64-bit long");

#ifdef __METAL_VERSION__
using metal::ceil;
using metal::cos;
using metal::exp;
using metal::floor;
using metal::log;
using metal::log2;
using metal::pow;
using metal::round;
using metal::sin;
using metal::sqrt;

template <class To, class From>
MP_FN To bit_cast(From value) {
  return as_type<To>(value);
}
#else
using std::ceil;
using std::cos;
using std::exp;
using std::floor;
using std::log;
using std::log2;
using std::pow;
using std::round;
using std::sin;
using std::sqrt;

template <class To, class From>
MP_FN To bit_cast(From value) {
  static_assert(sizeof(To) == sizeof(From), "bit_cast keeps the size");
#if defined(__CUDACC__) || !__has_builtin(__builtin_bit_cast)
  To result;
  memcpy(&result, &value, sizeof result);
  return result;
#else
  return __builtin_bit_cast(To, value);
#endif
}
#endif

template <class T>
MP_FN constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
MP_FN constexpr T greater(T a, T b) {
  return a < b ? b : a;
}
template <class T>
MP_FN constexpr T clamped(T value, T low, T high) {
  return lesser(greater(value, low), high);
}
// For a numerator that is not negative and a positive denominator.
template <class T>
MP_FN constexpr T ceil_div(T numerator, T denominator) {
  return (numerator + denominator - 1) / denominator;
}
// The length of the parts when a positive `length` is cut into the fewest that are at most `most` long, and at least 1.
template <class T>
MP_FN constexpr T evenly(T length, T most) {
  return ceil_div(length, ceil_div(length, greater(most, T(1))));
}

template <class Int>
struct Division {
  Int quotient, remainder;
};

// For numbers that are not negative. A GPU divides in 32 bits many times faster than in 64.
MP_FN Division<int> divide(int number, int divisor) { return {number / divisor, number % divisor}; }
MP_FN Division<Long> divide(Long number, Long divisor) {
  const Long quotient = (number | divisor) >> 32 == 0 ? Long(unsigned(number) / unsigned(divisor)) : number / divisor;
  return {quotient, number - quotient * divisor};
}

// For a word that is not 0.
MP_FN int trailing_zeros(unsigned word) {
#if defined(__CUDA_ARCH__)
  return __ffs(word) - 1;
#elif defined(__METAL_VERSION__)
  return static_cast<int>(metal::ctz(word));
#else
  return __builtin_ctz(word);
#endif
}

MP_FN int ones_in(unsigned word) {
#if defined(__CUDA_ARCH__)
  return __popc(word);
#elif defined(__METAL_VERSION__)
  return static_cast<int>(metal::popcount(word));
#else
  return __builtin_popcount(word);
#endif
}

template <class T, int kCount>
struct Array {
  T at[kCount];
};

template <class Int>
struct Range {
  Int begin, end;
};

// A bad index value, or a box's bad image number as the bits of a float.
struct Fault {
  Long value, limit, position;
  bool is_box;
};

#ifdef __METAL_VERSION__
// CUDA and the CPU overload this for their own logs.
template <class Log>
MP_FN void report_fault(Log words, Fault fault) {
  words[1] = fault.value;
  words[2] = fault.limit;
  words[3] = fault.position;
  words[0] = fault.is_box ? 2 : 1;
}
#endif

}  // namespace millpond

#endif
