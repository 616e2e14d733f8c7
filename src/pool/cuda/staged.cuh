// Runs a pooling body (see direct.cuh) on contiguous planar tensors, through shared memory.
// Rows of any width start at any alignment, so threads cannot load them as vectors. But whole rows are one stretch of
// memory: a block copies it in with 16-byte loads, runs the body there, and copies the result out the same way.
// A thread's lanes are planes far enough apart to be aligned alike, each in a slot whose offset is a constant.
#pragma once

#include "pool/cuda/direct.cuh"
#include "pool/cuda/stretches.cuh"

namespace millpond::pool {

// Every thread repeats the block's set-up, so fewer are better, unless each has a long body to get through.
template <class Body>
inline constexpr int kMostStagedThreads = Body::kBackward || Body::kSlots.input > Body::kSlots.output ? 128 : 256;

template <class T>
struct StagedLanes {
  static constexpr bool kAdjacent = false;
  static constexpr bool kStaged = true;
  static constexpr int kCount = sizeof(T) == 2 ? 4 : 2;
  int image;  // The plane within each slot.

  __device__ bool is_real(int /*v*/) const { return true; }
  __device__ int channel(int v) const { return v; }
};

// How a problem is cut among blocks. A site is what one thread writes, and a band is one row of sites.
struct Staging {
  Geometry geometry;
  Divider columns, bands, depths;     // A block's sites in each plane.
  int planes;                         // A block's, in each lane.
  Divider band_blocks, depth_blocks;  // How many blocks share a plane.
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

// What a body sees in place of the tensors' strides: lanes are slots, and images the planes within a slot.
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

// What is read along one axis for these written elements. Never empty, so a body may read the nearest element.
// A site's last rows may lie past the end of the output. Its body reads for them too, up to `unclipped_end`.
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

// The part of the written tensor that this block owns, and the part of the other that it reads.
template <class Body>
struct Part {
  Planes planes;
  int first_band;
  Range<int> depths, rows, read_depths, read_rows;

  __device__ explicit Part(const Staging& s) {
    constexpr bool kBackward = Body::kBackward;
    const Geometry& g = s.geometry;
    int number = blockIdx.x;
    first_band = s.band_blocks.peel(number) * s.bands.divisor;
    const int first_depth = s.depth_blocks.peel(number) * s.depths.divisor;
    planes = {number * s.planes, min(s.planes, s.planes_per_lane - number * s.planes), s.planes_per_lane, s.all_planes};
    const int top = first_band * Body::kRows - row_shift<Body>(g);
    const int bottom = top + s.bands.divisor * Body::kRows;
    depths = {first_depth, min(first_depth + s.depths.divisor, kBackward ? g.z.length : g.z.outputs)};
    rows = {max(top, 0), min(bottom, kBackward ? g.y.length : g.y.outputs)};
    read_depths = read_for<kBackward>(g.placement, g.z, depths, depths.end);
    read_rows = read_for<kBackward>(g.placement, g.y, rows, bottom);
  }

  __device__ Stretches of(Sides size, bool is_written) const {
    return {planes, size, is_written ? depths : read_depths, is_written ? rows : read_rows};
  }
};

template <class Body, class Layout>
__device__ void run_sites(const Staging& s, const Part<Body>& part, const Layout& layout,
                          const Buffers<typename Body::T>& buffers) {
  const int sites = part.planes.count * s.depths.divisor * s.bands.divisor * s.columns.divisor;
#pragma unroll 1
  for (int number = threadIdx.x; number < sites; number += blockDim.x) {
    Site site;
    site.image = number;
    site.x = s.columns.peel(site.image);
    site.y = part.first_band + s.bands.peel(site.image);
    site.z = part.depths.begin + s.depths.peel(site.image);
    if (site.z >= part.depths.end || site.y * Body::kRows - row_shift<Body>(s.geometry) >= part.rows.end) continue;
    Body::run(layout, typename Body::L{site.image}, site, buffers);
  }
}

template <class Body>
__global__ void __launch_bounds__(kMostStagedThreads<Body>, kMostStagedThreads<Body> == 256 ? 4 : 6)
    staged(const __grid_constant__ Staging s, const Buffers<typename Body::T> tensors) {
  cuda::await_turn();
  using T = typename Body::T;
  constexpr bool kBackward = Body::kBackward;
  constexpr int V = Body::L::kCount;
  constexpr int kInputPitch = Body::kSlots.input + kSkew;
  constexpr int kOutputPitch = Body::kSlots.output + kSkew;
  struct Slots {
    alignas(cuda::kVectorBytes) T inputs[V * kInputPitch];
    alignas(cuda::kVectorBytes) T outputs[V * kOutputPitch];
    alignas(cuda::kVectorBytes) Byte places[Body::kHasPlaces ? V * kOutputPitch : 1];
  };
  auto& [inputs, outputs, places] = cuda::pinned_shared<Slots>();
  const Geometry& g = s.geometry;
  const Part<Body> part(s);
  const Stretches input = part.of({g.z.length, g.y.length, g.x.length}, kBackward);
  const Stretches output = part.of({g.z.outputs, g.y.outputs, g.x.outputs}, !kBackward);

  // Copy in what is read.
  if constexpr (kBackward) {
    output.copy<Way::kIn, V, kOutputPitch>(outputs, const_cast<T*>(tensors.source));
    if constexpr (Body::kHasPlaces) output.copy<Way::kIn, V, kOutputPitch>(places, tensors.places);
  } else {
    input.copy<Way::kIn, V, kInputPitch>(inputs, const_cast<T*>(tensors.source));
  }
  __pipeline_commit();
  __pipeline_wait_prior(0);
  __syncthreads();

  // Run the body on the slots, as if they were the tensors.
  StagedLayout<Body::kSlots.input, Body::kSlots.output> layout{
      g, {input.plane, input.pitch, input.width}, {output.plane, output.pitch, output.width}};
  layout.positions = layout.output;
  layout.recorded = Body::kHasPlaces ? kPlaces : kNoPositions;
  Buffers<T> buffers = tensors;
  buffers.source = kBackward ? output.base(outputs, tensors.source) : input.base(inputs, tensors.source);
  buffers.result = kBackward ? input.base(inputs, tensors.result) : output.base(outputs, tensors.result);
  buffers.places = output.base(places, tensors.places);
  run_sites(s, part, layout, buffers);
  __syncthreads();

  // Copy out what was written.
  if constexpr (kBackward) {
    input.copy<Way::kOut, V, kInputPitch>(inputs, tensors.result);
  } else {
    output.copy<Way::kOut, V, kOutputPitch>(outputs, tensors.result);
    if constexpr (Body::kHasPlaces) output.copy<Way::kOut, V, kOutputPitch>(places, tensors.places);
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
