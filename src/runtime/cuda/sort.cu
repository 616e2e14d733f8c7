// The only instantiation of CUB's radix sort, which is slow to compile.
#include <cub/device/device_radix_sort.cuh>

#include "runtime/counting_sort.h"
#include "runtime/cuda/radix_sort.cuh"

namespace millpond::cuda {

// CUB would ask the device. It takes a copy of the pairs, and under a byte for each in its counters.
std::size_t Launcher::sort_scratch_bytes(const SortJob& job) {
  if (forced_kernel() == "portable") return counting_sort_scratch_bytes(job);
  return job.count > 0 ? greater<std::size_t>(9 * job.count + (64 << 10), sizeof(radix::Ledger)) : 0;
}

// Forcing the portable kernels forces Metal's sort too, so that it is tested on a real GPU.
void Launcher::sort(const SortJob& job) const {
  if (job.count == 0) return;
  if (forced_kernel() == "portable") return counting_sort(*this, job);
  if (only_counts_launch(context_)) return;
  std::size_t bytes = job.scratch_bytes;
  check(cub::DeviceRadixSort::SortPairs(job.scratch, bytes, job.keys, job.sorted_keys, job.numbers, job.order,
                                        static_cast<int>(job.count), 0, job.key_bits(), stream_of(context_)));
}

}  // namespace millpond::cuda
