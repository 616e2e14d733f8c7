// Threadgroups for the simulator: their memory, their barriers, and the order in which their threads run.
#include <ucontext.h>

#include <functional>
#include <memory>
#include <vector>

#ifdef __SANITIZE_THREAD__
#include <barrier>
#include <thread>
#endif

namespace simulator {

// Multiplying by a prime that exceeds the count permutes the turns.
static unsigned long shuffled(unsigned long turn, unsigned long count) { return (turn + 7) * 2654435761ul % count; }

static unsigned long group_bytes = 0;
static thread_local void* memory_of_group = nullptr;

template <class Memory>
struct Declared {
  static_assert(sizeof(Memory) <= 32 << 10, "a threadgroup has at most 32 KB of memory");
  static inline const unsigned long kAtLoad = group_bytes = sizeof(Memory);
  static Memory& memory() { return static_cast<void>(kAtLoad), *static_cast<Memory*>(memory_of_group); }
};

#define MP_THREADGROUP(Type, name) Type& name = simulator::Declared<Type>::memory()

using Body = std::function<void(unsigned long group, unsigned place)>;

#ifdef __SANITIZE_THREAD__
// Here a thread is a real one, so that ThreadSanitizer sees any two accesses with no barrier between them.
static std::barrier<>* barrier_of_all;

static void wait_at(int /*line*/) { barrier_of_all->arrive_and_wait(); }

static bool run_groups(unsigned long groups, unsigned size, const Body& body) {
  std::barrier<> barrier(size);
  barrier_of_all = &barrier;
  std::vector<std::jthread> threads;
  for (unsigned number = 0; number < size; ++number) {
    threads.emplace_back([&, number] {
      for (unsigned long group = groups; group-- > 0;) body(group, (number + group) % size);
    });
  }
  return true;
}
#else
// Here it is a fiber, which runs alone from one barrier to the next, in a new order each time. A read that lacks its
// barrier then comes too early, and finds poison or a stale value.
struct Fiber {
  static constexpr unsigned long kStackBytes = 256 << 10;
  std::unique_ptr<char[]> stack{new char[kStackBytes]};
  void* resume[5];
  int waits_at = 0;  // The line of a barrier, or 0 once it has returned.
};

static void* scheduler[5];
static Fiber* running;
static std::function<void()> task;

// swapcontext would make a system call each time.
__attribute__((noinline, no_sanitize_address)) static void jump(void** to) { __builtin_longjmp(to, 1); }
__attribute__((noipa, no_sanitize_address)) static void switch_over(void** from, void** to) {
  if (__builtin_setjmp(from) == 0) jump(to);
}

static void wait_at(int line) {
  running->waits_at = line;
  switch_over(running->resume, scheduler);
}

static void serve_tasks() {
  for (;;) {
    wait_at(0);
    task();
  }
}

__attribute__((noipa, no_sanitize_address)) static void start(Fiber& fiber) {
  ucontext_t context;
  getcontext(&context);
  context.uc_stack = {fiber.stack.get(), 0, Fiber::kStackBytes};
  makecontext(&context, serve_tasks, 0);
  running = &fiber;
  if (__builtin_setjmp(scheduler) == 0) setcontext(&context);
}

// Returns whether all threads always reached the same barrier. Groups run one at a time, from the last to the first, so
// one that relied on an earlier one would find it not yet begun.
static bool run_groups(unsigned long groups, unsigned size, const Body& body) {
  static std::vector<Fiber> fibers;
  if (fibers.size() != size) {
    fibers = std::vector<Fiber>(size);
    for (Fiber& fiber : fibers) start(fiber);
  }
  unsigned long group = groups, round = 0;
  task = [&] { body(group, running - fibers.data()); };
  while (group-- > 0) {
    do {
      ++round;
      for (unsigned turn = 0; turn < size; ++turn) {
        running = &fibers[shuffled(round + (round % 2 == 0 ? turn : size - turn), size)];
        switch_over(scheduler, running->resume);
      }
      for (const Fiber& fiber : fibers) {
        if (fiber.waits_at == fibers[0].waits_at) continue;
        fibers.clear();
        return false;
      }
    } while (fibers[0].waits_at != 0);
  }
  return true;
}
#endif

}  // namespace simulator
