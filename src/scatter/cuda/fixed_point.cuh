// What the scatter kernels that sum in fixed point share.
#pragma once

#include "runtime/cuda/fixed_point.cuh"
#include "scatter/cuda/members.cuh"

namespace millpond::scatter {

using cuda::FixedPoint;
using cuda::Limb;

inline bool sums_in_fixed_point(const Problem& problem) {
  constexpr int kLeastTermBits = 37;
  return has_countable_members(problem) && is_float(problem.dtype) && is_additive(problem.params.options.reduce) &&
         cuda::term_bits_for(problem.params.options.dim_length) >= kLeastTermBits;
}

template <class T>
__device__ Wide<T> term_of(const Params& p, T member) {
  return widen(member) * term_scale<Wide<T>>(p.options);
}

}  // namespace millpond::scatter
