// Shares a tuned kernel's tasks among threads, each with scratch memory of its own.
//
// A kernel is a job: a plain struct that is planned in baseline code, with one member that a file in simd/ defines and
// instantiates for each instruction set:
//
//   template <cpu::Isa> void run(Range<Long> tasks, char* scratch) const;
//
// A thread starts on an even share of the tasks, as PyTorch's loops do, and so finds in its own cache what the operator
// before left there. It then helps the others, so a task's result may not depend on any other's.
#pragma once

#include <atomic>
#include <cstdint>

#include "core/workspace.h"
#include "runtime/cpu/isa.h"
#include "runtime/cpu/threads.h"

namespace millpond::cpu {

// What a kernel may keep per thread and expect to stay in the second-level cache.
inline constexpr Long kTileBytes = 256 << 10;
// Work is cut into at least this many tasks where that costs little. A constant, so that no sum depends on the machine.
inline constexpr Long kEnoughTasks = 64;

// How many threads repay their waking, for a rough count of the cycles that one would take.
inline Long threads_for(double cycles) {
  constexpr double kCyclesPerThread = 25e3;
  return static_cast<Long>(clamped<double>(cycles / kCyclesPerThread, 1, most_threads()));
}

class Workers {
 public:
  explicit Workers(double cycles, Long scratch_bytes = 0)
      : count_(threads_for(cycles)), scratch_bytes_(whole_lines(scratch_bytes)) {}

  void carve(Carver& carver) {
    if (scratch_bytes_ > kStackBytes) memory_ = carver.take<char>(count_ * scratch_bytes_ + kCacheLine);
  }

  template <class Job>
  void run(const Context& context, Isa isa, const Job& job, Long tasks) const {
    constexpr Long kBatchesPerShare = 8;
    const Long count = clamped<Long>(lesser(count_, tasks), 1, kMostShares);
    const Long batch = count > 1 ? ceil_div(tasks, count * kBatchesPerShare) : tasks;
    Share shares[kMostShares];
    for (Long at = 0; at < count; ++at) shares[at].cover(tasks * at / count, tasks * (at + 1) / count);
    parallel_for(context, lesser(count_, tasks), 1, [&](Long worker, Long /*end*/) {
      alignas(kCacheLine) char on_stack[kStackBytes];
      const auto to_line = static_cast<Long>(-reinterpret_cast<std::uintptr_t>(memory_) % kCacheLine);
      char* scratch = memory_ != nullptr ? memory_ + to_line + worker * scratch_bytes_ : on_stack;
      for (Long turn = 0; turn < count; ++turn) {
        Share& share = shares[(worker + turn) % count];
        for (Long first = share.next.fetch_add(batch); first < share.end; first = share.next.fetch_add(batch))
          with_isa(isa, [&](auto chosen) {
            job.template run<chosen()>({first, lesser(first + batch, share.end)}, scratch);
          });
      }
    });
  }

 private:
  static constexpr Long kMostShares = 64;
  struct alignas(kCacheLine) Share {
    std::atomic<Long> next;
    Long end;

    void cover(Long begin, Long past) { next.store(begin, std::memory_order_relaxed), end = past; }
  };

  // A small call then needs no workspace, which would take longer to allocate than the call to run.
  static constexpr Long kStackBytes = 32 << 10;
  Long count_, scratch_bytes_;
  char* memory_ = nullptr;
};

// For a job that needs no other workspace.
template <class Job>
void run_job(const Context& context, Isa isa, const Job& job, Long tasks, double cycles, Long scratch_bytes = 0) {
  Workers workers(cycles, scratch_bytes);
  carve_workspace(context, [&](Carver& carver) { workers.carve(carver); });
  workers.run(context, isa, job, tasks);
}

}  // namespace millpond::cpu
