// The portable kernels, built for CUDA.
#include "runtime/cuda/radix_sort.cuh"
#include "scatter/cuda/kernels.cuh"
#include "scatter/launches.h"
#include "scatter/subscripts.h"

namespace millpond::scatter {

template void sort_entries(cuda::Launcher&, const Problem&, const SortJob&, unsigned*);

const Kernel<Problem> kPortable = {"portable", always, run_portable<cuda::Launcher>};

void run_on(OnCuda /*device*/, const Context& context, const Subscripts& subscripts) {
  join_subscripts<cuda::Launcher>(context, subscripts);
}

}  // namespace millpond::scatter
