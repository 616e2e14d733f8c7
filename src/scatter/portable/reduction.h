// The arithmetic of each reduction: how members combine, what the result is, and what each is owed of its gradient.
// Tuned kernels pass a constant for `reduce`, and the compiler drops the rest.
#ifndef MILLPOND_SCATTER_PORTABLE_REDUCTION_H
#define MILLPOND_SCATTER_PORTABLE_REDUCTION_H

#include "core/portable/scalar.h"

namespace millpond {
namespace scatter {

enum Reduction : int { kSum, kMean, kProd, kMax, kMin, kFirstMax, kFirstMin, kLogSumExp };

MP_FN constexpr bool is_additive(int reduce) { return reduce == kSum || reduce == kMean; }
MP_FN constexpr bool shares_ties(int reduce) { return reduce == kMax || reduce == kMin; }
MP_FN constexpr bool takes_first(int reduce) { return reduce == kFirstMax || reduce == kFirstMin; }
MP_FN constexpr bool has_factor(int reduce) { return reduce == kProd || reduce == kLogSumExp; }
MP_FN constexpr bool seeks_least(int reduce) { return reduce == kMin || reduce == kFirstMin; }

//               value        factor                tally
// sums          the sum
// kProd         see below    product of non-zeros  zeros
// kMax, kMin    the extreme                        members equal to it
// kFirst...     the extreme                        the first such entry
// kLogSumExp    the maximum  sum of exp(x - max)
//
// A product's value is what it comes to if a member is zero: a signed 0, or NaN beside a member that is not finite.
// The factor cannot tell, since finite members alone may overflow it.
template <class W>
struct Partial {
  W value, factor;
  unsigned tally;
};

template <class W>
MP_FN Partial<W> partial_of(int reduce, W member, unsigned entry) {
  if (reduce == kProd) return {times(member, W(0)), member == 0 ? W(1) : member, member == 0 ? 1u : 0u};
  return {member, 1, takes_first(reduce) ? entry : 1u};
}

template <class W>
MP_FN bool is_nan(W value) {
  return value != value;  // NOLINT(misc-redundant-expression)
}

// The partial of no members. Combined with another it gives that one, in either order.
template <class W>
MP_FN Partial<W> no_members(int reduce) {
  if (is_additive(reduce)) return {-W(0), 0, 0};
  if (reduce == kProd) return {1, 1, 0};
  const W highest = -(lowest<W>() + 1);
  return {seeks_least(reduce) ? highest : lowest<W>(), 0, takes_first(reduce) ? ~0u : 0u};
}

// Whether `a` is at least as extreme as `b`. NaN is the most extreme either way.
template <class W>
MP_FN bool reaches(int reduce, W a, W b) {
#ifdef __METAL_VERSION__  // Apple GPUs flush subnormals when they compare floats.
  return is_nan(a) || (!is_nan(b) && (seeks_least(reduce) ? rank_of(a) <= rank_of(b) : rank_of(a) >= rank_of(b)));
#else
  return is_nan(a) || (seeks_least(reduce) ? a <= b : a >= b);
#endif
}

// exp(a - b) for a <= b, where equal infinities are equal.
template <class W>
MP_FN W exp_below(W a, W b) {
  return a == b ? W(1) : exp(a - b);
}
MP_FN Long exp_below(Long /*a*/, Long /*b*/) { return 0; }

template <class W>
MP_FN W log_sum(Partial<W> all) {
  return all.value + log(all.factor);
}
MP_FN Long log_sum(Partial<Long> /*all*/) { return 0; }

// `a` holds the earlier members.
template <class W>
MP_FN Partial<W> combine(int reduce, Partial<W> a, Partial<W> b) {
  if (is_additive(reduce)) return {plus(a.value, b.value), 0, 0};
  if (reduce == kProd) return {times(a.value, b.value), times(a.factor, b.factor), a.tally + b.tally};
  const bool leads = reaches(reduce, a.value, b.value);
  const W value = leads ? a.value : b.value;
  if (reduce == kLogSumExp) {
    const W scale = exp_below(leads ? b.value : a.value, value);
    return {value, leads ? a.factor + b.factor * scale : a.factor * scale + b.factor, 0};
  }
  const bool follows = reaches(reduce, b.value, a.value);
  if (takes_first(reduce)) return {value, 0, lesser(leads ? a.tally : ~0u, follows ? b.tally : ~0u)};
  return {value, 0, (leads ? a.tally : 0u) + (follows ? b.tally : 0u)};
}

template <class W>
MP_FN W mean_of(W sum, Long count) {
  return sum / static_cast<W>(count);
}
MP_FN Long mean_of(Long sum, Long count) { return sum / count - (sum % count < 0 ? 1 : 0); }

struct Options {
  Number alpha;
  Long entry_step, dim_length;  // An entry's coordinate along `dim` is entry / entry_step % dim_length.
  int reduce, include_self;
};

// Floats are scaled by alpha one by one, as their unscaled sum may overflow. Integers wrap, so their sum is scaled.
template <class W>
MP_FN W term_scale(Options options) {
  return Scalar<W>::kIsFloat ? as_wide(options.alpha, W(0)) : W(1);
}
template <class W>
MP_FN W sum_scale(Options options) {
  return Scalar<W>::kIsFloat ? W(1) : as_wide(options.alpha, W(0));
}

template <class W>
MP_FN Partial<W> partial_of_src(int reduce, Options options, W member, unsigned entry) {
  return partial_of(reduce, is_additive(reduce) ? times(member, term_scale<W>(options)) : member, entry);
}

// What is recorded of a group for the backward pass. `tally` is 0 for a target that received nothing, and otherwise:
//   sums:        the members of src; there is one per slot, not per element
//   kProd:       1 + zeros
//   kMax, kMin:  2 * ties, + 1 if self is among them
//   kFirst...:   1 + the winner's coordinate
//   kLogSumExp:  1
template <class W>
struct Outcome {
  W value;
  unsigned tally;
  W factor, peak;
};

MP_FN unsigned first_tally(Options options, Long entry) {
  return static_cast<unsigned>(entry / options.entry_step % options.dim_length) + 1;
}

// For a group with at least one member of src.
template <class W>
MP_FN Outcome<W> conclude(int reduce, Options options, Partial<W> members, Long count, W self) {
  const bool with_self = options.include_self != 0;
  if (is_additive(reduce)) members.value = times(members.value, sum_scale<W>(options));
  Partial<W> all = members;
  if (with_self) all = combine(reduce, partial_of(reduce, self, 0), members);
  if (is_additive(reduce)) {
    const W value = options.reduce == kMean ? mean_of(all.value, count + int(with_self)) : all.value;
    return {value, static_cast<unsigned>(count), 0, 0};
  }
  if (reduce == kProd) return {all.tally > 0 ? all.value : all.factor, all.tally + 1, all.factor, 0};
  if (reduce == kLogSumExp) return {log_sum(all), 1, all.factor, all.value};
  if (takes_first(reduce)) return {all.value, first_tally(options, all.tally), 0, 0};
  return {all.value, 2 * all.tally + unsigned(with_self && reaches(reduce, self, all.value)), 0, 0};
}

template <class W>
MP_FN W tie_share(W gradient, Outcome<W> group, bool is_tie) {
  if (is_nan(group.value)) return group.value;
  if (!is_tie) return 0;
  return group.tally < 4 ? gradient : gradient / static_cast<W>(group.tally >> 1);
}

template <class W>
MP_FN W product_share(W gradient, Outcome<W> group, W member) {
  const unsigned other_zeros = group.tally - (member == 0 ? 2 : 1);
  if (other_zeros > 0) return 0;
  return gradient * (member == 0 ? group.factor : group.factor / member);
}

// The gradient of one member of src.
template <class W>
MP_FN W member_share(int reduce, Options options, W gradient, Outcome<W> group, W member, Long entry) {
  if (is_additive(reduce)) {
    if (options.reduce == kMean) return mean_of(gradient, greater<Long>(Long(group.tally) + options.include_self, 1));
    return times(gradient, as_wide(options.alpha, gradient));
  }
  if (reduce == kProd) return product_share(gradient, group, member);
  if (reduce == kLogSumExp) return gradient * (exp_below(member, group.peak) / group.factor);
  if (takes_first(reduce)) return group.tally == first_tally(options, entry) ? gradient : W(0);
  return tie_share(gradient, group, reaches(reduce, member, group.value));
}

template <class W>
MP_FN W self_share(Options options, W gradient, Outcome<W> group, W self) {
  if (group.tally == 0) return gradient;
  if (options.include_self == 0) return 0;
  if (options.reduce == kProd) return product_share(gradient, group, self);
  if (shares_ties(options.reduce)) return tie_share(gradient, group, group.tally % 2 == 1);
  return options.reduce == kMean ? mean_of(gradient, Long(group.tally) + 1) : gradient;
}

}  // namespace scatter
}  // namespace millpond

#endif
