// What a thread keeps while it scans a window, for all its lanes. Every forward kernel is written over these:
//
//   R::none(place)                        nothing seen yet; `place` is the window's first real tap
//   R::read(pointers, offset, place)      one tap
//   r.term(layout)                        what a tap adds to the window
//   r.merge(later, shift)                 takes in taps that come later in scan order, whose places are off by `shift`
//   r.finish(...)                         writes the output
#pragma once

#include "pool/cuda/layout.cuh"
#include "pool/portable/sums.h"
#include "runtime/cuda/maxima.cuh"

namespace millpond::pool {

// Good to one unit in the last place of a float, and exact for powers of two.
__device__ inline float reciprocal(float value) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(value));
  return result;
}
__device__ inline double reciprocal(double value) { return 1 / value; }

// One step of refinement makes a product with the reciprocal as good as a division, at a third of the cost.
template <class Real>
__device__ Real quotient(Real sum, Real divisor, Real inverse) {
  const Real rough = sum * inverse;
  return isfinite(rough) ? fma(fma(-rough, divisor, sum), inverse, rough) : rough;
}

using OutputWindows = WindowsOf<int>;

__device__ inline Long index_of_place(const Geometry& layout, const OutputWindows& w, int place) {
  const int x = w.x.origin + layout.x.by_taps.peel(place) * layout.x.dilation;
  const int y = w.y.origin + layout.y.by_taps.peel(place) * layout.y.dilation;
  const int z = w.z.origin + place * layout.z.dilation;
  const bool is_empty =
      w.z.real.begin >= w.z.real.end || w.y.real.begin >= w.y.real.end || w.x.real.begin >= w.x.real.end;
  return is_empty ? -1 : (z * layout.y.length + y) * layout.x.length + x;
}

template <class Real, int V>
__device__ Pack<Real, V> powers_of(Pack<Real, V> bases, Real exponent) {
  const auto raise_all = [&](auto raise) {
#pragma unroll
    for (int v = 0; v < V; ++v) bases[v] = raise(bases[v]);
  };
  if (exponent == 2) {
    raise_all([](Real base) { return power<Real>(base, 2); });
  } else if (exponent == 3) {
    raise_all([](Real base) { return power<Real>(base, 3); });
  } else if (exponent != 1) {
    raise_all([&](Real base) { return any_power(base, exponent); });
  }
  return bases;
}

template <class Real>
__device__ __noinline__ Real any_lp_factor(const Geometry& geometry, Real total, Real gradient) {
  return lp_factor(&geometry, total, gradient);
}

// An Lp pass writes the norms; or, if it is given their gradients, the factors of gather_powers.cu, which are wide.
template <class T, class L, class Layout>
__device__ void finish_lp(const Layout& layout, const Buffers<T>& buffers, const L& lanes, const OutputWindows& w,
                          int z, int y, int x, Pack<Wide<T>, L::kCount> sums) {
  using Real = Wide<T>;
#pragma unroll
  for (int v = 0; v < L::kCount; ++v) sums[v] = lp_total(&layout, sums[v], w);
  if (buffers.extra == nullptr) {
    const auto norms = cuda::narrow_pack<T>(powers_of(sums, 1 / as_wide(layout.norm, Real(0))));
    return LanePointers<T, L>(buffers.result, layout.output, lanes)
        .store(layout.output.at(z, y, x), norms, layout.packed_output, layout.output.c);
  }
  Pack<T, L::kCount> gradients;
#pragma unroll
  for (int v = 0; v < L::kCount; ++v)
    gradients[v] = layout.extra.channel(buffers.extra, lanes.image, lanes.channel(v))[layout.extra.at(z, y, x)];
#pragma unroll
  for (int v = 0; v < L::kCount; ++v) sums[v] = any_lp_factor(layout, sums[v], widen(gradients[v]));
  LanePointers<Real, L>(reinterpret_cast<Real*>(buffers.result), layout.output, lanes)
      .store(layout.output.at(z, y, x), sums, layout.packed_output, layout.output.c);
}

// Of the taps, or for Lp pooling of their powers.
template <class Element, class L, bool kRaises = false>
struct Sum {
  using T = Element;
  using Untracked = Sum;
  static constexpr int V = L::kCount;
  static constexpr bool kIsMax = false;
  static constexpr bool kIsLp = kRaises;
  static constexpr bool kHasPlaces = false;
  Pack<Wide<T>, V> sum;

  __device__ static Sum none(int /*place*/) { return {}; }
  __device__ static Sum read(const LanePointers<const T, L>& input, int offset, int /*place*/) {
    return {input.template load_as<Wide<T>>(offset)};
  }
  __device__ static Sum placed(const Sum& value, int /*place*/) { return value; }
  __device__ Sum term(const Geometry& geometry) const {
    return kIsLp ? Sum{powers_of(sum, as_wide(geometry.norm, sum[0]))} : *this;
  }
  __device__ void merge(const Sum& later, int /*shift*/ = 0) { cuda::add_to(sum, later.sum); }
  __device__ void shift_places(int /*shift*/) {}
  __device__ Wide<T> value(int v) const { return sum[v]; }
  __device__ int place(int /*v*/) const { return 0; }

  __device__ void scale(Wide<T> factor) {
#pragma unroll
    for (int v = 0; v < V; ++v) sum[v] *= factor;
  }

  template <class Layout>
  __device__ void finish(const Layout& layout, const Buffers<T>& buffers, const L& lanes, const OutputWindows& w, int z,
                         int y, int x) {
    if constexpr (kIsLp) return finish_lp(layout, buffers, lanes, w, z, y, x, sum);
    const auto divisor = divisor_of<Wide<T>>(layout.divisor, w.z, w.y, w.x);
    if constexpr (sizeof(T) == 2) {
      scale(reciprocal(divisor));  // Its error is lost in the rounding to 16 bits.
    } else {
#pragma unroll
      for (int v = 0; v < V; ++v) sum[v] = quotient(sum[v], divisor, reciprocal(divisor));
    }
    LanePointers<T, L>(buffers.result, layout.output, lanes)
        .store(layout.output.at(z, y, x), cuda::narrow_pack<T>(sum), layout.packed_output, layout.output.c);
  }
};

template <int kRegisters>
struct Places {
  Pack<unsigned, kRegisters> places;
};
template <>
struct Places<0> {};

// 16-bit lanes go two to a register, with their places beside them in another, so a place must be under 2^16.
template <class Element, class L, bool kTracks>
struct Largest : Places<kTracks ? ceil_div(L::kCount, sizeof(Element) == 2 ? 2 : 1) : 0> {
  using T = Element;
  using Untracked = Largest<T, L, false>;
  static constexpr int V = L::kCount;
  static constexpr bool kIsMax = true;
  static constexpr bool kIsLp = false;
  static constexpr bool kHasPlaces = kTracks;
  static constexpr bool kPaired = sizeof(T) == 2 && V > 1;
  static constexpr int kRegisters = kPaired ? V / 2 : V;
  static constexpr unsigned kEachLane = kPaired ? 0x10001 : 1;
  using Values = Pack<std::conditional_t<kPaired, unsigned, T>, kRegisters>;

  Values best;

  __device__ static Largest placed(const Untracked& value, int place) {
    Largest result;
    result.best = value.best;
    if constexpr (kTracks) {
#pragma unroll
      for (int r = 0; r < kRegisters; ++r) result.places[r] = place * kEachLane;
    }
    return result;
  }
  __device__ static Largest none(int place) {
    Pack<T, V> least;
#pragma unroll
    for (int v = 0; v < V; ++v) least[v] = lowest<T>();
    return placed({{}, bit_cast<Values>(least)}, place);
  }
  __device__ static Largest read(const LanePointers<const T, L>& input, int offset, int place) {
    return placed({{}, bit_cast<Values>(input.load(offset))}, place);
  }

  __device__ Largest term(const Geometry& /*geometry*/) const { return *this; }

  __device__ void merge(const Largest& later, int shift = 0) {
#pragma unroll
    for (int r = 0; r < kRegisters; ++r) {
      if constexpr (kPaired) {
        const unsigned mask = cuda::beating_halves<T>(later.best[r], best[r]);
        best[r] = cuda::blend(mask, later.best[r], best[r]);
        if constexpr (kTracks)
          this->places[r] = cuda::blend(mask, later.places[r] + shift * kEachLane, this->places[r]);
      } else {
        const bool takes = cuda::beats(widen(later.best[r]), widen(best[r]));
        best[r] = takes ? later.best[r] : best[r];
        if constexpr (kTracks) this->places[r] = takes ? later.places[r] + shift : this->places[r];
      }
    }
  }

  __device__ void shift_places(int shift) {
    if constexpr (kTracks) {
#pragma unroll
      for (int r = 0; r < kRegisters; ++r) this->places[r] += shift * kEachLane;
    }
  }

  __device__ Wide<T> value(int v) const { return widen(bit_cast<Pack<T, V>>(best)[v]); }
  __device__ int place(int v) const { return kPaired ? this->places[v / 2] >> (v % 2 * 16) & 0xffff : this->places[v]; }

  __device__ Pack<Byte, V> place_bytes() const {
    if constexpr (kPaired) {
      Pack<unsigned, V / 4> words;
#pragma unroll
      for (int w = 0; w < V / 4; ++w) words[w] = __byte_perm(this->places[2 * w], this->places[2 * w + 1], 0x6420);
      return bit_cast<Pack<Byte, V>>(words);
    } else {
      Pack<Byte, V> bytes;
#pragma unroll
      for (int v = 0; v < V; ++v) bytes[v] = this->places[v];
      return bytes;
    }
  }

  template <class Layout>
  __device__ void finish(const Layout& layout, const Buffers<T>& buffers, const L& lanes, const OutputWindows& w, int z,
                         int y, int x) const {
    LanePointers<T, L>(buffers.result, layout.output, lanes)
        .store(layout.output.at(z, y, x), bit_cast<Pack<T, V>>(best), layout.packed_output, layout.output.c);
    if constexpr (kTracks) {
      const int position = layout.positions.at(z, y, x);
      if (layout.recorded == kPlaces) {
        LanePointers<Byte, L>(buffers.places, layout.positions, lanes)
            .store(position, place_bytes(), layout.packed_output, layout.positions.c);
      } else {
        Pack<Long, V> indices;
#pragma unroll
        for (int v = 0; v < V; ++v) indices[v] = index_of_place(layout, w, place(v));
        LanePointers<Long, L>(buffers.indices, layout.positions, lanes)
            .store(position, indices, layout.packed_output, layout.positions.c);
      }
    }
  }
};

inline constexpr Long kMostTrackedPlaces = 1 << 16;

// Calls `visit` with a null pointer to the reducer that suits the problem.
template <class T, class L, class Visit>
void with_reducer(const Problem& problem, Visit&& visit) {
  if (problem.operation != Operation::kMax) return visit(static_cast<Sum<T, L>*>(nullptr));
  if (problem.params.recorded == kNoPositions) return visit(static_cast<Largest<T, L, false>*>(nullptr));
  visit(static_cast<Largest<T, L, true>*>(nullptr));
}

}  // namespace millpond::pool
