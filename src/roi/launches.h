// The portable kernels' launches for the ROI operators, on any back end. Tuned kernels start from the same boxes.
#pragma once

#include "core/dtype.h"
#include "roi/portable/backward.h"
#include "roi/problem.h"
#include "runtime/launcher.h"

namespace millpond::roi {

MP_KERNEL(ReadBoxes, roi_read_boxes);
MP_KERNEL(KeyBoxes, roi_key_boxes);
MP_KERNEL(ImageStarts, roi_image_starts);
MP_KERNEL(MaskTiles, roi_mask_tiles);
MP_KERNEL(Forward, roi_forward);
MP_KERNEL(Backward, roi_backward);

template <class T, class Visit>
void with_row_type(const Problem& problem, Visit&& visit) {
  problem.box_dtype == problem.dtype ? visit(T{}) : visit(Wide<T>{});
}

template <class T, class Launcher>
void read_boxes(Launcher& launcher, const Problem& problem, Box<Wide<T>>* boxes) {
  with_row_type<T>(problem, [&](auto row) {
    using Row = decltype(row);
    launcher.template launch<ReadBoxes, Row>(problem.params.boxes, problem.params, typed<Row>(problem.rows), boxes,
                                             launcher.faults());
  });
  launcher.raise_faults();
}

// The boxes of image_key k are boxes[order[starts[k]]] up to boxes[order[starts[k + 1]]].
template <class T>
struct BoxesByImage {
  Box<Wide<T>>* boxes = nullptr;
  unsigned* starts = nullptr;
  SortJob sort;
};

// Asks for the call's workspace, of which `carve(Carver&)` takes the kernel's own part.
template <class T, class Launcher, class Carve>
BoxesByImage<T> group_boxes(Launcher& launcher, const Problem& problem, Carve&& carve) {
  const Params& params = problem.params;
  BoxesByImage<T> grouped;
  SortJob& sort = grouped.sort;
  carve_workspace(launcher.context(), [&](Carver& carver) {
    grouped.boxes = carver.take<Box<Wide<T>>>(params.boxes);
    sort = carve_sort<Launcher>(carver, params.boxes, image_key(&params, 0, -1));
    grouped.starts = carver.take<unsigned>(sort.key_limit + 1);
    carve(carver);
  });
  with_row_type<T>(problem, [&](auto row) {
    using Row = decltype(row);
    launcher.template launch<KeyBoxes, Row>(sort.count, params, typed<Row>(problem.rows), grouped.boxes, sort.keys,
                                            sort.numbers, launcher.faults());
  });
  launcher.raise_faults();
  launcher.sort(sort);
  launcher.template launch<ImageStarts, int>(sort.key_limit + 1, params, sort.sorted_keys, grouped.starts);
  return grouped;
}

template <class T, class Launcher>
void launch_forward(Launcher& launcher, const Problem& problem) {
  Params params = problem.params;
  Box<Wide<T>>* boxes = nullptr;
  carve_workspace(launcher.context(), [&](Carver& carver) { boxes = carver.take<Box<Wide<T>>>(params.boxes); });
  read_boxes<T>(launcher, problem, boxes);
  for (params.level = 0; params.level < params.levels; ++params.level) {
    const T* map = typed<T>(problem.maps[params.level]);
    launcher.template launch<Forward, T>(problem.outputs(), params, map, boxes, typed<T>(problem.pooled),
                                         problem.winners);
  }
}

template <class T, class Launcher>
void launch_backward(Launcher& launcher, const Problem& problem) {
  Params params = problem.params;
  const Long words = ceil_div<Long>(params.boxes, kMaskBits);
  Long most_tiles = 0;
  for (int level = 0; level < params.levels; ++level) most_tiles = greater(most_tiles, mask_tiles(params.maps[level]));
  unsigned* masks = nullptr;
  const BoxesByImage<T> grouped =
      group_boxes<T>(launcher, problem, [&](Carver& carver) { masks = carver.take<unsigned>(most_tiles * words); });
  const T* grad_output = typed<T>(problem.pooled);
  for (params.level = 0; params.level < params.levels; ++params.level) {
    launcher.template launch<MaskTiles, Wide<T>>(mask_tiles(params.maps[params.level]) * words, params, grouped.boxes,
                                                 grouped.sort.order, masks);
    launcher.template launch<Backward, T>(backward_threads(&params, params.maps[params.level]), params, grad_output,
                                          problem.winners, grouped.boxes, grouped.sort.order, grouped.starts, masks,
                                          typed<T>(problem.maps[params.level]));
  }
}

template <class Launcher>
void run_portable(const Context& context, const Problem& problem) {
  Launcher launcher(context);
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    problem.backward ? launch_backward<T>(launcher, problem) : launch_forward<T>(launcher, problem);
  });
}

}  // namespace millpond::roi
