// Turns a kernel's bodies into the two things that the table needs: whether it applies, and its launch.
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
constexpr Bodies bodies_of() {
  return {Select::applies, run_direct<Select>, staged_sites<Select>, run_staged<Select>};
}

template <class Select>
constexpr Bodies direct_bodies_of() {
  return {Select::applies, run_direct<Select>, nullptr, nullptr};
}

}  // namespace millpond::pool
