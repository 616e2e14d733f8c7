// The only instantiation of CUB's radix sort, which is slow to compile.
#include <cub/device/device_radix_sort.cuh>

#include "runtime/cuda/radix_sort.cuh"
#include "runtime/merge_sort.h"

namespace millpond::cuda {
namespace {

// With no scratch memory, CUB only says how much it needs.
std::size_t radix_sort(const SortJob& job, cudaStream_t stream) {
  std::size_t bytes = job.scratch_bytes;
  check(cub::DeviceRadixSort::SortPairs(job.scratch, bytes, job.keys, job.sorted_keys, job.numbers, job.order,
                                        static_cast<int>(job.count), 0, job.key_bits(), stream));
  return bytes;
}

}  // namespace

std::size_t Launcher::sort_scratch_bytes(const SortJob& job) {
  return job.count > 0 ? greater(radix_sort(job, nullptr), sizeof(radix::Ledger)) : 0;
}

// Forcing the portable kernels forces Metal's sort too, so that it is tested on a real GPU.
void Launcher::sort(const SortJob& job) const {
  if (job.count == 0) return;
  if (forced_kernel() == "portable") return merge_sort(*this, job);
  radix_sort(job, stream_of(context_));
}

}  // namespace millpond::cuda
