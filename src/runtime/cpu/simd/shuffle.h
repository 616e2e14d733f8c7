#pragma once

#include <utility>

#include "runtime/cpu/simd/vectors.h"

namespace millpond::simd {
inline namespace MILLPOND_ISA {

template <class Pattern, class V, int... kLane>
MP_FN V shuffle_lanes(V a, V b, std::integer_sequence<int, kLane...> /*lanes*/) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::source_of(kLane)...);
#else
  return __builtin_shuffle(a, b, decltype(a < b){std::integral_constant<int, Pattern::source_of(kLane)>{}...});
#endif
}

// Lane i of the result is lane `Pattern::source_of(i)` of `a` followed by `b`.
template <class Pattern, class V>
MP_FN V shuffle(V a, V b) {
  return shuffle_lanes<Pattern>(a, b, std::make_integer_sequence<int, sizeof a / sizeof a[0]>{});
}

template <int N, int kHalf>
struct Interleaving {
  static constexpr int source_of(int lane) { return kHalf * N / 2 + lane / 2 + lane % 2 * N; }
};

// The first or second half of even[0], odd[0], even[1], odd[1] and so on.
template <int kHalf, class V>
MP_FN V interleave(V even, V odd) {
  return shuffle<Interleaving<sizeof even / sizeof even[0], kHalf>>(even, odd);
}

}  // namespace MILLPOND_ISA
}  // namespace millpond::simd
