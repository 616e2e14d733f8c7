#include "core/catalogue.h"

#include <algorithm>
#include <cstdio>
#include <cstring>
#include <set>
#include <string>
#include <vector>

#include "core/environment.h"
#include "core/former_names.h"

namespace millpond {
namespace {

std::deque<Listed>& entries() {
  static std::deque<Listed> all;
  return all;
}

struct Thresholds {
  std::string_view family, device;
  char* first;
  std::size_t count;
};

std::vector<Thresholds>& thresholds() {
  static std::vector<Thresholds> all;
  return all;
}

bool answers_to(const Listed& entry, std::string_view name) {
  return entry.kernel == name ||
         std::any_of(std::begin(kFormerNames), std::end(kFormerNames), [&](const FormerName& each) {
           return each.former == name && each.family == entry.family && each.kernel == entry.kernel;
         });
}

// Returns whether any kernel answers to the name.
bool mark_as_forced(std::string_view name) {
  bool any = false;
  for (Listed& entry : entries()) {
    any |= entry.is_forced = answers_to(entry, name);
    entry.forced_runs = 0;
  }
  return any;
}

std::string kernel_in_environment() {
  std::string kernel = environment("MILLPOND_KERNEL");
  if (kernel.empty() || mark_as_forced(kernel)) return kernel;
  std::set<std::string_view> sorted;
  for (const Listed& entry : entries()) sorted.insert(entry.kernel);
  std::string names;
  for (const std::string_view name : sorted) names.append(" ").append(name);
  std::fprintf(stderr, "millpond: MILLPOND_KERNEL is '%s', which is ignored. This build has:%s\n", kernel.c_str(),
               names.c_str());
  return "";
}

std::string& forced() {
  static std::string kernel = kernel_in_environment();
  return kernel;
}

Listed* forced_entry(const void* rule) {
  for (Listed& entry : entries()) {
    if (entry.is_forced && entry.rule == rule) return &entry;
  }
  return nullptr;
}

}  // namespace

const std::deque<Listed>& catalogue() { return entries(); }

void Listing::add(const char* operation, const char* kernel, const char* reason, const void* rule) const {
  Listed& entry = entries().emplace_back();
  entry.family = family_;
  entry.device = device_;
  entry.operation = operation;
  entry.kernel = kernel;
  entry.reason = reason;
  entry.rule = rule;
}

void Listing::add_thresholds(void* first, std::size_t count) const {
  thresholds().push_back({family_, device_, static_cast<char*>(first), count});
}

std::string_view forced_kernel() { return forced(); }
void force_kernel(std::string_view kernel) { mark_as_forced(forced() = kernel); }
bool is_forced(const void* rule) { return forced_entry(rule) != nullptr; }

void count_forced_run(const void* rule) {
  if (Listed* entry = forced_entry(rule)) ++entry->forced_runs;
}

bool set_threshold(std::string_view family, std::string_view device, std::size_t field, double value) {
  for (const Thresholds& each : thresholds()) {
    if (each.family != family || each.device != device || field >= each.count) continue;
    std::memcpy(each.first + field * sizeof value, &value, sizeof value);
    return true;
  }
  return false;
}

}  // namespace millpond
