// Runs a pooling body on the tensors where they lie.
#pragma once

#include "pool/cuda/layout.cuh"

namespace millpond::pool {

// The elements of each lane that a block can stage, on the input's side and on the output's.
struct Slots {
  int input, output;
};
inline constexpr Slots kEqualSlots = {2304, 2304};
inline constexpr Slots kEqualSlotsWithoutPlaces = {2560, 2560};
inline constexpr Slots kShrinkingSlots = {3200, 1024};

// A body is one thread's work on one site: `run(layout, lanes, site, buffers)`. It also says whether it is kBackward
// and kHasPlaces, and may change these.
template <class Element, class Lanes>
struct BodyOf {
  using T = Element;
  using L = Lanes;
  static constexpr int kRows = 1;  // The written elements of a site.
  static constexpr int kColumns = 1;
  static constexpr bool kShiftsRows = false;   // Whether the first site starts at the top of the padding.
  static constexpr bool kDilatesRows = false;  // Whether a site's rows are a dilation apart, between other sites' rows.
  static constexpr Slots kSlots = kEqualSlots;
};

template <class Body>
MP_FN int row_shift(const Geometry& geometry) {
  return Body::kShiftsRows ? geometry.y.before : 0;
}

template <class Body>
__global__ void __launch_bounds__(kBlockThreads, 6)
    direct(const __grid_constant__ Layout layout, const Sites sites, const Buffers<typename Body::T> buffers) {
  cuda::await_turn();
  const int number = blockIdx.x * kBlockThreads + threadIdx.x;
  if (number >= sites.count) return;
  const Site site(layout, sites, number);
  Body::run(layout, typename Body::L(layout, site.image, site.group), site, buffers);
}

template <class Body>
void launch_direct(const Context& context, const Problem& problem) {
  const Layout layout = layout_of(problem, Body::L::kCount, Body::L::kAdjacent);
  const Five written = problem.writes_input_side() ? problem.input_shape() : problem.output_shape();
  const Long apart = Body::kDilatesRows ? layout.y.dilation : 1;
  const Sites sites(layout, written.z, ceil_div<Long>(written.y + row_shift<Body>(layout), Body::kRows * apart) * apart,
                    ceil_div<Long>(written.x, Body::kColumns));
  cuda::launch(context, direct<Body>, cuda::grid_for(sites.count, kBlockThreads), layout, sites,
               Buffers<typename Body::T>(problem));
}

}  // namespace millpond::pool
