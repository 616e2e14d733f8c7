// Sums in shared memory that a block's threads add to in any order. As in runtime/cuda/fixed_point.cuh they are
// integers, but in 32-bit words, which is what shared memory has atomics for.
#pragma once

#include "runtime/cuda/fixed_point.cuh"

namespace millpond::roi::tiled {

struct SplitLimb {
  unsigned low, high;

  // Returns the low word as it was, from which add_high knows the carry.
  __device__ unsigned add_low(long long term) { return atomicAdd(&low, static_cast<unsigned>(term)); }
  __device__ void add_high(long long term, unsigned old_low) { atomicAdd(&high, (term + old_low) >> 32); }
  __device__ void add(long long term) { add_high(term, add_low(term)); }

  __device__ long long value() const { return bit_cast<long long>(*this); }
};

// A first pass over float terms tries one scale for all cells, on which a sum is exact. If a term does not fit it, or
// they are doubles, one pass finds each cell's own scale and another adds.
template <class W>
class TileSums {
 public:
  using Format = cuda::FixedPoint<W>;

  struct Cell {
    SplitLimb limbs[Format::kLimbs];
    unsigned extra;  // On one scale, the 32 bits after the point. Otherwise the size of the largest term.
  };

  struct Scale {
    float factor, inverse;
  };

  static constexpr bool kTriesOneScale = Format::kLimbs == 1;

  // The cells start the block's dynamic shared memory. Each lane needs one, see add_on_one_scale.
  static int bytes_for(Long cells) {
    return static_cast<int>(ceil_div<Long>(greater<Long>(cells, cuda::kWarp) * sizeof(Cell), sizeof(uint4)) *
                            sizeof(uint4));
  }

  // For the whole block. A barrier must come before the first term of each pass.
  __device__ TileSums(const Format& format, int bytes) : format_(format), bytes_(bytes) { clear(); }

  // From a sample of the terms, one in each lane. It suits those that are up to 256 times as large.
  __device__ Scale guess_scale(W sample) const {
    const unsigned own = greater<unsigned>(Format::size_of(sample), cuda::kFirstExponent);
    const unsigned size = cuda::join_over_warp(own, greater<unsigned>);
    const int shift = min(format_.shift_for(size + 8), Format::kBias - 1);
    return {scalbn(1.0f, shift), scalbn(1.0f, -shift)};
  }

  __device__ void take_scale(Scale scale) { scale_ = scale; }

  // Whether this thread may spare itself the rest of the pass.
  __device__ bool has_failed() const { return has_failed_; }

  // A term of 0 needs no cell.
  template <int N>
  __device__ void add(const cuda::Pack<int, N>& cells, const cuda::Pack<W, N>& terms) {
    if constexpr (kTriesOneScale) {
      if (pass_ == Pass::kOnOneScale) return add_on_one_scale(cells, terms);
    }
#pragma unroll
    for (int t = 0; t < N; ++t) {
      if (terms[t] == 0) continue;
      Cell& cell = cell_at(cells[t]);
      if (pass_ == Pass::kFindingScales) {
        atomicMax(&cell.extra, Format::size_of(terms[t]));
        continue;
      }
      cuda::Limb dropped;
      const auto limbs = format_.encode(terms[t], cell.extra, dropped);
#pragma unroll
      for (int n = 0; n < Format::kLimbs; ++n) cell.limbs[n].add(limbs[n]);
    }
  }

  // For the whole block, after all terms. Returns whether they are wanted again.
  __device__ bool start_another_pass() {
    if (__syncthreads_or(has_failed_)) {
      clear();
      has_failed_ = false;
      pass_ = Pass::kFindingScales;
      return true;
    }
    if (pass_ == Pass::kFindingScales) return pass_ = Pass::kOnOwnScales, true;
    if (pass_ == Pass::kOnOwnScales) decode_in_place();
    return false;
  }

  // With few boxes most cells are empty, and it pays to ask.
  template <int N>
  __device__ cuda::Pack<W, N> totals(const cuda::Pack<int, N>& numbers) const {
    Cell cells[N];
    unsigned bits = 0;
#pragma unroll
    for (int t = 0; t < N; ++t) {
      cells[t] = cell_at(numbers[t]);
      bits |= cells[t].limbs[0].low | cells[t].limbs[0].high | cells[t].extra;
    }
    cuda::Pack<W, N> totals = {};
    if (bits == 0) return totals;
#pragma unroll
    for (int t = 0; t < N; ++t) {
      const bool is_decoded = !kTriesOneScale || pass_ == Pass::kOnOwnScales;
      totals[t] = is_decoded ? bit_cast<Decoded>(cells[t].limbs[0])[0] : total_on_one_scale(cells[t]);
    }
    return totals;
  }

 private:
  enum class Pass { kOnOneScale, kFindingScales, kOnOwnScales };
  using Decoded = cuda::Pack<W, sizeof(SplitLimb) / sizeof(W)>;

  __device__ Cell& cell_at(int number) const { return cells_[number]; }

  __device__ void clear() const {
    for (int at = threadIdx.x; at < bytes_ / sizeof(uint4); at += blockDim.x) cuda::dynamic_shared<uint4>()[at] = {};
  }

  // Nearly all terms are whole numbers on the scale. For any other, and for a 0, a lane adds 0 to some cell, which
  // costs less than a branch.
  template <int N>
  __device__ void add_on_one_scale(const cuda::Pack<int, N>& cells, const cuda::Pack<W, N>& terms) {
    SplitLimb* limbs[N];
    long long wholes[N];
    unsigned old_lows[N];
    bool is_rare[N];
    bool has_rare = false;
#pragma unroll
    for (int t = 0; t < N; ++t) {
      const float whole = rintf(terms[t] * scale_.factor);
      is_rare[t] = (whole * scale_.inverse != terms[t]) | (fabsf(whole) >= format_.limb);
      has_rare |= is_rare[t];
      wholes[t] = llrintf(is_rare[t] ? 0 : whole);
      limbs[t] = cell_at(terms[t] != 0 ? cells[t] : cuda::lane_number()).limbs;
      old_lows[t] = limbs[t]->add_low(wholes[t]);
    }
#pragma unroll
    for (int t = 0; t < N; ++t) limbs[t]->add_high(wholes[t], old_lows[t]);
    if (!has_rare) return;
#pragma unroll
    for (int t = 0; t < N; ++t) {
      if (is_rare[t]) add_with_fraction(cell_at(cells[t]), terms[t]);
    }
  }

  // A float with a fraction is below 2^23.
  __device__ void add_with_fraction(Cell& cell, float term) {
    const float fine = rintf(term * scale_.factor * 0x1p32f);
    has_failed_ |= (fine * 0x1p-32f * scale_.inverse != term) | (fabsf(fine) >= 0x1p55f);
    const long long fixed = llrintf(has_failed_ ? 0 : fine);
    cell.limbs[0].add((fixed + atomicAdd(&cell.extra, static_cast<unsigned>(fixed))) >> 32);
  }

  // A small negative sum must not be a large fraction less 1, so the fraction is read with a sign.
  __device__ float total_on_one_scale(const Cell& cell) const {
    const auto fraction = static_cast<int>(cell.extra);
    const auto whole = static_cast<float>(cell.limbs[0].value() + (fraction < 0));
    return fma(static_cast<float>(fraction), 0x1p-32f, whole) * scale_.inverse;
  }

  // Each total takes the place of its first limb.
  __device__ void decode_in_place() const {
#pragma unroll 1
    for (int at = threadIdx.x; at < bytes_ / sizeof(Cell); at += blockDim.x) {
      Cell& cell = cell_at(at);
      if (cell.extra == cuda::kNothing) continue;
      typename Format::Limbs limbs;
#pragma unroll
      for (int n = 0; n < Format::kLimbs; ++n) limbs[n] = cell.limbs[n].value();
      cell.limbs[0] = bit_cast<SplitLimb>(Decoded{format_.decode(limbs, 0, cell.extra)});
    }
    __syncthreads();
  }

  const Format& format_;
  int bytes_;
  Cell* cells_ = cuda::pinned(cuda::dynamic_shared<Cell>());
  Scale scale_ = {};
  Pass pass_ = kTriesOneScale ? Pass::kOnOneScale : Pass::kFindingScales;
  bool has_failed_ = false;
};

}  // namespace millpond::roi::tiled
