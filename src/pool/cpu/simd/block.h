// A part of a pooling tensor, as a tile's source or destination.
#pragma once

#include "core/dtype.h"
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

// A block of the written tensor, and the part of the source that it reads.
struct Extents {
  Five first, size, first_read, size_read;
};

MP_FN DType position_dtype(const Params& p) { return p.recorded == kPlaces ? DType::kUInt8 : DType::kInt64; }

inline namespace MILLPOND_ISA {

// gather_powers.cpp. `spare` is as large as `means`, if the problem has an `extra` tensor.
template <class W>
void take_powers(const Params& p, W* tile, Long cells);
template <class W>
void finish_powers(const Problem& problem, const Extents& extents, W* means, W* spare, Long width);

}  // namespace MILLPOND_ISA

template <class W>
MP_FN void load_source(const Problem& problem, const Extents& at, W* tile, Long width) {
  const Five strides = problem.writes_input_side() ? problem.params.output : problem.params.input;
  const DType dtype = problem.operation == Operation::kLpBackward ? dtype_of<W>() : problem.dtype;
  simd::load_tile(block_of(problem.source, dtype, strides, at.first_read, at.size_read), tile, width);
  if (problem.operation == Operation::kLp) take_powers(problem.params, tile, pixels_of(at.size_read) * width);
}

template <class W>
MP_FN void store_results(const Problem& problem, const Extents& at, W* values, const Rank<W>* positions, W* spare,
                         Long width) {
  const Params& p = problem.params;
  const Five strides = problem.writes_input_side() ? p.input : p.output;
  if (problem.operation == Operation::kLp || problem.operation == Operation::kLpBackward)
    finish_powers(problem, at, values, spare, width);
  const bool are_factors = problem.operation == Operation::kLp && problem.extra != nullptr;
  simd::store_tile(values, width,
                   block_of(problem.result, are_factors ? dtype_of<W>() : problem.dtype, strides, at.first, at.size));
  if (p.recorded == kNoPositions) return;
  simd::store_tile(positions, width, block_of(problem.positions, position_dtype(p), p.positions, at.first, at.size));
}

}  // namespace millpond::pool::tuned
