// takes_over, as the tuned kernels apply it to floats: a later value wins if it is greater or NaN.
#pragma once

#include <type_traits>

#include "core/portable/scalar.h"

namespace millpond::cuda {

template <class Real>
__device__ bool beats(Real later, Real earlier) {
  return (later > earlier) | isnan(later);  // With || the compiler keeps the result in a register.
}

// For two 16-bit values at once: all ones in each half that wins.
template <class T>
__device__ unsigned beating_halves(unsigned later, unsigned earlier) {
  using Pair = std::conditional_t<std::is_same_v<T, Half>, __half2, __nv_bfloat162>;
  const Pair a = *reinterpret_cast<const Pair*>(&later);
  return __hgt2_mask(a, *reinterpret_cast<const Pair*>(&earlier)) | __hneu2_mask(a, a);
}

__device__ inline unsigned blend(unsigned mask, unsigned set, unsigned clear) { return (set & mask) | (clear & ~mask); }

}  // namespace millpond::cuda
