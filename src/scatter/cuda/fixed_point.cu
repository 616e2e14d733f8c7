// Float sums of narrow rows, without a sort.
// Owner:      none while members arrive. Then one thread owns each target.
// Repeatable: a first pass finds each target's largest exponent. A second rounds the members to a grid at least 37 bits
//             below it (74 for float64) and adds them as integers, which gives the same sum in any order.
// Cost:       src and the index are read twice.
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

  __device__ Limbs encode(W value, unsigned size) const {
    if (size == kNotFinite) return {isnan(value) ? kAbove + kBelow : !isinf(value) ? 0 : value > 0 ? kAbove : kBelow};
    const W scaled = scalbn(value, shift_for(size));
    Limbs limbs = {static_cast<Limb>(llrint(scaled))};
    if constexpr (kLimbs > 1) limbs[1] = llrint(scalbn(scaled - rint(scaled), term_bits));
    return limbs;
  }

  __device__ W decode(Limbs limbs, unsigned size) const {
    if (size < kFirstExponent) return size == kPositiveZero ? W(0) : -W(0);
    if (size == kNotFinite)
      return limbs[0] < kBelow ? infinity() : limbs[0] % kBelow == 0 ? -infinity() : not_a_number();
    W scaled = static_cast<long long>(limbs[0]);
    if constexpr (kLimbs > 1) scaled += scalbn(static_cast<W>(static_cast<long long>(limbs[1])), -term_bits);
    return scalbn(scaled, -shift_for(size));
  }
};

template <class T>
struct Table {
  Directory directory;
  FixedPoint<Wide<T>> format;
  unsigned* sizes;
  Limb* sums;
  unsigned* counts;  // Only for a mean.
};

template <class T, bool kAdds>
__global__ void __launch_bounds__(kTableThreads)
    visit_sums(const __grid_constant__ Params p, const __grid_constant__ Members<T> members, const Table<T> table) {
  const Arrivals<T> own(p, members, table.directory);
  const auto sizes = own.look_up(table.sizes);
#pragma unroll
  for (int n = 0; n < kMembersPerThread; ++n) {
    const Wide<T> value = widen(own.values[n]) * term_scale<Wide<T>>(p.options);
    if constexpr (kAdds) {
      add_to_cell(table.sums, table.counts, own.cells[n], table.format.encode(value, sizes[n]), members.inner.divisor);
    } else if (own.cells[n] != kNoTarget && table.format.size_of(value) > sizes[n]) {
      atomicMax(table.sizes + own.cells[n], table.format.size_of(value));
    }
  }
}

template <class T>
__global__ void __launch_bounds__(kTableThreads)
    conclude_sums(const __grid_constant__ Params p, const Members<T> members, const Table<T> table,
                  const Targets<T> targets) {
  constexpr int kLimbs = FixedPoint<Wide<T>>::kLimbs;
  const unsigned target = table.directory.own_target();
  if (target == kNoTarget) return;
  const Long cell = cuda::global_thread();
  const unsigned size = table.sizes[cell];
  const Wide<T> sum = table.format.decode(cuda::load_pack<kLimbs>(table.sums + cell * kLimbs), size);
  conclude_target(kSum, p, members, targets, target, {sum, 0, 0},
                  table.counts != nullptr ? table.counts[cell] : size != kNothing);
}

int term_bits_for(const Params& p) { return kSumBits - cuda::bits_for(p.options.dim_length); }

template <class T>
void launch(const Context& context, const Problem& given) {
  const Params& p = given.params;
  Table<T> table{{}, {term_bits_for(p)}};
  const auto carve = [&](Carver& carver, Long cells) {
    table.sizes = carver.take<unsigned>(cells);
    table.sums = carver.take<Limb>(cells * table.format.kLimbs);
    table.counts = carver.take<unsigned>(p.options.reduce == kMean ? cells : 0);
  };
  run_with_table<T>(context, given, carve,
                    [&](const Problem& problem, const Members<T>& members, Directory directory, cuda::Grid over_members,
                        cuda::Grid over_cells) {
                      table.directory = directory;
                      cuda::launch(context, visit_sums<T, false>, over_members, p, members, table);
                      cuda::launch(context, visit_sums<T, true>, over_members, p, members, table);
                      cuda::launch(context, conclude_sums<T>, over_cells, p, members, table, Targets<T>(problem, 1));
                    });
}

}  // namespace

bool fixed_point_applies(const Problem& problem) {
  return has_countable_members(problem) && is_float(problem.dtype) && is_additive(problem.params.options.reduce) &&
         term_bits_for(problem.params) >= kLeastTermBits;
}

void run_fixed_point(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) { launch<decltype(element)>(context, problem); });
}

}  // namespace millpond::scatter
