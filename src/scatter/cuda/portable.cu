// The portable kernels, built for CUDA.
#include "runtime/cuda/radix_sort.cuh"
#include "scatter/cuda/kernels.cuh"
#include "scatter/launches.h"

namespace millpond::scatter {

void run_portable_on_cuda(const Context& context, const Problem& problem) {
  run_portable<cuda::Launcher>(context, problem);
}

}  // namespace millpond::scatter
