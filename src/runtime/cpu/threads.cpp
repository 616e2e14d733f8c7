#include "runtime/cpu/threads.h"

#include <system_error>
#include <thread>
#include <vector>

namespace millpond::cpu {

// Threads live for one call, so there is no pool to outlive a fork. Each gets enough work to repay its start.
void default_parallel_for(std::int64_t begin, std::int64_t end, std::int64_t grain,
                          void (*body)(std::int64_t, std::int64_t, void*), void* state) {
  constexpr std::int64_t kGrainsPerThread = 4;
  static const std::int64_t cores = greater(std::thread::hardware_concurrency(), 1u);
  const auto parts = clamped<std::int64_t>((end - begin) / (grain * kGrainsPerThread), 1, cores);
  const std::int64_t share = ceil_div(end - begin, parts);
  std::vector<std::thread> helpers;
  try {
    for (; end - begin > share; begin += share) helpers.emplace_back(body, begin, begin + share, state);
  } catch (const std::system_error&) {
    // Out of threads: this one does the rest.
  }
  body(begin, end, state);
  for (std::thread& helper : helpers) helper.join();
}

}  // namespace millpond::cpu
