// Boxes in the order of their level and image, for the kernels whose blocks own a piece of a map.
#pragma once

#include <functional>

#include "roi/cuda/kernels.cuh"

namespace millpond::roi {

// A box that gives NaN may be listed under the image that it names. It reaches no pixel.
template <class Real>
struct Groups {
  const Box<Real>* boxes;
  const unsigned* order;
  const unsigned* starts;
  cuda::Divider parts;  // Into which each group is split, so that a small map with many boxes fills the GPU.

  // Positions in `order`.
  __device__ Range<unsigned> part_of(Long key, int part) const {
    const unsigned begin = starts[key];
    const unsigned count = starts[key + 1] - begin;
    const unsigned each = parts.quotient(count + parts.divisor - 1);
    return {begin + min(part * each, count), begin + min((part + 1) * each, count)};
  }
};

// How many parts make up for having only `blocks` blocks. It depends on the shape alone, and so does the order of sums.
inline Long parts_for(const Params& p, Long blocks, Long wanted_blocks, Long least_boxes) {
  constexpr Long kMostParts = 128;
  return p.levels > 1 ? 1
                      : clamped<Long>(lesser(wanted_blocks / blocks, p.boxes / p.images / least_boxes), 1, kMostParts);
}

// Asks for the call's workspace, of which `carve` takes the kernel's own part.
template <class T>
Groups<Wide<T>> make_groups(const Context& context, const Problem& problem, Long parts,
                            const std::function<void(Carver&)>& carve);

// The parts of a gradient: one whole map of wide sums for each.
struct PartialMaps {
  Long n, c, y, x, part;  // Strides.

  // Channels are innermost if they are `padded`.
  PartialMaps(const Problem& problem, Long padded = 0)
      : n(problem.pixels(0) * (padded > 0 ? padded : problem.map_channels())),
        c(padded > 0 ? 1 : problem.pixels(0)),
        y(problem.params.maps[0].width * greater<Long>(padded, 1)),
        x(greater<Long>(padded, 1)),
        part(problem.params.images * n) {}
  PartialMaps() = default;

  [[nodiscard]] Long room(Long parts) const { return parts > 1 ? parts * part : 0; }
};

// Adds the parts up, in order, and writes the gradient. A lone part has been written already.
template <class T>
void join_parts(const Context& context, const Problem& problem, Long parts, const PartialMaps& layout,
                const Wide<T>* sums);

}  // namespace millpond::roi
