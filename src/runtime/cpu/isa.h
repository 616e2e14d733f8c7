// The instruction sets that every file in a simd/ folder is built for, and which one a call uses.
#pragma once

#include <string_view>
#include <type_traits>

#include "core/portable/dialect.h"

namespace millpond::cpu {

// The baseline is SSE2 on x86-64 and NEON on ARM.
enum class Isa { kBaseline, kAvx2, kAvx512 };

inline constexpr int kCacheLine = 64;
// Kernels work on this many vectors at a time, to hide latency and to share the cost of their loops.
inline constexpr int kGroup = 4;

MP_FN constexpr Long whole_lines(Long bytes) { return ceil_div<Long>(bytes, kCacheLine) * kCacheLine; }
MP_FN constexpr int vector_bytes(Isa isa) { return 16 << static_cast<int>(isa); }
const char* name_of(Isa isa);

// The best that this machine has, unless MILLPOND_ISA or limit_isa names a lower one. An empty name is no limit.
Isa best_isa();
void limit_isa(std::string_view name);
// The best whose vectors are no longer than `bytes`, or the baseline.
Isa isa_within(Long bytes);

// Calls `visit` with `isa` as an integral constant.
template <class Visit>
void with_isa([[maybe_unused]] Isa isa, Visit&& visit) {
#ifdef __x86_64__
  if (isa == Isa::kAvx512) return visit(std::integral_constant<Isa, Isa::kAvx512>{});
  if (isa == Isa::kAvx2) return visit(std::integral_constant<Isa, Isa::kAvx2>{});
#endif
  visit(std::integral_constant<Isa, Isa::kBaseline>{});
}

}  // namespace millpond::cpu
