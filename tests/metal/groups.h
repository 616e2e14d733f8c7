// Threadgroups for the simulator: their memory, their barriers, and the order in which their threads run.
#include <ucontext.h>

#include <functional>
#include <vector>

#ifdef __SANITIZE_THREAD__
#include <sanitizer/tsan_interface.h>

#include <thread>
#endif

namespace simulator {

// Multiplying by a prime that exceeds the count permutes the turns.
static unsigned long shuffled(unsigned long turn, unsigned long count) { return (turn + 7) * 2654435761ul % count; }

static unsigned long group_bytes = 0;
static void* memory_of_group = nullptr;

template <class Memory>
struct Declared {
  static_assert(sizeof(Memory) <= 32 << 10, "a threadgroup has at most 32 KB of memory");
  static inline const unsigned long kAtLoad = group_bytes = sizeof(Memory);
  static Memory& memory() { return static_cast<void>(kAtLoad), *static_cast<Memory*>(memory_of_group); }
};

#define MP_THREADGROUP(Type, name) Type& name = simulator::Declared<Type>::memory()

using Body = std::function<void(unsigned long group, unsigned place)>;

// The scheduler's own state is no part of the kernel.
#define MP_UNWATCHED __attribute__((noipa, no_sanitize_address, no_sanitize_thread)) static

#ifdef __SANITIZE_THREAD__
// ThreadSanitizer takes the fibers for threads that only barriers order. It is slow with hundreds, so some share a
// name.
constexpr unsigned kNames = 61;
static void* own_name() { return __tsan_get_current_fiber(); }
static void* new_name() { return __tsan_create_fiber(0); }
#define MP_BECOME(name) __tsan_switch_to_fiber(name, __tsan_switch_to_fiber_no_sync)
#define MP_ARRIVE(meeting) __tsan_release(meeting)
#define MP_LEAVE(meeting) __tsan_acquire(meeting)
#else
constexpr unsigned kNames = 1;
static void* own_name() { return nullptr; }
static void* new_name() { return nullptr; }
#define MP_BECOME(name)
#define MP_ARRIVE(meeting)
#define MP_LEAVE(meeting)
#endif

// A thread is a fiber, which runs alone from one barrier to the next, in a new order each time. A read that lacks its
// barrier then comes too early, and finds poison or a stale value.
struct Fiber {
  static constexpr unsigned long kStackBytes = 256 << 10;
  char* stack;
  void* name;
  void* resume[5];
  int waits_at;  // The line of a barrier, or 0 once it has returned.
};

constexpr unsigned kMostThreads = 256;
static Fiber scheduler, fibers[kMostThreads], *running;
static const Body* task;
static unsigned long own_group, rounds;
static long barriers[2],
    finish;  // Only their addresses matter. A thread may reach one barrier as others leave the last.

// swapcontext would make a system call each time.
MP_UNWATCHED void jump(Fiber* to) { __builtin_longjmp(to->resume, 1); }
MP_UNWATCHED void switch_over(Fiber* from, Fiber* to) {
  if (__builtin_setjmp(from->resume) != 0) return;
  MP_BECOME(to->name);
  jump(to);
}

MP_UNWATCHED void wait_at(int line) {
  void* meeting = line != 0 ? &barriers[rounds % 2] : &finish;
  running->waits_at = line;
  MP_ARRIVE(meeting);
  switch_over(running, &scheduler);
  if (line != 0) MP_LEAVE(meeting);
}

MP_UNWATCHED void serve_tasks() {
  for (;;) {
    wait_at(0);
    (*task)(own_group, running - fibers);
  }
}

MP_UNWATCHED void start(Fiber* fiber) {
  if (fiber->stack == nullptr) fiber->stack = new char[Fiber::kStackBytes];
  fiber->name = fiber - fibers < kNames ? new_name() : (fiber - kNames)->name;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber->stack, 0, Fiber::kStackBytes};
  makecontext(&context, serve_tasks, 0);
  running = fiber;
  if (__builtin_setjmp(scheduler.resume) != 0) return;
  MP_BECOME(fiber->name);
  setcontext(&context);
}

// Returns whether all threads always reached the same barrier. Groups run one at a time, from the last to the first, so
// one that relied on an earlier one would find it not yet begun.
MP_UNWATCHED bool run_groups(unsigned long groups, unsigned size, const Body& body, char* memory) {
  static unsigned started = 0;
  scheduler.name = own_name();
  task = &body;
  while (started < size) start(&fibers[started++]);
  for (own_group = groups; own_group-- > 0;) {
    memory_of_group = memory + own_group * group_bytes;
    do {
      ++rounds;
      for (unsigned turn = 0; turn < size; ++turn) {
        running = &fibers[shuffled(rounds + (rounds % 2 == 0 ? turn : size - turn), size)];
        switch_over(&scheduler, running);
      }
      for (unsigned place = 0; place < size; ++place) {
        if (fibers[place].waits_at != fibers[0].waits_at) return started = 0, false;
      }
    } while (fibers[0].waits_at != 0);
  }
  MP_LEAVE(&finish);
  return true;
}

}  // namespace simulator
