// The tuned scatter kernels for the CPU, as jobs (see runtime/cpu/workers.h). The file in simd/ of each job's name
// describes it.
#pragma once

#include "runtime/cpu/isa.h"
#include "runtime/cpu/launcher.h"
#include "scatter/problem.h"

namespace millpond::scatter::tuned {

// Keys are read this many at a time.
inline constexpr Long kKeyBlock = 512;

struct Cut {
  Long length, parts;

  [[nodiscard]] MP_FN Range<Long> part(Long number) const {
    return {length * number / parts, length * (number + 1) / parts};
  }
};

// Fills a sort's keys and numbers. A task is a block of entries.
struct SortKeysJob {
  const Problem* problem;
  unsigned* keys;
  unsigned* numbers;
  cpu::FaultLog* faults;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

struct SortGroupsJob {
  const Problem* problem;
  Params params;  // At level 0 a task is a stretch of the slots; above it, a chunk.
  const unsigned* keys;
  const unsigned* order;
  void* chunks;  // Three arrays of cells: values, tallies and factors.
  Long stretches;
  Long batch;  // How many rows are read side by side; less than a chunk.
  bool has_vectors;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// A task is one part of each cut. Rows and columns are the two axes of the lanes.
struct SortShortGroupsJob {
  const Problem* problem;
  const unsigned* keys;
  const unsigned* order;
  Cut rows, columns, entries;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// What a table keeps of each target.
enum class Cell {
  kOutput,      // Nothing: the sum is made in the output itself.
  kShortSum,    // A sum of 16-bit floats, in 32 bits.
  kSum,         // A sum, in 64 bits.
  kCountedSum,  // That and its number of terms.
  kExtreme,     // A value and its ties.
  kProduct,     // A product, and whether it has terms.
};

struct PushTableJob {
  // Entries are [before, along, after], where `along` is the index's own axis. Those that differ in `before`, `after`
  // or `outer` never share a target; each part of `along` has a copy of the table.
  enum class Phase { kClear, kAdd, kConclude };

  const Problem* problem;
  Cell cell;
  Cut before, along, after;
  void* tables;
  cpu::FaultLog* faults;
  Long own_cells;  // If each place along `before` has this many to itself, it clears them, and not the first phase.
  Phase phase;     // A task of the first and the last is a block of targets.

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// A task is a block of entries, for one `outer`.
struct SelectRowsJob {
  const Problem* problem;
  Long block;
  bool has_vectors;
  cpu::FaultLog* faults;

  template <cpu::Isa>
  void run(Range<Long> tasks, char* scratch) const;
};

// plan.cpp
extern const Kernel<Problem> kSortKeys, kSortGroups, kSortShortGroups, kPushTable, kSelectRows;
Cell cell_for(const Problem& problem);
bool rows_are_adjacent(const Problem& problem);

extern const Kernel<Problem> kPortable;

}  // namespace millpond::scatter::tuned
