// A checked ROI call, as the back ends see it.
#pragma once

#include <array>

#include "millpond/roi.h"
#include "roi/portable/tiles.h"
#include "runtime/call.h"

namespace millpond::roi {

struct Problem {
  bool backward = false;
  DType dtype = DType::kFloat32;
  DType box_dtype = DType::kFloat32;
  Params params{};
  const void* rows = nullptr;
  // The forward pass reads the maps and writes the other two; the backward pass does the reverse.
  std::array<void*, kMostLevels> maps{};
  void* pooled = nullptr;
  int* winners = nullptr;

  [[nodiscard]] Long bins() const { return bins_per_box(&params); }
  [[nodiscard]] Long outputs() const { return params.boxes * params.channels * bins(); }
  [[nodiscard]] Long map_channels() const { return params.channels * maps_per_image(&params); }
  [[nodiscard]] Long pixels(int level) const {
    return Long{params.maps[level].depth} * params.maps[level].height * params.maps[level].width;
  }
  [[nodiscard]] Long map_elements(int level) const { return params.images * map_channels() * pixels(level); }
};

void run_on(OnCpu, const Context& context, const Problem& problem);
void run_on(OnCuda, const Context& context, const Problem& problem);
void run_on(OnMetal, const Context& context, const Problem& problem);

}  // namespace millpond::roi
