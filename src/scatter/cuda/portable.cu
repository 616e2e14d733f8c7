// The portable kernels, built for CUDA.
#include "runtime/cuda/radix_sort.cuh"
#include "scatter/cuda/kernels.cuh"
#include "scatter/launches.h"
#include "scatter/subscripts.h"

namespace millpond::scatter {

void run_portable_on_cuda(const Context& context, const Problem& problem) {
  run_portable<cuda::Launcher>(context, problem);
}

void run_on(OnCuda /*device*/, const Context& context, const Subscripts& subscripts) {
  if (last_stage() == Stage::kRun) join_subscripts<cuda::Launcher>(context, subscripts);
}

}  // namespace millpond::scatter
