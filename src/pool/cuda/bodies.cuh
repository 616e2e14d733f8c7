// Turns bodies, each one thread's work, into a kernel that runs them where the tensors lie or through shared memory.
#pragma once

#include "pool/cuda/direct.cuh"
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"
#include "pool/cuda/staged.cuh"

namespace millpond::pool {

// `Select::with_body<T, L>(problem, visit)` calls `visit` with a value of the body that suits the problem.
template <class Select, class Visit>
void with_staged_body(const Problem& problem, Visit&& visit) {
  with_short_float_type(problem.dtype, [&](auto element) {
    Select::template with_body<decltype(element), StagedLanes<decltype(element)>>(problem, visit);
  });
}

template <class Select>
int staged_sites(const Problem& problem) {
  Staging staging{};
  with_staged_body<Select>(problem, [&](auto body) { staging = staging_for<decltype(body)>(problem); });
  return staging.blocks > 0 ? staging.planes * staging.depths.divisor * staging.bands.divisor * staging.columns.divisor
                            : 0;
}

template <class Select>
void run_staged(const Context& context, const Problem& problem) {
  with_staged_body<Select>(problem, [&](auto body) { launch_staged<decltype(body)>(context, problem); });
}

template <class Select>
void run_direct(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    if constexpr (Select::kTakesFloat64 || sizeof(T) < sizeof(double)) {
      with_lanes<T>(problem, [&](auto* lanes) {
        Select::template with_body<T, std::remove_pointer_t<decltype(lanes)>>(
            problem, [&](auto body) { launch_direct<decltype(body)>(context, problem); });
      });
    }
  });
}

template <class Select>
constexpr Kernel<Problem> direct_kernel(const char* name) {
  return {name, Select::applies, run_direct<Select>};
}

template <class Select>
bool staging_applies(const Problem& problem) {
  return Select::applies(problem) && staged_sites<Select>(problem) > 0;
}

template <class Select>
constexpr StagedKernel staged_kernel(const char* name) {
  return {{name, staging_applies<Select>, run_staged<Select>}, staged_sites<Select>};
}

}  // namespace millpond::pool
