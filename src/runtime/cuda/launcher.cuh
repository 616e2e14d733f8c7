// Runs portable kernels on CUDA, one thread per id.
#pragma once

#include "core/choice.h"
#include "runtime/copy.h"
#include "runtime/cuda/faults.cuh"
#include "runtime/cuda/launch.cuh"
#include "runtime/launcher.h"

namespace millpond::cuda {

template <class Kernel, class T, class Params, class... Buffers>
__global__ void portable_kernel(Long count, const __grid_constant__ Params params, Buffers... buffers) {
  await_turn();
  if (global_thread() < count) Kernel::template run<T>(buffers..., &params, global_thread());
}

template <class Kernel, class T, class Params, class... Buffers>
__global__ void __launch_bounds__(kGroupThreads)
    portable_kernel_in_groups(const __grid_constant__ Params params, Buffers... buffers) {
  await_turn();
  __shared__ typename Kernel::template Shared<T> shared;
  Kernel::template run<T>(buffers..., &shared, &params, static_cast<Long>(blockIdx.x) * kGroupThreads + threadIdx.x);
}

class Launcher {
 public:
  explicit Launcher(const Context& context) : context_(context) {}

  [[nodiscard]] const Context& context() const { return context_; }

  template <class Kernel, class T, class Params, class... Buffers>
  void launch(Long count, const Params& params, Buffers... buffers) const {
    cuda::launch(context_, portable_kernel<Kernel, T, Params, Buffers...>, grid_for(count, 128), count, params,
                 buffers...);
  }

  static constexpr bool kHasGroups = true;
  template <class Kernel, class T, class Params, class... Buffers>
  void launch_groups(Long groups, const Params& params, Buffers... buffers) const {
    cuda::launch(context_, portable_kernel_in_groups<Kernel, T, Params, Buffers...>, {groups, kGroupThreads}, params,
                 buffers...);
  }

  [[nodiscard]] FaultFlag faults() const { return fault_flag(context_); }
  void raise_faults() const {}

  static std::size_t sort_scratch_bytes(const SortJob& job);
  void sort(const SortJob& job) const;

 private:
  const Context& context_;
};

// transpose.cu. Returns false, having done nothing, unless the walk has at most three axes and 32-bit offsets.
bool copy_in_tiles(const Context& context, const Walk& walk, std::size_t element_bytes, const void* from, void* to);

// Overloads the portable copy: dense tensors go to the driver's, which moves whole vectors.
template <class Own = Launcher>
void copy_tensor(Launcher& launcher, const ConstTensorView& from, const TensorView& to) {
  const Walk walk = walk_over(to.shape, from.strides, to.strides, 0, to.shape.size());
  if (walk.rank != 1 || walk.from[0] != 1 || walk.to[0] != 1) {
    if (copy_in_tiles(launcher.context(), walk, size_of(to.dtype), from.data, to.data)) return;
    return copy_elements<Own>(launcher, from, to);
  }
  if (only_counts_launch(launcher.context())) return;
  check(cudaMemcpyAsync(to.data, from.data, walk.shape[0] * size_of(to.dtype), cudaMemcpyDeviceToDevice,
                        stream_of(launcher.context())));
}

}  // namespace millpond::cuda
