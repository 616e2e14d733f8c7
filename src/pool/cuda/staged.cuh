// Runs a pooling body (see direct.cuh) on contiguous planar tensors, through shared memory.
// Rows of any width start at any alignment, so threads cannot load them as vectors. But whole rows are one stretch of
// memory: a block copies it in with 16-byte loads, runs the body there, and copies the result out the same way.
// Its lanes are planes far enough apart to be aligned alike, each in a slot whose offset is a constant.
#pragma once

#include <cuda_pipeline_primitives.h>

#include "pool/cuda/direct.cuh"

namespace millpond::pool {

// Every thread repeats the block's set-up, so fewer are better, unless each has a long body to get through.
template <class Body>
inline constexpr int kMostStagedThreads = Body::kBackward || Body::kSlots.input > Body::kSlots.output ? 128 : 256;
// Elements that keep any type aligned, and so the most by which a stretch is shifted in its slot.
inline constexpr int kSkew = 16;

template <class T>
struct StagedLanes {
  static constexpr bool kAdjacent = false;
  static constexpr bool kStaged = true;
  static constexpr int kCount = sizeof(T) == 2 ? 4 : 2;
  int image;  // The plane within each slot.

  __device__ bool is_real(int /*v*/) const { return true; }
  __device__ int channel(int v) const { return v; }
};

// The part of a plane that one block writes, in sites, and how blocks are numbered.
struct Staging {
  Geometry geometry;
  Divider columns, bands, depths;
  int planes;
  Divider band_blocks, depth_blocks;
  int all_planes, planes_per_lane;
  Long blocks;  // 0 if the problem cannot be staged.
  int threads;
};

struct SiteShape {
  int rows, columns;
  bool shifts_rows;
  int most_threads;
};

Staging plan_staging(const Problem& problem, int lanes, SiteShape site, Slots slots);

template <int kSlot>
struct SlotStrides {
  static constexpr int c = kSlot + kSkew;
  static constexpr int x = 1;
  int n, z, y;

  template <class T>
  __device__ T* channel(T* data, int image, int number) const {
    return data + image * n + number * c;
  }
  __device__ int at(int depth, int row, int column) const { return depth * z + row * y + column; }
};

template <int kInput, int kOutput>
struct StagedLayout : Geometry {
  static constexpr bool packed_output = false;
  static constexpr bool paired_input = false;
  SlotStrides<kInput> input;
  SlotStrides<kOutput> output, positions;
};

// What a block holds of one tensor, in its first lane: `pieces` stretches of `length`, one depth slice apart.
struct Stretch {
  Long start, lane_step, total;
  int length, pieces, slice;
  int pitch;   // Between pieces in the slot.
  int origin;  // The offset of `start` from the element (0, 0, 0) of its plane, in the slot's strides.
  int plane, width;

  __device__ Stretch(const Staging& s, int first_plane, int planes, int3 size, Range<int> depths, Range<int> rows)
      : slice(size.y * size.z), plane(size.x * slice), width(size.z) {
    const bool whole_rows = rows.end - rows.begin == size.y;
    start = Long{first_plane} * plane + depths.begin * slice + rows.begin * width;
    lane_step = Long{s.planes_per_lane} * plane;
    total = Long{s.all_planes} * plane;
    length = whole_rows ? (planes - 1) * plane + (depths.end - depths.begin) * slice : (rows.end - rows.begin) * width;
    pieces = whole_rows ? 1 : depths.end - depths.begin;
    pitch = whole_rows ? slice : length + (slice - length) % kSkew;
    origin = depths.begin * pitch + rows.begin * width;
  }

  template <class T>
  __device__ int skew(const T* data) const {
    return reinterpret_cast<std::uintptr_t>(data + start) % cuda::kVectorBytes / sizeof(T);
  }

  // Where a body finds element (0, 0, 0), were it there.
  template <class T>
  __device__ T* base(T* slots, const T* data) const {
    return slots + skew(data) - origin;
  }

  // Eight neighbouring threads move one line of one lane. The ragged ends go by element.
  template <bool kIn, int kLanes, int kSlotPitch, class T>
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
      const int head = min(-shift & (V - 1), count);
      const int tail = head + (count - head) / V * V;
      for (int at = head + member * V; at < tail; at += members * V) {
        if constexpr (kIn) {
          __pipeline_memcpy_async(near + at, far + at, cuda::kVectorBytes);
        } else {
          cuda::store_pack(far + at, cuda::load_pack<V>(near + at));
        }
      }
      for (int end = member; end < head + count - tail; end += members) {
        const int at = end < head ? end : end - head + tail;
        kIn ? void(near[at] = far[at]) : void(far[at] = near[at]);
      }
    }
  }
};

// What is read along one axis for these written elements. Never empty, so a body may read the nearest element.
template <bool kBackward>
__device__ Range<int> read_for(int placement, Axis<int> axis, Range<int> written, int unclipped_end) {
  const int size = kBackward ? axis.outputs : axis.length;
  if (written.end - written.begin == (kBackward ? axis.length : axis.outputs)) return {0, size};
  Range<int> read;
  if constexpr (kBackward) {
    read = {outputs_near(placement, axis, written.begin).begin, outputs_near(placement, axis, written.end - 1).end};
  } else {
    const int last = window_at(placement, axis, unclipped_end - 1).origin;
    read = {window_at(placement, axis, written.begin).origin, last + (axis.taps - 1) * axis.dilation + 1};
  }
  const int begin = clamped(read.begin, 0, size - 1);
  return {begin, clamped(read.end, begin + 1, size)};
}

template <class Body>
__global__ void __launch_bounds__(kMostStagedThreads<Body>, kMostStagedThreads<Body> == 256 ? 4 : 6)
    staged(const __grid_constant__ Staging s, const Buffers<typename Body::T> tensors) {
  using T = typename Body::T;
  using Layout = StagedLayout<Body::kSlots.input, Body::kSlots.output>;
  constexpr bool kBackward = Body::kBackward;
  constexpr int V = Body::L::kCount;
  constexpr int kInputPitch = Body::kSlots.input + kSkew;
  constexpr int kOutputPitch = Body::kSlots.output + kSkew;
  __shared__ alignas(cuda::kVectorBytes) T inputs[V * kInputPitch];
  __shared__ alignas(cuda::kVectorBytes) T outputs[V * kOutputPitch];
  __shared__ alignas(cuda::kVectorBytes) Byte places[Body::kHasPlaces ? V * kOutputPitch : 1];
  const Geometry& g = s.geometry;

  int first_plane = blockIdx.x;
  const int first_band = s.band_blocks.peel(first_plane) * s.bands.divisor;
  const int first_depth = s.depth_blocks.peel(first_plane) * s.depths.divisor;
  first_plane *= s.planes;
  const int planes = min(s.planes, s.planes_per_lane - first_plane);
  const int top = first_band * Body::kRows - row_shift<Body>(g);
  const int bottom = top + s.bands.divisor * Body::kRows;
  const Range<int> depths = {first_depth, min(first_depth + s.depths.divisor, kBackward ? g.z.length : g.z.outputs)};
  const Range<int> rows = {max(top, 0), min(bottom, kBackward ? g.y.length : g.y.outputs)};
  const Range<int> read_depths = read_for<kBackward>(g.placement, g.z, depths, depths.end);
  const Range<int> read_rows = read_for<kBackward>(g.placement, g.y, rows, bottom);
  const Stretch input(s, first_plane, planes, {g.z.length, g.y.length, g.x.length}, kBackward ? depths : read_depths,
                      kBackward ? rows : read_rows);
  const Stretch output(s, first_plane, planes, {g.z.outputs, g.y.outputs, g.x.outputs},
                       kBackward ? read_depths : depths, kBackward ? read_rows : rows);

  if constexpr (kBackward) {
    output.copy<true, V, kOutputPitch>(outputs, const_cast<T*>(tensors.source));
    if constexpr (Body::kHasPlaces) output.copy<true, V, kOutputPitch>(places, tensors.places);
  } else {
    input.copy<true, V, kInputPitch>(inputs, const_cast<T*>(tensors.source));
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();

  Layout layout{g, {input.plane, input.pitch, input.width}, {output.plane, output.pitch, output.width}};
  layout.positions = layout.output;
  layout.recorded = Body::kHasPlaces ? kPlaces : kNoPositions;
  Buffers<T> buffers = tensors;
  buffers.source = kBackward ? output.base(outputs, tensors.source) : input.base(inputs, tensors.source);
  buffers.result = kBackward ? input.base(inputs, tensors.result) : output.base(outputs, tensors.result);
  buffers.places = output.base(places, tensors.places);
#pragma unroll 1
  for (int number = threadIdx.x; number < planes * s.depths.divisor * s.bands.divisor * s.columns.divisor;
       number += blockDim.x) {
    Site site;
    site.image = number;
    site.x = s.columns.peel(site.image);
    site.y = first_band + s.bands.peel(site.image);
    site.z = first_depth + s.depths.peel(site.image);
    if (site.z >= depths.end || site.y * Body::kRows - row_shift<Body>(g) >= rows.end) continue;
    Body::run(layout, typename Body::L{site.image}, site, buffers);
  }
  __syncthreads();

  if constexpr (kBackward) {
    input.copy<false, V, kInputPitch>(inputs, tensors.result);
  } else {
    output.copy<false, V, kOutputPitch>(outputs, tensors.result);
    if constexpr (Body::kHasPlaces) output.copy<false, V, kOutputPitch>(places, tensors.places);
  }
}

template <class Body>
Staging staging_for(const Problem& problem) {
  return plan_staging(problem, Body::L::kCount,
                      {Body::kRows, Body::kColumns, Body::kShiftsRows, kMostStagedThreads<Body>}, Body::kSlots);
}

template <class Body>
void launch_staged(const Context& context, const Problem& problem) {
  const Staging s = staging_for<Body>(problem);
  cuda::launch(context, staged<Body>, {s.blocks, s.threads}, s, Buffers<typename Body::T>(problem));
}

}  // namespace millpond::pool
