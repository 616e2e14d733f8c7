// Floats as integers, which add up the same in any order, and so by atomics. If all terms fit one scale, as they do
// unless they differ by a factor of some 2^50, their sums are exact. Otherwise each sum takes its own scale from the
// largest of its terms, and the others are rounded `term_bits` below that.
#pragma once

#include <limits>

#include "core/workspace.h"
#include "runtime/cuda/cooperative.cuh"
#include "runtime/cuda/peers.cuh"

namespace millpond::cuda {

using Limb = unsigned long long;

inline int term_bits_for(Long most_terms) { return 62 - bits_for(most_terms); }

// How large a sum's terms are. A sum of zeros is -0 only if all of them are.
enum Size : unsigned { kNothing, kNegativeZero, kPositiveZero, kFirstExponent };

// The least and the greatest size of some terms that are not zero, each kept as a maximum in half of a word.
struct Sizes {
  unsigned halves = 0;

  __device__ void join(unsigned other) { halves = __vmaxu2(halves, other); }
  __device__ void add(unsigned size) { join(size >= kFirstExponent ? ~size << 16 | size : 0); }
  __device__ unsigned least() const { return ~halves >> 16; }
  __device__ unsigned greatest() const { return greater<unsigned>(halves & 0xffff, kFirstExponent); }

  __device__ void join_block(unsigned* by_warp) {
    const auto join_warp = [&] { halves = join_over_warp(halves, __vmaxu2); };
    join_warp();
    if (lane_number() == 0) by_warp[threadIdx.x / kWarp] = halves;
    __syncthreads();
    join(by_warp[lane_number() % (kPhasedThreads / kWarp)]);
    join_warp();
  }

  // Ends a phase, after which every thread has the sizes that any saw. `by_warp` is in shared memory.
  __device__ void join_grid(unsigned* by_warp, unsigned* by_block) {
    join_block(by_warp);
    if (threadIdx.x == 0) by_block[blockIdx.x] = halves;
    end_phase();
    if (threadIdx.x < gridDim.x) join(by_block[threadIdx.x]);
    join_block(by_warp);
  }
};

template <class W>
struct FixedPoint {
  static constexpr int kLimbs = sizeof(W) / sizeof(float);
  static constexpr int kBias = std::numeric_limits<W>::max_exponent - 1;
  static constexpr unsigned kNotFinite = kFirstExponent + 2 * kBias + 1;
  // Beside an infinity or a NaN the sum only counts them, by sign, in its two halves. A NaN counts as both.
  static constexpr Limb kAbove = 1, kBelow = Limb{1} << 32;
  using Limbs = Pack<Limb, kLimbs>;

  int term_bits;
  W limb, inverse_limb;  // 2^term_bits

  explicit FixedPoint(Long most_terms)
      : term_bits(term_bits_for(most_terms)), limb(Long{1} << term_bits), inverse_limb(1 / limb) {}

  __device__ static unsigned size_of(W value) {
    if (value == 0) return signbit(value) ? kNegativeZero : kPositiveZero;
    using Bits = std::conditional_t<kLimbs == 1, unsigned, Limb>;
    return kFirstExponent + (bit_cast<Bits>(fabs(value)) >> (std::numeric_limits<W>::digits - 1) & (2 * kBias + 1));
  }

  __device__ int shift_for(unsigned size) const {
    return term_bits - 1 + kBias - static_cast<int>(size - kFirstExponent);
  }

  // The size that suits all of the terms, or kNothing, if so many bits are kept of what the limbs leave over.
  __device__ unsigned common_size(Sizes all, int left_over_bits) const {
    const unsigned size = all.greatest();
    const int spare_bits = kLimbs * term_bits + left_over_bits - std::numeric_limits<W>::digits;
    return size < kNotFinite && size <= all.least() + spare_bits ? size : kNothing;
  }

  __device__ Limbs encode(W value, unsigned size, Limb& left_over) const {
    left_over = 0;
    if (size == kNotFinite) return {isnan(value) ? kAbove + kBelow : !isinf(value) ? 0 : value > 0 ? kAbove : kBelow};
    return split(scalbn(value, shift_for(size)), left_over);
  }

  __device__ Limbs split(W scaled, Limb& left_over) const {
    Limbs limbs;
#pragma unroll
    for (int n = 0; n < kLimbs; ++n) {
      limbs[n] = llrint(scaled);
      scaled = (scaled - rint(scaled)) * limb;
    }
    if (scaled != 0) left_over = llrint(scaled);
    return limbs;
  }

  __device__ static void add_limbs(Limb* sums, Long cell, Limbs limbs) {
#pragma unroll
    for (int n = 0; n < kLimbs; ++n) {
      if (limbs[n] != 0) add_atomically(sums + cell * kLimbs + n, limbs[n]);
    }
  }

  __device__ W decode(Limbs limbs, Limb left_over, unsigned size) const {
    if (size < kFirstExponent) return size == kPositiveZero ? W(0) : -W(0);
    if (size == kNotFinite)
      return limbs[0] < kBelow ? infinity() : limbs[0] % kBelow == 0 ? -infinity() : not_a_number();
    return scalbn(join(limbs, left_over), -shift_for(size));
  }

  __device__ W join(Limbs limbs, Limb left_over) const {
    W scaled = static_cast<long long>(left_over);
#pragma unroll
    for (int n = kLimbs - 1; n >= 0; --n) scaled = static_cast<long long>(limbs[n]) + scaled * inverse_limb;
    return scaled;
  }
};

// Multiplies by a power of two that may be beyond the type's range.
template <class W>
struct Shift {
  W halves[2];

  __device__ explicit Shift(int bits) { halves[0] = scalbn(W(1), bits / 2), halves[1] = scalbn(W(1), bits - bits / 2); }
  __device__ W operator()(W value) const { return value * halves[0] * halves[1]; }
};

// A table of sums, for the phases of one launch. Atomics are slow beyond the L2 cache, so it should fit there.
template <class W>
struct FixedSums {
  using Format = FixedPoint<W>;
  static constexpr int kCellsPerMark = 32;
  static constexpr Long kCellBytes = sizeof(typename Format::Limbs);

  Format format;
  Limb* sums;
  Limb* extras;  // On one scale, what the sums leave over. Otherwise each cell's size.
  Byte* marks;   // Few terms leave anything over, so the extras are read only where one is set.
  unsigned* sizes_by_block;

  // All of it must start as zeros.
  void carve(Carver& carver, Long cells) {
    sums = carver.take<Limb>(cells * Format::kLimbs);
    extras = carver.take<Limb>(cells);
    marks = carver.take<Byte>(ceil_div<Long>(cells, kCellsPerMark));
  }

  // Ends a phase in which the threads saw all terms. Returns the size that suits every cell, or kNothing.
  __device__ unsigned common_size(Sizes seen) const {
    __shared__ unsigned by_warp[kPhasedThreads / kWarp];
    seen.join_grid(by_warp, sizes_by_block);
    return format.common_size(seen, format.term_bits);
  }

  __device__ void add_left_over(unsigned cell, Limb left_over) const {
    add_atomically(extras + cell, left_over);
    marks[cell / kCellsPerMark] = 1;
  }

  struct Cell {
    typename Format::Limbs limbs;
    Limb extra;
  };

  __device__ Cell read(unsigned cell, unsigned common) const {
    const auto limbs = load_pack<Format::kLimbs>(sums + Long{cell} * Format::kLimbs);
    return {limbs, common == kNothing || marks[cell / kCellsPerMark] != 0 ? extras[cell] : 0};
  }

  __device__ W total_of(const Cell& cell, unsigned common, const Shift<W>& unscale) const {
    return common != kNothing ? unscale(format.join(cell.limbs, cell.extra)) : format.decode(cell.limbs, 0, cell.extra);
  }

  __device__ void clear(unsigned cell, const Cell& held) const {
    store_pack(sums + Long{cell} * Format::kLimbs, typename Format::Limbs{});
    if (held.extra != 0) extras[cell] = 0;
  }
};

}  // namespace millpond::cuda
