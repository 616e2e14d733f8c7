// The portable kernels, built for CUDA.
#include "roi/cuda/kernels.cuh"
#include "roi/launches.h"
#include "runtime/cuda/launcher.cuh"

namespace millpond::roi {

const Kernel<Problem> kPortable = {"portable", always, run_portable<cuda::Launcher>};

void read_boxes(const Context& context, const Problem& problem, void* boxes) {
  cuda::Launcher launcher(context);
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    read_boxes<T>(launcher, problem, static_cast<Box<Wide<T>>*>(boxes));
  });
}

}  // namespace millpond::roi
