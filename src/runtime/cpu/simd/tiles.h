// Moves a block of a tensor, of any layout, to or from a tile: a dense [pixels][width] array of the summing type.
#pragma once

#include "runtime/cpu/simd/vectors.h"

namespace millpond::simd {
inline namespace MILLPOND_ISA {

struct Extent {
  Long length, stride;
};

// Makes `x` as long as the strides allow, by taking in `y` and then `z`.
MP_FN void merge_extents(Extent& z, Extent& y, Extent& x) {
  const auto take_in = [&](Extent& outer) MP_INLINED {
    if (x.length == 1) x.stride = outer.stride;
    if (outer.length > 1 && outer.stride != x.length * x.stride) return false;
    x.length *= outer.length;
    outer.length = 1;
    return true;
  };
  if (take_in(y)) take_in(z);
}

struct Block {
  const void* data;
  DType dtype;
  Long offset;
  Extent lanes, z, y, x;
};

// Where `width` has room, the lanes up to the next whole vector get harmless values.
template <class Cell>
void load_tile(const Block& block, Cell* tile, Long width);

// Cells that are integers go to uint8, int32 or int64.
template <class Cell>
void store_tile(const Cell* tile, Long width, const Block& block);

}  // namespace MILLPOND_ISA
}  // namespace millpond::simd
