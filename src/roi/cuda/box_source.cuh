// A small problem would spend longer on a launch that reads its boxes than its kernel spends on reading them itself.
#pragma once

#include "roi/cuda/kernels.cuh"
#include "roi/portable/forward.h"
#include "runtime/cuda/launcher.cuh"
#include "runtime/cuda/teams.cuh"

namespace millpond::roi {

template <class T>
struct BoxSource {
  const Box<Wide<T>>* boxes;  // Null if they have not been read.
  const void* rows;
  bool rows_are_wide;
  cuda::FaultFlag faults;

  BoxSource() = default;
  BoxSource(const Context& context, const Problem& problem, const Box<Wide<T>>* boxes)
      : boxes(boxes),
        rows(problem.rows),
        rows_are_wide(problem.box_dtype != problem.dtype),
        faults(cuda::fault_flag(context)) {}

  // For upright 2-D boxes.
  __device__ Box<Wide<T>> at(const Params& p, int number) const {
    if (boxes != nullptr) return boxes[number];
    __builtin_assume(p.is_3d == 0 && p.method != kAlignRotated);
    if (sizeof(T) == 2 && !rows_are_wide) return read_box<T>(static_cast<const T*>(rows), faults, &p, number);
    return read_box<Wide<T>>(static_cast<const Wide<T>*>(rows), faults, &p, number);
  }

  // One member reads it into the team's shared memory.
  __device__ const Box<Wide<T>>& at(const Params& p, int number, cuda::Team& team) const {
    Box<Wide<T>>* box = team.take<Box<Wide<T>>>(1);
    if (team.member == 0) *box = at(p, number);
    team.sync();
    return *box;
  }
};

// The tensors of a forward pass.
template <class T>
struct Tensors {
  const T* maps[kMostLevels];
  BoxSource<T> boxes;
  T* output;
  int* winners;
};

// For kernels in which a team shares each box.
inline bool teams_repay_reading_ahead(const Problem& problem) {
  return problem.outputs() > 1 << 23 || problem.params.boxes > 1 << 15;
}

// Asks for the call's workspace, of which `carve` takes the kernel's own part.
template <class T, class Carve>
Tensors<T> prepare_forward(const Context& context, const Problem& problem, bool reads_ahead, Carve&& carve) {
  const Params& p = problem.params;
  Box<Wide<T>>* boxes = nullptr;
  carve_workspace(context, [&](Carver& carver) {
    boxes = carver.take<Box<Wide<T>>>(reads_ahead ? p.boxes : 0);
    carve(carver);
  });
  if (reads_ahead) read_boxes(context, problem, boxes);
  Tensors<T> tensors{{}, {context, problem, boxes}, typed<T>(problem.pooled), problem.winners};
  for (int level = 0; level < p.levels; ++level) tensors.maps[level] = typed<T>(problem.maps[level]);
  return tensors;
}

// For a box that gives NaN, or that is too large for a kernel's lists.
template <class T>
__device__ __noinline__ void pool_slowly(const Params& p, const Tensors<T>& tensors, int number, int channel, int bin) {
  const Box<Wide<T>> box = tensors.boxes.at(p, number);
  const Map& map = p.maps[box.level];
  Winner<Wide<T>> found = {not_a_number(), -1};
  if (box.image >= 0) {
    const auto plane = planes_of<1>(tensors.maps[box.level], &p, map, box.image, channel, bin);
    found = pool_upright_bin<T>(plane, map, box, bin_numbered(&p, bin), p.method, all_terms()).at[0];
  }
  write_winner<T>(tensors.output, tensors.winners, &p, (number * p.channels + channel) * bins_per_box(&p) + bin, found);
}

}  // namespace millpond::roi
