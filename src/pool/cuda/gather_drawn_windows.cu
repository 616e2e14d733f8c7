// Fractional max pooling, forward. Each channel draws its own windows, so threads have no lanes.
// Owner:      a thread owns a short column of outputs of one channel.
// Repeatable: it scans each window in row-major order.
// Cost:       the column shares its samples, and its windows along the other axes.
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/layout.cuh"
#include "pool/portable/max.h"

namespace millpond::pool {
namespace {

constexpr int kRows = 4;

template <class T>
__global__ void __launch_bounds__(kBlockThreads)
    gather_drawn_windows(const __grid_constant__ Params given, const __grid_constant__ Layout layout, const Sites sites,
                         const Buffers<T> buffers) {
  cuda::await_turn();
  const int number = blockIdx.x * kBlockThreads + threadIdx.x;
  if (number >= sites.count) return;
  const Site site(layout, sites, number);
  ParamsOf<int> p = narrowed(&given);
  p.z.dilation = p.y.dilation = p.x.dilation = 1;
  FiveOf<int> at = {site.image, site.group, site.z, site.y * kRows, site.x};
  const FiveOf<Wide<T>> drawn = samples_of<T>(buffers.extra, &p, at);
  WindowsOf<int> w = {fractional_window(p.z, at.z, drawn.z), {}, fractional_window(p.x, at.x, drawn.x)};
  for (const int end = min(at.y + kRows, p.y.outputs); at.y < end; ++at.y) {
    w.y = fractional_window(p.y, at.y, drawn.y);
    write_max<T>(buffers.source, buffers.result, buffers.places, buffers.indices, &p, at, w);
  }
}

bool applies(const Problem& problem) { return offsets_fit_int(problem); }

void run(const Context& context, const Problem& problem) {
  const Params& p = problem.params;
  Layout layout = layout_of(problem, 1, false);
  layout.batch = p.batch;  // The samples are numbered by image and channel.
  layout.groups = Divider(p.channels);
  const Sites sites(layout, p.z.outputs, ceil_div<Long>(p.y.outputs, kRows), p.x.outputs);
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    cuda::launch(context, gather_drawn_windows<T>, cuda::grid_for(sites.count, kBlockThreads), p, layout, sites,
                 Buffers<T>(problem));
  });
}

}  // namespace

const Kernel<Problem> kGatherDrawnWindows = {"gather_drawn_windows", applies, run};

}  // namespace millpond::pool
