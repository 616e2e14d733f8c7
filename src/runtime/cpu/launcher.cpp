#include "runtime/cpu/launcher.h"

#include <algorithm>
#include <array>
#include <utility>

namespace millpond::cpu {

void report_fault(FaultLog* log, Fault fault) {
  const std::lock_guard lock(log->mutex);
  if (!log->first || fault.position < log->first->position) log->first = fault;
}

void Launcher::raise_faults() const {
  if (faults_.first) fail(StatusCode::kIndexOutOfRange, describe(*faults_.first));
}

// A radix sort from the lowest digit up, whose counters fit in the first-level cache.
void Launcher::sort(const SortJob& job) {
  constexpr int kMaxDigitBits = 11;
  const int passes = std::is_sorted(job.keys, job.keys + job.count) ? 0 : ceil_div(job.key_bits(), kMaxDigitBits);
  std::pair from{job.keys, job.numbers};
  std::pair to{job.sorted_keys, job.order};
  for (int pass = 0; pass < passes; ++pass) {
    const int digit_bits = ceil_div(job.key_bits(), passes);
    const auto digit = [&](Long at) { return from.first[at] >> (pass * digit_bits) & ((1u << digit_bits) - 1); };
    std::array<unsigned, 1 << kMaxDigitBits> next{};
    for (Long at = 0; at < job.count; ++at) ++next[digit(at)];
    unsigned total = 0;
    for (int value = 0; value < 1 << digit_bits; ++value) total += std::exchange(next[value], total);
    for (Long at = 0; at < job.count; ++at) {
      const unsigned place = next[digit(at)]++;
      to.first[place] = from.first[at];
      to.second[place] = from.second[at];
    }
    std::swap(from, to);
  }
  if (from.first == job.sorted_keys) return;
  std::copy_n(job.keys, job.count, job.sorted_keys);
  std::copy_n(job.numbers, job.count, job.order);
}

}  // namespace millpond::cpu
