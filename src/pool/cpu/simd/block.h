// A part of a pooling tensor, as a tile's source or destination.
#pragma once

#include "pool/cpu/jobs.h"
#include "runtime/cpu/simd/tiles.h"

namespace millpond::pool::tuned {

MP_FN simd::Block block_of(const void* data, DType dtype, Five strides, Five first, Five size) {
  return {data,
          dtype,
          offset_of(first, strides),
          {size.c, strides.c},
          {size.z, strides.z},
          {size.y, strides.y},
          {size.x, strides.x}};
}

}  // namespace millpond::pool::tuned
