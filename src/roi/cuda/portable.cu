// The portable kernels, built for CUDA.
#include "roi/cuda/kernels.cuh"
#include "roi/launches.h"
#include "runtime/cuda/launcher.cuh"

namespace millpond::roi {

void run_portable_on_cuda(const Context& context, const Problem& problem) {
  run_portable<cuda::Launcher>(context, problem);
}

}  // namespace millpond::roi
