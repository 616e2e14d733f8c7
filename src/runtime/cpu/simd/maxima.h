// Maxima by the rule of millpond::takes_over: the first of equals wins, or else the last NaN.
#pragma once

#include "runtime/cpu/simd/vectors.h"

namespace millpond::simd {
inline namespace MILLPOND_ISA {

template <class V>
MP_FN V larger(V value, V best) {
  best = value > best ? value : best;
  return value != value ? value : best;  // NOLINT(misc-redundant-expression)
}

// Notes whether any lane was NaN, so that a maximum can ignore them and be taken again in the rare case.
template <class V>
class NanWatch {
 public:
  MP_FN void see(V a, V b) {
#ifdef __AVX512F__
    if constexpr (std::is_same_v<V, Vec<float, 16>>)
      return void(ordered_ = _mm512_mask_cmp_ps_mask(ordered_, a, b, _CMP_ORD_Q));
#endif
#ifdef __AVX2__
    if constexpr (std::is_same_v<V, Vec<float, 8>>)
      return void(nans_ |= bit_cast<Mask>(_mm256_cmp_ps(a, b, _CMP_UNORD_Q)));
#endif
    nans_ |= (a != a) | (b != b);  // NOLINT(misc-redundant-expression)
  }

  [[nodiscard]] MP_FN bool saw_nan() const {
    if constexpr (std::is_same_v<V, Vec<float, 16>>) return ordered_ != 0xffff;
    Long words[ceil_div(sizeof nans_, sizeof(Long))] = {};
    store_bits(words, nans_);
    Long any = 0;
    for (const Long word : words) any |= word;
    return any != 0;
  }

 private:
  using Mask = decltype(V{} < V{});
  Mask nans_{};
  unsigned short ordered_ = 0xffff;
};

// For take_largest: the same number in every lane.
template <int N, class T>
MP_FN auto numbered(Long number) {
  return [number](int /*vector*/) MP_INLINED { return splat<N>(static_cast<Rank<T>>(number)); };
}

// The largest of some pixels, for U vectors of lanes, and if it tracks them their winners' numbers. `scan(offer)` calls
// `offer(pixel, step between vectors, numbers)` for each pixel in order. `numbers(u)` and `first(u)` give vector u's.
template <int U, int N, bool kTracks, class V, class Numbers, class First, class Scan>
MP_FN void take_largest(V (&best)[U], Numbers (&winners)[U], First first, Scan&& scan) {
  for (int u = 0; u < U; ++u) best[u] = -infinity() - V{}, winners[u] = first(u);
  NanWatch<V> watch;
  scan([&](const auto* pixel, Long step, auto numbers) MP_INLINED {
    V values[U];
    for (int u = 0; u < U; ++u) {
      values[u] = load<N>(pixel + u * step);
      if (kTracks) winners[u] = values[u] > best[u] ? numbers(u) : winners[u];
      best[u] = values[u] > best[u] ? values[u] : best[u];
      if (u % 2 == 1 || u == U - 1) watch.see(values[u / 2 * 2], values[u]);
    }
  });
  if (__builtin_expect(!watch.saw_nan(), 1)) return;
  scan([&](const auto* pixel, Long step, auto numbers) MP_INLINED {
    for (int u = 0; u < U; ++u) {
      const V value = load<N>(pixel + u * step);
      const auto is_nan = value != value;  // NOLINT(misc-redundant-expression)
      if (kTracks) winners[u] = is_nan ? numbers(u) : winners[u];
      best[u] = is_nan ? value : best[u];
    }
  });
}

}  // namespace MILLPOND_ISA
}  // namespace millpond::simd
