// The portable kernels, built for CUDA.
#include "pool/cuda/kernels.cuh"
#include "pool/launches.h"
#include "runtime/cuda/launcher.cuh"

namespace millpond::pool {

const Kernel<Problem> kPortable = {"portable", always, run_portable<cuda::Launcher>};

}  // namespace millpond::pool
