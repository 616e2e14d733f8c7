// The gradient of windows that are runs and tile their channel, as in global pooling of planar images.
// Owner:      a thread owns a few vectors of the input gradient, each within one window.
// Repeatable: nothing is summed.
// Cost:       little but the stores.
#include "pool/cuda/kernels.cuh"
#include "pool/cuda/reducers.cuh"

namespace millpond::pool {
namespace {

constexpr int kVectorsPerThread = 4;

template <class T>
__global__ void __launch_bounds__(kBlockThreads) select_runs(const __grid_constant__ Layout layout, const Sites sites,
                                                             const Divider vectors, const Buffers<T> buffers) {
  cuda::await_turn();
  constexpr int V = cuda::kVectorLength<T>;
  const Wide<T> divisor = layout.divisor.fixed != 0 ? layout.divisor.fixed : vectors.divisor * V;
#pragma unroll
  for (int turn = 0; turn < kVectorsPerThread; ++turn) {
    int number = (blockIdx.x * kVectorsPerThread + turn) * kBlockThreads + threadIdx.x;
    const int first_place = vectors.peel(number) * V;
    if (number >= sites.count) return;
    const Site site(layout, sites, number);
    const auto element = [&](const auto* data, const Strides& strides) {
      return strides.channel(data, site.image, site.group)[strides.at(site.z, site.y, site.x)];
    };
    const int run_start = (site.z * layout.z.stride * layout.y.length + site.y * layout.y.stride) * layout.x.length +
                          site.x * layout.x.stride;
    const T gradient = element(buffers.source, layout.output);
    Pack<T, V> values;
    if (layout.recorded == kNoPositions) {
      const T share = narrow<T>(widen(gradient) / divisor);
#pragma unroll
      for (int v = 0; v < V; ++v) values[v] = share;
    } else {
      const int winner = layout.recorded == kPlaces
                             ? element(buffers.places, layout.positions)
                             : static_cast<int>(element(buffers.indices, layout.positions)) - run_start;
#pragma unroll
      for (int v = 0; v < V; ++v) values[v] = winner - first_place == v ? gradient : T{};
    }
    cuda::store_pack(layout.input.channel(buffers.result, site.image, site.group) + run_start + first_place, values);
  }
}

bool runs_are_vectors(const Problem& problem) {
  const Params& p = problem.params;
  const Long lanes = cuda::kVectorBytes / size_of(problem.dtype);
  const auto whole = [&](Long count, Long step) { return count == 1 || step % lanes == 0; };
  return kernel_volume(problem) % lanes == 0 && whole(p.batch, p.input.n) && whole(p.channels, p.input.c) &&
         whole(p.z.outputs, p.z.stride * p.input.z) && whole(p.y.outputs, p.y.stride * p.input.y) &&
         whole(p.x.outputs, p.x.stride * p.input.x) && cuda::is_aligned(problem.result, cuda::kVectorBytes);
}

bool applies(const Problem& problem) {
  const Params& p = problem.params;
  Long plane = 1;
  for (const auto& [axis, stride] : {std::pair{p.x, p.input.x}, std::pair{p.y, p.input.y}, std::pair{p.z, p.input.z}}) {
    const bool tiles = axis.outputs * axis.taps == axis.length && (axis.outputs == 1 || axis.stride == axis.taps);
    if (!tiles || (axis.length > 1 && stride != plane)) return false;
    plane *= axis.length;
  }
  return windows_are_runs(problem) && runs_are_vectors(problem);
}

void run(const Context& context, const Problem& problem) {
  with_float_type(problem.dtype, [&](auto element) {
    using T = decltype(element);
    const Layout layout = layout_of(problem, 1, false);
    const Sites sites(layout, layout.z.outputs, layout.y.outputs, layout.x.outputs);
    const Divider vectors(kernel_volume(problem) / cuda::kVectorLength<T>);
    const Long blocks = ceil_div<Long>(Long{sites.count} * vectors.divisor, kBlockThreads * kVectorsPerThread);
    cuda::launch(context, select_runs<T>, {blocks, kBlockThreads}, layout, sites, vectors, Buffers<T>(problem));
  });
}

}  // namespace

bool windows_are_runs(const Problem& problem) {
  const Params& p = problem.params;
  Long run = 1;
  for (const auto& [axis, stride] : {std::pair{p.x, p.input.x}, std::pair{p.y, p.input.y}, std::pair{p.z, p.input.z}}) {
    const bool inside = axis.before == 0 && (axis.outputs - 1) * axis.stride + axis.taps <= axis.length;
    const bool continues = axis.taps == 1 || (axis.dilation == 1 && stride == run);
    if (!inside || !continues) return false;
    run *= axis.taps;
  }
  return p.placement == kSliding;
}

const Kernel<Problem> kSelectRuns = {"select_runs", applies, run};

}  // namespace millpond::pool
