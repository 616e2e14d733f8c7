// The first step of roi_align's gradient gives each box a slot in the workspace, with the channels innermost.
//
// A small box has more bins than pixels. Its slot gets its *patch*: what it adds to each of those pixels. That costs
// the same wherever the box lies, and leaves the owners of the pixels only a plain sum, however many boxes crowd there.
// A larger box's slot gets its bins as they are, or nothing if the next kernel reads those where they lie.
#pragma once

#include "roi/cuda/grouping.cuh"

namespace millpond::roi {

template <class Real>
struct Slots {
  char* memory;  // A slot for each position of the round.
  Long bytes;    // Of each.
  int padded;    // Channels.
  bool holds_bins;
  int most_pixels;
  Real tallest_bin, widest_bin;  // Beyond these a box's weights would not fit in shared memory.

  __device__ bool has_patch(const Box<Real>& box) const {
    return (magnitude(box.y.bin) <= tallest_bin) & (magnitude(box.x.bin) <= widest_bin) &
           ((box.rows.end - box.rows.begin) * (box.columns.end - box.columns.begin) <= most_pixels);
  }

  template <class Element>
  __device__ Element* at(int slot) const {
    return reinterpret_cast<Element*>(memory + slot * bytes);
  }
};

// All but the memory. `padded` is 1, or a multiple of 4 and, with bins, of a vector.
template <class T>
Slots<Wide<T>> plan_slots(const Problem& problem, int padded, Long most_pixels, bool holds_bins);

// Also reads the boxes if they are not grouped, and clears the `counters`.
template <class T>
void fill_slots(const Context& context, const Problem& problem, const Groups<Wide<T>>& groups,
                const Slots<Wide<T>>& slots, unsigned* counters = nullptr, Long counter_count = 0);

}  // namespace millpond::roi
