// The portable kernels' launches for each pooling operation, on any back end.
#pragma once

#include "core/dtype.h"
#include "pool/portable/max.h"
#include "pool/portable/sums.h"
#include "pool/problem.h"
#include "pool/unpooling.h"
#include "runtime/sharing.h"

namespace millpond::pool {

MP_GROUP_KERNEL(MaxForward, max_pool_forward, Meeting<Best<T>>);
MP_GROUP_KERNEL(MaxBackward, max_pool_backward, Meeting<Wide<T>>);
MP_GROUP_KERNEL(AverageForward, avg_pool_forward, Meeting<Wide<T>>);
MP_GROUP_KERNEL(AverageBackward, avg_pool_backward, Meeting<Wide<T>>);
MP_GROUP_KERNEL(LpForward, lp_pool_forward, Meeting<Wide<T>>);
MP_GROUP_KERNEL(LpFactors, lp_pool_factors, Meeting<Wide<T>>);
MP_GROUP_KERNEL(LpBackward, lp_pool_backward, Meeting<Wide<T>>);
MP_KERNEL(MaxSelect, max_pool_select);

template <class T>
Indexing indexing_for(const Problem& problem) {
  if (!Scalar<T>::kIsFloat || !offsets_fit_int(problem)) return kLong;
  const bool draws_windows = problem.operation == Operation::kMax && problem.params.placement == kFractional;
  return problem.params.channels >= kRunChannels / 2 && !draws_windows ? kIntRuns : kInt;
}

// Of each output over its window, or going backward, of each input over the windows that hold it.
inline Reductions reductions_of(const Params& p, bool backward) {
  const Long width = p.indexing == kIntRuns ? clamped<Long>(p.channels, 1, kRunChannels) : 1;
  const Long runs = ceil_div<Long>(p.channels, width);
  const auto terms = [&](Axis<Long> axis) {
    return backward ? most_read(p.placement, axis, 1, true) : lesser(axis.taps, axis.length);
  };
  return {p.batch * runs * (backward ? input_plane(&p) : output_plane(&p)),
          width,
          {terms(p.x), terms(p.y), terms(p.z)},
          p.channels_last != 0 && runs > 1};
}

template <class T, class Launcher>
void launch_lp_backward(Launcher& launcher, const Problem& problem, Params params) {
  SharedLaunch<LpFactors, T, Launcher> find_factors(reductions_of(params, false));
  SharedLaunch<LpBackward, T, Launcher> sum_factors(reductions_of(params, true));
  Wide<T>* factors = nullptr;
  carve_workspace(launcher.context(), [&](Carver& carver) {
    factors = carver.take<Wide<T>>(problem.outputs());
    find_factors.carve(carver);
    sum_factors.carve(carver);
  });
  params.positions = dense_strides(problem.output_shape(), params.channels_last != 0);
  find_factors.run(launcher, params, typed<T>(problem.source), typed<T>(problem.extra), factors);
  params.output = params.positions;
  sum_factors.run(launcher, params, factors, typed<T>(problem.extra), typed<T>(problem.result));
}

// The operations that compute, on elements of type T.
template <class T, class Launcher>
void launch_arithmetic(Launcher& launcher, const Problem& problem) {
  Params params = problem.params;
  params.indexing = indexing_for<T>(problem);
  const auto launch = [&](auto kernel, auto... buffers) {
    SharedLaunch<decltype(kernel), T, Launcher> shared(reductions_of(params, problem.writes_input_side()));
    carve_workspace(launcher.context(), [&](Carver& carver) { shared.carve(carver); });
    shared.run(launcher, params, typed<T>(problem.source), buffers...);
  };
  T* result = typed<T>(problem.result);
  if (problem.operation == Operation::kMax)
    launch(MaxForward{}, typed<T>(problem.extra), result, problem.places(), problem.indices());
  if constexpr (Scalar<T>::kIsFloat || std::is_same_v<T, Long>) {
    if (problem.operation == Operation::kAverage) launch(AverageForward{}, result);
  }
  if constexpr (Scalar<T>::kIsFloat) {
    switch (problem.operation) {
      case Operation::kMaxBackward: return launch(MaxBackward{}, problem.places(), problem.indices(), result);
      case Operation::kAverageBackward: return launch(AverageBackward{}, result);
      case Operation::kLp: return launch(LpForward{}, result);
      case Operation::kLpBackward: return launch_lp_backward<T>(launcher, problem, params);
      default: return;
    }
  }
}

template <class Launcher>
void run_portable(const Context& context, const Problem& problem) {
  Launcher launcher(context);
  if (problem.operation == Operation::kUnpool) {
    return launch_unpool(launcher, problem, [&](unsigned* claims) {
      launcher.template launch<UnpoolClear, int>(problem.inputs(), problem.params, claims);
    });
  }
  if (problem.operation != Operation::kMaxSelect) {
    return with_type(problem.dtype, [&](auto element) { launch_arithmetic<decltype(element)>(launcher, problem); });
  }
  with_type_of_size(size_of(problem.dtype), [&](auto element) {
    using T = decltype(element);
    launcher.template launch<MaxSelect, T>(problem.outputs(), problem.params, typed<T>(problem.source),
                                           problem.places(), problem.indices(), typed<T>(problem.result));
  });
}

}  // namespace millpond::pool
