// Float sums of narrow rows, without a sort.
// Owner:      none while members arrive. Then one thread owns each target.
// Repeatable: members are added as integers, which gives the same sum in any order. If all of them fit one scale, as
//             they do unless they differ by a factor of 2^50, that is exact. Otherwise a pass finds each target's
//             largest exponent, and its members are rounded at least 37 bits below it (74 for float64).
// Cost:       src is read twice. On one scale a member takes one atomic, as in a sum of floats.
#include <limits>

#include "scatter/cuda/table.cuh"

namespace millpond::scatter {
namespace {

using Limb = unsigned long long;

constexpr int kSumBits = 62;
constexpr int kLeastTermBits = 37;

// How large a target's members are. A sum of zeros is -0 only if all of them are.
enum Size : unsigned { kNothing, kNegativeZero, kPositiveZero, kFirstExponent };

template <class W>
struct FixedPoint {
  static constexpr int kLimbs = sizeof(W) / sizeof(float);
  static constexpr int kBias = std::numeric_limits<W>::max_exponent - 1;
  static constexpr unsigned kNotFinite = kFirstExponent + 2 * kBias + 1;
  // Beside an infinity or a NaN the sum only counts them, by sign, in its two halves. A NaN counts as both.
  static constexpr Limb kAbove = 1, kBelow = Limb{1} << 32;
  using Limbs = Pack<Limb, kLimbs>;

  int term_bits;

  __device__ static unsigned size_of(W value) {
    if (value == 0) return signbit(value) ? kNegativeZero : kPositiveZero;
    using Bits = std::conditional_t<kLimbs == 1, unsigned, Limb>;
    return kFirstExponent + (bit_cast<Bits>(fabs(value)) >> (std::numeric_limits<W>::digits - 1) & (2 * kBias + 1));
  }

  __device__ int shift_for(unsigned size) const {
    return term_bits - 1 + kBias - static_cast<int>(size - kFirstExponent);
  }

  // With one more limb, of what the others leave over.
  __device__ bool holds_exactly(unsigned least_size, unsigned size) const {
    return size < kNotFinite && size <= least_size + (kLimbs + 1) * term_bits - std::numeric_limits<W>::digits;
  }

  __device__ Limbs encode(W value, unsigned size, Limb& left_over) const {
    left_over = 0;
    if (size == kNotFinite) return {isnan(value) ? kAbove + kBelow : !isinf(value) ? 0 : value > 0 ? kAbove : kBelow};
    W scaled = scalbn(value, shift_for(size));
    Limbs limbs;
#pragma unroll
    for (int n = 0; n < kLimbs; ++n) {
      limbs[n] = llrint(scaled);
      scaled = (scaled - rint(scaled)) * static_cast<W>(Long{1} << term_bits);
    }
    if (scaled != 0) left_over = llrint(scaled);
    return limbs;
  }

  __device__ W decode(Limbs limbs, Limb left_over, unsigned size) const {
    if (size < kFirstExponent) return size == kPositiveZero ? W(0) : -W(0);
    if (size == kNotFinite)
      return limbs[0] < kBelow ? infinity() : limbs[0] % kBelow == 0 ? -infinity() : not_a_number();
    W scaled = static_cast<long long>(left_over);
#pragma unroll
    for (int n = kLimbs - 1; n >= 0; --n) scaled = static_cast<long long>(limbs[n]) + scalbn(scaled, -term_bits);
    return scalbn(scaled, -shift_for(size));
  }
};

// The least and the greatest size of some members that are not zero, each kept as a maximum in half of a word.
struct Sizes {
  unsigned halves = 0;

  __device__ void join(unsigned other) { halves = __vmaxu2(halves, other); }
  __device__ void add(unsigned size) { join(size >= kFirstExponent ? ~size << 16 | size : 0); }
  __device__ unsigned least() const { return ~halves >> 16; }
  __device__ unsigned greatest() const { return greater<unsigned>(halves & 0xffff, kFirstExponent); }

  __device__ void join_block() {
    __shared__ unsigned by_warp[cuda::kWarp];
    const auto join_warp = [&] {
      for (int distance = 1; distance < cuda::kWarp; distance *= 2)
        join(__shfl_xor_sync(cuda::kAllLanes, halves, distance));
    };
    join_warp();
    if (cuda::lane_number() == 0) by_warp[threadIdx.x / cuda::kWarp] = halves;
    __syncthreads();
    join(by_warp[cuda::lane_number() % (cuda::kPhasedThreads / cuda::kWarp)]);
    join_warp();
  }
};

template <class T>
struct Table {
  FixedPoint<Wide<T>> format;
  Directory directory;
  Limb* sums;
  Limb* extras;  // On one scale, what the sums leave over. Otherwise each target's size.
  unsigned* counts;
  unsigned* sizes_by_block;

  void carve(Carver& carver, const Params& p) {
    sums = carver.take<Limb>(Long{directory.cells} * format.kLimbs);
    extras = carver.take<Limb>(directory.cells);
    counts = carver.take<unsigned>(p.options.reduce == kMean || p.options.include_self == 0 ? directory.cells : 0);
    directory.columns = carver.taken();
    sizes_by_block = carver.take<unsigned>(cuda::kMostPhasedBlocks);
  }
};

template <class T>
__device__ Wide<T> term_of(const Params& p, T member) {
  return widen(member) * term_scale<Wide<T>>(p.options);
}

// Ends the first phase, and returns the size that suits all targets, or kNothing. A sum on that scale cannot tell -0
// from 0, so it does not suit a problem in which a result may be -0.
template <class T>
__device__ unsigned common_size(const Params& p, const Members<T>& members, const Table<T>& table, const T* self) {
  using Format = FixedPoint<Wide<T>>;
  if (table.directory.is_sparse()) return cuda::end_phase(), kNothing;
  Sizes sizes;
  for (int first = blockIdx.x * kMembersPerBlock; first < members.count; first += gridDim.x * kMembersPerBlock) {
#pragma unroll
    for (int n = 0; n < kMembersPerThread; ++n) {
      const int number = min(first + n * cuda::kPhasedThreads + static_cast<int>(threadIdx.x), members.count - 1);
      const unsigned size = Format::size_of(term_of(p, members.value_at(p, number)));
      sizes.add(size == kNegativeZero && p.options.include_self == 0 ? Format::kNotFinite : size);
    }
  }
  cuda::for_each_in_grid(p.options.include_self != 0 ? table.directory.cells : 0, [&](unsigned target) {
    if (Format::size_of(widen(self[offset_of(members.target_at(target), p.self)])) == kNegativeZero)
      sizes.add(Format::kNotFinite);
  });
  sizes.join_block();
  if (threadIdx.x == 0) table.sizes_by_block[blockIdx.x] = sizes.halves;
  cuda::end_phase();
  if (threadIdx.x < gridDim.x) sizes.join(table.sizes_by_block[threadIdx.x]);
  sizes.join_block();
  return table.format.holds_exactly(sizes.least(), sizes.greatest()) ? sizes.greatest() : kNothing;
}

template <class T>
__global__ void __launch_bounds__(cuda::kPhasedThreads, 2)
    sum_in_fixed_point(const __grid_constant__ Params p, const __grid_constant__ Members<T> members,
                       const __grid_constant__ Table<T> table, const __grid_constant__ Targets<T> targets) {
  const Directory& directory = table.directory;
  clear_table(p, members, directory);
  const unsigned common = common_size(p, members, table, targets.self);

  if (common == kNothing) {
    meet_members(p, members, directory, [&](const Arrivals<T>& own) {
      const auto seen = own.look_up(table.extras);
#pragma unroll
      for (int n = 0; n < kMembersPerThread; ++n) {
        const Limb size = table.format.size_of(term_of(p, own.values[n]));
        if (own.cells[n] != kNoTarget && size > seen[n]) cuda::raise_atomically(table.extras + own.cells[n], size);
      }
    });
  }

  meet_members(p, members, directory, [&](const Arrivals<T>& own) {
    const auto sizes = common == kNothing ? own.look_up(table.extras) : Pack<Limb, kMembersPerThread>{};
#pragma unroll
    for (int n = 0; n < kMembersPerThread; ++n) {
      const unsigned cell = own.cells[n];
      Limb left_over = 0;
      const auto limbs = table.format.encode(term_of(p, own.values[n]), common + sizes[n], left_over);
      const bool counts = table.counts != nullptr && cell == counting_cell(members, directory, cell);
      add_to_cell(table.sums, counts ? table.counts : nullptr, cell, limbs, members.inner.divisor);
      if (common != kNothing && left_over != 0 && cell != kNoTarget)
        cuda::add_atomically(table.extras + cell, left_over);
    }
  });

  directory.for_each_cell([&](unsigned cell, unsigned target) {
    constexpr int kLimbs = FixedPoint<Wide<T>>::kLimbs;
    const Limb extra = table.extras[cell];
    const unsigned size = common != kNothing ? common : extra;
    const Wide<T> sum = table.format.decode(cuda::load_pack<kLimbs>(table.sums + Long{cell} * kLimbs),
                                            common != kNothing ? extra : 0, size);
    conclude_target(kSum, p, members, targets, target, {sum, 0, 0},
                    table.counts != nullptr ? table.counts[counting_cell(members, directory, cell)] : size != kNothing);
  });
}

int term_bits_for(const Params& p) { return kSumBits - cuda::bits_for(p.options.dim_length); }

}  // namespace

bool fixed_point_applies(const Problem& problem) {
  return has_countable_members(problem) && is_float(problem.dtype) && is_additive(problem.params.options.reduce) &&
         term_bits_for(problem.params) >= kLeastTermBits;
}

void run_fixed_point(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    run_with_table<sum_in_fixed_point<T>, T>(context, problem, Table<T>{{term_bits_for(problem.params)}});
  });
}

}  // namespace millpond::scatter
