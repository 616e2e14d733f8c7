// Reads the index a row at a time, in loops that the compiler turns into vectors.
// Owner:      a task owns a block of entries.
// Repeatable: nothing is summed, and the sort that follows is stable.
// Cost:       the index is read once.
#include "scatter/cpu/simd/keys.h"

namespace millpond::scatter::tuned {
inline namespace MILLPOND_ISA {
namespace {

using Unsigned = unsigned long;

constexpr Long kShortRow = 64;

// A dense index of short rows, each for the same slots, is read as one long row.
bool has_short_rows(const Walk& walk) {
  return walk.rank == 2 && walk.shape[1] < kShortRow && walk.from[1] == 1 && walk.from[0] == walk.shape[1] &&
         walk.to[0] == 0;
}

template <class Index>
bool read_short_rows(const Index* index, const Keying& keying, Range<Long> entries, unsigned* __restrict keys) {
  static_assert((kKeyBlock + kShortRow) * kShortRow <= 1 << 16, "the reciprocal is exact so far");
  const auto width = static_cast<unsigned>(keying.walk.shape[1]);
  const unsigned reciprocal = (1 << 16) / width + 1;
  const auto to = static_cast<unsigned>(keying.walk.to[1]);
  const auto slot_step = static_cast<unsigned>(keying.slot_step);
  const Unsigned highest = keying.limit - 1;
  auto place = static_cast<unsigned>(entries.begin % width);
  Unsigned signs = 0;
  for (Long entry = entries.begin; entry < entries.end; ++entry, ++place) {
    const auto value = static_cast<Unsigned>(index[entry]);
    signs |= value | (highest - value);
    *keys++ = (place - (place * reciprocal >> 16) * width) * to + static_cast<unsigned>(value) * slot_step;
  }
  return static_cast<Long>(signs) >= 0;
}

template <class Index>
bool read_rows(const Index* index, const Keying& keying, Range<Long> entries, unsigned* __restrict keys) {
  const Walk& walk = keying.walk;
  if (has_short_rows(walk)) return read_short_rows(index, keying, entries, keys);
  const Long last = greater<Long>(walk.rank - 1, 0);
  const Long width = walk.shape[last];
  const Long from = walk.from[last];
  const auto to = static_cast<unsigned>(walk.to[last]);
  const auto slot_step = static_cast<unsigned>(keying.slot_step);
  const Unsigned highest = keying.limit - 1;
  Unsigned signs = 0;
  Offsets at{};
  Long column = 0;
  for (Long entry = entries.begin, rows_left = 0; entry < entries.end; --rows_left) {
    if (rows_left == 0) {
      at = offsets_at(&walk, entry);
      column = entry % width;
      rows_left = last > 0 ? walk.shape[last - 1] - entry / width % walk.shape[last - 1] : 1;
    } else {
      at = {at.from - column * from + walk.from[last - 1], at.to - column * walk.to[last] + walk.to[last - 1]};
      column = 0;
    }
    const Long count = lesser(width - column, entries.end - entry);
    const Index* values = index + at.from;
    auto slot = static_cast<unsigned>(at.to);
    for (Long number = 0; number < count; ++number, slot += to) {
      const auto value = static_cast<Unsigned>(values[number * from]);
      signs |= value | (highest - value);
      keys[number] = slot + static_cast<unsigned>(value) * slot_step;
    }
    entry += count;
    keys += count;
  }
  return static_cast<Long>(signs) >= 0;
}

}  // namespace

bool read_keys(const Problem& problem, cpu::FaultLog* faults, Range<Long> entries, unsigned* keys) {
  const Keying& keying = problem.params.keying;
  if (keying.is_int32 != 0 ? read_rows(problem.index32(), keying, entries, keys)
                           : read_rows(problem.index64(), keying, entries, keys)) {
    return true;
  }
  bool are_good = true;  // Negative values may be.
  for (Long entry = entries.begin; entry < entries.end; ++entry) {
    *keys = key_of(problem.index32(), problem.index64(), faults, &keying, entry);
    are_good &= *keys++ < keying.slots;
  }
  return are_good;
}

}  // namespace MILLPOND_ISA

// Without `keys`, it only checks them.
template <cpu::Isa>
void SortKeysJob::run(Range<Long> tasks, char* /*scratch*/) const {
  unsigned unkept[kKeyBlock];
  for (Long task = tasks.begin; task < tasks.end; ++task) {
    const Range<Long> entries = {task * kKeyBlock, lesser((task + 1) * kKeyBlock, problem->params.entries)};
    if (!read_keys(*problem, faults, entries, keys != nullptr ? keys + entries.begin : unkept)) return;
    if (keys == nullptr) continue;
    for (Long entry = entries.begin; entry < entries.end; ++entry) numbers[entry] = static_cast<unsigned>(entry);
  }
}
template void SortKeysJob::run<simd::kIsa>(Range<Long>, char*) const;

}  // namespace millpond::scatter::tuned
