// How the tuned kernels see a pooling problem: 32-bit coordinates, and a few channels (its "lanes") for each thread.
// A thread works out its windows once for all its lanes, which is what makes general windows cheap.
#pragma once

#include "core/dtype.h"
#include "pool/problem.h"
#include "runtime/cuda/launch.cuh"
#include "runtime/cuda/pack.cuh"

namespace millpond::pool {

using cuda::Divider;
using cuda::Pack;

inline constexpr int kBlockThreads = 128;

struct Strides {
  int n, c, z, y, x;

  template <class T>
  __device__ T* channel(T* data, int image, int number) const {
    return data + (Long{image} * n + Long{number} * c);
  }
  __device__ int at(int depth, int row, int column) const { return depth * z + row * y + column * x; }
};

// An axis that divides by multiplying.
struct QuickAxis : Axis<int> {
  Divider by_length, by_outputs, by_taps, by_stride, by_dilation;
  int period;  // Between the outputs whose windows hold one input.
};

__device__ inline int per_output(const QuickAxis& axis, int number) { return axis.by_outputs.quotient(number); }
__device__ inline int per_input(const QuickAxis& axis, int number) { return axis.by_length.quotient(number); }
__device__ inline int dilations_in(const QuickAxis& axis, int distance) { return axis.by_dilation.quotient(distance); }
__device__ inline int strides_in(const QuickAxis& axis, int distance) { return axis.by_stride.quotient(distance); }

struct Geometry {
  int placement, recorded;
  QuickAxis z, y, x;
  Divisor divisor;
  Number norm;
};

// Lets the compiler fold the window arithmetic.
__device__ inline QuickAxis undilated(QuickAxis axis) {
  axis.dilation = 1;
  axis.by_dilation = {};
  axis.by_dilation.multiplier = 0;
  return axis;
}

__device__ inline Window<int> unit_window() { return {0, {0, 1}, 1}; }

// An axis that the caller's tensors lack has one input, one output and one tap.
__device__ inline bool has_extent(const Axis<int>& axis) {
  return axis.length + axis.outputs + axis.taps + axis.before > 3;
}

struct Layout : Geometry {
  Strides input, output, positions, extra;
  Long batch;
  int channels;
  int group_step, lane_step;  // Lane v of group g is channel g * group_step + v * lane_step.
  bool channels_inner;        // Neighbouring threads take neighbouring groups, not columns.
  bool packed_output;         // Adjacent lanes are adjacent in the output and the positions too.
  bool paired_input;          // Columns 2i and 2i + 1 of the input are adjacent and aligned.
  Divider groups;
};

// Whether each tensor's channels are adjacent and come in whole, aligned vectors.
bool input_is_packed(const Problem& problem);
bool output_is_packed(const Problem& problem);
// Whether coordinates, offsets within a channel and the count of threads fit in 32 bits.
bool fits_32_bits(const Problem& problem);
// Whether every window holds a real element, so that a tap on padding may read the nearest one instead.
bool pads_less_than_kernel(const Params& params);

Geometry geometry_of(const Problem& problem);
Layout layout_of(const Problem& problem, int lanes, bool adjacent);

// A thread's lanes are one 16-byte vector of adjacent channels, or four channels with any strides.
template <class T, bool kIsAdjacent>
struct Lanes {
  static constexpr bool kAdjacent = kIsAdjacent;
  static constexpr bool kStaged = false;
  static constexpr int kCount = kAdjacent ? cuda::kVectorLength<T> : 4;

  int image, first, step, limit;

  __device__ Lanes(const Layout& layout, int image, int group)
      : image(image), first(group * layout.group_step), step(layout.lane_step), limit(layout.channels) {}

  __device__ bool is_real(int v) const { return kAdjacent || v == 0 || first + v * step < limit; }
  // Lanes past the last channel repeat it, so that loads need no test.
  __device__ int channel(int v) const { return kAdjacent || v == 0 ? first + v : min(first + v * step, limit - 1); }
};

struct OneLane {
  static constexpr bool kAdjacent = false;
  static constexpr bool kStaged = false;
  static constexpr int kCount = 1;
  int image, number;

  __device__ OneLane(const Layout& /*layout*/, int image, int channel) : image(image), number(channel) {}

  __device__ bool is_real(int /*v*/) const { return true; }
  __device__ int channel(int /*v*/) const { return number; }
};

// A tensor as one thread's lanes see it.
template <class Element, class L>
struct LanePointers {
  using T = std::remove_const_t<Element>;
  static constexpr int V = L::kCount;
  Element* lane[L::kAdjacent ? 1 : V];
  bool real[V];

  template <class S>
  __device__ LanePointers(Element* data, const S& strides, const L& lanes) {
#pragma unroll
    for (int v = 0; v < V; ++v) {
      if (!L::kAdjacent || v == 0) lane[v] = strides.channel(data, lanes.image, lanes.channel(v));
      real[v] = lanes.is_real(v);
    }
  }

  __device__ Element* at(int v, int offset) const {
    return L::kStaged ? lane[v] + offset : cuda::advanced(lane[v], offset);
  }

  __device__ Pack<T, V> load(int offset) const {
    if constexpr (L::kAdjacent) {
      return cuda::load_pack<V>(at(0, offset));
    } else if constexpr (sizeof(T) == 2 && V > 1) {
      Pack<unsigned, V / 2> pairs;
#pragma unroll
      for (int v = 0; v < V; v += 2) pairs[v / 2] = __byte_perm(at(v, offset)->bits, at(v + 1, offset)->bits, 0x5410);
      return bit_cast<Pack<T, V>>(pairs);
    } else {
      Pack<T, V> pack;
#pragma unroll
      for (int v = 0; v < V; ++v) pack[v] = *at(v, offset);
      return pack;
    }
  }

  // As `Out`, a type wide enough for arithmetic.
  template <class Out>
  __device__ Pack<Out, V> load_as(int offset) const {
    Pack<Out, V> pack;
    if constexpr (L::kAdjacent && Scalar<T>::kIsFloat) {
      pack = cuda::widen_pack(load(offset));
    } else if constexpr (L::kAdjacent) {
      const Pack<T, V> loaded = load(offset);
#pragma unroll
      for (int v = 0; v < V; ++v) pack[v] = static_cast<Out>(loaded[v]);
    } else {
#pragma unroll
      for (int v = 0; v < V; ++v) pack[v] = static_cast<Out>(widen(*at(v, offset)));
    }
    if constexpr (L::kStaged && std::is_same_v<Out, float>) {
      // Or the compiler branches around each load whose value may go unused, which costs more than the load.
#pragma unroll
      for (int v = 0; v < V; ++v) asm volatile("" : "+f"(pack[v]));
    }
    return pack;
  }

  __device__ void store(int offset, const Pack<T, V>& pack) const {
    if constexpr (L::kAdjacent) {
      cuda::store_pack(at(0, offset), pack);
    } else {
#pragma unroll
      for (int v = 0; v < V; ++v) {
        if (real[v]) *at(v, offset) = pack[v];
      }
    }
  }

  // For an output whose layout may differ from the input's.
  __device__ void store(int offset, const Pack<T, V>& pack, bool packed, int channel_stride) const {
    if (L::kAdjacent && !packed) {
#pragma unroll
      for (int v = 0; v < V; ++v) *cuda::advanced(at(0, offset), v * channel_stride) = pack[v];
    } else {
      store(offset, pack);
    }
  }
};

// One thread for each group of lanes at each of depths x rows x columns sites, in the order of the larger tensor.
struct Sites {
  Divider columns, rows, depths;
  int count;

  Sites(const Layout& layout, Long depth_count, Long row_count, Long column_count)
      : columns(column_count),
        rows(row_count),
        depths(depth_count),
        count(static_cast<int>(layout.batch * layout.groups.divisor * depth_count * row_count * column_count)) {}
};

struct Site {
  int image, group, z, y, x;

  Site() = default;
  __device__ Site(const Layout& layout, const Sites& sites, int number) {
    if (layout.channels_inner) group = layout.groups.peel(number);
    x = sites.columns.peel(number);
    y = sites.rows.peel(number);
    z = sites.depths.peel(number);
    if (!layout.channels_inner) group = layout.groups.peel(number);
    image = number;
  }
};

__device__ inline WindowsOf<int> windows_of(const Geometry& g, const Site& site) {
  return {window_at(g.placement, g.z, site.z), window_at(g.placement, g.y, site.y),
          window_at(g.placement, g.x, site.x)};
}

// The tensors of a call. `source` is read and `result` is written.
template <class T>
struct Buffers {
  const T* source;
  const T* extra;
  T* result;
  Byte* places;
  Long* indices;

  explicit Buffers(const Problem& problem)
      : source(typed<T>(problem.source)),
        extra(typed<T>(problem.extra)),
        result(typed<T>(problem.result)),
        places(problem.places()),
        indices(problem.indices()) {}
};

// Calls `visit(Lanes<T, ...>*)` with a null pointer of the lanes that the strides allow.
template <class T, class Visit>
void with_lanes(const Problem& problem, Visit&& visit) {
  const bool adjacent = input_is_packed(problem) && (!problem.writes_input_side() || output_is_packed(problem));
  if (adjacent) return visit(static_cast<Lanes<T, true>*>(nullptr));
  visit(static_cast<Lanes<T, false>*>(nullptr));
}

// The largest count up to `limit` that fits, or 0; then lowered as far as it can be without needing more pieces.
template <class Fits>
int even_share(int limit, Fits fits) {
  int low = 0;
  for (int high = lesser(limit, 1 << 14); low < high;) {
    const int middle = (low + high + 1) / 2;
    fits(middle) ? low = middle : high = middle - 1;
  }
  return low > 0 ? evenly(limit, low) : 0;
}

// float64 is left to the general kernels, to save build time.
template <class Visit>
void with_short_float_type(DType dtype, Visit&& visit) {
  with_float_type(dtype, [&](auto element) {
    if constexpr (sizeof element <= sizeof(float)) visit(element);
  });
}

}  // namespace millpond::pool
