#include "runtime/cpu/isa.h"

#include <cstdio>
#include <optional>
#include <string>

#include "core/environment.h"
#include "core/error.h"

namespace millpond::cpu {
namespace {

Isa detect() {
#ifdef __x86_64__
  // Every processor with these two has F16C as well.
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return Isa::kBaseline;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                          __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return has_avx512 ? Isa::kAvx512 : Isa::kAvx2;
#else
  return Isa::kBaseline;
#endif
}

std::optional<Isa> isa_named(std::string_view name) {
  for (const Isa isa : {Isa::kBaseline, Isa::kAvx2, Isa::kAvx512}) {
    if (name == name_of(isa)) return isa;
  }
  return std::nullopt;
}

std::string limit_in_environment() {
  std::string name = environment("MILLPOND_ISA");
  if (name.empty() || isa_named(name)) return name;
  std::fprintf(stderr, "millpond: MILLPOND_ISA is '%s', which is ignored. There are: baseline avx2 avx512\n",
               name.c_str());
  return "";
}

std::string& limit() {
  static std::string name = limit_in_environment();
  return name;
}

}  // namespace

const char* name_of(Isa isa) { return isa == Isa::kAvx512 ? "avx512" : isa == Isa::kAvx2 ? "avx2" : "baseline"; }

void limit_isa(std::string_view name) { limit() = name; }

Isa best_isa() {
  static const Isa detected = detect();
  if (limit().empty()) return detected;
  if (const std::optional<Isa> isa = isa_named(limit())) return lesser(*isa, detected);
  fail(StatusCode::kInvalidArgument, "MILLPOND_ISA is '", limit(), "', but must be baseline, avx2 or avx512");
}

Isa isa_within(Long bytes) {
  const Isa fitting = bytes >= vector_bytes(Isa::kAvx512) ? Isa::kAvx512
                      : bytes >= vector_bytes(Isa::kAvx2) ? Isa::kAvx2
                                                          : Isa::kBaseline;
  return lesser(fitting, best_isa());
}

}  // namespace millpond::cpu
