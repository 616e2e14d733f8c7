// The portable kernels, built for CUDA.
#include "pool/cuda/kernels.cuh"
#include "pool/launches.h"
#include "runtime/cuda/launcher.cuh"

namespace millpond::pool {

void run_portable_on_cuda(const Context& context, const Problem& problem) {
  run_portable<cuda::Launcher>(context, problem);
}

}  // namespace millpond::pool
