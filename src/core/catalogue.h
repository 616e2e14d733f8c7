// The one list of kernels, made from the tables of rules. MILLPOND_KERNEL, the tests, the fuzzers and the docs read it.
#pragma once

#include <atomic>
#include <cstddef>
#include <deque>
#include <string_view>

namespace millpond {

struct Listed {
  std::string_view family, device, operation, kernel, reason;
  const void* rule = nullptr;
  bool is_forced = false;
  std::atomic<long> forced_runs{0};  // Since it was last forced.
};

const std::deque<Listed>& catalogue();

// Each file of rule tables holds one of these, through which it enters them in the catalogue.
class Listing {
 public:
  Listing(const char* family, const char* device) : family_(family), device_(device) {}

  template <class Table>
  [[nodiscard]] Listing with(const char* operation, const Table& rules) const {
    for (const auto& rule : rules) add(operation, rule.kernel.name, rule.reason, &rule);
    return *this;
  }

  // A tuning struct holds only doubles.
  template <class Tuning>
  [[nodiscard]] Listing tuned_by(Tuning& tuning) const {
    add_thresholds(&tuning, sizeof tuning / sizeof(double));
    return *this;
  }

 private:
  void add(const char* operation, const char* kernel, const char* reason, const void* rule) const;
  void add_thresholds(void* first, std::size_t count) const;

  const char* family_;
  const char* device_;
};

// MILLPOND_KERNEL, or force_kernel, names a kernel to prefer wherever it applies. Tests reach every kernel this way.
std::string_view forced_kernel();
void force_kernel(std::string_view kernel);
bool is_forced(const void* rule);
void count_forced_run(const void* rule);

// Gives a field of a tuning struct another value, for scripts/crossovers.py. Returns false if there is no such field.
bool set_threshold(std::string_view family, std::string_view device, std::size_t field, double value);

}  // namespace millpond
