// A stable radix sort from the lowest digit up. Each thread counts the digits of its own stretch, and then moves it.
#include <algorithm>
#include <atomic>
#include <utility>

#include "runtime/cpu/batches.h"
#include "runtime/cpu/launcher.h"
#include "runtime/cpu/workers.h"

namespace millpond::cpu {
namespace {

struct Passes {
  Long stretches;
  int count, digit_bits;

  explicit Passes(const SortJob& job) : stretches(threads_for(6 * static_cast<double>(job.count))) {
    // Each digit is a stream of writes. A short sort stays in the cache, and can afford as many as repay their
    // counters.
    constexpr Long kCachedCount = 1 << 18;
    const int affordable = 63 - __builtin_clzl(static_cast<unsigned long>(job.count / stretches) | 1);
    count = ceil_div(job.key_bits(), clamped(affordable, 6, job.count <= kCachedCount ? 16 : 11));
    digit_bits = ceil_div(job.key_bits(), count);
  }
};

template <class Body>
void for_each_stretch(const Context& context, Long count, Long stretches, Body body) {
  parallel_for(context, stretches, 1, [&](Long first, Long last) {
    for (Long at = first; at < last; ++at) body(at, count * at / stretches, count * (at + 1) / stretches);
  });
}

}  // namespace

std::size_t Launcher::sort_scratch_bytes(const SortJob& job) {
  const Passes passes(job);
  return (passes.stretches << passes.digit_bits) * sizeof(unsigned);
}

void Launcher::sort(const SortJob& job) const {
  const Passes passes(job);
  const Long digits = Long{1} << passes.digit_bits;
  auto* counters = static_cast<unsigned*>(job.scratch);
  std::atomic<bool> is_sorted{true};
  for_each_stretch(context_, job.count, passes.stretches, [&](Long /*stretch*/, Long begin, Long end) {
    if (!std::is_sorted(job.keys + greater<Long>(begin - 1, 0), job.keys + end)) is_sorted = false;
  });

  std::pair from{job.keys, job.numbers};
  std::pair to{job.sorted_keys, job.order};
  for (int pass = 0; pass < passes.count && !is_sorted; ++pass, std::swap(from, to)) {
    const auto digit = [shift = pass * passes.digit_bits, mask = digits - 1](unsigned key) {
      return key >> shift & mask;
    };
    for_each_stretch(context_, job.count, passes.stretches, [=](Long stretch, Long begin, Long end) {
      unsigned* counts = counters + stretch * digits;
      std::fill_n(counts, digits, 0);
      const unsigned* key = from.first + begin;
      update_in_batches(
          end - begin, [&] { return digit(*key++); }, [&](Long value) { ++counts[value]; });
    });
    for (Long value = 0, total = 0; value < digits; ++value) {
      for (Long at = value; at < passes.stretches * digits; at += digits) total += std::exchange(counters[at], total);
    }
    for_each_stretch(context_, job.count, passes.stretches, [=](Long stretch, Long begin, Long end) {
      unsigned* next = counters + stretch * digits;
      const unsigned* key = from.first + begin;
      update_in_batches(
          end - begin, [&] { return next[digit(*key++)]++; },
          [&](unsigned place) {
            to.first[place] = from.first[begin];
            to.second[place] = from.second[begin++];
          });
    });
  }
  if (from.first == job.sorted_keys) return;
  for_each_stretch(context_, job.count, passes.stretches, [&](Long /*stretch*/, Long begin, Long end) {
    std::copy(job.keys + begin, job.keys + end, job.sorted_keys + begin);
    std::copy(job.numbers + begin, job.numbers + end, job.order + begin);
  });
}

}  // namespace millpond::cpu
