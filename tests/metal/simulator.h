// Runs one Metal entry point on the CPU. simulator.py puts this in front of the shipped source.
#include <cstdio>
#include <cstdlib>
#include <type_traits>
#include <utility>

#ifdef MP_STANDALONE
#include <thread>
#include <vector>
#endif

namespace simulator {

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
  entry(argument(static_cast<std::enable_if<true, Arguments>*>(nullptr), Slots)...);
}

// Threads `first`, `first + step`, ... of a shuffled order: multiplying by a prime that exceeds the count permutes
// them.
template <class... Arguments>
void run(void (*entry)(Arguments...), void** slots, unsigned long threads, unsigned long first, unsigned long step) {
  for (unsigned long turn = first; turn < threads; turn += step) {
    call(entry, slots, static_cast<unsigned>((turn + 7) * 2654435761ul % threads),
         std::index_sequence_for<Arguments...>{});
  }
}

template <class... Arguments>
constexpr int slot_count(void (* /*entry*/)(Arguments...)) {
  return sizeof...(Arguments) - 1;
}

}  // namespace simulator

extern "C" void simulate(void** slots, unsigned long threads, unsigned long first, unsigned long step);
extern "C" int slot_count();

#define MP_ENTRY(name, function, T)                                                                        \
  extern "C" void simulate(void** slots, unsigned long threads, unsigned long first, unsigned long step) { \
    simulator::run(function<T>, slots, threads, first, step);                                              \
  }                                                                                                        \
  extern "C" int slot_count() { return simulator::slot_count(function<T>); }

#ifdef MP_COUNT_WORK
// The compiler calls this in every basic block.
extern "C" {
unsigned long work = 0;
__attribute__((no_sanitize_coverage)) void __sanitizer_cov_trace_pc() { ++work; }
}
#endif

#ifdef MP_STANDALONE
// For the sanitizers, which want a process of their own. Reads the threads, the storages and a (storage, offset) per
// slot from the standard input, runs the kernel on four threads, and writes the storages back.
int main() {
  const auto read = [] {
    unsigned long value = 0;
    if (std::fread(&value, sizeof value, 1, stdin) != 1) std::abort();
    return value;
  };
  const unsigned long threads = read();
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
  std::vector<std::thread> workers;
  for (unsigned long first = 0; first < 4; ++first) workers.emplace_back(simulate, slots.data(), threads, first, 4);
  for (std::thread& worker : workers) worker.join();
  for (const auto& storage : storages) std::fwrite(storage.data(), 1, storage.size(), stdout);
}
#endif
