// Runs one Metal entry point on the CPU. simulator.py puts groups.h and then this in front of the shipped source.
#include <cstdio>
#include <cstdlib>
#include <type_traits>
#include <utility>

#include <metal_stdlib>

// Basic blocks, if the compiler was asked to count them: in all, and in the thread that ran most.
extern "C" {
unsigned long work = 0, longest_work = 0;
}

namespace simulator {

#ifdef MP_COUNT_WORK
static unsigned long uncounted = 0;
static unsigned long* counter = &uncounted;
extern "C" __attribute__((no_sanitize_coverage)) void __sanitizer_cov_trace_pc() { ++*counter; }

template <class Steps>
void counted(Steps steps) {
  unsigned long own = 0;
  counter = &own;
  steps();
  counter = &uncounted;
  work += own;
  if (own > longest_work) longest_work = own;
}

static void wait_uncounted(int line) {
  unsigned long* own = std::exchange(counter, &uncounted);
  wait_at(line);
  counter = own;
}
#else
template <class Steps>
void counted(Steps steps) {
  steps();
}

static void wait_uncounted(int line) { wait_at(line); }
#endif

template <class Argument>
Argument bound(void* slot) {
  if constexpr (std::is_reference_v<Argument>) {
    return *static_cast<std::remove_reference_t<Argument>*>(slot);
  } else {
    return static_cast<Argument>(slot);
  }
}

template <class... Arguments, std::size_t... Slots>
void call(void (*entry)(Arguments...), void** slots, unsigned id, std::index_sequence<Slots...> /*all*/) {
  const auto argument = [&](auto* type, std::size_t slot) -> decltype(auto) {
    using Argument = typename std::remove_pointer_t<decltype(type)>::type;
    if constexpr (std::is_same_v<Argument, unsigned>) {
      return id;
    } else {
      return bound<Argument>(slots[slot]);
    }
  };
  counted([&] { entry(argument(static_cast<std::enable_if<true, Arguments>*>(nullptr), Slots)...); });
}

// Threads that have no group run in a shuffled order, and for ThreadSanitizer on four real ones.
template <class Thread>
void run_ungrouped(unsigned long threads, Thread run_thread) {
  const auto run_every = [&](unsigned long step, unsigned long first) {
    for (unsigned long turn = first; turn < threads; turn += step) run_thread(shuffled(turn, threads));
  };
#ifdef __SANITIZE_THREAD__
  std::vector<std::jthread> workers;
  for (unsigned long first = 0; first < 4; ++first) workers.emplace_back(run_every, 4, first);
#else
  run_every(1, 0);
#endif
}

// Returns the rule that was broken, or null.
template <class... Arguments>
const char* run(void (*entry)(Arguments...), void** slots, unsigned long threads, unsigned long group_size) {
  const auto run_thread = [&](unsigned long id) { call(entry, slots, id, std::index_sequence_for<Arguments...>{}); };
  if (group_size == 0) {
    if (group_bytes > 0) return "a kernel with threadgroup memory needs a group size";
    return run_ungrouped(threads, run_thread), nullptr;
  }
  if (threads % group_size != 0) return "the last threadgroup is not whole";
  std::vector<char> poisoned(threads / group_size * group_bytes, '\xff');
  const Body body = [&](unsigned long group, unsigned place) { run_thread(group * group_size + place); };
  const bool is_uniform = run_groups(threads / group_size, group_size, body, poisoned.data());
  return is_uniform ? nullptr : "only some threads of a group reached a barrier";
}

template <class... Arguments>
constexpr int slot_count(void (* /*entry*/)(Arguments...)) {
  return sizeof...(Arguments) - 1;
}

}  // namespace simulator

void metal::threadgroup_barrier(mem_flags /*flags*/, int line) { simulator::wait_uncounted(line); }

uint metal::atomic_fetch_add_explicit(atomic_uint* word, uint amount, memory_order /*order*/) {
  return __atomic_fetch_add(&word->value, amount, __ATOMIC_RELAXED);
}

uint metal::atomic_load_explicit(atomic_uint* word, memory_order /*order*/) {
  return __atomic_load_n(&word->value, __ATOMIC_RELAXED);
}

uint metal::atomic_fetch_max_explicit(atomic_uint* word, uint least, memory_order /*order*/) {
  uint seen = 0;
  while (seen < least &&
         !__atomic_compare_exchange_n(&word->value, &seen, least, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) {
  }
  return seen;
}

extern "C" const char* simulate(void** slots, unsigned long threads, unsigned long group_size);
extern "C" int slot_count();

#define MP_ENTRY(name, function, T)                                                                \
  extern "C" const char* simulate(void** slots, unsigned long threads, unsigned long group_size) { \
    return simulator::run(function<T>, slots, threads, group_size);                                \
  }                                                                                                \
  extern "C" int slot_count() { return simulator::slot_count(function<T>); }

#ifdef MP_STANDALONE
// For the sanitizers, which want a process of their own. Reads the threads, the group size, the storages and a
// (storage, offset) per slot from the standard input, runs the kernel, and writes the storages back.
int main() {
  const auto read = [] {
    unsigned long value = 0;
    if (std::fread(&value, sizeof value, 1, stdin) != 1) std::abort();
    return value;
  };
  const unsigned long threads = read();
  const unsigned long group_size = read();
  std::vector<std::vector<char>> storages(read());
  for (auto& storage : storages) {
    storage.resize(read());
    if (std::fread(storage.data(), 1, storage.size(), stdin) != storage.size()) std::abort();
  }
  std::vector<void*> slots(slot_count());
  for (void*& slot : slots) {
    char* storage = storages.at(read()).data();
    slot = storage + read();
  }
  if (const char* broken = simulate(slots.data(), threads, group_size)) return std::fputs(broken, stderr), 1;
  for (const auto& storage : storages) std::fwrite(storage.data(), 1, storage.size(), stdout);
}
#endif
