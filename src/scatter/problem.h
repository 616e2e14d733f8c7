// A checked scatter call, as the back ends see it.
#pragma once

#include <array>
#include <vector>

#include "millpond/scatter.h"
#include "runtime/call.h"
#include "runtime/staging.h"
#include "scatter/portable/params.h"

namespace millpond::scatter {

enum class Operation { kPlan, kReduce, kSrcGradient, kSelfGradient };

enum Role : int { kSelf, kSrc, kOut, kGradOut, kResult, kRoles };

struct Problem {
  Operation operation = Operation::kReduce;
  DType dtype = DType::kFloat32;
  Params params{};
  std::array<void*, kRoles> data{};  // Only the written role's is written.
  std::vector<Staged> staged;        // The tensors whose strides do not reduce to three.
  const void* index = nullptr;
  unsigned* plan = nullptr;  // The sorted keys, then the entries in that order. Written by kPlan alone.
  unsigned* tallies = nullptr;
  void* factors = nullptr;
  Long record_words = 0;

  [[nodiscard]] Role written_role() const { return operation == Operation::kReduce ? kOut : kResult; }
  [[nodiscard]] Long lanes() const { return params.outer * params.inner; }
  [[nodiscard]] const int* index32() const { return static_cast<const int*>(index); }
  [[nodiscard]] const Long* index64() const { return static_cast<const Long*>(index); }
  template <class T>
  [[nodiscard]] const T* input(Role role) const {
    return static_cast<const T*>(data[role]);
  }
  template <class T>
  [[nodiscard]] T* written() const {
    return static_cast<T*>(data[written_role()]);
  }
};

// Which axes are the middle one of Params.
struct Split {
  int begin = 0, end = 0;
};

// Checks the index against both shapes, and fills in the sizes and the keying.
Split bind_index(Problem& problem, const Dims& self_shape, const ConstTensorView& index, const Dims& src_shape,
                 int dim);
// Gives a checked tensor its role.
void bind_tensor(Problem& problem, Split split, Role role, const ConstTensorView& tensor);

void run_on(OnCpu, const Context& context, const Problem& problem);
void run_on(OnCuda, const Context& context, const Problem& problem);
void run_on(OnMetal, const Context& context, const Problem& problem);

// They do, but for the extremes of a few lanes into targets that are not mostly empty; see portable/extremes.h.
inline bool portable_kernels_sort(const Problem& problem) {
  constexpr Long kMostLanes = 8, kMostSlotsPerEntry = 4;
  const Params& p = problem.params;
  return !shares_ties(p.options.reduce) || problem.dtype == DType::kFloat64 || p.has_plan != 0 ||
         p.outer_walk.rank > 0 || problem.lanes() > kMostLanes || p.slots > kMostSlotsPerEntry * p.entries;
}

// Whether the kernel that the device would choose starts with a sort.
bool sorts_on(OnCpu, const Problem& problem);
bool sorts_on(OnCuda, const Problem& problem);

}  // namespace millpond::scatter
