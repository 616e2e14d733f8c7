// The channels of a ROI operator's output. `Int` may be a symbolic size.
#pragma once

#include "operators/operators.h"

namespace millpond::operators {

template <class Int, class Sizes>
Int roi_output_channels(Int channels, const Sizes& output_size, RoiMethod method) {
  if (!is_position_sensitive(method)) return channels;
  for (const Int& bins : output_size) {
    if (Int{0} < bins) channels = channels / bins;
  }
  return channels;
}

}  // namespace millpond::operators
