// The portable kernels' launches for each pooling operation, on any back end.
#pragma once

#include "core/dtype.h"
#include "pool/portable/max.h"
#include "pool/portable/sums.h"
#include "pool/portable/unpool.h"
#include "pool/problem.h"
#include "runtime/launcher.h"

namespace millpond::pool {

MP_KERNEL(MaxForward, max_pool_forward);
MP_KERNEL(MaxBackward, max_pool_backward);
MP_KERNEL(MaxSelect, max_pool_select);
MP_KERNEL(AverageForward, avg_pool_forward);
MP_KERNEL(AverageBackward, avg_pool_backward);
MP_KERNEL(LpForward, lp_pool_forward);
MP_KERNEL(LpFactors, lp_pool_factors);
MP_KERNEL(LpBackward, lp_pool_backward);
MP_KERNEL(UnpoolKeys, unpool_keys);
MP_KERNEL(UnpoolWrite, unpool_write);

template <class T, class Launcher>
void launch_lp_backward(Launcher& launcher, const Problem& problem) {
  Wide<T>* factors = nullptr;
  carve_workspace(launcher.context(), [&](Carver& carver) { factors = carver.take<Wide<T>>(problem.outputs()); });
  Params params = problem.params;
  params.positions = dense_strides(problem.output_shape(), params.channels_last != 0);
  launcher.template launch<LpFactors, T>(problem.outputs(), params, typed<T>(problem.source), typed<T>(problem.extra),
                                         factors);
  params.output = params.positions;
  launcher.template launch<LpBackward, T>(problem.inputs(), params, factors, typed<T>(problem.extra),
                                          typed<T>(problem.result));
}

template <class T, class Launcher>
void launch_unpool(Launcher& launcher, const Problem& problem) {
  const Params& params = problem.params;
  SortJob sort;
  carve_workspace(launcher.context(), [&](Carver& carver) {
    sort = carve_sort<Launcher>(carver, problem.outputs(), input_plane(&params));
  });
  launcher.template launch<UnpoolKeys, int>(sort.count, params, problem.indices(), sort.keys, sort.numbers,
                                            launcher.faults());
  launcher.raise_faults();
  launcher.sort(sort);
  launcher.template launch<UnpoolWrite, T>(problem.inputs(), params, typed<T>(problem.source), sort.sorted_keys,
                                           sort.order, typed<T>(problem.result));
}

// The operations that compute, on elements of type T.
template <class T, class Launcher>
void launch_arithmetic(Launcher& launcher, const Problem& problem) {
  Params params = problem.params;
  params.indexing = indexing_for(problem);
  const T* source = typed<T>(problem.source);
  T* result = typed<T>(problem.result);
  if (problem.operation == Operation::kMax) {
    launcher.template launch<MaxForward, T>(problem.outputs(), params, source, typed<T>(problem.extra), result,
                                            problem.places(), problem.indices());
  }
  if constexpr (Scalar<T>::kIsFloat || std::is_same_v<T, Long>) {
    if (problem.operation == Operation::kAverage) {
      launcher.template launch<AverageForward, T>(problem.outputs(), params, source, result);
    }
  }
  if constexpr (Scalar<T>::kIsFloat) {
    switch (problem.operation) {
      case Operation::kMaxBackward:
        return launcher.template launch<MaxBackward, T>(problem.inputs(), params, source, problem.places(),
                                                        problem.indices(), result);
      case Operation::kAverageBackward:
        return launcher.template launch<AverageBackward, T>(problem.inputs(), params, source, result);
      case Operation::kLp: return launcher.template launch<LpForward, T>(problem.outputs(), params, source, result);
      case Operation::kLpBackward: return launch_lp_backward<T>(launcher, problem);
      default: return;
    }
  }
}

template <class Launcher>
void run_portable(const Context& context, const Problem& problem) {
  Launcher launcher(context);
  if (problem.operation != Operation::kMaxSelect && problem.operation != Operation::kUnpool) {
    return with_type(problem.dtype, [&](auto element) { launch_arithmetic<decltype(element)>(launcher, problem); });
  }
  with_type_of_size(size_of(problem.dtype), [&](auto element) {
    using T = decltype(element);
    if (problem.operation == Operation::kUnpool) return launch_unpool<T>(launcher, problem);
    launcher.template launch<MaxSelect, T>(problem.outputs(), problem.params, typed<T>(problem.source),
                                           problem.places(), problem.indices(), typed<T>(problem.result));
  });
}

}  // namespace millpond::pool
