// The pooling kernels for CUDA, each in the file of its name. All but the last two take float problems that fit in 32
// bits.
#pragma once

#include "core/choice.h"
#include "pool/problem.h"

namespace millpond::pool {

// It runs the body of another kernel through shared memory: see staged.cuh.
struct StagedKernel : Kernel<Problem> {
  int (*sites_per_block)(const Problem&);
};

extern const Kernel<Problem> kGatherSmallWindows, kGatherSmallWindowsDilated, kGatherSmallWindowsBackward,
    kGatherColumns;
extern const StagedKernel kGatherSmallWindowsStaged, kGatherSmallWindowsBackwardStaged, kGatherColumnsStaged;
extern const Kernel<Problem> kGatherAnyWindows, kGatherAnyWindowsSingle, kGatherAnyWindowsBackward, kGatherDrawnWindows,
    kGatherSlabs, kGatherPowers;
extern const Kernel<Problem> kSlideLines, kSlideTiles, kSlideAxes, kSplitWindows, kSelectRuns;
extern const Kernel<Problem> kPushLines, kPushPhasedBricks, kPushWarpBricks;
extern const Kernel<Problem> kAtomicClaims, kPortable;

// select_runs.cu. A run is a window whose taps are all real, and lie end to end in memory.
bool windows_are_runs(const Problem& problem);

// choose.cu, for the two passes of gather_powers.cu.
const Kernel<Problem>& kernel_for_powers(const Problem& problem);

}  // namespace millpond::pool
