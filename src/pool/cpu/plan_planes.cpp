// The kernels that go along rows, for maxima of a few interleaved channels: they run on a planar copy of the input.
#include "core/lent_workspace.h"
#include "pool/cpu/planning.h"

namespace millpond::pool::tuned {
namespace {

// A task takes a stretch of one row, which stays in the cache while its channels are picked out in turn.
template <class T>
void copy_to_planes(const Context& context, const Problem& problem, T* planes) {
  constexpr Long kStretch = 512;
  const Five shape = problem.input_shape(), from = problem.params.input, to = dense_strides(shape, false);
  const Five tasks = {shape.n, 1, shape.z, shape.y, ceil_div(shape.x, kStretch)};
  const Long count = Problem::volume(tasks);
  const Long grain = ceil_div(count, cpu::threads_for(static_cast<double>(problem.inputs())));
  cpu::parallel_for(context, count, grain, [&](Long begin, Long end) {
    for (Long task = begin; task < end; ++task) {
      Five at = element_at(tasks, false, task);
      at.x *= kStretch;
      const Long length = lesser(kStretch, shape.x - at.x), step = from.x;
      for (; at.c < shape.c; ++at.c) {
        const T* channel = typed<T>(problem.source) + offset_of(at, from);
        T* row = planes + offset_of(at, to);
        for (Long x = 0; x < length; ++x) row[x] = channel[x * step];
      }
    }
  });
}

template <const Kernel<Problem>& kKernel>
bool applies_to_planes(const Problem& problem) {
  const Params& p = problem.params;
  return problem.operation == Operation::kMax && p.input.c == 1 && p.input.x > 1 && kKernel.applies(as_planes(problem));
}

template <const Kernel<Problem>& kKernel>
void run_on_planes(const Context& context, const Problem& problem) {
  with_type_of_size(size_of(problem.dtype), [&](auto element) {
    using T = decltype(element);
    Problem planar = as_planes(problem);
    T* planes = nullptr;
    const auto run = [&](const Context& inner) { kKernel.run(inner, planar); };
    const Context inner = carve_and_lend(
        context, run, [&](Carver& carver) { planar.source = planes = carver.take<T>(problem.inputs()); });
    copy_to_planes(context, problem, planes);
    run(inner);
  });
}

}  // namespace

Problem as_planes(Problem problem) {
  problem.params.input = dense_strides(problem.input_shape(), false);
  return problem;
}

const Kernel<Problem> kSplitRunsStaged = {"split_runs_staged", applies_to_planes<kSplitRuns>,
                                          run_on_planes<kSplitRuns>};
const Kernel<Problem> kGatherRowsStaged = {"gather_rows_staged", applies_to_planes<kGatherRows>,
                                           run_on_planes<kGatherRows>};

}  // namespace millpond::pool::tuned
