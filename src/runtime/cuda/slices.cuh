// Reading the rows of a table in no order, many times over, is fastest a few columns at a time.
#pragma once

#include "runtime/cuda/cooperative.cuh"
#include "runtime/cuda/pack.cuh"

namespace millpond::cuda {

// A dry run has no device to ask, and takes an H100's. No result or workspace depends on it.
inline Long l2_bytes(const Context& context) {
  return context.dry_run != nullptr ? 50 << 20 : device_attribute(context, cudaDevAttrL2CacheSize);
}

// How many of a row's vectors to take at once, so that the L2 cache holds them for all rows.
inline Long vectors_per_slice(const Context& context, Long rows, Long vectors, Long reads) {
  constexpr Long kLineVectors = 128 / kVectorBytes;
  if (vectors <= kLineVectors || reads < 3 * rows) return vectors;
  // Each half of the cache keeps its own copy of what its multiprocessors read.
  const Long fitting = l2_bytes(context) / 2 / kVectorBytes / greater<Long>(rows, 1);
  if (fitting >= vectors || fitting < kLineVectors / 2) return vectors;
  const Long slices = ceil_div(vectors, greater(fitting / kLineVectors * kLineVectors, kLineVectors));
  return ceil_div(vectors, slices * kLineVectors) * kLineVectors;
}

}  // namespace millpond::cuda
