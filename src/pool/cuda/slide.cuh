// Neighbouring windows of stride 1 along one axis. They share the middle of their taps, and each adds what is left
// of either end, in a fixed order. Nothing is subtracted, so a large or infinite value leaves no trace in other
// windows.
#pragma once

#include "pool/cuda/reducers.cuh"

namespace millpond::pool {

// Calls `emit(r, the reduction of read(r) ... read(r + kernel - 1))` for r in [0, count), where count <= kRun.
template <class Reducer, int kRun, class Read, class Emit>
__device__ void slide(int kernel, int count, Read read, Emit emit) {
  if (kernel < kRun) {
#pragma unroll 1
    for (int r = 0; r < count; ++r) {
      Reducer all = read(r);
      for (int t = 1; t < kernel; ++t) all.merge(read(r + t));
      emit(r, all);
    }
    return;
  }
  Reducer to_shared_end[kRun];
  to_shared_end[kRun - 1] = read(kRun - 1);
#pragma unroll 2
  for (int t = kRun; t < kernel; ++t) to_shared_end[kRun - 1].merge(read(t));
#pragma unroll
  for (int r = kRun - 2; r >= 0; --r) {
    to_shared_end[r] = read(r);
    to_shared_end[r].merge(to_shared_end[r + 1]);
  }
  emit(0, to_shared_end[0]);
  Reducer beyond;
#pragma unroll
  for (int r = 1; r < kRun; ++r) {
    if (r >= count) break;
    r == 1 ? void(beyond = read(kernel)) : beyond.merge(read(kernel + r - 1));
    to_shared_end[r].merge(beyond);
    emit(r, to_shared_end[r]);
  }
}

// Element `at` of `count`. Beyond them a maximum sees the nearest again, and a sum sees zero.
template <class Reducer, class Read>
__device__ Reducer read_padded(int at, int count, Read read) {
  const int nearest = clamped(at, 0, count - 1);
  return Reducer::kIsMax || nearest == at ? read(nearest) : Reducer::none(0);
}

// The axis along which an average's gradient is itself a sum over windows.
MP_FN Axis<int> mirrored(Axis<int> axis) {
  return {axis.outputs, axis.length, axis.taps, 1, 1, axis.taps - 1 - axis.before, 0};
}

}  // namespace millpond::pool
