// The tuned pooling kernels. Each file has a test of whether its kernel gives the right result, and its launch.
// All but the last take float problems that fit in 32 bits.
#pragma once

#include "pool/problem.h"

namespace millpond::pool {

// A kernel that runs on the tensors where they lie (direct.cuh), or through shared memory (staged.cuh).
struct Bodies {
  bool (*applies)(const Problem&);
  void (*run_direct)(const Context&, const Problem&);
  int (*staged_sites)(const Problem&);  // Per block, or 0 if the problem cannot be staged.
  void (*run_staged)(const Context&, const Problem&);
};

// Each in the file of its name.
extern const Bodies kSmallForward, kSmallBackward, kColumnForward, kAnyForward, kAnyBackward;

// lines.cu
bool lines_applies(const Problem& problem);
void run_lines(const Context& context, const Problem& problem);

// separable.cu, separable_max_backward.cu
bool separable_applies(const Problem& problem);
void run_separable(const Context& context, const Problem& problem);
bool separable_max_backward_applies(const Problem& problem);
void run_separable_max_backward(const Context& context, const Problem& problem);

// axes.cu
bool axes_applies(const Problem& problem);
std::size_t axes_scratch_bytes(const Problem& problem);
void run_axes(const Context& context, const Problem& problem);

// slabs.cu
bool slabs_applies(const Problem& problem);
bool has_many_slabs(const Problem& problem);
void run_slabs(const Context& context, const Problem& problem);

// fractional.cu
bool fractional_applies(const Problem& problem);
void run_fractional(const Context& context, const Problem& problem);

// powers.cu
bool powers_applies(const Problem& problem);
void run_powers(const Context& context, const Problem& problem);

// winners.cu
bool winners_applies(const Problem& problem);
void run_winners(const Context& context, const Problem& problem);

// phases.cu
bool phases_applies(const Problem& problem);
void run_phases(const Context& context, const Problem& problem);

// teams.cu
bool teams_applies(const Problem& problem);
bool windows_need_teams(const Problem& problem);
std::size_t teams_scratch_bytes(const Problem& problem);
void run_teams(const Context& context, const Problem& problem);

// runs.cu. A run is a window that is a whole number of aligned vectors, end to end in memory.
bool runs_backward_applies(const Problem& problem);
void run_runs_backward(const Context& context, const Problem& problem);
bool windows_are_runs(const Problem& problem);

// unpool.cu
void run_unpool(const Context& context, const Problem& problem);

// portable.cu
void run_portable_on_cuda(const Context& context, const Problem& problem);

}  // namespace millpond::pool
