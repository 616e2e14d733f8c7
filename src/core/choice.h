// Picks a kernel from an ordered table of rules.
#pragma once

#include <cstddef>

#include "core/catalogue.h"
#include "millpond/context.h"

namespace millpond {

template <class Problem>
struct Kernel {
  const char* name;                 // Also that of its file.
  bool (*applies)(const Problem&);  // It gives the right result.
  void (*run)(const Context&, const Problem&);
};

template <class Problem>
struct Rule {
  const Kernel<Problem>& kernel;
  bool (*wins)(const Problem&);  // It is faster than the rules below.
  const char* reason;
};

template <class Problem>
bool always(const Problem& /*problem*/) {
  return true;
}

template <class Problem>
constexpr Rule<Problem> last_resort(const Kernel<Problem>& kernel) {
  return {kernel, always, "it serves every valid problem"};
}

// The first rule that applies and wins. The last must always apply.
template <class Problem, std::size_t N>
const Rule<Problem>& choose(const Rule<Problem> (&rules)[N], const Problem& problem) {
  if (!forced_kernel().empty()) {
    for (const Rule<Problem>& rule : rules) {
      if (is_forced(&rule) && rule.kernel.applies(problem)) return rule;
    }
  }
  for (const Rule<Problem>& rule : rules) {
    if (rule.kernel.applies(problem) && rule.wins(problem)) return rule;
  }
  return rules[N - 1];
}

template <class Problem, std::size_t N>
void choose_and_run(const Rule<Problem> (&rules)[N], const Context& context, const Problem& problem) {
  const Rule<Problem>& rule = choose(rules, problem);
  if (context.dry_run != nullptr) {
    context.dry_run->kernels.push_back({rule.kernel.name, rule.reason});
  } else if (!forced_kernel().empty()) {
    count_forced_run(&rule);
  }
  rule.kernel.run(context, problem);
}

}  // namespace millpond
