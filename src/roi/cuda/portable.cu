// The portable kernels, built for CUDA.
#include "roi/cuda/kernels.cuh"
#include "roi/launches.h"
#include "runtime/cuda/launcher.cuh"

namespace millpond::roi {

const Kernel<Problem> kPortable = {"portable", always, run_portable<cuda::Launcher>};

}  // namespace millpond::roi
