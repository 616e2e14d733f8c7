// The portable kernels' launches for the ROI operators, on any back end. Tuned kernels start from the same boxes.
#pragma once

#include "core/checks.h"
#include "core/dtype.h"
#include "roi/portable/backward.h"
#include "roi/portable/forward.h"
#include "roi/portable/tabled_backward.h"
#include "roi/problem.h"
#include "runtime/sharing.h"

namespace millpond::roi {

MP_KERNEL(ReadBoxes, roi_read_boxes);
MP_KERNEL(KeyBoxes, roi_key_boxes);
MP_KERNEL(ImageStarts, roi_image_starts);
MP_KERNEL(MaskTiles, roi_mask_tiles);
MP_GROUP_KERNEL(GatherUpright, roi_gather_upright, Meeting<Winner<Wide<T>>>);
MP_GROUP_KERNEL(GatherPixels, roi_gather_pixels, Meeting<Winner<Wide<T>>>);
MP_GROUP_KERNEL(GatherAny, roi_gather_any, Meeting<Winner<Wide<T>>>);
MP_GROUP_KERNEL(BackwardMeans, roi_backward_means, TileTables<Wide<T>>);
MP_GROUP_KERNEL(BackwardMaxima, roi_backward_maxima, TileTables<Wide<T>>);
MP_GROUP_KERNEL(BackwardAny, roi_backward_any, Meeting<Wide<T>>);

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

template <class T>
Array<T*, kMostLevels> all_maps(const Problem& problem) {
  Array<T*, kMostLevels> maps{};
  for (int level = 0; level < problem.params.levels; ++level) maps.at[level] = static_cast<T*>(problem.maps[level]);
  return maps;
}

// The host does not see the boxes, so it plans for one that is larger than the map: a quarter of each side in one bin.
inline Reductions forward_reductions(const Params& p) {
  const auto terms = [&](int Map::*side, int bins) -> Long {
    if (p.sampling_ratio > 0 && !is_rounded(p.method)) return p.sampling_ratio;
    int longest = 1;
    for (int level = 0; level < p.levels; ++level) longest = greater(longest, p.maps[level].*side);
    return ceil_div<Long>(longest, lesser(bins, 4));
  };
  const Long run = forward_run_length(&p);
  return {
      p.boxes * channel_blocks(&p) * bins_per_box(&p) << run_bits_side_by_side(&p),
      lesser(p.channels, run),
      {terms(&Map::width, p.bins_x), terms(&Map::height, p.bins_y), p.is_3d != 0 ? terms(&Map::depth, p.bins_z) : 1},
      false};
}

// Every bin of every box may fall on one pixel, as those of padded boxes do. That is rare, so a thread may have more.
inline constexpr Long kMostBins = 1 << 18;

inline Reductions backward_reductions(const Params& p) {
  const bool one_bin = is_position_sensitive(p.method);
  return {count_runs(&p, run_length(&p)),
          lesser<Long>(p.channels, run_length(&p)),
          {p.boxes, one_bin ? 1 : p.bins_y, one_bin ? 1 : p.bins_x},
          true,
          ceil_div<Long>(kMostBins, p.bins_z)};
}

inline int tabled_run_length(const Params& p) { return p.method == kPool ? kRunOfMaxima : kRunOfMeans; }

// A team shares only the boxes of a batch.
inline Reductions tabled_reductions(const Params& p) {
  Reductions reductions = backward_reductions(p);
  reductions.results = count_runs(&p, kRunsPerGroup * tabled_run_length(p)) * kRunsPerGroup;
  reductions.width = tabled_run_length(p);
  reductions.most_bits = kBatchBits;
  return reductions;
}

inline bool takes_tables(const Params& p) {
  const Long bins = bins_per_box(&p) / maps_per_image(&p);
  return gathering_of(&p) != kAnySamples && p.channels >= tabled_run_length(p) && p.c <= kMaxInt &&
         bins <= kMostBins / (p.boxes / kBatchBoxes + 1);
}

template <class Kernel, class T, class Launcher>
void launch_forward(Launcher& launcher, const Problem& problem) {
  const Params& params = problem.params;
  SharedLaunch<Kernel, T, Launcher> shared(forward_reductions(params));
  Box<Wide<T>>* boxes = nullptr;
  carve_workspace(launcher.context(), [&](Carver& carver) {
    boxes = carver.take<Box<Wide<T>>>(params.boxes);
    shared.carve(carver);
  });
  read_boxes<T>(launcher, problem, boxes);
  shared.run(launcher, params, all_maps<const T>(problem), boxes, typed<T>(problem.pooled), problem.winners);
}

template <class Kernel, class T, class Launcher>
void launch_backward(Launcher& launcher, const Problem& problem, const Reductions& reductions) {
  const Params& params = problem.params;
  SharedLaunch<Kernel, T, Launcher> shared(reductions);
  const Long words = tiles_before(&params, params.levels) * ceil_div<Long>(params.boxes, kMaskBits);
  unsigned* masks = nullptr;
  const BoxesByImage<T> grouped = group_boxes<T>(launcher, problem, [&](Carver& carver) {
    masks = carver.take<unsigned>(words);
    shared.carve(carver);
  });
  launcher.template launch<MaskTiles, Wide<T>>(words, params, grouped.boxes, grouped.sort.order, masks);
  const T* grad_output = typed<T>(problem.pooled);
  shared.run(launcher, params, grad_output, problem.winners, grouped.boxes, grouped.sort.order, grouped.starts, masks,
             all_maps<T>(problem));
}

template <class Launcher>
void run_portable(const Context& context, const Problem& problem) {
  Launcher launcher(context);
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    const Params& p = problem.params;
    if (problem.backward) {
      if constexpr (Launcher::kHasGroups) {
        if (takes_tables(p) && p.method == kPool)
          return launch_backward<BackwardMaxima, T>(launcher, problem, tabled_reductions(p));
        if (takes_tables(p)) return launch_backward<BackwardMeans, T>(launcher, problem, tabled_reductions(p));
      }
      return launch_backward<BackwardAny, T>(launcher, problem, backward_reductions(p));
    }
    switch (gathering_of(&p)) {
      case kUprightSamples: return launch_forward<GatherUpright, T>(launcher, problem);
      case kWholePixels: return launch_forward<GatherPixels, T>(launcher, problem);
      case kAnySamples: return launch_forward<GatherAny, T>(launcher, problem);
    }
  });
}

}  // namespace millpond::roi
