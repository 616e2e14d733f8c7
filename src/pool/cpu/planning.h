// What the plans of the CPU's pooling kernels ask of a problem.
#pragma once

#include <array>

#include "core/dtype.h"
#include "pool/cpu/jobs.h"
#include "runtime/cpu/workers.h"

namespace millpond::pool::tuned {

// Bounds the tables of a block, and the terms that a row adds to a sum at once.
inline constexpr Long kMostSide = 4096;

inline constexpr std::array kSides = {&Five::z, &Five::y, &Five::x};
inline constexpr std::array kAxes = {&Params::z, &Params::y, &Params::x};

inline Long pixel_bytes(const Problem& problem) {
  return problem.params.channels * static_cast<Long>(size_of(problem.dtype));
}

inline double all_taps(const Problem& problem) {
  return static_cast<double>(lesser(kernel_volume(problem), input_plane(&problem.params))) *
         static_cast<double>(problem.outputs());
}

// Otherwise windows mostly find their taps in the cache, where their neighbours left them.
inline bool reads_little_twice(const Problem& problem) {
  return all_taps(problem) <= 4 * static_cast<double>(problem.inputs());
}

inline double rough_cycles(const Problem& problem) {
  return 0.25 * static_cast<double>(problem.inputs()) + 0.15 * all_taps(problem);
}

// Planar images are one long row of channels, which fills the lanes however few each image has.
inline Problem with_images_as_channels(const Problem& problem) {
  Problem merged = problem;
  Params& p = merged.params;
  for (Five* strides : {&p.input, &p.output, &p.positions, &p.extra}) {
    if (p.channels == 1) strides->c = strides->n;
    if (strides->n != strides->c * p.channels) return problem;
  }
  p.channels *= p.batch;
  p.batch = 1;
  return merged;
}

// Whether each channel's elements are evenly spaced, by `strides.x`.
inline bool has_flat_planes(Five shape, Five strides) {
  return (shape.y == 1 || strides.y == shape.x * strides.x) &&
         (shape.z == 1 || strides.z == shape.y * shape.x * strides.x);
}

// Too few for the shortest vector.
inline bool has_few_channels(const Problem& problem) {
  return problem.params.channels * wide_bytes(problem.dtype) < cpu::vector_bytes(cpu::Isa::kBaseline);
}

inline Five read_for(const Problem& problem, Five size) {
  const bool is_whole = reads_whole_rows(problem, size.x);
  for (int axis = 0; axis < 3; ++axis) {
    size.*kSides[axis] = most_read(problem.params.placement, problem.params.*kAxes[axis], size.*kSides[axis],
                                   problem.writes_input_side());
  }
  if (is_whole) size.x = problem.params.x.length;
  return size;
}

inline bool lanes_can_serve(const Problem& problem) {
  const Params& p = problem.params;
  if (problem.outputs() == 0 || input_plane(&p) >= kMaxInt || output_plane(&p) >= kMaxInt) return false;
  if (problem.operation == Operation::kMax) return true;
  if (!problem.writes_input_side()) return lesser(p.x.taps, p.x.length) <= kMostSide;
  const Five read = read_for(problem, {1, 1, 1, 1, 1});
  return p.recorded != kIndices && p.placement != kFractional && p.z.dilation == 1 && p.y.dilation == 1 &&
         p.x.dilation == 1 && greater(read.z, greater(read.y, read.x)) <= kMostSide;
}

inline Long shortest_window(int placement, Axis<Long> axis) {
  const auto real_taps = [&](Long output) {
    const Range<Long> real = window_at<Long>(placement, axis, output).real;
    return real.end - real.begin;
  };
  return lesser(real_taps(0), real_taps(axis.outputs - 1)) - (placement == kAdaptive && axis.outputs > 1 ? 1 : 0);
}

inline bool every_window_has_input(const Params& p) {
  for (const auto axis : kAxes) {
    const bool may_step_over = (p.*axis).dilation > (p.*axis).length;
    if (p.placement == kSliding && (may_step_over || shortest_window(kSliding, p.*axis) <= 0)) return false;
  }
  return true;
}

}  // namespace millpond::pool::tuned
