// Picks a kernel from an ordered table of rules.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "millpond/context.h"

namespace millpond {

template <class Problem>
struct Rule {
  const char* kernel;
  bool (*applies)(const Problem&);  // The kernel gives the right result.
  bool (*wins)(const Problem&);     // It is faster than the rules below.
  void (*run)(const Context&, const Problem&);
  const char* reason;
};

template <class Problem>
bool always(const Problem& /*problem*/) {
  return true;
}

// MILLPOND_KERNEL, or force_kernel, names a kernel to prefer wherever it applies. Tests reach every kernel this way.
std::string_view forced_kernel();
void force_kernel(std::string_view kernel);

// The last stage that this thread's calls go through. Before kRun they touch no tensor and need no device.
enum class Stage { kCheck, kChoose, kRun };
Stage& last_stage();

// Sets the last stage while it lives.
class StageLimit {
 public:
  explicit StageLimit(Stage stage) : before_(last_stage()) { last_stage() = stage; }
  ~StageLimit() { last_stage() = before_; }
  StageLimit(const StageLimit&) = delete;
  StageLimit& operator=(const StageLimit&) = delete;

 private:
  Stage before_;
};

// Remembers the choice, and prints it if MILLPOND_TRACE is set.
void note_choice(const char* kernel, const char* reason);
const char* last_kernel();

// Empty if it is not set.
std::string environment(const char* variable);
// Whether an environment variable is set to something other than "" and "0".
bool switch_is_on(const char* variable);

// The last rule must always apply.
template <class Problem, std::size_t N>
const Rule<Problem>& choose(const Rule<Problem> (&rules)[N], const Problem& problem) {
  const std::string_view forced = forced_kernel();
  for (const Rule<Problem>& rule : rules) {
    if (forced == rule.kernel && rule.applies(problem)) return rule;
  }
  for (const Rule<Problem>& rule : rules) {
    if (rule.applies(problem) && rule.wins(problem)) return rule;
  }
  return rules[N - 1];
}

template <class Problem, std::size_t N>
void choose_and_run(const Rule<Problem> (&rules)[N], const Context& context, const Problem& problem) {
  const Rule<Problem>& rule = choose(rules, problem);
  note_choice(rule.kernel, rule.reason);
  if (last_stage() == Stage::kRun) rule.run(context, problem);
}

}  // namespace millpond
