// Checked graph calls, as the back ends see them.
#pragma once

#include <array>
#include <vector>

#include "graph/portable/params.h"
#include "graph/portable/sorting.h"
#include "graph/products.h"
#include "runtime/call.h"
#include "runtime/staging.h"

namespace millpond::graph {

struct SortProblem {
  SortParams params{};
  const void* owners = nullptr;
  const void* neighbours = nullptr;
  const unsigned* earlier_numbers = nullptr;
  unsigned* sorted = nullptr;
};

// The tensors of a Problem follow the three Places.
enum Role : int { kSavedX = kTargets + 1, kSavedWeight, kSavedOut, kRoles };

struct Problem {
  Place to = kTargets;
  DType dtype = DType::kFloat32;
  Params params{};
  Long neighbours = 0;  // How many nodes there are at that end.
  std::array<void*, kRoles> data{};
  std::vector<Staged> staged;
  const unsigned* sorted = nullptr;
  const unsigned* target_starts = nullptr;
  unsigned* ties = nullptr;

  [[nodiscard]] int written_role() const { return to; }
  [[nodiscard]] Long columns() const { return params.heads * params.depth; }
  [[nodiscard]] MP_FN bool shares_by_ties() const {
    return scatter::shares_ties(params.reduce) && params.finds_extremes == 0;
  }

  template <class T>
  [[nodiscard]] MP_FN Inputs<const T*, const unsigned*> inputs() const {
    const auto of = [&](int role) { return static_cast<const T*>(data[role]); };
    return {of(to == kSources ? kTargets : kSources),
            of(kEdges),
            of(kTargets),
            sorted,
            target_starts,
            of(kSavedX),
            of(kSavedWeight),
            of(kSavedOut),
            ties};
  }
  template <class T>
  [[nodiscard]] MP_FN T* result() const {
    return static_cast<T*>(data[to]);
  }
};

void run_on(OnCpu, const Context& context, const SortProblem& problem);
void run_on(OnCuda, const Context& context, const SortProblem& problem);
void run_on(OnMetal, const Context& context, const SortProblem& problem);

void run_on(OnCpu, const Context& context, const Problem& problem);
void run_on(OnCuda, const Context& context, const Problem& problem);
void run_on(OnMetal, const Context& context, const Problem& problem);

}  // namespace millpond::graph
