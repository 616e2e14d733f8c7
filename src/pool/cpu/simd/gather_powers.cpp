// Lp pooling as an average of powers. The kernels that work in tiles call these on a tile's way in and out.
// Owner:      that of the average.
// Repeatable: as the average is.
// Cost:       a power is taken once for each tile that holds its element, not once for each window. The gradient takes
//             two passes: one leaves each window's factor in the workspace, and one shares them out.
#include "pool/cpu/simd/block.h"
#include "pool/portable/sums.h"

namespace millpond::pool::tuned {
inline namespace MILLPOND_ISA {
namespace {

MP_FN float root(float base) { return __builtin_sqrtf(base); }
MP_FN double root(double base) { return __builtin_sqrt(base); }
MP_FN float raised(float base, float exponent) { return __builtin_powf(base, exponent); }
MP_FN double raised(double base, double exponent) { return __builtin_pow(base, exponent); }

// Calls `visit(raise)`. The usual exponents have functions of their own, whose loops become vectors.
template <class W, class Visit>
MP_FN void with_power(W exponent, Visit visit) {
  if (exponent == 1) return visit([](W base) { return base; });
  if (exponent == 2) return visit([](W base) { return base * base; });
  if (exponent == 3) return visit([](W base) { return base * base * base; });
  if (exponent == W{0.5}) return visit([](W base) { return root(base); });
  if (exponent == W{-0.5})
    return visit([](W base) { return 1 / root(base == -infinity() ? -base : base + 0); });  // As pow.
  visit([exponent](W base) { return raised(base, exponent); });
}

}  // namespace

template <class W>
void take_powers(const Params& p, W* tile, Long cells) {
  with_power(as_wide(p.norm, W{}), [&](auto raise) {
    for (Long at = 0; at < cells; ++at) tile[at] = raise(tile[at]);
  });
}

template <class W>
void finish_powers(const Problem& problem, const Extents& extents, W* means, W* spare, Long width) {
  const Params& p = problem.params;
  const W norm = as_wide(p.norm, W{});
  const W volume = pool::kernel_volume<W>(&p);
  const Long cells = pixels_of(extents.size) * width;
  if (problem.extra == nullptr) {
    return with_power(1 / norm, [&](auto raise) {
      for (Long at = 0; at < cells; ++at) means[at] = raise(means[at] * volume);
    });
  }
  simd::load_tile(block_of(problem.extra, problem.dtype, p.extra, extents.first, extents.size), spare, width);
  if (problem.operation == Operation::kLp) {
    return with_power(1 / norm - 1, [&](auto raise) {
      for (Long at = 0; at < cells; ++at) {
        const W slope = raise(means[at] * volume);
        means[at] = spare[at] * (means[at] == 0 ? 0 : slope) * volume;
      }
    });
  }
  with_power(norm - 1, [&](auto raise) {
    for (Long at = 0; at < cells; ++at) means[at] *= raise(spare[at]);
  });
}

template void take_powers(const Params&, float*, Long);
template void take_powers(const Params&, double*, Long);
template void finish_powers(const Problem&, const Extents&, float*, float*, Long);
template void finish_powers(const Problem&, const Extents&, double*, double*, Long);

}  // namespace MILLPOND_ISA
}  // namespace millpond::pool::tuned
