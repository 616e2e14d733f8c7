// What a block of staged.cuh holds of one tensor, and its way to and from shared memory.
//
// The planes of the tensor are dealt to the lanes in equal shares. Each lane has a slot, in which its piece is shifted
// by a few elements, the skew, so that it is aligned there as it is in the tensor:
//
//   tensor    | lane 0: . . . [piece] . . . . | lane 1: . . . [piece] . . . . |
//   slots     | skew [piece]      | skew [piece]      |
//
// Whole slices are one piece. A band of rows has a piece in each slice of the depth.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "pool/cuda/layout.cuh"

namespace millpond::pool {

// Elements that keep any type aligned, and so the most by which a piece is shifted in its slot.
inline constexpr int kSkew = 16;

// A block's planes, in its first lane.
struct Planes {
  int first, count, per_lane, in_all;
};

struct Sides {
  int depth, height, width;
};

enum class Way { kIn, kOut };

struct Stretches {
  Long start, lane_step, total;  // In the tensor: of the first lane's first piece, to the next lane's, and to the end.
  int length, pieces;
  int plane, slice, width;  // The tensor's strides.
  int pitch;                // Between pieces in the slot.
  int origin;               // The offset of `start` from the element (0, 0, 0) of its plane, in the slot's strides.

  __device__ Stretches(Planes planes, Sides size, Range<int> depths, Range<int> rows) {
    width = size.width;
    slice = size.height * width;
    plane = size.depth * slice;
    const bool whole_rows = rows.end - rows.begin == size.height;
    start = Long{planes.first} * plane + depths.begin * slice + rows.begin * width;
    lane_step = Long{planes.per_lane} * plane;
    total = Long{planes.in_all} * plane;
    length =
        whole_rows ? (planes.count - 1) * plane + (depths.end - depths.begin) * slice : (rows.end - rows.begin) * width;
    pieces = whole_rows ? 1 : depths.end - depths.begin;
    // Pieces are packed, but for what keeps each aligned in the slot as it is in the tensor.
    pitch = whole_rows ? slice : length + (slice - length) % kSkew;
    origin = depths.begin * pitch + rows.begin * width;
  }

  template <class T>
  __device__ int skew(const T* data) const {
    return cuda::skew_of(data + start);
  }

  // Where a body finds element (0, 0, 0), were it there.
  template <class T>
  __device__ T* base(T* slots, const T* data) const {
    return slots + skew(data) - origin;
  }

  // Eight neighbouring threads move one line of one lane. The ragged ends go by element.
  template <Way kWay, int kLanes, int kSlotPitch, class T>
  __device__ void copy(T* slots, T* data) const {
    constexpr int V = cuda::kVectorLength<T>;
    const int lane = threadIdx.x / 8 % kLanes;
    const int member = threadIdx.x / (8 * kLanes) * 8 + threadIdx.x % 8;
    const int members = blockDim.x / kLanes;
    for (int piece = 0; piece < pieces; ++piece) {
      const Long first = start + lane * lane_step + piece * slice;
      const int count = clamped<Long>(total - first, 0, length);
      const int shift = skew(data) + piece * pitch;
      T* near = slots + lane * kSlotPitch + shift;
      T* far = data + first;
      const cuda::VectorSpan<T> span(shift, count);
      for (int at = span.begin + member * V; at < span.end; at += members * V) {
        if constexpr (kWay == Way::kIn) {
          __pipeline_memcpy_async(near + at, far + at, cuda::kVectorBytes);
        } else {
          cuda::store_pack(far + at, cuda::load_pack<V>(near + at));
        }
      }
      for (int number = member; number < span.loose; number += members) {
        const int at = span.loose_at(number);
        kWay == Way::kIn ? void(near[at] = far[at]) : void(far[at] = near[at]);
      }
    }
  }
};

}  // namespace millpond::pool
