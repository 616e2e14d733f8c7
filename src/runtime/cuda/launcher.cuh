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

// transpose.cu. Overloads the portable copy.
void copy_tensor(Launcher& launcher, const ConstTensorView& from, const TensorView& to);

}  // namespace millpond::cuda
